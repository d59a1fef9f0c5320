"""The baseline file: a zip of one JSON document and values files. See docs/reference.md."""

import itertools
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from epaudit.backends.worker import serving, wire
from epaudit.base import EpauditError, ledger, replace
from epaudit.base.files import replacing
from epaudit.judge.dataset import Dataset
from epaudit.model.weights import Store
from epaudit.options import KnownFault
from epaudit.records import Audit, Record

FORMAT = 2  # 1 has no session settings, and has summaries of envelopes, which are drawn anew
SUFFIX = ".epaudit"
MAX_BYTES = 64 << 30
_DOCUMENT, _MACHINES = "baseline.json", "machines/{}.epaudit"
_MAX_DOCUMENT_BYTES = 1 << 30


class RecordedSample(Record, frozen=True, kw_only=True):
    """The strings are the names of values files in the archive."""

    label: str
    inputs: str
    reference: str
    targets: dict[str, str]
    variation: str = ""


class RecordedPrompt(Record, frozen=True, kw_only=True):
    """One sequence of a generation, with the reference's tokens."""

    label: str
    text: str
    given: tuple[int, ...]
    tokens: tuple[int, ...]
    source: str = ""  # the values file of what an encoder is given
    long: bool = False


class Baseline(Record, frozen=True, kw_only=True):
    """The document in the archive."""

    format: int
    audit: Audit
    model_paths: tuple[str, ...]  # where it was: absolute, and from the baseline's folder
    targets: dict[str, str]  # each result's label -> what to give -t
    env: str | None
    reference: str
    provider_options: dict[str, str]
    atol: dict[str, float]
    rtol: dict[str, float]
    seed: Annotated[int, msgspec.Meta(ge=0)]
    samples: tuple[RecordedSample, ...]
    session: dict[str, str] = msgspec.field(default_factory=dict)
    binding: bool = False
    concurrency: int = 1
    deep: bool = False
    generated: bool = False  # some of the inputs were
    original_paths: tuple[str, ...] = ()  # with --against
    prompts: tuple[RecordedPrompt, ...] = ()  # of a generation, whose samples are its steps
    known: tuple[KnownFault, ...] = ()
    max_slowdown: float | None = None
    mended: tuple[str, ...] | None = None  # its reference was; these operators went by the book
    dataset: Dataset | None = None  # the names and labels of the user's samples

    @property
    def members(self) -> set[str]:
        """The names of its values files."""
        samples = ((s.inputs, s.reference, *s.targets.values()) for s in self.samples)
        return {*itertools.chain(*samples), *(p.source for p in self.prompts if p.source)}


class _Version(msgspec.Struct):
    format: int


@ledger.kept(apart=True)
def check_replaceable(path: Path) -> None:
    """Recording again replaces a baseline. A slip of the hand must not replace anything else."""
    if path.is_file() and path.suffix != SUFFIX and path.stat().st_size:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if _DOCUMENT in archive.namelist():
                    return
        raise EpauditError(f"{path} exists and is no baseline; give another path, or remove it")


def write_baseline(path: Path, baseline: Baseline, files: Mapping[str, Path]) -> None:
    """`files` are the values files, by their names in the archive."""
    _check_size(path, sum(file.stat().st_size for file in files.values()))
    with replacing(path) as unfinished, zipfile.ZipFile(unfinished, "w") as archive:
        archive.writestr(_DOCUMENT, msgspec.json.encode(baseline), zipfile.ZIP_DEFLATED)
        for name, file in files.items():
            archive.write(file, name)


def read_baseline(path: Path, store: Store) -> tuple[Baseline, dict[str, Path]]:
    """Also unpacks the values files, under names of the store's choosing."""
    with _opened(path) as archive:
        baseline = _document(path, archive)
        if not baseline.samples:
            raise ValueError("it holds no samples")
        files = {name: _unpacked(archive, name, store) for name in sorted(baseline.members)}
        for file in files.values():
            wire.check(file)
        return baseline, files


def read_document(path: Path) -> Baseline:
    """Without its values."""
    with _opened(path) as archive:
        return _document(path, archive)


def of_machine(path: Path, machine: str, store: Store) -> Path:
    """The baseline of that kind of machine, where one from a cluster holds it; else its own."""
    with _opened(path) as archive:
        name, names = _MACHINES.format(machine), archive.namelist()
        held = name if name in names else next((n for n in names if _had_a_zone(n, name)), None)
        return _unpacked(archive, held, store) if held else path


def _had_a_zone(recorded: str, name: str) -> bool:
    """Before 0.3.0, where a machine stood was among the labels in the name of its kind."""
    head, *rest = re.split(r"-ray\.io-(?:availability-\w+|market-type)=", recorded)
    if not (rest and name.startswith(head)):
        return False
    value = rest[-1].removesuffix(tail := name.removeprefix(head))
    return rest[-1].endswith(tail) and "=" not in value


def join_baselines(path: Path, parts: Mapping[str, Path], **changes: Any) -> None:
    """Of several kinds of machine: the first, with `changes` to its document, holds the others."""
    (_, first), *others = parts.items()
    with (
        _opened(first) as source,
        replacing(path) as unfinished,
        zipfile.ZipFile(unfinished, "w") as archive,
    ):
        baseline = replace(_document(first, source), **changes)
        archive.writestr(_DOCUMENT, msgspec.json.encode(baseline), zipfile.ZIP_DEFLATED)
        for name in baseline.members:
            with source.open(name) as old, archive.open(name, "w", force_zip64=True) as new:
                shutil.copyfileobj(old, new)
        for machine, file in others:
            archive.write(file, _MACHINES.format(machine))


def _unpacked(archive: zipfile.ZipFile, name: str, store: Store) -> Path:
    with archive.open(name) as packed, (file := store.new_path(".values")).open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    return file


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
            yield archive
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise EpauditError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, NotImplementedError),
        *(msgspec.DecodeError, KeyError, ValueError, TypeError, AttributeError),
    ) as error:
        if isinstance(error, OSError) and error.errno in serving.DISK_FULL:
            raise
        raise EpauditError(
            f"{path} is damaged, or is no baseline ({error}); restore it, or run `epaudit "
            "record` again"
        ) from error


def _document(path: Path, archive: zipfile.ZipFile) -> Baseline:
    if archive.getinfo(_DOCUMENT).file_size > _MAX_DOCUMENT_BYTES:
        raise ValueError(f"its {_DOCUMENT} is over {_MAX_DOCUMENT_BYTES >> 30} GiB")
    text = archive.read(_DOCUMENT)
    if (found := msgspec.json.decode(text, type=_Version).format) > FORMAT:
        raise EpauditError(f"{path} has format {found}, from a newer epaudit; upgrade epaudit")
    return msgspec.json.decode(text, type=Baseline)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise EpauditError(
            f"{path} comes to {size / 2**30:.0f} GiB, over the limit of {MAX_BYTES >> 30} GiB for "
            "a baseline; record fewer or smaller samples"
        )
