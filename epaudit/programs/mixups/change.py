"""One step between two inputs, and when two inputs count as the same."""

from typing import NamedTuple

import numpy as np

from epaudit.model.values import Array, is_float, name_of

# Preprocessing is a short chain of operations, which two languages may round differently.
_ROUNDINGS = 64 * float(np.finfo(np.float32).eps)
_SAMPLED = 4096


class Change(NamedTuple):
    kind: str
    detail: str


def numbers(array: Array) -> Array:
    return array.astype(np.float64)


def sampled(size: int) -> Array:
    """Places in a flat array. They are the same for each array of that size."""
    return np.arange(size) if size <= _SAMPLED else np.random.default_rng(0).choice(size, _SAMPLED)


def is_close(first: Array, second: Array) -> bool:
    """To within rounding, value by value. Values near zero are held to the size of a usual one."""
    if first.shape != second.shape:
        return False
    floats = [each for each in (first, second) if is_float(name_of(each))]
    if not floats or "string" in (name_of(first), name_of(second)):
        return bool(np.all(first == second))
    narrow = [
        2.0 ** (-7 if name_of(each) == "bfloat16" else -10) for each in floats if each.itemsize < 4
    ]
    unit, first, second = max([_ROUNDINGS, *narrow]), numbers(first), numbers(second)
    sizes = np.abs(second.flat[sampled(second.size)])
    usual = np.median(sizes) if (sizes := sizes[np.isfinite(sizes) & (sizes > 0)]).size else 0
    return bool(np.allclose(first, second, unit, unit * usual, equal_nan=True))
