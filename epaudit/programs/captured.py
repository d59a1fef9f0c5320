"""Reads the folder that `worker/capture` has written."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from epaudit.backends.ort.providers import known_provider
from epaudit.backends.worker.capture.log import COUNTS
from epaudit.base import replace

Place = tuple[str, int, int]  # a device, an address and a number of bytes
T = TypeVar("T")

# Settings as the C API numbers them, and as the Python API names them. Defaults are left out.
_NAMED: dict[str, dict[str, str | None]] = {
    "graph_optimization_level": {
        "0": "ORT_DISABLE_ALL",
        "1": "ORT_ENABLE_BASIC",
        "2": "ORT_ENABLE_EXTENDED",
        "3": "ORT_ENABLE_LAYOUT",
        "99": None,
    },
    "execution_mode": {"0": None, "1": "ORT_PARALLEL"},
    "intra_op_num_threads": {"0": None},
    "inter_op_num_threads": {"0": None},
    "use_deterministic_compute": {"0": None},
    "enable_mem_pattern": {"1": None},
    "enable_cpu_mem_arena": {"1": None},
}


class Mistake(msgspec.Struct, frozen=True):
    """In how a tensor was handed to an engine. The call's files have it as the program held it."""

    kind: str
    evidence: str
    fix: str


class CapturedCall(msgspec.Struct, frozen=True, eq=False):
    """One call that was kept. Calls are counted from 1."""

    number: int
    way: str  # the method
    options: dict[str, str]
    adapted: bool  # a LoRA adapter was active
    inputs: dict[str, Place | None]
    outputs: dict[str, Place | None] | None = None
    changed: tuple[str, ...] = ()  # inputs that were others after the call than before
    fresh: tuple[str, ...] = ()  # inputs that were bound since the call before
    refilled: tuple[str, ...] = ()  # those of them that held other values then
    mistakes: tuple[Mistake, ...] = ()
    binding: int | None = None
    ended: bool = False
    error: str | None = None


class CapturedModel(msgspec.Struct, frozen=True):
    path: str | None  # None if it was given as bytes
    stamps: dict[str, list[int]]  # of its files, when it was opened
    copy: str
    weights: tuple[str, ...]  # values files of those that the application handed over itself


class Device(msgspec.Struct, frozen=True):
    """A piece of hardware, as one provider offers it."""

    provider: str
    kind: str  # CPU, GPU or NPU
    options: dict[str, str] = {}
    metadata: dict[str, str] = {}


class Engine(msgspec.Struct, frozen=True):
    """Of TensorRT. A session's model is then this, and the user names the graph."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    device: int


class Opening(msgspec.Struct, frozen=True):
    model: CapturedModel
    asked: list[tuple[str, dict[str, str]]]
    session: dict[str, str]
    custom_ops: list[str]
    version: str  # of the runtime
    python: str  # empty for a program in another language
    directory: str
    variables: dict[str, str]
    paths: list[str]
    process: int
    engine: Engine | None = None
    package: str = ""  # that the runtime was installed as
    refusals: dict[str, str] = {}  # what the C API said of each provider that it would not add
    policy: str = ""  # by which the runtime was to pick the device
    devices: tuple[Device, ...] = ()  # all that there were, if a policy or the program picked one
    chosen: tuple[int, ...] = ()  # the places among those of the ones that the program picked
    ran: tuple[str, ...] = ()  # none if it did not open
    use_tf32: str | None = None  # as CUDA really has it
    error: str | None = None
    adopted: bool = False  # it was open before the capture began
    uncaptured: str = ""  # a method whose calls were not seen

    @property
    def preferred(self) -> str:
        """The kind of device that its policy names, if it names one."""
        return self.policy.removeprefix("PREFER_") * self.policy.startswith("PREFER_")


class CapturedSession(Struct, frozen=True):
    """One session of one process."""

    folder: Path
    opening: Opening
    calls: tuple[CapturedCall, ...]
    total: int
    threads: int  # the most calls that were under way at once
    unseen_shapes: int  # calls whose shapes no kept call has
    over_bytes: int  # calls that were left out for lack of room

    @property
    def name(self) -> str:
        """That of its model's file."""
        return Path(self.opening.model.copy).name

    def inputs(self, call: CapturedCall) -> Path:
        """The values file of a call's inputs."""
        return self.folder / f"{call.number}.in"

    def as_bound(self, call: CapturedCall) -> Path:
        """That of what its refilled inputs held when they were bound."""
        return self.folder / f"{call.number}.bound"

    def outputs(self, call: CapturedCall) -> Path:
        """That of what the application got."""
        return self.folder / f"{call.number}.out"


def read_sessions(folder: Path) -> list[CapturedSession]:
    """In the order in which they were opened."""
    return [_session(file.parent) for file in sorted(folder.glob("session-*/session.json"))]


def close_sessions(folder: Path) -> None:
    """Move them, so that a process that is still running changes no call while it is read."""
    for session in list(folder.glob("session-*")):
        with suppress(OSError):
            session.rename(f"{session}-closed")


def noted(folder: Path, name: str) -> list[str]:
    """One of the capture's lists."""
    file = folder / name
    return file.read_text("utf-8", "replace").splitlines() if file.exists() else []


def _session(folder: Path) -> CapturedSession:
    files = (f for f in folder.glob("[0-9]*.json") if f.with_suffix(".in").exists())
    calls = (_read(file, CapturedCall) for file in files)
    opening = _read(folder / "session.json", Opening)
    return CapturedSession(
        folder,
        opening if opening.python else _in_pythons_words(opening),
        tuple(sorted(calls, key=lambda call: call.number)),
        *COUNTS.unpack((folder / "counts").read_bytes()),
    )


def _read(file: Path, kind: type[T]) -> T:
    """Not msgspec's own parser, which refuses a path or a variable that is not UTF-8."""
    return msgspec.convert(json.loads(file.read_bytes()), kind)


def _in_pythons_words(opening: Opening) -> Opening:
    def in_full(name: str) -> str:
        known = known_provider(name)
        return known.name if known else name.removesuffix("ExecutionProvider") + "ExecutionProvider"

    settings = {key: _NAMED.get(key, {}).get(text, text) for key, text in opening.session.items()}
    return replace(
        opening,
        asked=list({in_full(name): options for name, options in opening.asked}.items()),
        refusals={in_full(name): error for name, error in opening.refusals.items()},
        ran=tuple(dict.fromkeys(map(in_full, opening.ran))),
        session={key: text for key, text in settings.items() if text is not None},
    )
