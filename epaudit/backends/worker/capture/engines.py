"""Wraps TensorRT's classes. An engine is a session, and each execute of a context is a call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from . import device
from .holders import holders
from .imports import Capture
from .log import KeptCall, Log, Logs
from .models import keep_bytes
from .opening import surroundings
from .tensors import Mistake, Tensor, read_inputs, read_outputs

RUNTIME = "tensorrt-native"

Ending = Callable[[Any], None]  # it takes the error, or None

# The parameters of each way of calling.
_WAYS = {
    "execute_v2": ("bindings",),
    "execute_async_v2": ("bindings", "stream_handle"),
    "execute_async_v3": ("stream_handle",),
    "execute": ("batch_size", "bindings"),
    "execute_async": ("batch_size", "bindings", "stream_handle"),
}
_OF_AN_ALLOCATOR = {"reallocate_output", "reallocate_output_async", "notify_shape"}
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
}


class Engines:
    """Making one wraps the module `trt`, until the capture stops."""

    def __init__(self, capture: Capture, trt: Any) -> None:
        self.capture, self.trt, self._new = capture, trt, Logs(capture)
        self.files: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self.logs: WeakKeyDictionary[Any, Log | None] = WeakKeyDictionary()
        self._lock, self._allocators = threading.Lock(), set[type]()
        self._calling = threading.local()  # in a call, `allocated` has what its allocators said
        if not hasattr(trt.IExecutionContext, "execute_async_v3"):
            raise NotImplementedError(f"TensorRT {trt.__version__} is older than 8.5")
        capture.wrap(trt.Runtime, "deserialize_cuda_engine", self._deserialize)
        capture.wrap(trt.IExecutionContext, "set_output_allocator", self._set_allocator)
        for way in _WAYS:
            capture.wrap(trt.IExecutionContext, way, partial(self._execute, way))

    # Engines

    def _deserialize(self, method: Any) -> Any:
        def keep(engine: Any, plan: Any) -> None:
            if not (
                engine is None or hasattr(plan, "read") or getattr(engine, "refittable", False)
            ):
                self.files[engine] = self._saved(plan)

        def wrapper(runtime: Any, *arguments: Any, **keywords: Any) -> Any:
            engine = method(runtime, *arguments, **keywords)
            self.capture.safely(lambda: keep(engine, [*arguments, *keywords.values()][0]))
            return engine

        return wrapper

    def _saved(self, plan: Any) -> dict[str, Any]:
        return keep_bytes(Path(self.capture.folder), "model.engine", memoryview(plan))

    def _log(self, engine: Any, tensors: Callable[[list[str]], list[Tensor]]) -> Log | None:
        """One that was streamed, refitted or built in place is asked for its bytes."""
        with self._lock:
            if engine in self.logs and (
                (log := self.logs[engine]) is None or log.pid == os.getpid()
            ):
                return log
            self.logs[engine] = None
            inputs, outputs = self._names(engine)
            placed = (e.address for e in tensors(inputs + outputs) if e.address and not e.on_host)
            facts = {
                "model": self.files.get(engine) or self._saved(engine.serialize()),
                "engine": {
                    "inputs": inputs,
                    "outputs": outputs,
                    "device": device.device_of(next(placed)),
                },
                "asked": [(RUNTIME, {})],
                "ran": [RUNTIME],
                "session": {},
                "custom_ops": [],
                **surroundings(self.trt),
            }
            log = self.logs[engine] = self._new.new(facts)
            return log

    def _names(self, engine: Any) -> tuple[list[str], list[str]]:
        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        inputs = [n for n in names if engine.get_tensor_mode(n) == self.trt.TensorIOMode.INPUT]
        return inputs, [name for name in names if name not in inputs]

    # Tensors

    def _set_allocator(self, method: Any) -> Any:
        """Only the program's allocator knows where an output of unknown size has gone."""

        def hearing(name: str, own: Any) -> Any:
            def wrapper(allocator: Any, tensor: str, *arguments: Any) -> Any:
                result = own(allocator, tensor, *arguments)
                fact = {"shape": arguments[0]} if name == "notify_shape" else {"address": result}
                self.capture.safely(lambda: self._heard(tensor, **fact))
                return result

            return wrapper

        def watch(allocator: Any) -> None:
            for kind in type(allocator).__mro__:
                if kind is not self.trt.IOutputAllocator and kind not in self._allocators:
                    self._allocators.add(kind)
                    for name in vars(kind).keys() & _OF_AN_ALLOCATOR:
                        self.capture.wrap(kind, name, partial(hearing, name))

        def wrapper(context: Any, *arguments: Any, **keywords: Any) -> Any:
            self.capture.safely(lambda: watch(keywords.get("output_allocator") or arguments[1]))
            return method(context, *arguments, **keywords)

        return wrapper

    def _heard(self, tensor: str, address: int | None = None, shape: Any = None) -> None:
        if (known := getattr(self._calling, "allocated", None)) is not None:
            fact = {"shape": tuple(shape)} if address is None else {"address": int(address)}
            known.setdefault(tensor, {}).update(fact)

    def _tensors(self, context: Any, names: list[str], bindings: Any) -> list[Tensor]:
        engine, found = context.engine, []
        # Before TensorRT 10, each profile has its own run of the bindings.
        order = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        is_long = bindings is not None and len(bindings) > len(order)
        first = len(order) * context.active_optimization_profile if is_long else 0
        for name in names:
            if bindings is None:
                address = context.get_tensor_address(name)
            else:
                address = bindings[first + order.index(name)]
            dtype = engine.get_tensor_dtype(name).name
            tensor = Tensor(
                name,
                _DTYPES.get(dtype, dtype.lower()),
                tuple(context.get_tensor_shape(name)),
                int(address or 0),
                on_host=engine.get_tensor_location(name) == self.trt.TensorLocation.HOST,
                is_fixed=-1 not in tuple(engine.get_tensor_shape(name)),
            )
            if engine.get_tensor_format(name).name != "LINEAR":
                raise NotImplementedError(f"{name!r} is not in the linear format")
            if tensor.on_host and bindings is not None and hasattr(context, "set_shape_input"):
                raise NotImplementedError(f"{name!r} is a shape, which only execute_async_v3 shows")
            found.append(tensor._replace(**self._calling.allocated.get(name, {})))
        return found

    # Calls

    def _execute(self, way: str, method: Any) -> Any:
        def wrapper(context: Any, *arguments: Any, **keywords: Any) -> Any:
            if getattr(self._calling, "allocated", None) is not None:  # one way calls another
                return method(context, *arguments, **keywords)
            self._calling.allocated, error = {}, "it raised"
            given = {**dict(zip(_WAYS[way], arguments)), **keywords}
            end = self.capture.safely(self._begin, context, way, given)
            try:
                result = method(context, *arguments, **keywords)
                error = f"{way} returned False" * (result is False)
                return result
            finally:
                if end:
                    self.capture.safely(end, error or None)
                self._calling.allocated = None

        return wrapper

    def _begin(self, context: Any, way: str, given: dict[str, Any]) -> Ending | None:
        stream = int(given.get("stream_handle") or 0)
        tensors = partial(self._tensors, context, bindings=given.get("bindings"))
        if not (log := self._log(context.engine, tensors)):
            return None
        if device.is_recording(stream):  # its launches will not come through here
            log.update(uncaptured="a CUDA graph")
            return None
        names = log.facts["engine"]
        shapes = tuple(tuple(context.get_tensor_shape(name)) for name in names["inputs"])
        number, keeps = log.begin(shapes)
        reader, feed = _Reader(stream), dict[str, Any]()
        of_outputs = partial(read_outputs, inputs=feed.values())

        def kept() -> KeptCall:
            feed.update(reader.take(tensors(names["inputs"]), read_inputs))
            facts = {"way": way, "options": {}, "adapted": False, "mistakes": reader.mistakes}
            return KeptCall(log, number, reader, feed, facts, {})

        call = self.capture.safely(kept) if keeps else None

        def end(error: str | None) -> None:
            log.leave()
            if call:
                call.end(lambda: reader.take(tensors(names["outputs"]), of_outputs), error)

        return end


class _Reader:
    """Takes copies once the program's stream has reached them. They are what a call records."""

    def __init__(self, stream: int) -> None:
        self.mistakes: list[Mistake] = []
        self._stream, self._places = stream, dict[str, Any]()

    def take(self, tensors: list[Tensor], how: Any) -> dict[str, Any]:
        for each in tensors:
            if min(each.shape, default=0) < 0 or (each.size and not each.address):
                raise LookupError(f"the shape or the address of {each.name!r} is not known")
            self._places[each.name] = "cpu" if each.on_host else "cuda", each.address, each.size
        for each in [tensor for tensor in tensors if tensor.address and not tensor.on_host][:1]:
            device.device_of(each.address)
        device.wait(self._stream)
        readings = how(tensors, holders())
        self.mistakes += [mistake for _, mistake in readings if mistake]
        return {each.name: value for each, (value, _) in zip(tensors, readings)}

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict(given)

    def places(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._places[name] for name in given}
