"""A worker's own memory: its peak, for one session at a time."""

from __future__ import annotations

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # parameters of mallopt


class Meter:
    """The peak of a session that opens right after a `reset_peak`, or as the process's first."""

    def __init__(self) -> None:
        self.resets = reset_peak()
        self._at_start, self._has_others, self._foreign = peak() or 0, False, 0

    def begin(self, is_cpu: bool) -> None:
        """What other providers have loaded stays, but is no part of a CPU session."""
        self._has_others |= not is_cpu
        is_guest = is_cpu and self._has_others and self.resets
        self._foreign = (peak() or 0) - self._at_start if is_guest else 0
        if self._has_others:
            _keep_freed(not is_cpu)

    def read(self) -> int | None:
        """In bytes."""
        return (whole := peak()) and whole - self._foreign


def _keep_freed(keeps: bool) -> None:
    """A provider's build frees and takes much memory, and new pages are slow to get.

    With glibc, keeping them saves up to a tenth of an audit's time. On the CPU provider it would
    raise the peak by a half.
    """
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, -1 if keeps else 1 << 17)


def reset_peak() -> bool:
    """Give freed memory back, and count from here. Only Linux can."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        return bool(Path("/proc/self/clear_refs").write_text("5"))
    return False


def peak() -> int | None:
    """In bytes. On Windows the parent asks psutil."""
    if sys.platform == "win32":
        return None
    with suppress(OSError):  # Linux's ru_maxrss starts from the parent's
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if match:
            return int(match[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
