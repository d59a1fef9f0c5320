"""The only code that opens a session. It reads one JSON request a line, and answers each.

Started by path under the audited interpreter, which has Python 3.9 or later, numpy and
onnxruntime 1.16 or later, but no epaudit. It reports what happened and judges nothing.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from epaudit.runtime import loaded, serving, wire
else:
    import loaded
    import serving
    import wire

Reply = dict[str, Any]

_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CPU = "CPUExecutionProvider"


class NotRunning(Exception):
    """The session is not, or is no longer, on the provider that was asked for."""


class Session(ort.InferenceSession):  # type: ignore[misc]
    def _create_inference_session(self, *arguments: Any, **keywords: Any) -> None:
        # Before 1.23 there is no other way to stop the silent retry on the CPU, without options.
        self.disable_fallback()
        super()._create_inference_session(*arguments, **keywords)


class Worker:
    def __init__(self) -> None:
        self.sessions: dict[int, tuple[Any, str]] = {}
        self.plugins: dict[str, str] = {}
        self.preloaded = False

    def hello(self) -> Reply:
        package = Path(ort.__file__).absolute().parent
        frontends = [path.name for path in package.glob("capi/*openvino_*_frontend*")]
        return {
            "pid": os.getpid(),
            "python": ".".join(map(str, sys.version_info[:3])),
            "version": ort.__version__,
            "package": getattr(ort, "package_name", "") or "",
            "numpy": np.__version__,
            "cuda_build": getattr(ort, "cuda_version", None) or None,
            "packages": loaded.packages(package.parent),
            "providers": ort.get_available_providers(),
            "plugins": loaded.plugins(),
            "lacks_ir": bool(frontends) and not any("_ir_" in name for name in frontends),
        }

    def preload(self, libraries: list[str]) -> Reply:
        if libraries and not self.preloaded:
            self.preloaded = True
            getattr(ort, "preload_dlls", loaded.preload_cuda)()
        if "tensorrt" in libraries:
            loaded.preload_tensorrt()
        return {}

    def usage(self) -> Reply:
        return {"libraries": loaded.libraries(), "memory": loaded.peak_memory()}

    def open(self, key: int, model: str, settings: dict[str, Any]) -> Reply:
        options = _session_options(settings)
        (name, chosen), *behind = settings["providers"]
        providers = [(name, chosen), *map(tuple, behind)]
        if settings["plugin"]:
            name = self._add_plugin(options, settings["plugin"], chosen, settings["device"])
        started = time.perf_counter()
        session = Session(
            model,
            options,
            providers=None if settings["plugin"] else providers,
            disabled_optimizers=set(settings["disabled"]),
        )
        seconds = time.perf_counter() - started
        _check_provider(session, name)
        self.sessions[key] = session, name
        inputs, outputs = session.get_inputs(), session.get_outputs()
        return {
            "provider": name,
            "seconds": seconds,
            "inputs": [(value.name, value.type, value.shape) for value in inputs],
            "outputs": [(value.name, value.type, value.shape) for value in outputs],
            "nodes": _assignment(session) if settings["placement"] else [],
        }

    def close(self, key: int) -> Reply:
        del self.sessions[key]
        return {}

    def run(self, key: int, inputs: list[str], output: str) -> Reply:
        values, seconds = self._execute(key, self._feed(key, inputs))
        wire.write(Path(output), values)
        return {"seconds": seconds}

    def repeat(
        self, key: int, inputs: list[str], first: str, outputs: list[str], seconds: float
    ) -> Reply:
        """Time one run for each of `outputs`, and write there if it differs from `first`."""
        feed, earlier = self._feed(key, inputs), wire.read(Path(first))
        times: list[float] = []
        for output in outputs:
            values, took = self._execute(key, feed)
            times.append(took)
            if not _identical(list(values.values()), list(earlier.values())):
                wire.write(Path(output), values)
            del values
            if sum(times) + took > seconds:
                break
        return {"times": times}

    def peaks(self, key: int, inputs: list[str]) -> Reply:
        """The largest finite magnitude in each floating-point output."""
        values, _ = self._execute(key, self._feed(key, inputs))
        floats = {n: v for n, v in values.items() if getattr(v, "dtype", None) == np.float32}
        return {n: float(np.abs(v[np.isfinite(v)]).max(initial=0)) for n, v in floats.items()}

    def _feed(self, key: int, files: list[str]) -> dict[str, Any]:
        session, _ = self.sessions[key]
        names = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
        feed: dict[str, Any] = {}
        for file in files:
            feed.update(wire.read(Path(file), names - set(feed), _from_bits))
        return {name: value for name, value in feed.items() if value is not None}

    def _execute(self, key: int, feed: dict[str, Any]) -> tuple[dict[str, Any], float]:
        session, provider = self.sessions[key]
        types = {
            v.name: wire.dtype_name(v.type[len("tensor(") : -1]) for v in session.get_outputs()
        }
        quiet = ort.RunOptions()
        quiet.log_severity_level = 2
        started = time.perf_counter()
        if wire.FOREIGN.keys().isdisjoint(types.values()):
            results = session.run(list(types), feed, quiet)
        else:
            wrapped = {name: _wrap(value) for name, value in feed.items()}
            held = session.run_with_ort_values(list(types), wrapped, quiet)
            results = [_unwrap(value, dtype) for value, dtype in zip(held, types.values())]
        seconds = time.perf_counter() - started
        _check_provider(session, provider)
        return dict(zip(types, results)), seconds

    def _add_plugin(self, options: Any, module: str, chosen: dict[str, str], device: str) -> str:
        if not hasattr(ort, "register_execution_provider_library"):
            raise NotRunning(f"plugins need ONNX Runtime 1.23 or later, not {ort.__version__}")
        if module not in self.plugins:
            plugin = importlib.import_module(module)
            ort.register_execution_provider_library(module, plugin.get_library_path())
            self.plugins[module] = plugin.get_ep_name()
        name = self.plugins[module]
        found = [d for d in ort.get_ep_devices() if d.ep_name == name]
        found = [d for d in found if d.ep_metadata.get("ov_device", device) == device]
        if not found:
            raise NotRunning(
                f"the plugin {module} offers no {device + ' ' if device else ''}device"
            )
        options.add_provider_for_devices(found[:1], chosen)
        return name


def _session_options(settings: dict[str, Any]) -> Any:
    options = ort.SessionOptions()
    level = _LEVELS[settings["level"]]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = settings["severity"]
    if settings["in_order"]:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # Planning for reuse takes a minute on 15,000 nodes in 1.24. Buffers are still freed.
        options.enable_mem_pattern = options.enable_mem_reuse = False
    for key, value in settings["attributes"].items():
        setattr(options, key, value)
    for key, value in settings["config"].items():
        options.add_session_config_entry(key, value)
    for name, size in settings["dims"].items():
        options.add_free_dimension_override_by_name(name, size)
    for library in settings["custom_ops"]:
        options.register_custom_ops_library(library)
    return options


def _check_provider(session: Any, name: str) -> None:
    active = session.get_providers()
    if name not in active:
        raise NotRunning(f"ONNX Runtime fell back from {name} to {active[0] if active else _CPU}")


def _assignment(session: Any) -> list[tuple[str, str, str]]:
    parts = session.get_provider_graph_assignment_info()
    return [(part.ep_name, node.op_type, node.name) for part in parts for node in part.get_nodes()]


def _from_bits(dtype: str, bits: Any) -> Any:
    code, width = wire.FOREIGN[dtype]
    packed = bits
    if width < 8:
        each = np.unpackbits(bits.reshape(-1, 1), axis=1, count=width, bitorder="little")
        packed = np.packbits(each, bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(bits.shape), code)
    if packed.size:
        ctypes.memmove(value.data_ptr(), packed.tobytes(), packed.nbytes)
    return value


def _wrap(value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if not isinstance(value, np.ndarray) or value.dtype == object:
        raise ValueError(
            "ONNX Runtime's Python API cannot take strings or sequences in a run that returns "
            "bfloat16, fp8 or int4"
        )
    return ort.OrtValue.ortvalue_from_numpy(value)


def _unwrap(value: Any, dtype: str) -> Any:
    if dtype not in wire.FOREIGN:
        return value.numpy().copy()
    width, shape = wire.FOREIGN[dtype][1], value.shape()
    count = math.prod(shape)
    data = ctypes.string_at(value.data_ptr(), (count * width + 7) // 8) if count else b""
    bits = np.frombuffer(data, wire.container(dtype))
    if width < 8:
        each = np.unpackbits(bits, count=count * width, bitorder="little").reshape(count, width)
        bits = np.packbits(each, axis=1, bitorder="little")
    return wire.Bits(dtype, bits.reshape(shape))


def _identical(first: Any, second: Any) -> bool:
    if isinstance(first, (list, wire.Bits)):
        return len(first) == len(second) and all(map(_identical, first, second))
    if not isinstance(first, np.ndarray):
        return repr(first) == repr(second)  # a NaN in a map equals itself this way
    if first.dtype.kind == "f" and first.dtype == second.dtype:
        first, second = first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}")
    return bool(np.array_equal(first, second, equal_nan=first.dtype.kind == "c"))


if __name__ == "__main__":
    serving.serve(Worker())
