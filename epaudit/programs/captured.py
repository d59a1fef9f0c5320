"""Reads the folder that `worker/capture` has written."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from epaudit.backends.worker.capture.log import COUNTS

Place = tuple[str, int, int]  # a device, an address and a number of bytes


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
    binding: int | None = None
    ended: bool = False
    error: str | None = None


class CapturedModel(msgspec.Struct, frozen=True):
    path: str | None  # None if it was given as bytes
    stamps: dict[str, list[int]]  # of its files, when it was opened
    copy: str
    weights: str | None  # a values file of those that the application handed over itself


class Device(msgspec.Struct, frozen=True):
    """A piece of hardware, as one provider offers it."""

    provider: str
    kind: str  # CPU, GPU or NPU
    options: dict[str, str] = {}
    metadata: dict[str, str] = {}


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
    package: str = ""  # that the runtime was installed as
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
    return file.read_text(encoding="utf-8").splitlines() if file.exists() else []


def _session(folder: Path) -> CapturedSession:
    files = (f for f in folder.glob("[0-9]*.json") if f.with_suffix(".in").exists())
    calls = (msgspec.json.decode(file.read_bytes(), type=CapturedCall) for file in files)
    return CapturedSession(
        folder,
        msgspec.json.decode((folder / "session.json").read_bytes(), type=Opening),
        tuple(sorted(calls, key=lambda call: call.number)),
        *COUNTS.unpack((folder / "counts").read_bytes()),
    )
