"""What a program on TensorRT's own API has around it: buffers, a stream and a tensor library.

It adds to the driver's stand-in the functions that only the capture needs.
"""

from ctypes import POINTER, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import tensorrt as trt
from fake_driver import BLOCKS, FAR, function, view

STREAM, RECORDING = 77, 78
QUEUED = []  # copies that are done only once the stream is waited for


@function(POINTER(c_int), c_int, c_uint64)
def cuPointerGetAttribute(ordinal, attribute, address):
    view(address, 1)


@function(POINTER(c_void_p))
def cuCtxGetCurrent(context):
    context[0] = 1


@function(c_void_p, POINTER(c_int))
def cuStreamIsCapturing(stream, status):
    status[0] = stream == RECORDING


@function(c_void_p)
def cuStreamSynchronize(stream):
    assert stream != RECORDING
    while stream == STREAM and QUEUED:
        QUEUED.pop(0)()


@function(POINTER(c_uint64), POINTER(c_size_t), c_uint64)
def cuMemGetAddressRange_v2(base, size, address):
    view(address, 1)
    base[0] = max(start for start in BLOCKS if start <= address)
    size[0] = BLOCKS[base[0]].size


def allocate(size):
    block = np.zeros(size, np.uint8)
    BLOCKS[FAR + block.ctypes.data] = block
    return FAR + block.ctypes.data


def upload(array, size=None):
    """The array's memory as it lies, on the stream."""
    data = np.frombuffer(array.tobytes("A") if array.flags.forc else array.base.tobytes(), np.uint8)
    address, data = allocate(size or data.size), data[:size]
    QUEUED.append(lambda: np.copyto(view(address, data.size), data))
    return address


class Tensor:
    """On the GPU, in a pool that is larger than it. It has the layout of the array."""

    def __init__(self, array):
        self.__interface = array.__array_interface__ | {"data": (upload(array, 1 << 16), False)}

    __cuda_array_interface__ = property(lambda self: self.__interface)

    def data_ptr(self):
        return self.__interface["data"][0]


def context_of(path):
    with open(path, "rb") as file:  # noqa: PTH123
        engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(file.read())
    return engine.create_execution_context()


def execute(context, stream=STREAM, **addresses):
    for name, address in addresses.items():
        context.set_tensor_address(name, address)
    return context.execute_async_v3(stream_handle=stream)


def _in_turn(context, zeros=False, outputs=trt.IExecutionContext._outputs):
    while QUEUED and not zeros:
        QUEUED.pop(0)()
    return outputs(context, zeros)


trt.IExecutionContext._outputs = _in_turn
