"""Opens sessions in a worker, and starts the worker again after it dies."""

import itertools
import os
import re
import statistics
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
from msgspec.structs import replace

from epaudit.errors import EpauditError
from epaudit.model.signature import Slot
from epaudit.records import Placement, Runtime
from epaudit.runtime import logs, providers, releases, wire
from epaudit.runtime.bench import Bench
from epaudit.runtime.environments import Environment, is_runtime_package
from epaudit.runtime.placement import placement_of
from epaudit.runtime.process import Failure, Process
from epaudit.runtime.providers import Offer, Variables
from epaudit.runtime.setups import Setup
from epaudit.runtime.transport import Shapes

_WORKER = Path(__file__).with_name("worker.py")
_START_SECONDS = 120  # importing onnxruntime is not what a short --timeout is meant to bound
_TIMED_RUNS, _TIMED_SECONDS = 10, 0.08
_NOT_FOR_OUR_ENVIRONMENTS = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
_KEYS = itertools.count()


class Runner:
    def __init__(self, bench: Bench, environment: Environment, variables: Variables) -> None:
        self.bench, self.environment = bench, environment
        cleared = _NOT_FOR_OUR_ENVIRONMENTS if environment.built else ()
        merged = {**os.environ, **dict.fromkeys(cleared), **variables}
        merged |= {"ORT_DISABLE_TELEMETRY": "1", "PYTHONSAFEPATH": None}
        merged |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(bench.store.folder))
        merged.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads slow the start
        # Page faults are half the cost of loading a large model, and huge pages save most of them.
        merged.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        self._variables = {key: value for key, value in merged.items() if value is not None}
        self._lock = threading.RLock()
        self._hello: dict[str, Any] = {}
        self._process = self._launch()

    @property
    def offer(self) -> Offer:
        if not self._hello:
            self._started()
        hello = self._hello
        installed = [name for name in hello["packages"] if is_runtime_package(name)]
        same = [name for name in installed if hello["packages"][name] == hello["version"]]
        runtime = Runtime(
            python=hello["python"],
            package=same[0] if len(same) == 1 else hello["package"] or "onnxruntime",
            version=hello["version"],
            numpy=hello["numpy"],
            cuda_build=hello["cuda_build"],
            packages=hello["packages"],
        )
        return Offer(runtime, tuple(hello["providers"]), tuple(hello["plugins"]), hello["lacks_ir"])

    @property
    def pid(self) -> int:
        return int(self._hello["pid"])

    def preload(self, setup: Setup) -> None:
        request = {"do": "preload", "libraries": setup.provider.libraries}
        self.bench.ask(self._started(), request, "start")

    def usage(self) -> tuple[Runtime, int | None]:
        """The runtime with the libraries now loaded, and the peak memory in bytes."""
        runtime = self.offer.runtime
        with suppress(Failure, psutil.Error):
            usage = self.bench.ask(self._process, {"do": "usage"}, "run")
            if sys.platform == "win32":
                usage["memory"] = psutil.Process(self.pid).memory_info().peak_wset
            return replace(runtime, libraries=usage["libraries"]), usage["memory"]
        return runtime, None

    def open(
        self,
        model: Path,
        setup: Setup,
        profiles: Sequence[Shapes] = (),
        *,
        lean: bool = False,
        explained: bool = False,
    ) -> "Session":
        """`explained` has the log say which optimisers changed the graph.

        `lean` is for epaudit's own rewrites. Their weights are not prepacked, and their nodes run
        in the given order, or every weight would be rounded and held before the first is used.
        """
        offer, provider = self.offer, setup.provider
        settings = setup.settings(offer, profiles)
        if provider.name not in offer.providers and not settings["plugin"]:
            runtime = offer.runtime
            raise Failure("error", "start", f"it is not in {runtime.package} {runtime.version}")
        placed = provider is not providers.CPU
        recorded = placed and offer.release >= (1, 24)
        with model.open("rb") as file:
            is_ort = file.read(8)[4:] == b"ORTM"
        extras = {
            "custom_ops": self.bench.custom_ops,
            "placement": recorded,
            "in_order": lean,
            "severity": 0 if placed and not recorded else 1 if explained else 2,
            "config": {
                "session.force_spinning_stop": "1",  # an idle worker must not slow the others
                # Unoptimised runs are never timed, and share the processors with the targets.
                "session.intra_op.allow_spinning": str(int(setup.level != "off")),
                "session.load_model_format": "ORT" if is_ort else "ONNX",
                "session.record_ep_graph_assignment_info": str(int(recorded)),
                "session.disable_prepacking": str(int(lean)),
            },
        }
        process, key = self._started(), next(_KEYS)
        process.mark_log()
        self.preload(setup)
        request = {"do": "open", "key": key, "model": model, "settings": settings | extras}
        try:
            reply = self.bench.ask(process, request, "open")
        except Failure as failure:
            # Partitions inside the model need profiles too, and their inputs cannot be known.
            if provider.profiles and profiles and "profile" in failure.message.lower():
                return self.open(model, setup, lean=lean, explained=explained)
            raise
        return Session(self.bench, process, key, setup, settings, reply, listed=recorded)

    def log(self) -> str:
        """Since the last session was opened."""
        return self._process.log()

    def run_script(self, script: Path, timeout: float) -> int | None:
        command = [str(self.environment.python), str(script)]
        return self.bench.launch(command, self._variables).exit_code(timeout)

    def stop(self) -> None:
        self._process.kill()

    def _launch(self) -> Process:
        try:
            return self.bench.launch([str(self.environment.python), str(_WORKER)], self._variables)
        except OSError as error:
            raise self._unusable(f"cannot be started ({error.strerror})") from error

    def _started(self) -> Process:
        with self._lock:
            restarts = bool(self._hello) and not self._process.alive
            if restarts:
                self._process = self._launch()
            if restarts or not self._hello:
                try:
                    self._hello = self._process.ask({"do": "hello"}, _START_SECONDS, "start")
                except Failure as failure:
                    last = failure.log.splitlines()[-1] if failure.log else failure.message
                    raise self._unusable(f"cannot import onnxruntime ({last})") from failure
                if releases.release_of(self._hello["version"]) < releases.OLDEST:
                    raise self._unusable(f"has ONNX Runtime {self._hello['version']}")
            return self._process

    def _unusable(self, problem: str) -> EpauditError:
        return EpauditError(
            f"the environment {self.environment.label or self.environment.python} {problem}; "
            "it needs Python 3.9+ with numpy and ONNX Runtime 1.16+, so install those there, "
            "or give --env onnxruntime"
        )


