"""Prints the native stack of a crash, as libraries with offsets, on Linux, macOS and Windows.

The handler is Python, in a process that is already broken, so it may hang: give it a time limit.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading

_DEPTH = 48
_kept: list[object] = []  # the C side does not hold on to a callback


def print_on_crash() -> None:
    """From now on, a crash writes its stack to stdout before the process ends."""
    frames, first = (ctypes.c_void_p * _DEPTH)(), threading.Lock()

    def on_signal(_: int) -> None:
        first.acquire()  # several threads of a kernel may crash together
        _write_stack(runtime, frames)
        os._exit(3)

    if sys.platform == "win32":
        runtime = ctypes.cdll.ucrtbase

        def on_exception(pointers: ctypes._Pointer[ctypes._Pointer[ctypes.c_uint32]]) -> int:
            if pointers[0][0] >> 28 == 0xC:  # a fault, and no C++ exception
                on_signal(0)
            return 0

        takes = ctypes.POINTER(ctypes.POINTER(ctypes.c_uint32))
        _kept.append(ctypes.WINFUNCTYPE(ctypes.c_long, takes)(on_exception))
        ctypes.windll.kernel32.AddVectoredExceptionHandler(0, _kept[-1])
    elif hasattr(runtime := ctypes.CDLL(None), "backtrace"):
        runtime.backtrace(frames, 1)  # its first call allocates
    else:
        return
    _kept.append(ctypes.CFUNCTYPE(None, ctypes.c_int)(on_signal))
    for name in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS"):
        if hasattr(signal, name):
            runtime.signal(int(getattr(signal, name)), _kept[-1])


def _write_stack(runtime: ctypes.CDLL, frames: ctypes.Array[ctypes.c_void_p]) -> None:
    if sys.platform == "win32":
        kernel, name = ctypes.windll.kernel32, ctypes.create_unicode_buffer(1024)
        for address in frames[: kernel.RtlCaptureStackBackTrace(0, _DEPTH, frames, None) & 0xFFFF]:
            module = ctypes.c_void_p()
            if kernel.GetModuleHandleExW(6, ctypes.c_void_p(address), ctypes.byref(module)):
                kernel.GetModuleFileNameW(module, name, len(name))
                os.write(1, f"{name.value}(+{address - module.value:#x})\n".encode())
    else:
        runtime.backtrace_symbols_fd(frames, runtime.backtrace(frames, _DEPTH), 1)
