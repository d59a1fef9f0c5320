"""The folder of one session in one process: how it was opened, and the calls that are kept."""

from __future__ import annotations

import json
import mmap
import os
import struct
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .. import wire
from .choosing import Chooser
from .imports import Capture

COUNTS = struct.Struct("<4Q")  # calls; most at once; those of unseen shapes; those over the bytes
_UNIT = 1 << 12  # bytes for which a ledger has one
_FOR_FIRST_CALLS = 0.25  # of the bytes, so that a session that opens late still has a call
_MOST_ERRORS = 2
_TELL_APART = ("model", "asked", "session", "custom_ops", "variables", "policy")
_MOST_SESSIONS, _MOST_TWINS = 64, 4  # in all; and of one model and settings, in one process


class Reads(Protocol):
    """Turns what a program holds into arrays, and says where in memory that is."""

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]: ...
    def places(self, given: Mapping[str, Any]) -> dict[str, Any]: ...


class Logs:
    """Makes those of one process, as far as the limits allow."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._twins = capture, Counter[str]()

    def new(self, facts: dict[str, Any]) -> Log | None:
        capture, root = self._capture, Path(self._capture.folder)
        key = repr([facts.get(name) for name in _TELL_APART])
        if self._twins[key] >= _MOST_TWINS:
            capture.note("twins")
        elif len(list(root.glob("session-*"))) >= _MOST_SESSIONS:
            capture.note("others")
        else:
            self._twins[key] += 1
            log = Log(root, facts, capture.most_calls, capture.most_bytes)
            capture.undo.append(log.close)
            return log
        return None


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

    @property
    def is_early(self) -> bool:
        """Whether its next call is one of the first, which are all kept."""
        return self.calls < self._chooser.first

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
        for ending in ("json", "in", "out", "bound"):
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
        self,
        log: Log,
        number: int,
        reader: Reads,
        feed: Mapping[str, Any],
        facts: dict[str, Any],
        as_bound: Mapping[str, Any],
    ) -> None:
        """`as_bound` is what some of the inputs held when they were bound."""
        self._log, self._number, self._reader, self._feed = log, number, reader, dict(feed)
        self.is_kept = log.save(number, "in", before := reader.read(self._feed))
        self._digests = _digests(before)
        earlier = _digests(as_bound).items()
        refilled = {n: as_bound[n] for n, was in earlier if was != self._digests.get(n, was)}
        if refilled and self.is_kept:
            self.is_kept = log.save(number, "bound", refilled)
        self._facts = {**facts, "number": number, "inputs": reader.places(self._feed)}
        self._facts["refilled"] = list(refilled)
        self._write()

    def end(self, outputs: Callable[[], Mapping[str, Any]], error: str | None) -> None:
        """`outputs` gives what the application got."""
        if error is None and self.is_kept:
            got, after = outputs(), _digests(self._reader.read(self._feed))
            if not self._log.save(self._number, "out", self._reader.read(got)):
                (self._log.folder / f"{self._number}.json").unlink()
                return
            changed = [name for name in after if after[name] != self._digests[name]]
            self._facts.update(outputs=self._reader.places(got), changed=changed)
        self._write(ended=True, error=error)

    def _write(self, **facts: Any) -> None:
        if self.is_kept:
            path = self._log.folder / f"{self._number}.json"
            path.unlink(missing_ok=True)  # on ext4, renaming over a file waits for the disk
            _write_json(path, {**self._facts, **facts})


def _digests(given: Mapping[str, Any]) -> dict[str, int]:
    plain = ((name, getattr(value, "bits", value)) for name, value in given.items())
    arrays = {n: v for n, v in plain if isinstance(v, np.ndarray) and v.dtype.kind != "O"}
    return {name: zlib.crc32(np.ascontiguousarray(array).data) for name, array in arrays.items()}


def _write_json(path: Path, facts: dict[str, Any]) -> None:
    unfinished = path.with_suffix(f".{threading.get_ident()}")
    unfinished.write_text(json.dumps(facts, default=str), encoding="utf-8")
    unfinished.replace(path)
