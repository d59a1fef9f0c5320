"""Worker processes, and the pool that keeps them alive between runs."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from epaudit.core import releases
from epaudit.core.configuration import Configuration
from epaudit.core.providers import Installation
from epaudit.core.run import Run, RunFailed, Stage
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.records import Runtime
from epaudit.runtime import launching
from epaudit.runtime.environments import is_runtime_package
from epaudit.runtime.process import Process
from epaudit.runtime.workspace import Workspace

_START_SECONDS = 120  # importing onnxruntime is not what a short --timeout is meant to bound
_KEPT_WORKERS = 4


def launch_script(
    workspace: Workspace, configuration: Configuration, script: Path, answers: bool = True
) -> Process:
    """Start a script with the configuration's interpreter and variables."""
    return workspace.launch(*launching.invocation(configuration, script, workspace.folder), answers)


class Worker:
    """A process with one configuration's interpreter and variables, and at most one session."""

    def __init__(self, workspace: Workspace, configuration: Configuration) -> None:
        self.workspace, self._configuration, self.lane = (
            workspace,
            configuration,
            configuration.lane,
        )
        self.opened: Run | None = None  # the session that it holds, as a run of no calls
        self.measured = False  # its peak memory is an earlier session's, and cannot be reset
        self._libraries: dict[str, str] = {}  # as last seen, since a crash leaves none to ask
        self._start()

    @cached_property
    def installed(self) -> Installation:
        """What its environment has."""
        hello = self.hello
        names = [name for name, v in hello["packages"].items() if is_runtime_package(name, v)]
        same = [name for name in names if hello["packages"][name] == hello["version"]]
        runtime = Runtime(
            python=hello["python"],
            package=same[0] if len(same) == 1 else hello["package"] or "onnxruntime",
            version=hello["version"],
            numpy=hello["numpy"],
            cuda_build=hello["cuda_build"],
            packages=hello["packages"],
        )
        offered = tuple(hello["providers"]), tuple(hello["plugins"])
        return Installation(runtime, *offered, Path(hello["folder"]), hello["lacks_ir"])

    def ask(self, do: str, stage: Stage, **arguments: object) -> Any:
        """Make one request of `worker/main.py`. Raises RunFailed."""
        return self.workspace.ask(self.process, {"do": do, **arguments}, stage)

    def usage(self) -> tuple[Runtime, int | None]:
        """The runtime with the libraries now loaded, and the peak memory in bytes."""
        memory = None
        with suppress(RunFailed, psutil.Error):
            usage = self.ask("usage", "run")
            if sys.platform == "win32":
                usage["memory"] = psutil.Process(self.hello["pid"]).memory_info().peak_wset
            self._libraries, memory = usage["libraries"], usage["memory"]
        return replace(self.installed.runtime, libraries=self._libraries), memory

    def close_session(self, wholly: bool = False) -> None:
        """Even after the budget has ended. `wholly` also gives back what earlier ones left."""
        if (self.opened or wholly) and self.process.alive:
            with suppress(RunFailed):
                self.process.ask({"do": "close", "wholly": wholly}, self.workspace.timeout, "run")
        self.opened = None

    def _start(self) -> None:
        try:
            self.process = launch_script(self.workspace, self._configuration, launching.WORKER)
        except OSError as error:
            raise self._unusable(f"cannot be started ({error.strerror})") from error
        try:
            self.hello: dict[str, Any] = self.process.ask({"do": "hello"}, _START_SECONDS, "start")
        except RunFailed as error:
            last = (error.failure.log or error.failure.message).splitlines()[-1]
            raise self._unusable(f"cannot import onnxruntime ({last})") from error
        if releases.release_of(self.hello["version"]) < releases.OLDEST:
            raise self._unusable(f"has ONNX Runtime {self.hello['version']}")

    def _unusable(self, problem: str) -> EpauditError:
        environment = self._configuration.environment
        return EpauditError(
            f"the environment {environment.label or environment.python} {problem}; "
            "it needs Python 3.9+ with numpy and ONNX Runtime 1.16+, so install those there, "
            "or give --env onnxruntime"
        )


class Pool:
    """Keeps one idle worker for each environment and set of variables, and one for a reference."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._idle: dict[object, Worker] = {}
        self._turns: dict[object, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    @contextmanager
    def lease(self, configuration: Configuration, unmeasured: bool = False) -> Iterator[Worker]:
        """A worker that nothing else uses meanwhile. A reference waits for its only one."""
        key = _key(configuration)
        with self._lock:
            turn = self._turns[key] if configuration.is_reference else nullcontext()
        with turn:
            worker = self._idle.pop(key, None)
            if worker is None or not worker.process.alive or (unmeasured and worker.measured):
                if worker:
                    worker.process.kill()
                worker = Worker(self._workspace, configuration)
            try:
                yield worker
            finally:
                if worker.process.alive and self._idle.setdefault(key, worker) is not worker:
                    worker.process.kill()

    def has_idle(self, configuration: Configuration) -> bool:
        """Whether a lease would start no process."""
        return _key(configuration) in self._idle

    def worth_keeping(self) -> list[Process]:
        """For the next audit: those that most audits need, with their sessions closed."""
        self._idle = {key: w for key, w in self._idle.items() if not w.lane and w.process.alive}
        self._idle = dict(list(self._idle.items())[-_KEPT_WORKERS:])
        for worker in self._idle.values():
            worker.close_session(wholly=True)
        return [worker.process for worker in self._idle.values()]

    def retire(self, configuration: Configuration) -> None:
        """End its idle worker, so that the next run has a new process."""
        if worker := self._idle.pop(_key(configuration), None):
            worker.process.kill()


def _key(configuration: Configuration) -> object:
    variables = tuple(configuration.variables.items())
    return configuration.environment, variables, configuration.is_reference, configuration.lane
