"""The worker for TensorRT's own API. It needs numpy and `tensorrt`, and no ONNX Runtime."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from epaudit.backends.worker import loaded, memory, serving, trt_device, wire
    from epaudit.backends.worker.looping import Loop
    from epaudit.backends.worker.trt_session import Session
else:
    import loaded
    import memory
    import serving
    import trt_device
    import wire
    from looping import Loop

Reply = dict[str, Any]


class Worker:
    """Each method is a request."""

    def __init__(self) -> None:
        self.held: Session | None = None
        self.loop, self.meter = Loop(), memory.Meter()

    def hello(self) -> Reply:
        """It answers without TensorRT too, so that a target can be skipped with the reason."""
        package = version = problem = ""
        try:
            trt = importlib.import_module("trt_library").trt
            package, version = trt.__name__.replace("_", "-"), trt.__version__
        except (ImportError, OSError) as error:
            problem = str(error)
        return {
            "pid": os.getpid(),
            "python": ".".join(map(str, sys.version_info[:3])),
            "package": package,
            "version": version,
            "problem": problem,
            "numpy": np.__version__,
            "packages": loaded.packages(Path()),
            "resets_peak": self.meter.resets,
        }

    def start(self, device: int) -> Reply:
        """Raises if the GPU cannot be used."""
        trt_device.use(device)
        return {}

    def open(self, model: str, settings: dict[str, Any], describes: bool = False) -> Reply:
        """With `describes`, the reply says what the engine takes and gives."""
        self.meter.begin(False)
        self.held = importlib.import_module("trt_session").Session(model, settings)
        assert self.held
        reply: Reply = {"seconds": self.held.build_seconds, "whole": self.held.has_one_engine}
        if describes and (engine := self.held.engine):
            reply["inputs"] = list(map(engine.tensor, engine.inputs))
            reply["outputs"] = list(map(engine.tensor, engine.outputs))
            reply |= {"profiles": engine.profiles, "layers": engine.layers()}
        return reply

    def call(
        self,
        inputs: list[list[str]],
        outputs: list[str],
        peaks: bool = False,
        link: dict[str, Any] | None = None,
    ) -> list[float]:
        """Make the calls, write what each returns, and give their seconds."""
        assert self.held
        if not link or link["fresh"]:
            self.loop = Loop()
        feeds, types = list(map(self._feed, inputs)), self.held.settings["types"]
        results = [self.loop.step(self.held, feeds[0], link)] if link else self.held.call(feeds)
        for output, (values, _) in zip(outputs, results):
            for name in (each for each in values if types.get(each) in wire.FOREIGN):
                values[name] = wire.Bits(types[name], values[name])
            wire.write(Path(output), wire.peaks(values) if peaks else values)
        return [seconds for _, seconds in results]

    def usage(self) -> Reply:
        """The libraries that are loaded, and the peak memory."""
        own = self.hello()
        libraries = {own["package"]: ".".join(own["version"].split(".")[:3])}
        return {"libraries": loaded.libraries() | libraries, "memory": self.meter.read()}

    def close(self) -> Reply:
        """Free the engine, and its memory."""
        self.loop, self.held = Loop(), None
        gc.collect()
        memory.reset_peak()
        return {}

    def _feed(self, files: list[str]) -> dict[str, Any]:
        assert self.held
        names, feed = set(self.held.settings["inputs"]), dict[str, Any]()
        for file in files:
            feed |= wire.read(Path(file), names - {*feed, *self.loop.held}, lambda _, bits: bits)
        return feed


if __name__ == "__main__":
    serving.serve(Worker())
