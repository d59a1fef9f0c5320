"""The processes that outlive a program, such as a daemon that it started."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from epaudit.backends.worker.capture.imports import VARIABLE

_GRACE_SECONDS = 5  # in which helpers, and a child that is nearly done, may end


def survivors(folder: Path) -> list[str]:
    """The name and number of each that is still running. `folder` is the capture's."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while (found := list(_under_capture(folder))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _under_capture(folder: Path) -> Iterator[str]:
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            if _has_taken_up(process := psutil.Process(pid), folder):
                yield f"{process.name()} ({process.pid})"


def _has_taken_up(process: psutil.Process, folder: Path) -> bool:
    """A daemon that sets its title overwrites its variables, but still has our file mapped."""
    if process.environ().get(VARIABLE, "").endswith(str(folder)):
        return True
    maps = Path(f"/proc/{process.pid}/maps")
    return maps.exists() and bytes(folder.resolve()) in maps.read_bytes()
