"""Folders of engines: epaudit's own, and copies of a user's. Also lists and clears the cache."""

import hashlib
import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from epaudit.backends.environments import READY
from epaudit.base import EpauditError
from epaudit.base.files import cache_folder, folder_size

MAX_ENGINE_BYTES = 10 << 30  # the least recently used go first
_LABEL = "epaudit.txt"

Snapshot = dict[Path, tuple[int, int]]


class Entry(Struct, frozen=True):
    kind: str
    label: str
    size: int
    folder: Path


def snapshot(folder: Path, suffix: str) -> Snapshot:
    """A provider that builds an engine writes it, so an unchanged snapshot shows a cache hit."""
    found = {path: path.stat() for path in folder.rglob(f"*{suffix}")}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}


def share_timings(source: Path, destination: Path) -> None:
    """Copy the timing caches that the destination lacks."""
    for file in source.glob("*.timing"):
        if not (destination / file.name).exists():
            with suppress(OSError):  # without it, builds are only slower
                shutil.copyfile(file, destination / file.name)


def copy_of_cache(source: Path, destination: Path) -> Path:
    try:
        # Not the permissions: the provider must be able to add to the copy of a read-only cache.
        destination.mkdir()
        for path in source.rglob("*"):
            if path.is_file():
                copy = destination / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
                os.utime(copy, (0, 0))  # so that a rewrite shows, however coarse the clock
    except PermissionError as error:
        raise EpauditError(f"cannot read {error.filename}; check its permissions") from error
    return destination


class OwnCache:
    """One folder for each digest of everything that a build depends on.

    A build goes into a folder of its own, which gets its real name only once the engine has run.
    """

    def __init__(self, facts: object, label: str) -> None:
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
        self._final = cache_folder() / "engines" / digest.hexdigest()[:32]
        if self._final.is_dir():
            self.folder = self._final
            os.utime(self.folder)
        else:
            self.folder = self._final.with_suffix(f".{uuid.uuid4().hex[:8]}")
            self.folder.mkdir(parents=True)
            (self.folder / _LABEL).write_text(label, encoding="utf-8")

    def finish(self, keep: bool) -> None:
        if keep and self.folder != self._final:
            with suppress(OSError):  # another audit got there first
                self.folder.rename(self._final)
            _prune(self._final.parent)
        elif not keep:
            shutil.rmtree(self.folder, ignore_errors=True)

    def drop_unfinished(self) -> None:
        if self.folder != self._final:
            shutil.rmtree(self.folder, ignore_errors=True)


def _prune(engines: Path) -> None:
    with suppress(OSError):  # another audit is pruning too
        total = 0
        for folder in sorted(engines.iterdir(), key=lambda path: -path.stat().st_mtime)[1:]:
            total += folder_size(folder)
            if total > MAX_ENGINE_BYTES:
                shutil.rmtree(folder)


def cached_entries() -> list[Entry]:
    entries = []
    for kind, marker in (("environment", READY), ("engine", _LABEL)):
        for file in sorted((cache_folder() / f"{kind}s").glob(f"*/{marker}")):
            text = file.read_text(encoding="utf-8")
            label = " ".join(json.loads(text)) if marker == READY else text
            entries.append(Entry(kind, label, folder_size(file.parent), file.parent))
    return entries


def clear_cache() -> list[Entry]:
    """Removes only what epaudit made, whatever else shares the folder."""
    entries = cached_entries()
    for entry in entries:
        try:
            (entry.folder / READY).unlink(missing_ok=True)  # a half-removed one must not look whole
            shutil.rmtree(entry.folder)
        except OSError as error:
            raise EpauditError(
                f"cannot remove {entry.folder}: {error.strerror}; end any audit that is using it"
            ) from error
    return entries
