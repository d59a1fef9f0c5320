"""A GPU's memory and streams, through the driver's own library."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np


class NotRunning(Exception):
    """There is no GPU to run on."""


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NotRunning("there is no NVIDIA driver") from error


def call(function: str, *arguments: Any) -> None:
    """One of the driver's. Raises RuntimeError with the name of its error."""
    if code := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(code, byref(name))
        raise RuntimeError(f"{function}: {(name.value or b'').decode() or code}")


@cache
def _context(ordinal: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    try:
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), ordinal)
        call("cuDevicePrimaryCtxRetain", byref(context), device)
    except RuntimeError as error:
        raise NotRunning(f"CUDA cannot use GPU {ordinal} ({error})") from error
    return context


def use(ordinal: int) -> None:
    """For this thread. TensorRT then works on the same GPU."""
    call("cuCtxSetCurrent", _context(ordinal))


class Stream:
    """It waits for the copies, which are on the default stream."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        call("cuStreamCreate", byref(self._handle), 0)
        self.address = self._handle.value or 0

    def wait(self) -> None:
        call("cuStreamSynchronize", self._handle)


class Buffer:
    """Memory on the GPU. Even that of an empty tensor has an address."""

    def __init__(self, size: int) -> None:
        self.size, self.address, address = max(size, 1), 0, c_uint64()
        call("cuMemAlloc_v2", byref(address), c_size_t(self.size))
        self.address = address.value

    def __del__(self) -> None:
        if self.address:
            _driver().cuMemFree_v2(c_uint64(self.address))

    def spoil(self) -> None:
        """With NaN or -1, so that a value which nothing writes is not an earlier call's."""
        call("cuMemsetD8_v2", c_uint64(self.address), c_ubyte(0xFF), c_size_t(self.size))

    def write(self, array: Any) -> None:
        if array.size:
            source = c_void_p(array.ctypes.data)
            call("cuMemcpyHtoD_v2", c_uint64(self.address), source, c_size_t(array.nbytes))


def read(address: int, shape: tuple[int, ...], dtype: str) -> Any:
    """A copy of the tensor at an address on the GPU."""
    array = np.empty(shape, dtype)
    if array.size:
        destination = c_void_p(array.ctypes.data)
        call("cuMemcpyDtoH_v2", destination, c_uint64(address), c_size_t(array.nbytes))
    return array
