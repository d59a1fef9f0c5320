"""Owns the temporary folder, the processes and the threads of one audit, and ends them all."""

import contextvars
import itertools
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from epaudit.backends.process import Process
from epaudit.backends.run import RunFailed, Stage
from epaudit.backends.target import Target
from epaudit.backends.values import save_values
from epaudit.backends.worker import serving
from epaudit.base import EpauditError
from epaudit.base.scratch import remove_abandoned, scratch_folder
from epaudit.model.values import Values
from epaudit.model.weights import Store

P = ParamSpec("P")
T = TypeVar("T")
_deadline = contextvars.ContextVar("deadline", default=math.inf)  # each thread has its own


class OutOfTime(Exception):
    """The budget given to `Workspace.within` has ended, or the workspace has."""


class Workspace:
    """A context manager. `timeout` is the most seconds that one request may take."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        remove_abandoned()
        self._scratch = ExitStack()
        self.folder = self._scratch.enter_context(scratch_folder())  # for the workers
        self.store = Store(Path(tempfile.mkdtemp(dir=self.folder)))  # and what an audit writes
        self._threads = ThreadPoolExecutor(32)
        self._processes: list[Process] = []
        self._timings: dict[object, Path] = {}
        self._lock = threading.Lock()
        self._closed, self._logs = False, itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            with self._lock:
                self._closed = True
                for process in self._processes:
                    process.kill(wait=False)  # so that they give up their memory side by side
                for process in self._processes:
                    process.kill()
            shutil.rmtree(self.store.folder, ignore_errors=True)  # which stops a thread that judges
            self._threads.shutdown(cancel_futures=True)
        finally:
            self._scratch.close()
        self.name_a_full_disk(error)

    def name_a_full_disk(self, error: BaseException | None) -> None:
        """Raises EpauditError in its place, if that is what the error is."""
        if isinstance(error, OSError) and error.errno in serving.DISK_FULL:
            raise EpauditError(
                f"there is no room for temporary files in {self.folder.parent}; "
                "free some space, or set TMPDIR to another folder"
            ) from error

    def clear(self, spared: Collection[Process]) -> None:
        """Between two audits: end the other processes, and begin a new store."""
        with self._lock:
            for process in (each for each in self._processes if each not in spared):
                process.kill()
            self._processes = list(spared)
        shutil.rmtree(self.store.folder, ignore_errors=True)
        self.store = Store(Path(tempfile.mkdtemp(dir=self.folder)))

    @property
    def seconds_left(self) -> float:
        return _deadline.get() - time.monotonic()

    def launch(
        self, command: Sequence[str], variables: Mapping[str, str], answers: bool = True
    ) -> Process:
        """Start a process that ends with the workspace."""
        with self._lock:
            if self._closed:
                raise OutOfTime
            log = self.folder / f"{next(self._logs)}.log"
            self._processes.append(Process(command, variables, log, answers))
            return self._processes[-1]

    def launch_module(self, name: str, **variables: str) -> Process:
        """Start one of epaudit's own, which finds the packages that this process does."""
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        return self.launch([sys.executable, "-P", "-m", name], {**os.environ, **variables})

    def start(self, job: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        """Start a job in a thread, whose progress is told as the caller's is."""
        context = contextvars.copy_context()
        return self._threads.submit(lambda: context.run(job, *arguments, **keywords))

    def ask(
        self, process: Process, request: Mapping[str, Any], stage: Stage, timeout: float = 0
    ) -> Any:
        """As `Process.ask`, but a request that the budget cuts short is no hang."""
        timeout, left = timeout or self.timeout, self.seconds_left
        if left <= 0 or self._closed:
            raise OutOfTime
        try:
            return process.ask(request, min(left, timeout), stage)
        except RunFailed as error:
            if self._closed or (error.failure.symptom == "hang" and left < timeout):
                raise OutOfTime from error
            raise

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Requests inside raise OutOfTime once the seconds, or those of an outer budget, end.

        That holds for the jobs that are started inside, and for no other thread.
        """
        token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
        try:
            yield
        finally:
            _deadline.reset(token)

    def timings(self, target: Target) -> Path:
        """The folder of the timing cache that its builds share, so that they pick alike."""
        key = target.environment, tuple(target.backend.variables(target).items())
        with self._lock:
            if key not in self._timings:
                self._timings[key] = Path(tempfile.mkdtemp(dir=self.folder))
            return self._timings[key]

    def save(self, values: Values) -> Path:
        return save_values(self.store, values)
