"""Gathers files, folders and dicts into samples, with each array under the model's name for it."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epaudit.base import EpauditError, listed, replace
from epaudit.inputs import sound
from epaudit.inputs.batching import Batcher
from epaudit.inputs.columns import is_name_of_labels
from epaudit.inputs.formats import UNNAMED, Raw, is_readable, is_recording, read_file, read_pb
from epaudit.inputs.labels import as_texts, label_column
from epaudit.inputs.raw import read_raw
from epaudit.inputs.rows import Origin
from epaudit.inputs.tables import Table, is_table, read_table
from epaudit.model.signature import Slot
from epaudit.model.values import is_float
from epaudit.options import Source

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}


@dataclass
class Given:
    value: Any
    source: str
    changes: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)


Gathered = dict[str, Given]


def split_source(source: str | os.PathLike[str]) -> tuple[str | None, Path]:
    """PATH or NAME=PATH, where either may itself hold an equals sign."""
    text = os.fspath(source)
    splits = [(text[: m.start()], text[m.end() :]) for m in re.finditer("=", text)]
    for name, location in [(None, text), *splits]:
        if location and os.path.exists(path := Path(location).expanduser()):  # noqa: PTH110
            return name, path
    raise EpauditError(f"there is no file {splits[-1][1] if splits else text}; check the path")


def files_of(sources: Sequence[Source]) -> list[Path]:
    """Every file that the sources may read."""
    paths = [split_source(source)[1] for source in sources if not isinstance(source, Mapping)]
    inside = [file for path in paths if path.is_dir() for file in path.rglob("*")]
    return [*paths, *filter(is_readable, inside)]


class Gatherer:
    """`side` is "input" or "output". Arrays that the model does not know go into `ignored`.

    Tables are only read with a `batcher`.
    """

    def __init__(self, slots: list[Slot], side: str, batcher: Batcher | None = None) -> None:
        self.side, self.batcher = side, batcher
        self.labels = label_column(batcher.options) if batcher else ""
        self.hearing = next((s.name for s in slots if is_float(s.dtype) and s.dims != ()), None)
        self.names = [slot.name for slot in slots]
        self.required = [slot.name for slot in slots if not slot.overridable]
        self.ignored: dict[str, None] = {}
        self.unread: dict[str, None] = {}  # files in a folder that gave no sample

    @property
    def left_out(self) -> list[str]:
        """Sentences on what was given and not used."""
        unknown = f"the model has no {self.side} for {listed(self.ignored)}, which was left out"
        count = len(self.unread)
        unread = (
            f"{count:,} file{'s' * (count > 1)} among the {self.side}s gave no sample, and "
            f"{'were' if count > 1 else 'was'} left out: {listed(self.unread)}"
        )
        if labels := next(filter(is_name_of_labels, self.ignored), None):
            unknown += f"; for the accuracy, give --labels {labels}" * bool(self.batcher)
        of_tables = self.batcher.warnings if self.batcher else []
        return [unknown] * bool(self.ignored) + [unread] * bool(count) + of_tables

    def samples(self, sources: Sequence[Source | Table]) -> Iterator[Gathered]:
        """Sources of the same names follow each other; those of other names go side by side."""
        chains: dict[frozenset[str], list[Iterator[Gathered]]] = {}
        for source in sources:
            stream = self._stream(source)
            if (first := next(stream, None)) is None:
                raise EpauditError(
                    f"{source} holds no {self.side}s that epaudit reads; check the path"
                )
            names = frozenset(first)
            if any(names & other and names != other for other in chains):
                raise EpauditError(f"two sources give some of {listed(first)}; give each once")
            # Read again rather than held, so that many sources cost no more memory than one.
            again = self._stream(source) if len(sources) > 4 else itertools.chain([first], stream)
            chains.setdefault(names, []).append(again)
        streams = [itertools.chain(*parts) for parts in chains.values()]
        firsts: tuple[Gathered | None, ...] = ()
        for number, parts in enumerate(itertools.zip_longest(*streams)):
            firsts = firsts or parts
            if number == 1:  # a source of one sample serves them all
                single = [part is None for part in parts]
            if number and any(p is None and not s for p, s in zip(parts, single, strict=True)):
                raise EpauditError(f"the {self.side}s' sources differ in their number of samples")
            chosen = (part or first or {} for part, first in zip(parts, firsts, strict=True))
            yield {name: given for part in chosen for name, given in part.items()}

    def _stream(self, source: Source | Table) -> Iterator[Gathered]:
        if isinstance(source, Table):
            yield from self._table(source)
        elif isinstance(source, Mapping):
            yield self._placed(dict(source), "the given arrays", None, "", Origin())
        else:
            name, path = split_source(source)
            if path.is_dir():
                yield from self._folder(path, name, path)
            elif self.batcher and is_table(path):
                yield from self._table(read_table(path))
            else:
                yield from self._file(path, name, path.name)

    def _table(self, table: Table) -> Iterator[Gathered]:
        assert self.batcher
        before = 0
        for batch, words in self.batcher.batches(table):
            origin, source = Origin(rows=batch.rows, before=before), f"{table.name}, {words}"
            yield {name: Given(value, source, [], origin) for name, value in batch.values.items()}
            before += len(batch.rows)

    def _file(self, path: Path, name: str | None, place: str) -> Iterator[Gathered]:
        runner = name if path.suffix.lower() == ".json" and name not in self.names else None
        if path.suffix.lower() in sound.SUFFIXES and path.stem not in self.names:
            name = name or self.hearing
        origin = Origin(place, is_single=is_recording(path))
        for raw in read_file(path, runner):
            is_results = runner and UNNAMED not in raw and self.side == "output"
            yield self._placed(raw, path.name, None if is_results else name, path.stem, origin)

    def _folder(self, folder: Path, name: str | None, top: Path) -> Iterator[Gathered]:
        entries = sorted((p for p in folder.iterdir() if not _is_hidden(p)), key=_natural)
        sets = [p for p in entries if p.is_dir() and p.name.startswith("test_data_set")]
        files = [p for p in entries if p.is_file() and is_readable(p) and p.suffix != ".py"]
        numbered = [p for p in files if re.fullmatch(rf"{self.side}_\d+\.pb", p.name)]
        parts = [] if sets else numbered or [p for p in files if p.stem in self.names]
        usable = set(files)
        if parts:
            place = folder.relative_to(top).as_posix()
            yield {k: v for part in parts for k, v in next(self._file(part, name, place)).items()}
        for entry in sets or entries:
            if entry.is_dir():
                yield from self._folder(entry, name, top)
            elif not parts and entry in usable:
                yield from self._file(entry, name, entry.relative_to(top).as_posix())
            elif entry not in parts and not numbered:
                self.unread[entry.name] = None

    def _placed(
        self, raw: Raw, source: str, name: str | None, stem: str, origin: Origin
    ) -> Gathered:
        """Labels may lie among the arrays."""
        if self.labels and self.labels in raw:
            labels = raw[self.labels] if self.labels in self.names else raw.pop(self.labels)
            origin = replace(origin, labels=tuple(as_texts(labels, f"{self.labels!r} in {source}")))
        named = self._named(raw, source, name, stem)
        return {key: replace(given, origin=origin) for key, given in named.items()}

    def _named(self, raw: Raw, source: str, name: str | None, stem: str) -> Gathered:
        if name is not None:
            if name not in self.names:
                raise EpauditError(
                    f"the model has no {self.side} {name!r}; it has {listed(self.names)}"
                )
            if name not in raw and len(raw) != 1:
                raise EpauditError(f"{source} has no array {name!r} (found: {listed(raw)})")
            return {name: Given(raw[name] if name in raw else next(iter(raw.values())), source)}
        known = {key: Given(value, source) for key, value in raw.items() if key in self.names}
        unknown = [key for key in raw if key not in self.names]
        if len(raw) == 1 and unknown and (only := self._only_candidate(unknown[0], stem)):
            renamed = [f"{unknown[0]!r} renamed"] if unknown[0] != UNNAMED else []
            return {only: Given(raw[unknown[0]], source, renamed)}
        missing = [key for key in self.required if key not in known]
        if unknown == [UNNAMED]:
            raise EpauditError(
                f"{source} does not say which of the {self.side}s {listed(self.required)} it "
                f"holds; give it as NAME={source}"
            )
        if not known or (unknown and missing):
            raise EpauditError(
                f"{source} holds {listed(unknown)}, but the model's {self.side}s are "
                f"{listed(self.required)}; save the arrays under the model's names"
            )
        self.ignored.update(dict.fromkeys(unknown))
        return known

    def _only_candidate(self, key: str, stem: str) -> str | None:
        if key == UNNAMED and stem in self.names:
            return stem
        position = re.fullmatch(rf"{self.side}_(\d+)", stem)
        if key == UNNAMED and position and int(position[1]) < len(self.required):
            return self.required[int(position[1])]
        return self.required[0] if len(self.required) == 1 else None


def _is_hidden(path: Path) -> bool:
    """Whether a system put it there, and not the user."""
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def _natural(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def read_declared(path: Path, slot: Slot) -> Any:
    """A file that only makes sense with the declaration of what it holds."""
    return read_pb(path, slot) if path.suffix.lower() == ".pb" else read_raw(path, slot)
