"""Parses a model file while leaving its weights on disk.

Protobuf would hold the weights twice. This walks the wire format instead, and turns each large
tensor into external data that points back into the same file.
"""

import mmap
import sys
from pathlib import Path

from onnx import ModelProto, TensorProto

# Smaller tensors stay inline: shape inference must be able to read them.
INLINE_BYTES = 1024

# For each message, the fields that lead towards tensors (numbers from onnx.proto).
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_TENSOR_BYTES = {4, 9}  # packed float_data has the same bytes as raw_data
_FIXED_SIZES = {1: 8, 5: 4}


def read_skeleton(path: Path) -> ModelProto:
    """Raises ValueError, IndexError or protobuf's DecodeError if the file is no model."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = ModelProto()
        model.ParseFromString(_lighten(data, 0, len(data), "model", path.name))
        return model


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _lighten(data: mmap.mmap, start: int, end: int, message: str, location: str) -> bytes:
    pieces, pointer = [], TensorProto()
    copied = position = start
    while position < end:
        field_start = position
        key, position = _read_varint(data, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == 0:
            _, position = _read_varint(data, position)
            continue
        if wire_type == 2:
            length, position = _read_varint(data, position)
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise ValueError("not protobuf")
        body, position = position, position + length
        if position > end:
            raise ValueError("cut short")
        if length <= INLINE_BYTES:
            continue
        if message == "tensor" and number in _TENSOR_BYTES:
            point_at(pointer, location, body, length)
            replacement = b""
            _release_pages(data)
        elif number in _ROUTES[message]:
            inner = _lighten(data, body, position, _ROUTES[message][number], location)
            replacement = _varint(key) + _varint(len(inner)) + inner
        else:
            continue
        pieces += [data[copied:field_start], replacement]
        copied = position
    # The pointer goes last, so that it beats any data_location that the tensor states itself.
    return b"".join([*pieces, data[copied:end], pointer.SerializeToString()])


def _release_pages(data: mmap.mmap) -> None:
    # Touching one byte can map megabytes around it, which would count as this process's memory.
    if sys.platform != "win32":
        data.madvise(mmap.MADV_DONTNEED)


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("not protobuf")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
