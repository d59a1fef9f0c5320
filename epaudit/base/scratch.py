"""Temporary folders that only their owner can read, and that a later run removes after a kill."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_LOCK, _BESIDE = "in-use.lock", "beside"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with _held(tempfile.mkdtemp(prefix="epaudit-")) as folder:
        yield folder


@contextmanager
def part_folder(parent: Path) -> Iterator[Path]:
    """A hidden one among the user's files, so that what is finished there can be renamed."""
    with ExitStack() as stack:
        with suppress(OSError):  # this note leads the next run there, wherever that one writes
            (stack.enter_context(scratch_folder()) / _BESIDE).write_bytes(bytes(parent))
        yield stack.enter_context(_held(tempfile.mkdtemp(".part", ".epaudit-", parent)))


def remove_abandoned() -> None:
    """What killed runs have left, as far as the temporary folder tells."""
    for folder in filter(_is_abandoned, Path(tempfile.gettempdir()).glob("epaudit-*")):
        with suppress(OSError, ValueError):
            remove_abandoned_parts(Path(os.fsdecode((folder / _BESIDE).read_bytes())))
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_parts(parent: Path) -> None:
    """What killed runs have left in one of the user's folders."""
    with suppress(OSError):
        for part in parent.glob(".epaudit-????????.part"):
            if part.is_file():
                part.unlink()
            elif _is_abandoned(part):
                shutil.rmtree(part)


@contextmanager
def _held(name: str) -> Iterator[Path]:
    """Its lock file is held until the folder is removed, or until this process ends."""
    folder = Path(name).absolute()
    try:
        with (folder / _LOCK).open("wb", buffering=0) as lock:
            if _locked(lock):
                lock.write(b"1")  # an empty one is not held yet, or cannot be on this disk
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        return bool(os.fstat(lock.fileno()).st_size) and _locked(lock)
    return False


def _locked(file: IO[bytes]) -> bool:
    # Not filelock, which empties a lock file as it opens it.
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
