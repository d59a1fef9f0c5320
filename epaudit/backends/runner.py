"""The one way to run a model: `runner.run(target, workload)`."""

import math
import os
import statistics
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import psutil

from epaudit.backends.gpus import gpu_memory_freed, read_graphics
from epaudit.backends.networks import file_of, types_of
from epaudit.backends.process import Process
from epaudit.backends.run import Call, Run, RunFailed, Workload
from epaudit.backends.target import Environment, Network, Target
from epaudit.backends.workers import Pool, Worker
from epaudit.backends.workspace import Workspace
from epaudit.base import progress, replace
from epaudit.base.threads import Gate, outcome
from epaudit.records import Cost, Runtime

_WORKER_BYTES = 1 << 30  # a worker's libraries and arena, beside three times its model
_CORES_OF_A_TARGET, _MOST_TARGETS = 2, 8
_CORES_OF_A_LANE, _MOST_LANES = 4, 4


class Runner(Workspace):
    """Any thread may use it. Workers stay alive between runs.

    What a runtime does wrong is a run's `failure`. The cores and the free memory only decide how
    much goes on at once, and never what is run.
    """

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.pool = Pool(self)
        self.builds = Counter[str]()  # the sessions that were opened, by their targets' labels
        self.environments: dict[str, Environment] = {}  # those of applications, by their labels
        self.processors = Gate()  # held by all that computes, and alone while a target is timed
        self.graphics = cache(read_graphics)
        self._memory, self._gpu, self._starting = Gate(), Gate(), threading.Lock()
        self._ahead: dict[str, Future[Worker]] = {}
        self._evaluator: Process | None = None
        self._free_bytes = psutil.virtual_memory().available

    def run(self, target: Target, workload: Workload) -> Run:
        """Make the calls on a new session; a reference uses its last one again where it can."""
        return self._run(target, workload)

    def measure(self, target: Target, workload: Workload, repeats: int, alone: bool) -> Run:
        """As `run`, with its first call made so many times more, which gives its `cost`.

        A GPU is left to it for those, and `alone` leaves it the whole machine.
        """
        with self._memory.among():
            run = self._run(target, workload, repeats, alone)
        if run.failure and run.failure.out_of_memory and self.abreast(target.network) > 1:
            with self._memory.among(1):
                return self._run(target, workload, repeats, alone)
        return run

    def answer(self, network: Network, calls: Iterable[Call]) -> Run:
        """The reference's run. Raises RunFailed."""
        return self.run(network.reference, Workload(tuple(calls))).succeeded()

    def values(self, target: Target, call: Call) -> Path:
        """The outputs of one call. Raises RunFailed."""
        return self.run(target, Workload((call,))).succeeded().outputs[0]

    def dtypes(self, network: Network) -> Mapping[str, str]:
        """The element type of each of its tensors. Raises RunFailed."""
        return types_of(self, network).dtypes

    def build_ahead(self, target: Target) -> None:
        """Begin on the session that `measure` will need, while the reference is still at work."""

        def built() -> Worker:
            worker = self.pool.take(target, unmeasured=True)
            will_cache = target.caching != "none" and not target.backend.cache_problem(self, target)
            if not (will_cache or target.converts):
                self._open(worker, target, file_of(self, target), (), measured=True)
            return worker

        if target.traits.tunes:  # it cannot build before the shapes are known, but it can start
            self.start(target.backend.ready, self, target)
        else:
            self._ahead.setdefault(target.label, self.start(built))

    def runtime(self, target: Target) -> Runtime:
        return target.backend.runtime(self.pool.hello(target))

    def capability(self, target: Target) -> int | None:
        """That of the target's GPU, as 86 for 8.6."""
        return self.graphics().capability(_device_of(target), target.environment.variables)

    def evaluator(self) -> Process:
        """What runs onnx.reference. It loads while other work goes on, if it is asked for early."""
        with self._starting:
            if not (self._evaluator and self._evaluator.alive):
                self._evaluator = self.launch_module("epaudit.backends.spec.evaluator")
            return self._evaluator

    def abreast(self, network: Network) -> int:
        """How many targets of this model may run at once, beside the reference."""
        room = self._free_bytes // (3 * network.source.size + _WORKER_BYTES) - 1
        cores = max(_cores() // _CORES_OF_A_TARGET, 1 if network.is_heavy else 3)
        return max(1, min(room, cores, _MOST_TARGETS))

    def lanes(self, size: int) -> int:
        """How many of the reference's workers may work on such a model at once."""
        room = self._free_bytes // (3 * size + _WORKER_BYTES) // 3  # targets need theirs too
        return max(1, min(room, _cores() // _CORES_OF_A_LANE, _MOST_LANES))

    def release(self, reference: Target) -> None:
        """Free the memory of the session that a reference keeps open."""
        with self.pool.lease(reference) as worker:
            worker.close_session()

    def begin_anew(self, timeout: float) -> None:
        """Leave nothing of one audit but its idle workers, which saves the next their start."""
        wait(self._ahead.values())
        self.clear([*self.pool.worth_keeping(), *filter(None, [self._evaluator])])
        self.timeout, self._ahead, self.builds = timeout, {}, Counter()

    def _run(
        self, target: Target, workload: Workload, repeats: int = 0, alone: bool = False
    ) -> Run:
        try:
            file = file_of(self, target)
        except RunFailed as error:
            return Run(target, workload, failure=replace(error.failure, stage="start"))
        ahead = self._ahead.pop(target.label, None) if repeats else None
        # One that tunes is too slow to start for a figure of memory to be worth a new worker.
        is_new = bool(repeats) and not target.traits.tunes
        with self.pool.lease(target, is_new, outcome(ahead) if ahead else None) as worker:
            profiled = workload.samples if target.traits.tunes else ()
            run = self._open(worker, target, file, profiled, bool(repeats))
            # Without a profile, it builds in the calls.
            with self._at_work(target), _building(target, "running, or building for a new shape"):
                run = worker.made(replace(run, workload=workload))
            if repeats:
                run = self._timed(worker, run, repeats, alone)
            elif not target.traits.is_cpu:  # which loads no library that is listed
                run = replace(run, runtime=worker.usage()[0])
            if run.failure and run.failure.stage == "run" and target.traits.gpu == "nvidia":
                worker.process.kill()  # after most CUDA errors, every later call fails too
            elif not target.is_reference or (run.failure and run.failure.stage != "run"):
                worker.close_session()
            return run

    def _open(
        self, worker: Worker, target: Target, file: Path, calls: Sequence[Call], measured: bool
    ) -> Run:
        """A run of no calls yet."""
        held = worker.opened and replace(worker.opened.target, required=target.required)
        if not (worker.opened and (held, worker.profiled) == (target, calls)):
            worker.close_session(resets_peak=measured)
            worker.process.mark_log()
            with self._at_work(target, 1 if target.traits.tunes else math.inf), _building(target):
                run = target.backend.open(worker, target, file, calls)
            worker.opened, worker.profiled = run, calls
            self.builds[target.label] += not target.is_reference
        return worker.opened

    @contextmanager
    def _at_work(self, target: Target, on_the_gpu: float = math.inf) -> Iterator[None]:
        gpu = self._gpu.among(on_the_gpu) if target.traits.gpu == "nvidia" else nullcontext()
        with gpu, self.processors.among():
            yield

    def _timed(self, worker: Worker, run: Run, repeats: int, alone: bool) -> Run:
        on_gpu, calls = run.target.traits.gpu == "nvidia", run.workload.calls
        gate = self._gpu if on_gpu and not alone else self.processors
        with gate.among(1 if alone or on_gpu else math.inf):
            shared, times = gate.inside > 1, []
            for _ in range(repeats):
                calls += run.workload.timed
                run = worker.made(replace(run, workload=replace(run.workload, calls=calls)))
                times.append(run.seconds)
            runtime, host_memory = worker.usage()
            host_memory = None if worker.is_spent else host_memory
            worker.is_spent = not worker.hello.get("resets_peak")
            if run.failure or not run.cost:
                return replace(run, runtime=runtime, cost=None)
            shared |= gate.inside > 1
            freed = self._freed(worker, run.target) if on_gpu else None
        cost = Cost(
            build_seconds=run.cost.build_seconds,
            latency_ms=1000 * statistics.median(times),
            host_memory=host_memory,
            gpu_memory=freed,
            shared=shared,
        )
        return replace(run, runtime=runtime, cost=cost)

    def _freed(self, worker: Worker, target: Target) -> int | None:
        own = (gpu for gpu in self.graphics().gpus if str(gpu.cuda_device) == _device_of(target))
        index = next((gpu.index for gpu in own), None)
        return gpu_memory_freed(worker.hello["pid"], index, worker.close_session)


def _device_of(target: Target) -> str:
    """By CUDA's numbers."""
    return next(
        (v for k, v in target.options.items() if k.endswith((".device_id", ".device"))), "0"
    )


def _building(target: Target, step: str = "building an engine") -> AbstractContextManager[None]:
    return progress.timed(step) if target.traits.tunes else nullcontext()


def _cores() -> int:
    """A cluster's scheduler may give a job only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
