"""On Windows, ties a child's life to this process. Its parent's id never changes there."""

import ctypes
import sys
from contextlib import suppress
from functools import cache

import psutil

_EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x0101


if sys.platform == "win32":
    _kernel = ctypes.windll.kernel32

    @cache
    def _job() -> ctypes.c_void_p:
        """Its only handle closes when this process ends, in whatever way."""
        job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
        limits[4] = _KILL_ON_CLOSE
        _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        return job


def end_descendants(pid: int) -> None:
    """A virtual environment's python.exe is a launcher, and Python itself is its child."""
    with suppress(psutil.Error, OSError):
        for child in psutil.Process(pid).children(recursive=True):
            child.kill()


def end_with_us(pid: int) -> None:
    """Elsewhere, a child watches its parent itself."""
    if sys.platform == "win32":
        process = ctypes.c_void_p(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel.AssignProcessToJobObject(_job(), process)
        _kernel.CloseHandle(process)
