"""The worker: it holds one session, reads one JSON request a line, and answers each.

It reports what happened and judges nothing.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from epaudit.backends.worker import loaded, memory, serving, wire
    from epaudit.backends.worker.libraries import preload
    from epaudit.backends.worker.looping import Loop
    from epaudit.backends.worker.session import Session, Values, session_options
else:
    import loaded
    import memory
    import serving
    import wire
    from libraries import preload
    from looping import Loop
    from session import Session, Values, session_options

Reply = dict[str, Any]


class Unwrappable(Exception):
    """A limit of ONNX Runtime's Python API."""


class AnyTypeSession(Session):
    """Also returns the element types that numpy lacks."""

    def run(self, feed: Values) -> list[Any]:
        types = [wire.dtype_name(v.type[len("tensor(") : -1]) for v in self.session.get_outputs()]
        if wire.FOREIGN.keys().isdisjoint(types):
            return super().run(feed)
        wrapped = {name: _wrap(value) for name, value in feed.items()}
        held = self.session.run_with_ort_values(self.names, wrapped, self.quiet)
        return [_unwrap(value, dtype) for value, dtype in zip(held, types)]


class Worker:
    """Each method is a request."""

    def __init__(self) -> None:
        self.held: Session | None = None
        self.placeholder: Session | None = None
        self.loop = Loop()
        self.directory = Path.cwd()
        self.meter = memory.Meter()

    def hello(self) -> Reply:
        """What this environment has installed."""
        package = Path(ort.__file__).absolute().parent
        frontends = [path.name for path in package.glob("capi/*openvino_*_frontend*")]
        return {
            "pid": os.getpid(),
            "python": ".".join(map(str, sys.version_info[:3])),
            "version": ort.__version__,
            "package": getattr(ort, "package_name", "") or "",
            "folder": str(package),
            "numpy": np.__version__,
            "cuda_build": getattr(ort, "cuda_version", None) or None,
            "packages": loaded.packages(package.parent),
            "providers": ort.get_available_providers(),
            "plugins": loaded.plugins(),
            "resets_peak": self.meter.resets,
            "lacks_ir": bool(frontends) and not any("_ir_" in name for name in frontends),
        }

    def attributes(self, settings: dict[str, str]) -> Reply:
        """What each attribute of SessionOptions takes, and the settings that cannot be made."""
        options, takes, refused = ort.SessionOptions(), {}, []
        for name in dir(options):
            if isinstance(getattr(type(options), name, None), property):
                kind = type(getattr(options, name))
                takes[name] = ", ".join(getattr(kind, "__members__", [kind.__name__]))
        for key, text in settings.items():
            try:
                session_options({key: text})
            except Exception:
                refused.append(key)
        return {"takes": takes, "refused": refused}

    def preload(self, libraries: list[str]) -> Reply:
        """Load the libraries that pip installed, which are not on the search path."""
        preload(ort, libraries)
        return {}

    def hold(self, model: str, settings: dict[str, Any]) -> Reply:
        """Keep a session for good. TensorRT unloads its builder's kernels with its last one."""
        self.placeholder = self.placeholder or Session(model, settings)
        return {}

    def usage(self) -> Reply:
        """The libraries that are loaded, and the peak memory."""
        return {"libraries": loaded.libraries(), "memory": self.meter.read()}

    def open(self, model: str, settings: dict[str, Any], lists_nodes: bool) -> Reply:
        """After `close`, or as its first."""
        self.meter.begin(settings["providers"][0][0] == "CPUExecutionProvider")
        if settings["directory"]:
            os.chdir(settings["directory"])
        self.held = AnyTypeSession(model, settings)
        session = self.held.session
        parts = session.get_provider_graph_assignment_info() if lists_nodes else []
        return {
            "provider": self.held.provider,
            "seconds": self.held.build_seconds,
            "inputs": [(value.name, value.type, value.shape) for value in session.get_inputs()],
            "outputs": [(value.name, value.type, value.shape) for value in session.get_outputs()],
            "nodes": [(p.ep_name, n.op_type, n.name) for p in parts for n in p.get_nodes()],
        }

    def close(self) -> Reply:
        """Free the session, and its memory."""
        self.loop, self.held = Loop(), None
        memory.reset_peak()
        os.chdir(self.directory)
        return {}

    def call(
        self,
        inputs: list[list[str]],
        outputs: list[str],
        peaks: bool = False,
        link: dict[str, Any] | None = None,
    ) -> list[float]:
        """Make the calls at once, write what each returns, and give their seconds."""
        assert self.held
        if not link or link["fresh"]:
            self.loop = Loop()
        feeds = [self._feed(files) for files in inputs]
        results = [self.loop.step(self.held, feeds[0], link)] if link else self.held.call(feeds)
        for output, (values, _) in zip(outputs, results):
            wire.write(Path(output), wire.peaks(values) if peaks else values)
        return [seconds for _, seconds in results]

    def _feed(self, files: list[str]) -> Values:
        assert self.held
        session = self.held.session
        names = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
        feed: Values = {}
        for file in files:
            feed.update(wire.read(Path(file), names - {*feed, *self.loop.held}, _from_bits))
        return {name: value for name, value in feed.items() if value is not None}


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
        raise Unwrappable(
            "ONNX Runtime's Python API cannot take strings or sequences in a run that returns "
            "bfloat16, fp8 or int4"
        )
    return ort.OrtValue.ortvalue_from_numpy(value)


def _unwrap(value: Any, dtype: str) -> Any:
    if dtype not in wire.FOREIGN:
        return value.numpy().copy()
    size = (math.prod(value.shape()) * wire.FOREIGN[dtype][1] + 7) // 8
    return wire.unpacked(
        ctypes.string_at(value.data_ptr(), size) if size else b"", dtype, value.shape()
    )


if __name__ == "__main__":
    serving.serve(Worker())
