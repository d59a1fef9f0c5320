"""Ray's driver, as a child process: it logs freely, and ends its process if the head is lost."""

import logging
import pickle
import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from msgspec import Struct
from ray import cloudpickle

from epaudit.backends.worker import serving
from epaudit.base import replace
from epaudit.workflows.cluster import remote as remote

_ID = "ray.io/node-id"
# Ray sets these by itself. They say where a machine is, and nothing of what it is.
_PLACES = (_ID, "ray.io/availability-zone", "ray.io/availability-region", "ray.io/market-type")
_CHUNK = 32 << 20
_SURVEY_SECONDS = 60
_NONE_LEFT = "its machine was lost, and no other of its kind is left"
_NO_INSTALLER = (
    "its machine lacks packages, and Ray needs virtualenv to add them; install that there"
)


class Kind(Struct, frozen=True):
    """Machines that are alike in their GPUs, their driver and their labels."""

    name: str
    key: str  # without the driver, which an upgrade may change
    nodes: tuple[str, ...]
    options: dict[str, Any]  # of a task that runs on one of them


class Driver:
    """Each method is a request."""

    def __init__(self) -> None:
        self._kinds: list[Kind] = []
        self._pending: dict[Any, tuple[int, int]] = {}  # each task's job and kind
        self._chunks: dict[Path, list[Any]] = {}

    def connect(self, address: str) -> None:
        """Every task gets this very epaudit."""
        package = str(Path(__file__).parents[2])
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        ray.init(address, runtime_env={"py_modules": [package]}, **quiet)  # type: ignore[arg-type]

    def survey(self, extras: list[str]) -> list[tuple[str, str]]:
        """The name and the key of each kind. A head that takes no tasks is none."""
        # A machine may lack what epaudit imports.
        cloudpickle.register_pickle_by_value(remote)  # type: ignore[no-untyped-call]
        nodes = [n for n in _alive() if n["Resources"].get("CPU") or n["Resources"].get("GPU")]
        asking, needs = ray.remote(remote.describe), metadata.requires("epaudit") or []
        replies = [
            asking.options(num_cpus=0, label_selector={_ID: node["NodeID"]}).remote(needs, extras)
            for node in nodes
        ]
        ready, _ = (
            ray.wait(replies, num_returns=len(replies), timeout=_SURVEY_SECONDS)
            if nodes
            else ([], [])
        )
        groups = defaultdict(list)
        for node, reply in zip(nodes, replies, strict=True):
            gpu, driver, lacks = ray.get(reply) if reply in ready else ("no answer", "", [])
            labels = [f"{k}={v}" for k, v in sorted(node["Labels"].items()) if k not in _PLACES]
            labels = [each for each in labels if not (gpu and "accelerator-type=" in each)]
            gpu = gpu or ("a GPU" if node["Resources"].get("GPU") else "no GPU")
            groups[gpu, driver, *labels].append((node, lacks))
        self._kinds = [_kind(facts, members) for facts, members in sorted(groups.items())]
        return [(kind.name, kind.key) for kind in self._kinds]

    def submit(self, number: int, parcel: str) -> None:
        """One task for each kind. Ray sends a file to a machine once, however many read it."""
        packed = pickle.loads(Path(parcel).read_bytes())
        files = {name: self._put(path) for name, path in packed.files.items()}
        task = ray.remote(max_calls=0)(remote.audit)  # on a GPU too, its worker serves the next
        for position, kind in enumerate(self._kinds):
            job = pickle.dumps(replace(packed.job, machine=kind.key))
            self._pending[task.options(**kind.options).remote(job, files)] = number, position

    def collect(self, seconds: float, folder: str) -> list[dict[str, Any]]:
        """What has ended by then. A baseline is written to the folder."""
        ready, _ = ray.wait(list(self._pending), timeout=seconds)
        alive, ended = set() if ready else {node["NodeID"] for node in _alive()}, []
        for task, (number, kind) in list(self._pending.items()):
            if task in ready:
                result = _result(task, Path(folder, f"{number}-{kind}.epaudit"))
            elif not ready and alive.isdisjoint(self._kinds[kind].nodes):
                ray.cancel(task)
                result = {"lost": _NONE_LEFT}
            else:
                continue
            del self._pending[task]
            ended.append({"job": number, "kind": kind, **result})
        return ended

    def cancel(self) -> None:
        """A task that is running is interrupted, and cleans up."""
        for task in self._pending:
            ray.cancel(task)
        if self._pending:
            ray.wait(list(self._pending), num_returns=len(self._pending), timeout=3)
        ray.shutdown()

    def _put(self, path: Path) -> list[Any]:
        if path not in self._chunks:
            with path.open("rb") as file:
                self._chunks[path] = list(map(ray.put, iter(lambda: file.read(_CHUNK), b"")))
        return self._chunks[path]


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _kind(facts: tuple[str, ...], members: list[tuple[dict[str, Any], list[str]]]) -> Kind:
    """A task has a GPU to itself or, where there is none, the machine: its latencies then hold."""
    (gpu, driver, *labels), ids = facts, tuple(node["NodeID"] for node, _ in members)
    cpus, gpus = (min(n["Resources"].get(name, 0) for n, _ in members) for name in ("CPU", "GPU"))
    options: dict[str, Any] = {"label_selector": {_ID: f"in({','.join(ids)})"}}
    options |= {"num_gpus": 1, "num_cpus": min(cpus, 1)} if gpus else {"num_cpus": cpus}
    if lacks := sorted({requirement for _, some in members for requirement in some}):
        options["runtime_env"] = {"pip": lacks}
    name = ", ".join([gpu, *[f"driver {driver}"] * bool(driver), *labels])
    return Kind(name, re.sub(r"[^\w.=-]+", "-", " ".join([gpu, *labels])), ids, options)


def _result(task: Any, baseline: Path) -> dict[str, str]:
    try:
        result, recorded = ray.get(task)
    except ray.exceptions.TaskUnschedulableError:
        return {"lost": _NONE_LEFT}
    except ray.exceptions.RayError as error:  # after its own retries
        lines = str(getattr(error, "cause", None) or error).strip().splitlines()
        if "virtualenv" in str(error):
            return {"lost": _NO_INSTALLER}
        return {"lost": f"Ray could not run it ({type(error).__name__}: {' '.join(lines[-3:])})"}
    if recorded:
        baseline.write_bytes(recorded)
    return {**result, "baseline": str(baseline) * bool(recorded)}


if __name__ == "__main__":
    serving.serve(Driver())
