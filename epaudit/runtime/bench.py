"""Owns the temporary folder, the processes and the threads of one audit, and ends them all."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from epaudit.errors import EpauditError
from epaudit.model.values import Values
from epaudit.model.weights import Store
from epaudit.runtime import serving, wire
from epaudit.runtime.environments import Progress
from epaudit.runtime.process import Failure, Process, Stage

P = ParamSpec("P")
T = TypeVar("T")


class OutOfTime(Exception):
    """The budget given to `Bench.within` has ended."""


class Bench:
    def __init__(
        self, timeout: float, say: Progress | None = None, custom_ops: Sequence[Path] = ()
    ) -> None:
        self.timeout, self.custom_ops = timeout, list(custom_ops)
        self.say: Progress = say or (lambda message: None)
        self.store = Store(Path(tempfile.mkdtemp(prefix="epaudit-")).absolute())
        self.at_end = ExitStack()  # for what lies outside the temporary folder
        self._threads = ThreadPoolExecutor(32)
        self._processes: list[Process] = []
        self._lock = threading.Lock()
        self._closed = False
        self._deadline = float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            with self._lock:
                self._closed = True
                for process in self._processes:
                    process.kill()
            self._threads.shutdown(cancel_futures=True)
        finally:
            self.at_end.close()
            shutil.rmtree(self.store.folder, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in serving.DISK_FULL:
            raise EpauditError(
                f"there is no room for temporary files in {self.store.folder.parent}; "
                "free some space, or set TMPDIR to another folder"
            ) from error

    def launch(self, command: Sequence[str], variables: Mapping[str, str]) -> Process:
        with self._lock:
            if self._closed:
                raise OutOfTime
            self._processes.append(Process(command, variables, self.store.new_path(".log")))
            return self._processes[-1]

    def start(self, job: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        return self._threads.submit(job, *arguments, **keywords)

    def ask(
        self, process: Process, request: Mapping[str, Any], stage: Stage, timeout: float = 0
    ) -> Any:
        timeout = timeout or self.timeout
        left = self._deadline - time.monotonic()
        if left <= 0 or self._closed:
            raise OutOfTime
        try:
            return process.ask(request, min(left, timeout), stage)
        except Failure as failure:
            if self._closed or (failure.symptom == "hang" and left < timeout):
                raise OutOfTime from failure
            raise

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = float("inf")

    def save(self, values: Values) -> Path:
        path = self.store.new_path(".values")
        wire.write(path, values)
        return path
