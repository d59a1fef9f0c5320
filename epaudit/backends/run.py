"""A workload, and the run that a target makes of it. Values stay on disk, in files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from epaudit.backends.target import Target
from epaudit.base import replace
from epaudit.model.signature import Slot
from epaudit.records import Cost, Placement, Runtime, Symptom

Stage = Literal["start", "open", "run"]  # "start": the provider is not running at all


class Link(Struct, frozen=True):
    """What makes a call one step of a loop. The worker holds the outputs that later steps read."""

    step: int
    fresh: bool  # it reads nothing of earlier steps
    carries: tuple[tuple[str, str], ...]  # each an input of later steps, and the output for it
    kept: str  # the one output that is stored
    positions: tuple[int, ...]  # at which each of its rows is stored
    spills: bool = False  # what is carried is stored too
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # of the inputs that are carried


class Call(Struct, frozen=True):
    """One call of a session. Each input comes from the first of the files that has it."""

    inputs: tuple[Path, ...]
    sample: int = 0  # calls of one sample have the same inputs
    variation: str = ""  # its name, if epaudit has added it to the samples
    link: Link | None = None


class Workload(Struct, frozen=True):
    """The calls that one session gets, in order, `concurrency` at a time."""

    calls: tuple[Call, ...] = ()
    concurrency: int = 1
    peaks: bool = False  # keep only the largest magnitude of each float32 output

    @property
    def samples(self) -> tuple[Call, ...]:
        """One call for each sample."""
        return tuple(dict.fromkeys(self.calls))

    @property
    def timed(self) -> tuple[Call, ...]:
        """The calls that are made again. In a loop, these are the first two steps."""
        return self.calls[: 2 if self.calls and self.calls[0].link else self.concurrency]


class Failure(Struct, frozen=True):
    """A provider raised, crashed, hung or did not start. It is a result, and no error of ours."""

    symptom: Symptom
    stage: Stage
    message: str
    log: str = ""
    kind: str = ""  # the class of what was raised, where that tells more than the message
    fix: str = ""  # set once it has been diagnosed

    @property
    def out_of_memory(self) -> bool:
        """Whether a neighbour's memory could be to blame."""
        words = ("SIGKILL", "out of memory", "Failed to allocate", "bad_alloc", "ALLOC_FAILED")
        return any(word in self.message for word in words)

    @property
    def keywords(self) -> tuple[str, ...]:
        """What stays of the message from cut to cut, where names, numbers and shapes change."""
        words = [word for word in self.message.split() if word.isalpha()]
        return (*words[:4], *words[-4:])


class RunFailed(Exception):
    """Carries a failure out of work that cannot go on without the run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Run(Struct, frozen=True):
    """What came of a workload. Running its target and workload again replays it."""

    target: Target
    workload: Workload  # with the repeats that `measure` added
    outputs: tuple[Path, ...] = ()  # of each call before the failure; equal ones share a file
    failure: Failure | None = None
    placement: Placement | None = None
    cost: Cost | None = None
    runtime: Runtime | None = None
    options: Mapping[str, str] = {}  # as the runtime was given them
    notes: tuple[str, ...] = ()  # on those
    seconds: float = 0  # of its last call
    takes: tuple[Slot, ...] = ()  # the session's inputs and outputs, as it declares them
    gives: tuple[Slot, ...] = ()
    log: str = ""  # of opening the session
    engines: Path | None = None  # the folder in which the session has left those, if any

    def succeeded(self) -> Self:
        if self.failure:
            raise RunFailed(self.failure)
        return self

    def skipped(self, reason: str, fix: str) -> Self:
        """As a target that is not checked, for a reason that needs no diagnosis."""
        return replace(self, failure=Failure("error", "start", reason, kind="Skip", fix=fix))

    def given(self, calls: Iterable[Call], outputs: Iterable[Path]) -> "Run":
        """One of the same target that nothing has run: these outputs stand for it."""
        return Run(self.target, Workload(tuple(calls)), tuple(outputs))

    @property
    def by_sample(self) -> dict[int, Path]:
        """The outputs of each sample's first call."""
        pairs = list(zip(self.workload.calls, self.outputs, strict=False))
        return dict(sorted({call.sample: output for call, output in reversed(pairs)}.items()))

    @property
    def repeatable(self) -> bool | None:
        """Whether the same inputs always gave the same bits. None if none were given twice."""
        samples = len(self.by_sample)
        return len(set(self.outputs)) == samples if len(self.outputs) > samples else None
