"""The calls that `--keep` saves for a later `--against`: a folder for each session."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from epaudit.backends.worker import wire
from epaudit.base import EpauditError
from epaudit.base.files import replacing
from epaudit.judge import Case
from epaudit.programs.captured import CapturedSession
from epaudit.records import ModelInfo, Precision

SUFFIX, PRIVATE = ".calls", 0o600

_INDEX, _FORMAT = "session.json", 1
_AGAIN = "save it again with `epaudit run --keep DIR -- COMMAND`"


class KeptCall(Struct, frozen=True):
    number: int
    inputs: Path  # values files
    outputs: Path | None


class Facts(Struct, frozen=True):
    """What is compared of a session, beside its calls."""

    model: ModelInfo
    names: tuple[tuple[str, ...], ...]  # of the model's inputs and outputs, sorted
    precision: Precision
    opened: int  # the time
    total: int  # of its calls, kept or not
    threads: int
    numbers: tuple[int, ...]  # of those that were kept
    format: int = _FORMAT


class KeptSession(Struct, frozen=True, eq=False):
    facts: Facts
    calls: tuple[KeptCall, ...]


def kept_of(
    session: CapturedSession, case: Case, precision: Precision, seen: Mapping[int, Path]
) -> KeptSession:
    """`seen` has the inputs as the model got them, by the numbers of some calls."""
    calls = tuple(
        KeptCall(
            call.number,
            seen.get(call.number, session.inputs(call)),
            session.outputs(call) if call.outputs else None,
        )
        for call in session.calls
    )
    graph = case.model.proto.graph if case.model.proto else None
    sides = (graph.input, graph.output) if graph else (case.answers.takes, case.answers.gives)
    facts = Facts(
        model=case.model.source.info,
        names=tuple(tuple(sorted(each.name for each in side)) for side in sides),
        precision=precision,
        opened=int(session.folder.name.split("-")[1]),
        total=session.total,
        threads=session.threads,
        numbers=tuple(call.number for call in calls),
    )
    return KeptSession(facts, calls)


def save_session(folder: Path, session: KeptSession) -> None:
    """Only the user can read it. Its index comes last, so a part is not taken for the whole."""
    folder.mkdir(0o700)
    for call in session.calls:
        for ending, file in (("in", call.inputs), ("out", call.outputs)):
            if file:
                copy_private(file, folder / f"{call.number}.{ending}")
    with replacing(folder / _INDEX) as unfinished:
        unfinished.write_bytes(msgspec.json.encode(session.facts))
        unfinished.chmod(PRIVATE)


def copy_private(file: Path, copy: Path) -> None:
    copy.parent.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(copy) as unfinished:
        shutil.copyfile(file, unfinished)
        unfinished.chmod(PRIVATE)


def read_kept(folder: Path) -> list[KeptSession]:
    """In the order in which they were opened."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "is not there"
        raise EpauditError(f"--against {folder} {problem}; give the folder that --keep has saved")
    sessions = [_read(each) for each in folder.glob(f"*{SUFFIX}") if each.name[0] != "."]
    if not sessions:
        raise EpauditError(f"--against {folder} holds no program's calls; {_AGAIN}")
    return sorted(sessions, key=lambda session: session.facts.opened)


def _read(folder: Path) -> KeptSession:
    try:
        facts = msgspec.json.decode((folder / _INDEX).read_bytes(), type=Facts)
        if facts.format > _FORMAT:
            raise EpauditError(f"{folder} is from a newer epaudit; upgrade epaudit")
        calls = []
        for number in facts.numbers:
            inputs, outputs = folder / f"{number}.in", folder / f"{number}.out"
            calls.append(call := KeptCall(number, inputs, outputs if outputs.exists() else None))
            for file in filter(None, (call.inputs, call.outputs)):
                wire.check(file)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise EpauditError(f"{folder} is damaged ({why}); {_AGAIN}") from error
    return KeptSession(facts, tuple(calls))
