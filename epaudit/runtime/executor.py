"""The one way to run a model: `execute(configuration, workload)`."""

import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import psutil

from epaudit.core.configuration import Configuration, Environment
from epaudit.core.providers import CPU, Installation
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.frozen import replace
from epaudit.records import Cost, Runtime
from epaudit.runtime.gate import Gate
from epaudit.runtime.gpus import Graphics, gpu_memory_freed, read_graphics
from epaudit.runtime.process import Process
from epaudit.runtime.sessions import make_calls, open_session
from epaudit.runtime.workers import Pool, Worker
from epaudit.runtime.workspace import Workspace

Pending = Workload | Callable[[], Workload]  # a function waits for a workload that is being made

_TIMED_RUNS = 10
_TIMED_SECONDS, _UNASKED_SECONDS = 0.08, 0.02  # in all, by whether the latency was asked for
_FEW_PROCESSORS, _MOST_LANES = 4, 4
_WORKER_BYTES = 1 << 30  # a worker's libraries and arena, beside three times its model


class Executor(Workspace):
    """Executes runs from any thread. Workers stay alive between them."""

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.pool = Pool(self)
        self._graphics: Graphics | None = None
        self.processors = Gate()  # held by all that computes, and alone while a target is timed
        self.executed = 0
        self.times_alone = True  # else a target may be timed while the processors are at work
        self.cpu_waits = True  # as `_goes_last` says
        self.environments: dict[str, Environment] = {}  # those of applications, by their labels
        self._evaluator: Process | None = None
        self._memory, self._gpu = Gate(), Gate()
        self._for_nvml, self._for_evaluator = threading.Lock(), threading.Lock()
        self._free_bytes = psutil.virtual_memory().available
        self.cores = _cores()

    def graphics(self) -> Graphics:
        """The machine's GPUs, which are read once."""
        with self._for_nvml:
            self._graphics = self._graphics or read_graphics()
            return self._graphics

    def evaluator(self) -> Process:
        """What runs onnx.reference. Ask early, so that it loads while other work goes on."""
        with self._for_evaluator:
            if not (self._evaluator and self._evaluator.alive):
                self._evaluator = self.launch_module("epaudit.runtime.evaluator")
            return self._evaluator

    def installed(self, configuration: Configuration) -> Installation:
        """What the configuration's environment has."""
        with self.pool.lease(configuration) as worker:
            return worker.installed

    def libraries(self, configuration: Configuration) -> Runtime:
        """The runtime, with the versions of the libraries that the provider will load."""
        with self.pool.lease(configuration) as worker:
            with suppress(RunFailed):  # the run will then say what is wrong
                worker.ask("preload", "start", libraries=configuration.traits.libraries)
            return worker.usage()[0]

    def capability(self, configuration: Configuration) -> int | None:
        """That of the configuration's GPU, as 86 for 8.6."""
        return self.graphics().capability(configuration.own_options.get("device_id", "0"))

    def abreast(self, size: int) -> int:
        """How many calls of a model of this size may be worked on at once, each in its lane."""
        room = self._free_bytes // (3 * size + _WORKER_BYTES) // 3  # targets need theirs too
        return max(1, min(room, self.cores // _FEW_PROCESSORS, _MOST_LANES))

    def release(self, reference: Configuration) -> None:
        """Free the memory of the session that a reference keeps open."""
        with self.pool.lease(reference) as worker:
            worker.close_session(wholly=True)

    def execute(
        self, configuration: Configuration, workload: Pending, *, measure: bool = False
    ) -> Run:
        """Make the calls on a new session; a reference uses its last one again where it can.

        What a provider does wrong is the run's `failure`. With `measure`, the run waits for
        memory, and ends by repeating its first call while nothing else runs, for its `cost`.
        """
        self.executed += not configuration.is_reference
        if not measure:
            return self._run(configuration, workload, False)
        beside_reference = self._free_bytes // (3 * configuration.size + _WORKER_BYTES) - 1
        width = max(1, min(beside_reference, max(3, self.cores), 8))
        # TensorRT picks its kernels by timing them.
        if configuration.traits.profiles or self._goes_last(configuration) or beside_reference < 1:
            workload, width = _ready(workload), 1
        with self._memory.among(width):
            run = self._run(configuration, workload, True)
        if run.failure and run.failure.out_of_memory and width > 1:
            with self._memory.among(1):
                return self._run(configuration, workload, True)
        return run

    def seconds(self, configuration: Configuration, call: Call) -> float:
        """Of one call, on a session that stays open in its lane. Raises RunFailed."""
        with self.pool.lease(configuration) as worker, self.processors.among(1):
            opened = open_session(
                worker, configuration, (call,) * bool(configuration.traits.profiles)
            )
            run, seconds = make_calls(worker, replace(opened, workload=Workload((call,))))
        run.succeeded().outputs[0].unlink()
        return seconds

    def begin_anew(self) -> None:
        """Leave nothing of one audit but its idle workers, which saves the next their start."""
        self.clear([*self.pool.worth_keeping(), *filter(None, [self._evaluator])])

    def _goes_last(self, configuration: Configuration) -> bool:
        """On few processors, a CPU target does best to wait for a worker that is finished."""
        is_plain = configuration.traits is CPU and not configuration.session
        is_tight = self.cores <= _FEW_PROCESSORS and not self.times_alone
        return is_plain and is_tight and self.cpu_waits

    def _run(self, configuration: Configuration, pending: Pending, measure: bool) -> Run:
        borrows = (
            measure and self._goes_last(configuration) and not self.pool.has_idle(configuration)
        )
        whose = replace(configuration, is_reference=True) if borrows else configuration
        with self.pool.lease(whose, unmeasured=measure) as worker:
            if measure:
                worker.close_session(wholly=True)
            profiled = _ready(pending).samples if configuration.traits.profiles else ()
            with self._at_work(configuration):
                run = open_session(worker, configuration, profiled)
            workload = _ready(pending)  # only now, so that the session was built meanwhile
            with self._at_work(configuration):
                run, _ = make_calls(worker, replace(run, workload=workload))
            if measure:
                run = self._measured(worker, run)
            elif configuration.traits is not CPU:  # which loads no library that is listed
                run = replace(run, runtime=worker.usage()[0])
            if run.failure and run.failure.stage == "run" and configuration.traits.nvidia:
                worker.process.kill()  # after most CUDA errors, every later call fails too
            elif not configuration.is_reference:
                worker.close_session()
            return run

    @contextmanager
    def _at_work(self, configuration: Configuration) -> Iterator[None]:
        gpu = self._gpu.among() if configuration.traits.nvidia else nullcontext()
        with gpu, self.processors.among():
            yield

    def _measured(self, worker: Worker, run: Run) -> Run:
        worker.measured = not worker.hello["resets_peak"]
        times: list[float] = []
        on_gpu = run.configuration.traits.nvidia
        # With processors to spare, a GPU's latency only needs the GPU to itself.
        is_apart = on_gpu and self.abreast(0) > 1 and not self.times_alone
        gate = self._gpu if is_apart else self.processors
        with gate.among(1 if self.times_alone or on_gpu else math.inf):
            shared, started = gate.inside > 1, time.monotonic()
            while not run.failure and len(times) < _TIMED_RUNS:
                calls, timed = run.workload.calls, run.workload.timed
                again = replace(run.workload, calls=(*calls, *timed))
                run, seconds = make_calls(worker, replace(run, workload=again))
                # Bound buffers are made anew for another shape, and a CUDA graph is captured.
                if run.configuration.binding and calls[-len(timed) :] != timed:
                    continue
                times.append(seconds)
                if self._is_timed_enough(times, time.monotonic() - started):
                    break
            runtime, host_memory = worker.usage()
            if run.failure or not run.cost:
                return replace(run, runtime=runtime, cost=None)
            shared |= gate.inside > 1
            freed = gpu_memory_freed(worker.hello["pid"], worker.close_session) if on_gpu else None
        cost = Cost(
            build_seconds=run.cost.build_seconds,
            latency_ms=1000 * statistics.median(times),
            host_memory=host_memory,
            gpu_memory=freed,
            shared=shared,
        )
        return replace(run, runtime=runtime, cost=cost)

    def _is_timed_enough(self, times: list[float], elapsed: float) -> bool:
        """Large outputs can take far longer to store and compare than to compute."""
        if self.times_alone:
            return sum(times) + times[-1] > _TIMED_SECONDS
        return sum(times) + times[-1] > _UNASKED_SECONDS or elapsed > 2 * _TIMED_SECONDS


def _cores() -> int:
    """A cluster's scheduler may give a job only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _ready(workload: Pending) -> Workload:
    return workload if isinstance(workload, Workload) else workload()
