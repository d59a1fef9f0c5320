"""Prints the PCI address of each CUDA device, in CUDA's order.

A program of its own, so that the caller's process never initialises CUDA.
"""

import ctypes
import sys

if __name__ == "__main__":
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    count, device, address = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetPCIBusId(address, len(address), device)
        sys.stdout.write(address.value.decode().lower().split(".")[0][-10:] + "\n")
