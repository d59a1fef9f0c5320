"""Finds the arrays that a program has at hand, which say what it meant by some memory.

An engine is given addresses alone. The search keeps near the frames that have made the call.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 5000, 256, 5
_NO_HOLDERS = (ModuleType, type, FunctionType, FrameType, str, bytes, int, float)
_ON_A_GPU = "__cuda_array_interface__"  # of PyTorch, CuPy, PyCUDA and Numba


class Holder(NamedTuple):
    """One array."""

    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it is contiguous
    host: Any = None  # the array itself, unless it is on a GPU


def holders() -> list[Holder]:
    found = []
    for each in _near():
        with suppress(Exception):  # a tensor on the CPU, or of a type that numpy lacks
            if issubclass(type(each), np.ndarray):
                found.append(_holder(each.__array_interface__, each))
            elif hasattr(type(each), _ON_A_GPU):
                is_torch = type(each).__module__.startswith("torch")
                found.append(_holder(getattr(each.detach() if is_torch else each, _ON_A_GPU), None))
    return [each for each in found if each.dtype.kind in "biuf"]


def _holder(interface: dict[str, Any], host: Any) -> Holder:
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    step, is_dense = dtype.itemsize, True
    for size, stride in reversed(list(zip(shape, strides := interface.get("strides") or ()))):
        step, is_dense = step * size, is_dense and (size == 1 or stride == step)
    return Holder(interface["data"][0], dtype, shape, None if is_dense else tuple(strides), host)


def _near() -> Iterator[Any]:
    """The nearest first."""
    pending, seen = deque((value, 0) for value in _variables()), set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        each, depth = pending.popleft()
        if id(each) in seen or issubclass(type(each), _NO_HOLDERS):
            continue
        seen.add(id(each))
        yield each
        if depth < _DEEPEST and not (type(each) in (list, tuple, dict) and len(each) > _MOST_ITEMS):
            pending += ((item, depth + 1) for item in gc.get_referents(each)[:_MOST_ITEMS])


def _variables() -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    modules = {}
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield from list(frame.f_locals.values())
            modules[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    for names in modules.values():
        yield from list(names.values())
