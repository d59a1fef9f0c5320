"""Reads what an application hands to a session, on any device, as `wire` writes it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import wire


class Buffer(NamedTuple):
    """Memory that was bound by its address."""

    device: str
    device_id: int
    shape: tuple[int, ...]
    address: int


class Reader:
    """Of the inputs and outputs of one session."""

    def __init__(self, session: Any) -> None:
        declared = (*session.get_inputs(), *session.get_overridable_initializers())
        self._session = session
        self._types = {each.name: each.type for each in (*declared, *session.get_outputs())}

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {n: read(v, self._types.get(n, ""), self._session) for n, v in given.items()}

    def places(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {n: place_of(v, self._types.get(n, "")) for n, v in given.items()}


def element_type(declared: str) -> str:
    """Of ONNX Runtime's name for a type, such as seq(tensor(float))."""
    return wire.dtype_name(declared.rpartition("(")[2].strip(")"))


def shape_of(value: Any) -> Any:
    """Quickly, since every call asks."""
    shape = getattr(value, "shape", None)
    if callable(shape):
        return tuple(shape()) if value.is_tensor() else None
    return len(value) if shape is None and isinstance(value, list) else shape


def place_of(value: Any, declared: str) -> tuple[str, int, int] | None:
    """The device, the address and the bytes of a tensor."""
    if isinstance(value, np.ndarray):
        return "cpu", value.ctypes.data, value.nbytes
    if (buffer := buffer_of(value)) is None or not declared.startswith("tensor"):
        return None
    return buffer.device, buffer.address, _bytes(buffer, element_type(declared))


def read(value: Any, declared: str, session: Any) -> Any:
    """`declared` is the type that the session gives it."""
    dtype = element_type(declared)
    if value is None or isinstance(value, dict):
        return value
    if declared.startswith("seq("):
        return [read(item, declared[4:-1], session) for item in value]
    if _is_opaque(value):
        return _through_binding(session, lambda b, name: b.bind_ortvalue_output(name, value))
    is_own = hasattr(value, "numpy") and dtype not in wire.FOREIGN
    if not is_own and (buffer := buffer_of(value)):
        data = _copy(buffer, _bytes(buffer, dtype), session)
        return wire.unpacked(data, dtype, buffer.shape)
    if isinstance(value, list):
        return np.array(value, object if dtype == "string" else dtype)
    array = np.asarray(value.numpy() if is_own else value)
    return wire.Bits(dtype, array.view(wire.container(dtype))) if dtype in wire.FOREIGN else array


def buffer_of(value: Any) -> Buffer | None:
    """The memory of an OrtValue that is a tensor."""
    if isinstance(value, Buffer):
        return value
    if not (hasattr(value, "is_tensor") and value.is_tensor()) or _is_opaque(value):
        return None
    shape = tuple(value.shape())
    return Buffer(value.device_name(), 0, shape, value.data_ptr() if math.prod(shape) else 0)


def _is_opaque(value: Any) -> bool:
    """Whether its memory has no address, as with WebGPU."""
    return bool(getattr(value, "_is_webgpu_buffer", False))


def _bytes(buffer: Buffer, dtype: str) -> int:
    if dtype == "string":
        return 0
    bits = wire.FOREIGN[dtype][1] if dtype in wire.FOREIGN else 8 * np.dtype(dtype).itemsize
    return (math.prod(buffer.shape) * bits + 7) // 8


def _copy(buffer: Buffer, size: int, session: Any) -> bytes:
    if buffer.device == "cpu" or not size:
        return ctypes.string_at(buffer.address, size) if size else b""
    place = buffer.device, buffer.device_id, np.uint8, [size], buffer.address
    return bytes(_through_binding(session, lambda b, name: b.bind_output(name, *place)))


def _through_binding(session: Any, bind: Callable[[Any, str], None]) -> Any:
    """The session can copy from any device that it runs on, if the memory poses as an output."""
    binding = session.io_binding()
    bind(binding, next(e.name for e in session.get_outputs() if e.type.startswith("tensor")))
    return binding.copy_outputs_to_cpu()[0]
