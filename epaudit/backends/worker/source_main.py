"""The worker for a source model. It needs numpy, and whatever that model does."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

if TYPE_CHECKING or __package__:
    from epaudit.backends.worker import serving, wire
    from epaudit.backends.worker.source_model import Source, Unusable, load
    from epaudit.backends.worker.source_trace import Trace, is_users, noticing, undisturbed
else:
    import serving
    import wire
    from source_model import Source, Unusable, load
    from source_trace import Trace, is_users, noticing, undisturbed

Reply = dict[str, Any]
MARK = "Traceback of the source:"
_FRAMEWORKS, _FRAMES = ("torch", "keras", "jax", "tensorflow"), 4


class Worker:
    """Each method is a request. In the user's own process, it is given the `model`."""

    def __init__(self, model: Any = None, log: TextIO | None = None) -> None:
        self.model, self.log = model, log
        self.origin: tuple[str, int] | None = None
        self.source: Source | None = None
        self.in_eval, self.patience = False, 0.0
        self.unusable: Unusable | None = None
        self.takes_values: bool | None = None  # out of tensors, in any call so far

    def hello(self) -> Reply:
        python = ".".join(map(str, sys.version_info[:3]))
        return {"pid": os.getpid(), "python": python, "numpy": np.__version__, "resets_peak": True}

    def open(
        self, file: str, inputs: list[str], outputs: dict[str, str], in_eval: bool, timeout: float
    ) -> Reply:
        """The model is loaded once. The reply has its framework, and its configuration."""
        self.in_eval, self.patience = in_eval, 0.8 * timeout
        with self._reported():
            if self.model is None:
                self.model, self.origin = load(Path(file))
            self.source = Source(self.model, self.origin, inputs, outputs)
        name = next((each for each in _FRAMEWORKS if each in sys.modules), "numpy")
        modules = self.source.module.modules() if self.source.module is not None else ()
        configs = [
            vars(each.config) for each in modules if hasattr(getattr(each, "config", 0), "__dict__")
        ]
        tables = [t for c in configs[:1] for t in (c, *c.values()) if isinstance(t, dict)]
        return {
            "framework": name,
            "version": str(sys.modules[name].__version__),
            "config": {
                k: v
                for t in tables
                for k, v in t.items()
                if isinstance(k, str) and type(v) in (int, str)
            },
        }

    def call(self, inputs: list[list[str]], outputs: list[str], peaks: bool = False) -> list[float]:
        assert self.source
        started = time.perf_counter()
        for files, output in zip(inputs, outputs):
            with self._reported(), undisturbed(self.in_eval), noticing(self._left):
                values = self.source(_feed(files))
            wire.write(Path(output), values)
            self.takes_values = bool(self.takes_values)
        return [time.perf_counter() - started]

    def trace(self, inputs: list[str], output: str) -> Reply:
        """One call, as `Trace` sees it. The probes are written to `output`."""
        assert self.source
        with self._reported(), undisturbed(self.in_eval):
            trace = Trace(self.source, _feed(inputs))
        wire.write(Path(output), trace.probes)
        return {"events": trace.events, "calls": trace.calls, "modules": trace.modules}

    def may_branch(self) -> bool:
        """On its data. A module cannot, unless it has taken a value out of a tensor."""
        return self.takes_values is not False or not (self.source and self.source.takes_tensors)

    def _left(self, method: str, line: tuple[str, int]) -> None:
        self.takes_values = True

    def usage(self) -> Reply:
        return {"libraries": {}, "memory": None}

    def close(self) -> Reply:
        return {}

    @contextmanager
    def _reported(self) -> Iterator[None]:
        """Logs where the user's code has raised, or where it is when its time runs out."""
        if self.unusable:
            raise self.unusable
        thread = threading.get_ident()
        alarm = threading.Timer(
            self.patience, lambda: self._log(traceback.extract_stack(sys._current_frames()[thread]))
        )
        alarm.daemon = True
        alarm.start()
        try:
            yield
        except Unusable as error:
            self.unusable = error
            raise
        except (Exception, SystemExit) as error:
            said = "".join(traceback.format_exception_only(type(error), error))
            self._log(traceback.extract_tb(error.__traceback__), said)
            raise RuntimeError(said) from error
        finally:
            alarm.cancel()

    def _log(self, frames: list[traceback.FrameSummary], said: str = "") -> None:
        ours = [n for n, frame in enumerate(frames) if Path(frame.filename).stem == "source_model"]
        own = [frame for frame in frames[max(ours, default=0) :] if is_users(frame.filename)]
        shown = [*own[:1], *own[1:][-_FRAMES:]]
        lines = (
            f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}\n' for f in shown
        )
        (self.log or sys.stderr).write(f"\n{MARK}\n{''.join(lines)}{said}")
        (self.log or sys.stderr).flush()


def _feed(files: list[str]) -> dict[str, Any]:
    return {n: v for file in reversed(files) for n, v in wire.read(Path(file)).items()}


if __name__ == "__main__":
    serving.serve(Worker())
