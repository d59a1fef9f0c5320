"""Temporary folders that only their owner can read, and that a later run removes after a kill."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

_PREFIX, _LOCK = "epaudit-", "in-use.lock"


class Scratch:
    """A folder whose lock file is held until `remove`, or until this process ends."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
        self._lock = (self.folder / _LOCK).open("wb", buffering=0)
        if _locked(self._lock):
            self._lock.write(b"1")  # an empty one is not held yet, or cannot be on this disk

    def remove(self) -> None:
        """With all that is in it."""
        self._lock.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def remove_abandoned() -> None:
    """Those of runs that were killed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            with lock.open("r+b") as file:
                is_free = os.fstat(file.fileno()).st_size and _locked(file)
            if is_free:
                shutil.rmtree(lock.parent)


def _locked(file: IO[bytes]) -> bool:
    # Not filelock, whose import takes as long as a small audit's first session.
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
