"""The folder of one session in one process: how it was opened, and the calls that are kept."""

from __future__ import annotations

import json
import mmap
import os
import struct
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import wire
from . import values
from .choosing import Chooser

COUNTS = struct.Struct("<4Q")  # calls; most at once; those of unseen shapes; those over the bytes
_UNIT = 1 << 12  # bytes for which a ledger has one
_FOR_FIRST_CALLS = 0.25  # of the bytes, so that a session that opens late still has a call
_MOST_ERRORS = 2


class Log:
    """`begin` may be called from any thread."""

    def __init__(self, root: Path, facts: dict[str, Any], most_calls: int, most_bytes: int) -> None:
        self.pid, self.facts, self.active = os.getpid(), facts, 0
        self.folder = root / f"session-{time.time_ns():020}-{self.pid}-{id(self)}"
        self.folder.mkdir(mode=0o700)
        self._chooser, self._most_bytes, self._errors = Chooser(most_calls), most_bytes, 0
        self._lock, self._counts = threading.Lock(), [0, 0, 0, 0]
        (self.folder / "counts").write_bytes(bytes(COUNTS.size))
        with (self.folder / "counts").open("r+b") as file:  # right even after a kill, and quick
            self._shared = mmap.mmap(file.fileno(), 0)
        self.update()

    @property
    def calls(self) -> int:
        return self._counts[0]

    def update(self, **facts: Any) -> None:
        """Add to what is known of the session."""
        self.facts = {**self.facts, **facts, "process": self.pid}
        _write_json(self.folder / "session.json", self.facts)

    def close(self) -> None:
        self._shared.close()

    def begin(self, shapes: Any) -> tuple[int, bool]:
        """The call's number, and whether to keep it. `leave` must follow."""
        with self._lock:
            counts = self._counts
            self.active += 1
            counts[0] += 1
            keeps, dropped = self._chooser.keeps(number := counts[0], shapes)
            counts[1], counts[2] = max(counts[1], self.active), self._chooser.unseen
            COUNTS.pack_into(self._shared, 0, *counts)
        for earlier in dropped:
            self._drop(earlier)
        return number, keeps

    def leave(self) -> None:
        """A call has returned."""
        with self._lock:
            self.active -= 1

    def wants_error(self) -> bool:
        """A few calls that raise are kept, whatever their numbers."""
        self._errors += 1
        return self._errors <= _MOST_ERRORS

    def save(self, number: int, side: str, given: Mapping[str, Any]) -> bool:
        """False if the capture has no room for them."""
        size = sum(getattr(getattr(each, "bits", each), "nbytes", 0) for each in given.values())
        room = self._most_bytes * (1 if number == 1 else 1 - _FOR_FIRST_CALLS)
        if self._booked("used") - self._booked("freed") + size > room:
            with self._lock:
                self._counts[3] += 1
                COUNTS.pack_into(self._shared, 0, *self._counts)
            return False
        self._book("used", size)
        wire.write(self.folder / f"{number}.{side}", given)
        return True

    def _drop(self, number: int) -> None:
        freed = 0
        for ending in ("json", "in", "out"):
            with suppress(FileNotFoundError):
                freed += (file := self.folder / f"{number}.{ending}").stat().st_size
                file.unlink()
        self._book("freed", freed)

    def _book(self, ledger: str, size: int) -> None:
        """Add to a sum that all processes share."""
        with (self.folder.parent / ledger).open("ab", buffering=0) as file:
            file.write(bytes(size // _UNIT))

    def _booked(self, ledger: str) -> int:
        try:
            return (self.folder.parent / ledger).stat().st_size * _UNIT
        except FileNotFoundError:
            return 0


class KeptCall:
    """Writes its inputs at once, so that they outlast a crash in the call."""

    def __init__(
        self, log: Log, number: int, session: Any, feed: Mapping[str, Any], facts: dict[str, Any]
    ) -> None:
        self._log, self._number, self._session, self._feed = log, number, session, dict(feed)
        declared = (*session.get_inputs(), *session.get_overridable_initializers())
        self._types = {each.name: each.type for each in (*declared, *session.get_outputs())}
        self.is_kept = log.save(number, "in", before := self._read(self._feed))
        self._digests = _digests(before)
        self._facts = {**facts, "number": number, "inputs": self._places(self._feed)}
        self._write()

    def end(self, outputs: Callable[[], Mapping[str, Any]], error: str | None) -> None:
        """`outputs` gives what the application got."""
        if error is None and self.is_kept:
            got, after = outputs(), _digests(self._read(self._feed))
            if not self._log.save(self._number, "out", self._read(got)):
                (self._log.folder / f"{self._number}.json").unlink()
                return
            changed = [name for name in after if after[name] != self._digests[name]]
            self._facts.update(outputs=self._places(got), changed=changed)
        self._write(ended=True, error=error)

    def _read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {n: values.read(v, self._types.get(n, ""), self._session) for n, v in given.items()}

    def _places(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {n: values.place_of(v, self._types.get(n, "")) for n, v in given.items()}

    def _write(self, **facts: Any) -> None:
        if self.is_kept:
            path = self._log.folder / f"{self._number}.json"
            path.unlink(missing_ok=True)  # on ext4, renaming over a file waits for the disk
            _write_json(path, {**self._facts, **facts})


def _digests(given: Mapping[str, Any]) -> dict[str, int]:
    arrays = {n: v for n, v in given.items() if isinstance(v, np.ndarray) and v.dtype.kind != "O"}
    return {name: zlib.crc32(np.ascontiguousarray(array).data) for name, array in arrays.items()}


def _write_json(path: Path, facts: dict[str, Any]) -> None:
    unfinished = path.with_suffix(f".{threading.get_ident()}")
    unfinished.write_text(json.dumps(facts, default=str), encoding="utf-8")
    unfinished.replace(path)
