"""Reads an engine's tensors as the program holds them, and names a mistake in handing them over.

An engine is right for whatever bytes it gets, so such a mistake only shows against what was meant.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import wire
from . import device
from .holders import Holder

Mistake = dict[str, str]  # its kind, evidence and fix
Reading = tuple[Any, "Mistake | None"]

_FEWEST_IDS = 4


class Tensor(NamedTuple):
    """As the engine has it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    address: int
    on_host: bool
    is_fixed: bool  # its shape never varies, so its buffer has no reason to be larger

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        foreign = wire.FOREIGN.get(self.dtype)
        return (
            self.elements * (foreign[1] if foreign else 8 * np.dtype(self.dtype).itemsize) + 7
        ) // 8

    def memory(self, size: int) -> bytes:
        if not size:
            return b""
        return (ctypes.string_at if self.on_host else device.read)(self.address, size)


def read_inputs(tensors: Sequence[Tensor], near: list[Holder]) -> list[Reading]:
    found = [_read(tensor, near, _copied_from) for tensor in tensors]
    halved = [n for n, (seen, mistake) in enumerate(found) if not mistake and _is_halved(seen)]
    others = sum(bool(mistake and mistake["kind"] == "type") for _, mistake in found)
    for number in halved:
        tensor = tensors[number]
        # A model for speech may put a zero between its ids. Nothing does so to a mask.
        is_sure = len(halved) + others > 1 or "mask" in tensor.name.lower()
        if is_sure or device.room_at(tensor.address) == 2 * tensor.size:
            found[number] = _as_int64(tensor)
    return found


def read_outputs(
    tensors: Sequence[Tensor], near: list[Holder], inputs: Iterable[Any]
) -> list[Reading]:
    for given in (each for each in inputs if isinstance(each, np.ndarray)):
        near = [each for each in near if not _holds(each, given)]
    return [_read(tensor, near, _copied_to) for tensor in tensors]


def _holds(holder: Holder, given: Any) -> bool:
    """Whether it is an input's array, and so no output's."""
    if holder.host is None or holder.host.size != given.size:
        return False
    with np.errstate(all="ignore"):
        return bool(np.array_equal(holder.host.astype(given.dtype).ravel(), given.ravel()))


def _read(tensor: Tensor, near: list[Holder], by_a_copy: Any) -> Reading:
    seen = wire.unpacked(tensor.memory(tensor.size), tensor.dtype, tensor.shape)
    if tensor.on_host or tensor.dtype in wire.FOREIGN or not tensor.elements:
        return seen, None
    alike = [each for each in near if math.prod(each.shape) == tensor.elements]
    holding = [each for each in alike if each.host is None and each.address == tensor.address]
    holding = holding or by_a_copy(tensor, seen, [each for each in alike if each.host is not None])
    if not any(_is_right(tensor, each) for each in holding):
        for holder in holding:
            if mistake := _mistake(tensor, holder):
                meant = _as_held(tensor, holder, by_a_copy is _copied_from)
                if not np.array_equal(meant, seen, equal_nan=True):
                    return meant, mistake
    if room := device.short_end(tensor.address, tensor.size):
        evidence = (
            f"the buffer of {tensor.name!r} ends after {room:,} bytes, and the engine's "
            f"{tensor.dtype} values take {tensor.size:,}"
        )
        fix = "size each buffer by the engine's get_tensor_dtype() and the context's shape"
        return seen, {"kind": "size", "evidence": evidence, "fix": fix}
    return seen, None


def _copied_from(tensor: Tensor, seen: Any, hosts: list[Holder]) -> list[Holder]:
    """Those whose memory, byte for byte, is what the input holds."""

    def is_source(holder: Holder) -> bool:
        if holder.strides and min(holder.strides) <= 0:
            return False
        size = min(tensor.size, holder.host.nbytes)
        return ctypes.string_at(holder.address, size) == data[:size] and any(data[:size])

    data = seen.tobytes()
    return list(filter(is_source, hosts))


def _copied_to(tensor: Tensor, seen: Any, hosts: list[Holder]) -> list[Holder]:
    """The output is yet to be copied. Its array is one for which its buffer has been sized."""
    room = device.room_at(tensor.address)
    if not room or room == tensor.size or (room > tensor.size and not tensor.is_fixed):
        return []
    own = [each for each in hosts if each.dtype == tensor.dtype]
    return [] if own and room > tensor.size else [e for e in hosts if e.host.nbytes == room]


def _is_of_the_type(tensor: Tensor, holder: Holder) -> bool:
    """Unsigned integers of the same width are a usual way to hold any bits."""
    is_as_wide = holder.dtype.itemsize == np.dtype(tensor.dtype).itemsize
    return bool(holder.dtype == tensor.dtype or (is_as_wide and holder.dtype.kind == "u"))


def _has_its_shape(tensor: Tensor, holder: Holder) -> bool:
    return [n for n in holder.shape if n != 1] == [n for n in tensor.shape if n != 1]


def _is_right(tensor: Tensor, holder: Holder) -> bool:
    return _is_of_the_type(tensor, holder) and _has_its_shape(tensor, holder) and not holder.strides


def _mistake(tensor: Tensor, holder: Holder) -> Mistake | None:
    if not _is_of_the_type(tensor, holder):
        return _of_type(tensor, holder.dtype.name)
    if not (holder.strides and min(holder.strides) >= 0 and _has_its_shape(tensor, holder)):
        return None
    steps = tuple(stride // holder.dtype.itemsize for stride in holder.strides)
    evidence = (
        f"{tensor.name!r} is not contiguous (its strides are {steps}), and the engine takes its "
        "memory as it lies"
    )
    fix = "call .contiguous() or np.ascontiguousarray() first, and keep its result alive"
    return {"kind": "strides", "evidence": evidence, "fix": fix}


def _of_type(tensor: Tensor, held: str) -> Mistake:
    evidence = f"{tensor.name!r} is {held} in the program, and {tensor.dtype} in the engine"
    evidence += ", which read each value as two" * ((held, tensor.dtype) == ("int64", "int32"))
    fix = "give each array and buffer the type that the engine's get_tensor_dtype() names"
    return {"kind": "type", "evidence": evidence, "fix": fix}


def _as_held(tensor: Tensor, holder: Holder, is_input: bool) -> Any:
    if holder.host is not None and is_input:
        return np.array(holder.host).reshape(tensor.shape)
    step, strides = holder.dtype.itemsize, holder.strides
    last = sum((n - 1) * s for n, s in zip(holder.shape, strides)) if strides else None
    data = tensor.memory(tensor.elements * step if last is None else last + step)
    return np.ndarray(holder.shape, holder.dtype, data, strides=strides).reshape(tensor.shape)


def _is_halved(seen: Any) -> bool:
    """Whether every other value is the upper half of an int64. Pairs of numbers may look so too."""
    if getattr(seen, "dtype", None) != np.int32 or seen.ndim < 1 or seen.shape[-1] <= 2:
        return False
    low, high = seen.ravel()[: seen.size // 2 * 2].reshape(-1, 2).T
    return bool(np.count_nonzero(low) >= _FEWEST_IDS and (high == low >> 31).all())


def _as_int64(tensor: Tensor) -> Reading:
    """Its array is gone. What did not fit in the buffer is unknown, and stands as zeros."""
    room = device.room_at(tensor.address) or tensor.size
    ids = np.frombuffer(tensor.memory(2 * tensor.size), np.int64).copy()
    if room != 2 * tensor.size:  # what follows may be another tensor's
        ids[tensor.elements // 2 :] = 0
    return ids.reshape(tensor.shape), _of_type(tensor, "int64")
