"""Worker processes, and the pool that keeps them alive between runs."""

import filecmp
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import asdict

from epaudit.backends.process import Process
from epaudit.backends.run import Call, Run, RunFailed, Stage
from epaudit.backends.target import Target
from epaudit.backends.worker.capture.imports import VARIABLE
from epaudit.backends.workspace import Workspace
from epaudit.base import EpauditError, progress, replace
from epaudit.records import Runtime

_START_SECONDS = 120  # importing a runtime is not what a short --timeout is meant to bound
_KEPT_WORKERS = 4
_NOT_FOR_OUR_ENVIRONMENTS = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")


def launch_script(workspace: Workspace, target: Target, script: Path, answers: bool) -> Process:
    """Start a script with the target's interpreter and variables."""
    environment = target.environment
    cleared = _NOT_FOR_OUR_ENVIRONMENTS if environment.built else ()
    merged = {**os.environ, **dict.fromkeys(cleared), **dict(environment.variables)}
    merged |= target.backend.variables(target)
    merged |= {"ORT_DISABLE_TELEMETRY": "1", "PYTHONSAFEPATH": None}
    merged[VARIABLE] = ""  # epaudit may itself run inside a capture
    merged |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(workspace.folder))
    merged.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads slow the start
    variables = {key: value for key, value in merged.items() if value is not None}
    return workspace.launch([str(environment.python), str(script)], variables, answers)


class Worker:
    """A process with one target's interpreter and variables, and at most one session."""

    def __init__(self, workspace: Workspace, target: Target) -> None:
        self.workspace, self.lane, environment = workspace, target.lane, target.environment
        self.opened: Run | None = None  # the session that it holds, as a run of no calls
        self.profiled: Sequence[Call] = ()  # the calls that this was built for
        self.is_spent = False  # its peak memory is an earlier session's, and cannot be reset
        try:
            self.process = target.backend.launch(workspace, target)
            self.hello: dict[str, Any] = self.process.ask({"do": "hello"}, _START_SECONDS, "start")
            self.runtime = target.backend.runtime(self.hello)
        except (OSError, RunFailed, ValueError) as error:
            log = error.failure.log if isinstance(error, RunFailed) else ""
            why = (log or str(getattr(error, "strerror", error))).splitlines()[-1]
            raise EpauditError(
                f"the environment {environment.label or environment.python} cannot be used "
                f"({why}); it needs Python 3.9+ with numpy and {target.backend.needs}"
            ) from error

    def ask(self, do: str, stage: Stage, **arguments: object) -> Any:
        """Make one request. Raises RunFailed."""
        return self.workspace.ask(self.process, {"do": do, **arguments}, stage)

    def made(self, run: Run) -> Run:
        """With the calls made that it had not made yet."""
        workload, outputs, earlier = run.workload, list(run.outputs), run.by_sample
        counted, total = not outputs and len(workload.samples) > 1, len(workload.calls)
        while not run.failure and (done := len(outputs)) < total:
            calls = workload.calls[done : done + workload.concurrency]
            files = [self.workspace.store.new_path(".values") for _ in calls]
            inputs, link = [call.inputs for call in calls], calls[0].link
            try:
                how = {"link": asdict(link)} if link else {"peaks": workload.peaks}
                seconds = self.ask("call", "run", inputs=inputs, outputs=files, **how)
            except RunFailed as error:
                return replace(run, outputs=tuple(outputs), failure=error.failure)
            for call, file in zip(calls, files, strict=True):
                first = earlier.setdefault(call.sample, file)
                if same := first != file and filecmp.cmp(first, file, shallow=False):
                    file.unlink()
                outputs.append(first if same else file)
            if counted:
                progress.count(f"call {len(outputs)} of {total}", len(outputs), total)
            run = replace(run, seconds=max(seconds))
        return replace(run, outputs=tuple(outputs))

    def usage(self) -> tuple[Runtime, int | None]:
        """The runtime with the libraries as last seen loaded, and the peak memory in bytes."""
        memory = None
        with suppress(RunFailed, psutil.Error):
            usage = self.ask("usage", "run")
            if sys.platform == "win32":
                usage["memory"] = psutil.Process(self.hello["pid"]).memory_info().peak_wset
            self.runtime = replace(self.runtime, libraries=usage["libraries"])
            memory = usage["memory"]
        return self.runtime, memory

    def close_session(self, resets_peak: bool = False) -> None:
        """Even after the budget has ended."""
        if (self.opened or resets_peak) and self.process.alive:
            with suppress(RunFailed):
                self.process.ask({"do": "close"}, self.workspace.timeout, "run")
        self.opened = None


class Pool:
    """Keeps one idle worker for each environment and set of variables, and one for each lane."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._idle: dict[object, Worker] = {}
        self._hellos: dict[object, Mapping[str, Any]] = {}
        self._turns: dict[object, threading.Lock] = {}

    def take(self, target: Target, unmeasured: bool = False) -> Worker:
        """An idle worker, or a new one."""
        worker = self._idle.pop(_key(target), None)
        if worker and worker.process.alive and not (unmeasured and worker.is_spent):
            return worker
        if worker:
            worker.process.kill()
        worker = Worker(self._workspace, target)
        self._hellos[target.backend, target.environment] = worker.hello
        return worker

    @contextmanager
    def lease(
        self, target: Target, unmeasured: bool = False, taken: Worker | None = None
    ) -> Iterator[Worker]:
        """A worker that nothing else uses meanwhile.

        A reference waits for its only one. So does a target that tunes, which is slow to start.
        """
        key, waits = _key(target), target.is_reference or target.traits.tunes
        with self._turns.setdefault(key, threading.Lock()) if waits else nullcontext():
            worker = taken or self.take(target, unmeasured)
            try:
                yield worker
            finally:
                if worker.process.alive and self._idle.setdefault(key, worker) is not worker:
                    worker.process.kill()

    def hello(self, target: Target) -> Mapping[str, Any]:
        """What a worker in the target's environment has said of itself."""
        if (key := (target.backend, target.environment)) not in self._hellos:
            with self.lease(target) as worker:
                return worker.hello
        return self._hellos[key]

    def worth_keeping(self) -> list[Process]:
        """For the next audit: those that most audits need, with their sessions closed."""
        self._idle = {key: w for key, w in self._idle.items() if not w.lane and w.process.alive}
        self._idle = dict(list(self._idle.items())[-_KEPT_WORKERS:])
        for worker in self._idle.values():
            worker.close_session()
        return [worker.process for worker in self._idle.values()]

    def retire(self, target: Target) -> None:
        """End its idle worker, so that the next run has a new process."""
        if worker := self._idle.pop(_key(target), None):
            worker.process.kill()


def _key(target: Target) -> object:
    variables = tuple(target.backend.variables(target).items())
    return target.backend, target.environment, variables, target.is_reference, target.lane
