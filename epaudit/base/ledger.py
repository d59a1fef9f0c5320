"""What a command reads and what it is to write, so that no output replaces an input.

Python reports each file that is opened, so a read counts however it came about: in epaudit, in a
library, or in the user's own loader. Files that only a worker opens are named with `will_read`.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from epaudit.base.errors import EpauditError


class _Ledger(NamedTuple):
    read: set[str]
    written: set[Path]


_current: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def kept(apart: bool = False) -> Iterator[None]:
    """The span of one command. One inside another shares its ledger, unless it is `apart`."""
    _listen()
    token = _current.set((None if apart else _current.get()) or _Ledger(set(), set()))
    try:
        yield
    finally:
        _current.reset(token)


def will_read(paths: Iterable[Path]) -> None:
    """Raises at once if one of them is an output."""
    if ledger := _current.get():
        ledger.read.update(map(os.path.abspath, paths))
        check()


def will_write(paths: Iterable[Path]) -> None:
    """Raises at once if one of them has been read."""
    if ledger := _current.get():
        ledger.written.update(paths)
        check()


def has_written(path: Path) -> None:
    """From now on, the command may read its own output."""
    if ledger := _current.get():
        ledger.written.discard(path)


def check(only: Path | None = None) -> None:
    """Raises if that output, or any, is a file that has been read, under whatever name."""
    if not (ledger := _current.get()):
        return
    outputs = {_identity(path): path for path in ([only] if only else ledger.written)}
    outputs.pop(None, None)
    for file in list(ledger.read) if outputs else ():
        if path := outputs.get(_identity(Path(file))):
            raise EpauditError(f"{path} is read by this command; write to another path")


def _identity(path: Path) -> tuple[int, int | Path] | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            status = path.stat()
            return status.st_dev, status.st_ino or path.resolve()  # some disks number no file
    return None


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (ledger := _current.get()):
        file, _, flags = arguments
        if not isinstance(file, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            with suppress(OSError):  # the working folder is gone
                ledger.read.add(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100
