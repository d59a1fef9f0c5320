"""Prints CUDA's devices as JSON, in CUDA's order.

A program of its own, so that the caller's process never initialises CUDA.
"""

import ctypes
import json
import sys

_MAJOR, _MINOR = 75, 76  # the attributes that make up the compute capability

if __name__ == "__main__":
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    address, name = ctypes.create_string_buffer(32), ctypes.create_string_buffer(256)
    memory, found = ctypes.c_size_t(), []
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetPCIBusId(address, len(address), device)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        bus = address.value.decode().lower().split(".")[0][-10:]
        found.append([bus, name.value.decode(), f"{major.value}.{minor.value}", memory.value])
    json.dump(found, sys.stdout)
