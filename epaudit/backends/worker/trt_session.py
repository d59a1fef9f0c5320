"""Runs a model on TensorRT's own API: on an engine that is given, or on one that it builds."""

from __future__ import annotations

import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from epaudit.backends.worker import trt_device
    from epaudit.backends.worker.trt_builder import Parsed, Profile
    from epaudit.backends.worker.trt_engine import Engine, Values
    from epaudit.backends.worker.trt_library import load_plugins
else:
    import trt_device
    from trt_builder import Parsed
    from trt_engine import Engine
    from trt_library import load_plugins


class Session:
    """Its `settings`:

    flags     by trtexec's names
    inputs    the names of the model's
    types     of the model's outputs, to which the engine's are converted
    engine    a file to load, whose engine begins at the byte `start`
    shapes    to build for, and `values` for the inputs that are shapes themselves
    fixed     whether it is never built again for other shapes
    timings   the timing cache
    save      where the engine that it builds is written
    """

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        self.model, self.settings, self.flags = model, settings, settings["flags"]
        self.names, self.device = list(settings["types"]), self.flags.get("device", "0")
        self.engine: Engine | None = None
        self.has_one_engine = True
        trt_device.use(int(self.device))
        load_plugins(self.flags)
        started = time.perf_counter()
        if settings["engine"]:
            plan = memoryview(Path(settings["engine"]).read_bytes())[settings["start"] :]
            self.engine = Engine(plan, self.device, settings["values"])
        elif self.parsed.is_bounded_by(settings["shapes"], settings["values"]):
            self._build_for_all(settings["shapes"], settings["values"])
        self.build_seconds = time.perf_counter() - started

    @cached_property
    def parsed(self) -> Parsed:
        return Parsed(self.model, self.flags)

    def call(self, feeds: list[Values]) -> list[tuple[Values, float]]:
        """The outputs and the seconds of each call."""
        results = []
        for feed in feeds:
            started = time.perf_counter()
            results.append((dict(zip(self.names, self.run(feed))), time.perf_counter() - started))
        return results

    def run(self, feed: Values) -> list[Any]:
        if not self.engine or not (self.settings["fixed"] or self._takes(self.engine, feed)):
            shapes = {name: [list(array.shape)] * 3 for name, array in feed.items()}
            varying = (t.name for t in self.parsed.inputs if t.is_shape_tensor)
            self._build(shapes, {name: [feed[name].ravel().tolist()] * 3 for name in varying}, "")
        assert self.engine
        values, types = self.engine.run(feed), self.settings["types"]
        return [_as_declared(values[name], types[name]) for name in self.names]

    def check_provider(self) -> None:
        """It has none to fall back on."""

    @staticmethod
    def _takes(engine: Engine, feed: Values) -> bool:
        return engine.profile_for(feed) is not None

    def _build_for_all(self, shapes: Profile, values: Profile) -> None:
        """The least of each input need not go together. Then each call gets its own engine."""
        try:
            self._build(shapes, values, self.settings["save"])
        except RuntimeError:
            bounds = (values.get(name) or shapes[name] for name in self.parsed.varying)
            if self.settings["fixed"] or all(each[0] == each[-1] for each in bounds):
                raise
            self.has_one_engine = False

    def _build(self, shapes: Profile, values: Profile, file: str) -> None:
        self.engine = None
        plan = self.parsed.build(shapes, values, self.settings["timings"])
        if file:
            Path(file).write_bytes(plan)
        self.engine = Engine(plan, self.device, values)


def _as_declared(array: Any, dtype: str) -> Any:
    """A type that numpy lacks stays as its bits."""
    return array.astype(dtype, copy=False) if dtype in np.sctypeDict else array
