"""A worker's own memory: its peak, and when freed memory goes back to the system."""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # parameters of mallopt
_LARGE_BLOCK = 32 << 20  # glibc's own threshold rises as far as this
_NEVER = -1
_KEPT_BYTES = 256 << 20
_POPULATE_WRITE = 23  # advice that Linux takes from 5.14 on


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

    def read(self) -> int | None:
        """In bytes."""
        return (whole := peak()) and whole - self._foreign


def keep_freed() -> bool:
    """From now on only `reset_peak` gives it back, since new pages are slow to get."""
    _glibc("mallopt", _MMAP_THRESHOLD, _LARGE_BLOCK)
    return _glibc("mallopt", _TRIM_THRESHOLD, _NEVER)


def reserve(size: int) -> None:
    """Once it keeps freed memory, get some in advance. Pages come twice as fast in bulk."""
    libc, block = ctypes.CDLL(None), _LARGE_BLOCK // 2
    libc.malloc.restype = ctypes.c_void_p
    for start in [libc.malloc(block) or 0 for _ in range(min(size, _KEPT_BYTES) // block)]:
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(block), _POPULATE_WRITE)
        libc.free(ctypes.c_void_p(start))


def has_grown() -> bool:
    """Whether it may hold too much freed memory to keep for the next session."""
    return (peak() or 0) > _KEPT_BYTES


def reset_peak() -> bool:
    """Give freed memory back, and count from here. Only Linux can."""
    with suppress(OSError):
        return _glibc("malloc_trim", 0) and bool(Path("/proc/self/clear_refs").write_text("5"))
    return False


def _glibc(function: str, *arguments: int) -> bool:
    """Whether there was one to call."""
    with suppress(OSError, AttributeError, TypeError):
        getattr(ctypes.CDLL(None), function)(*arguments)
        return True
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
