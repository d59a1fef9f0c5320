"""Loads an engine, says what it takes, and runs it on arrays."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from epaudit.backends.worker.trt_device import Buffer, Stream, read
    from epaudit.backends.worker.trt_library import LOG, checked, trt
else:
    from trt_device import Buffer, Stream, read
    from trt_library import LOG, checked, trt

Values = dict[str, Any]

DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_AS_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}
# TensorRT 8.5 asks an allocator for the size of the call before, which can be too little.
_LEAST_ALLOCATED = 16 << 20 if trt.__version__.startswith("8.5.") else 0


@cache
def _runtime(device: str) -> tuple[Any, Stream]:
    """It is never allowed the host code that an engine may hold."""
    return trt.Runtime(LOG), Stream()


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose size depends on values."""

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.buffer = Buffer(_LEAST_ALLOCATED)
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
        if size > self.buffer.size:
            self.buffer = Buffer(size)
        return self.buffer.address

    def reallocate_output_async(self, name: str, memory: Any, size: int, *others: Any) -> int:
        return self.reallocate_output(name, memory, size, 0)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)

    def result(self, dtype: str) -> Any:
        if (size := math.prod(self.shape) * np.dtype(dtype).itemsize) > self.buffer.size:
            raise RuntimeError(f"TensorRT asked for too little memory for {size} bytes of output")
        return read(self.buffer.address, self.shape, dtype)


class Engine:
    """`profiles` has, for each of the engine's, the bounds of its inputs' `shapes` and `values`.

    Give the `values` that it was built for, where they are known: TensorRT 8 only tells the first.
    """

    def __init__(self, plan: Any, device: str, values: dict[str, Any]) -> None:
        runtime, self._stream = _runtime(device)
        LOG.errors = []
        self._engine = engine = checked(runtime.deserialize_cuda_engine(plan), "cannot load it")
        self._context = checked(engine.create_execution_context(), "cannot start it")
        names = [engine.get_tensor_name(number) for number in range(engine.num_io_tensors)]
        self.inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.profiles = [self._profile(n, values) for n in range(engine.num_optimization_profiles)]
        self._active = 0
        self._held: dict[str, Any] = {}  # the memory of each tensor

    def tensor(self, name: str) -> dict[str, Any]:
        """What the engine declares of one input or output."""
        engine = self._engine
        return {
            "name": name,
            "dtype": self._dtype(name),
            "shape": list(engine.get_tensor_shape(name)),
            "format": engine.get_tensor_format(name).name,
        }

    def layers(self) -> str:
        """As JSON. Their types are only there if it was built with detailed profiling."""
        inspector = self._engine.create_engine_inspector()
        return str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))

    def profile_for(self, feed: Values) -> int | None:
        """The first that takes these inputs."""
        for number, profile in enumerate(self.profiles):
            pairs = [(feed[n].shape, bounds) for n, bounds in profile["shapes"].items()]
            pairs += [(feed[n].ravel()[: len(b[0])], b) for n, b in profile["values"].items()]
            if all(_lies_within(each, bounds) for each, bounds in pairs):
                return number
        return None

    def run(self, feed: Values) -> Values:
        """Inputs are converted to the engine's types, and outputs are left in them."""
        context, stream = self._context, self._stream
        if (number := self.profile_for(feed)) is None:
            raise ValueError("the inputs are outside the engine's profile")
        if number != self._active:
            checked(context.set_optimization_profile_async(number, stream.address), "no profile")
            self._active = number
        for name in self.inputs:
            self._bind_input(name, np.asarray(feed[name], self._storage(name), order="C"))
        shapes = {name: self._bind_output(name) for name in self.outputs}
        checked(context.execute_async_v3(stream.address), "TensorRT cannot run the engine")
        stream.wait()
        return {name: self._result(name, shape) for name, shape in shapes.items()}

    def _bind_input(self, name: str, array: Any) -> None:
        if -1 in tuple(self._engine.get_tensor_shape(name)):
            checked(self._context.set_input_shape(name, array.shape), f"the shape of {name!r}")
        if self._is_on_the_host(name):
            self._held[name], address = array, array.ctypes.data
        else:
            (buffer := self._buffer(name, array.nbytes)).write(array)
            address = buffer.address
        checked(self._context.set_tensor_address(name, address), f"the input {name!r}")

    def _bind_output(self, name: str) -> tuple[int, ...]:
        context, dtype = self._context, np.dtype(self._storage(name))
        if isinstance(self._held.get(name), _Allocator):
            return ()  # the context now tells the size of the last call
        if -1 in (shape := tuple(context.get_tensor_shape(name))):
            self._held[name] = _Allocator()
            context.set_output_allocator(name, self._held[name])
            return ()
        if self._is_on_the_host(name):
            self._held[name] = np.full(shape, -1).astype(dtype)
            address = self._held[name].ctypes.data
        else:
            (buffer := self._buffer(name, math.prod(shape) * dtype.itemsize)).spoil()
            address = buffer.address
        checked(context.set_tensor_address(name, address), f"the output {name!r}")
        return shape

    def _result(self, name: str, shape: tuple[int, ...]) -> Any:
        if isinstance(held := self._held[name], _Allocator):
            return held.result(self._storage(name))
        return read(held.address, shape, self._storage(name)) if isinstance(held, Buffer) else held

    def _buffer(self, name: str, size: int) -> Buffer:
        if not (isinstance(held := self._held.get(name), Buffer) and held.size >= size):
            self._held[name] = held = Buffer(size)
        return held

    def _is_on_the_host(self, name: str) -> bool:
        return bool(self._engine.get_tensor_location(name) == trt.TensorLocation.HOST)

    def _dtype(self, name: str) -> str:
        own = self._engine.get_tensor_dtype(name).name
        return str(DTYPES.get(own, own.lower()))

    def _storage(self, name: str) -> str:
        return _AS_BITS.get(self._dtype(name), self._dtype(name))

    def _profile(self, number: int, known: dict[str, Any]) -> dict[str, dict[str, Any]]:
        engine, shapes, values = self._engine, {}, {}
        for name in self.inputs:
            shapes[name] = [list(engine.get_tensor_shape(name))] * 3
            if -1 in shapes[name][0]:
                shapes[name] = list(map(list, engine.get_tensor_profile_shape(name, number)))
            if engine.is_shape_inference_io(name):
                newer = getattr(engine, "get_tensor_profile_values", None)  # from TensorRT 10 on
                told = newer or engine.get_profile_shape_input
                values[name] = known.get(name) or told(number, name)
        return {"shapes": shapes, "values": values}


def _lies_within(numbers: Any, bounds: list[list[int]]) -> bool:
    least, *_, most = bounds
    is_alike = len(numbers) == len(least)
    return is_alike and all(low <= n <= high for low, n, high in zip(least, numbers, most))
