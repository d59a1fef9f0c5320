"""Reads a GPU's memory without disturbing the program whose memory it is."""

from __future__ import annotations

from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from .. import trt_device
from ..trt_device import call

_ORDINAL = 9  # of the attributes of a pointer


def device_of(address: int) -> int:
    """Its GPU. A thread that has not used CUDA yet is given that, as TensorRT is about to do."""
    ordinal, context = c_int(), c_void_p()
    call("cuPointerGetAttribute", byref(ordinal), _ORDINAL, c_uint64(address))
    call("cuCtxGetCurrent", byref(context))
    if not context.value:
        trt_device.use(ordinal.value)
    return ordinal.value


def is_recording(stream: int) -> bool:
    """Whether work goes into a CUDA graph. To wait for the stream would then break that."""
    status = c_int()
    if stream:
        call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def wait(stream: int) -> None:
    call("cuStreamSynchronize", c_void_p(stream))


def room_at(address: int) -> int | None:
    """The bytes from there to the end of its allocation, if the driver knows them."""
    base, size = c_uint64(), c_size_t()
    with suppress(RuntimeError):
        call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
        return base.value + size.value - address
    return None


def short_end(address: int, size: int) -> int | None:
    """The bytes that are there, if they are fewer. Virtual memory goes on in another allocation."""
    if not (room := room_at(address)) or room >= size:
        return None
    with suppress(RuntimeError):
        trt_device.read(address, (size,), "uint8")
        return None
    return room


def read(address: int, size: int) -> bytes:
    """Zeros stand for what lies beyond the buffer."""
    there = short_end(address, size) or size
    return bytes(trt_device.read(address, (there,), "uint8").data).ljust(size, b"\0")