class Session:
    def __init__(
        self,
        bench: Bench,
        process: Process,
        key: int,
        setup: Setup,
        settings: dict[str, Any],
        reply: dict[str, Any],
        listed: bool,
    ) -> None:
        self._bench, self._process, self._key, self._listed = bench, process, key, listed
        self.setup, self.settings, self._reply = setup, settings, reply
        self.log = process.log()
        self.provider: str = reply["provider"]
        self.build_seconds: float = reply["seconds"]
        self.run_seconds = 0.0  # of the last run
        self.inputs = [_slot(*value) for value in reply["inputs"]]
        self.outputs = [_slot(*value) for value in reply["outputs"]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._process.alive

    def placement(self, total: int | None) -> Placement:
        """`total` is the number of nodes in the model, where it is known."""
        if self.setup.provider is providers.CPU:
            return Placement(share=1.0, nodes={self.provider: total} if total else {})
        if self._listed:
            return placement_of(self._reply["nodes"], self.provider, None)
        return placement_of(logs.placed_nodes(self.log), self.provider, total)

    def run(self, inputs: Sequence[Path]) -> Path:
        """Each input comes from the first of the values files that has it."""
        output = self._bench.store.new_path(".values")
        self.run_seconds = self._ask("run", inputs=inputs, output=output)["seconds"]
        return output

    def repeat(self, inputs: Sequence[Path], first: Path) -> tuple[float, list[Path]]:
        """The median seconds of warm runs, and the outputs of each that was not `first` again."""
        files = [self._bench.store.new_path(".values") for _ in range(_TIMED_RUNS)]
        times = self._ask(
            "repeat", inputs=inputs, first=first, outputs=files, seconds=_TIMED_SECONDS
        )["times"]
        return statistics.median(times), [file for file in files if file.exists()]

    def peaks(self, inputs: Sequence[Path]) -> dict[str, float]:
        return dict(self._ask("peaks", inputs=inputs))

    def close(self) -> None:
        if self.alive:
            with suppress(Failure):
                self._process.ask({"do": "close", "key": self._key}, self._bench.timeout, "run")

    def _ask(self, do: str, **arguments: object) -> Any:
        try:
            return self._bench.ask(self._process, {"do": do, "key": self._key, **arguments}, "run")
        except Failure:
            if self.setup.provider.nvidia:  # after most CUDA errors, every later call fails too
                self._process.kill()
            raise


def _slot(name: str, declared: str, shape: list[int | str | None]) -> Slot:
    """ONNX Runtime gives a scalar and a value of unknown rank the same shape."""
    *wrappers, element = re.findall(r"\w+", declared)
    return Slot(
        name,
        wire.dtype_name(element),
        tuple(shape) if shape else None,
        kind="sequence" if "seq" in wrappers else "map" if "map" in wrappers else "tensor",
        key=wrappers[wrappers.index("map") + 1] if "map" in wrappers else "",
        optional="optional" in wrappers,
    )
