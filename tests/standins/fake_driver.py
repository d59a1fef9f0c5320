"""CUDA's driver library, on host memory. A device address is no valid address on the host."""

import ctypes
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

BLOCKS = {}  # by their device addresses
FAR = 1 << 56
DRIVER = SimpleNamespace()


def view(address, size):
    """Raises if that is not all inside one allocation."""
    for start, block in BLOCKS.items():
        if start <= address and address + size <= start + block.size:
            return block[address - start :][:size]
    raise MemoryError(f"no {size} bytes on the device at {address:#x}")


def function(*types):
    def register(body):
        def guarded(*arguments):
            try:
                return body(*arguments) or 0
            except MemoryError:
                return 700

        setattr(DRIVER, body.__name__, CFUNCTYPE(c_int, *types)(guarded))

    return register


@function(c_int)
def cuInit(flags):
    pass


@function(POINTER(c_int), c_int)
def cuDeviceGet(device, ordinal):
    return 101 if ordinal else 0


@function(POINTER(c_void_p), c_int)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = 1


@function(c_void_p)
def cuCtxSetCurrent(context):
    pass


@function(POINTER(c_void_p), c_int)
def cuStreamCreate(stream, flags):
    stream[0] = 2


@function(c_void_p)
def cuStreamSynchronize(stream):
    pass


@function(POINTER(c_uint64), c_size_t)
def cuMemAlloc_v2(address, size):
    block = np.zeros(size, np.uint8)
    address[0] = FAR + block.ctypes.data
    BLOCKS[address[0]] = block
    return 0 if size else 1


@function(c_uint64)
def cuMemFree_v2(address):
    del BLOCKS[address]


@function(c_uint64, c_ubyte, c_size_t)
def cuMemsetD8_v2(address, byte, size):
    view(address, size)[:] = byte


@function(c_uint64, c_void_p, c_size_t)
def cuMemcpyHtoD_v2(address, source, size):
    ctypes.memmove(view(address, size).ctypes.data, source, size)


@function(c_void_p, c_uint64, c_size_t)
def cuMemcpyDtoH_v2(destination, address, size):
    ctypes.memmove(destination, view(address, size).ctypes.data, size)


@function(c_int, POINTER(c_char_p))
def cuGetErrorName(code, name):
    name[0] = {101: b"CUDA_ERROR_INVALID_DEVICE"}.get(code, b"CUDA_ERROR_ILLEGAL_ADDRESS")


def install(real=ctypes.CDLL):
    own = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    ctypes.CDLL = lambda name, *a, **k: DRIVER if name == own else real(name, *a, **k)
