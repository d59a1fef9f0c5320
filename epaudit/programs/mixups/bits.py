"""Mistakes of type: the right values, written or read as something else."""

from collections.abc import Iterator

import numpy as np

from epaudit.model.values import Array, in_numpy, name_of
from epaudit.programs.mixups.change import Change, is_close, numbers

_TYPES = ("int64", "int32", "float64", "float32", "float16", "uint8")
_FEWEST = 4  # values, of which a coincidence is unlikely


def of_type(here: Array, there: Array) -> Change | None:
    if here.shape != there.shape or not all(in_numpy(name_of(each)) for each in (here, there)):
        return None
    for side, wrong, right in (("here", here, there), ("there", there, here)):
        for words in _mistakes(np.ascontiguousarray(wrong).ravel(), right.ravel()):
            return Change("type", f"{side}, {words}")
    return None


def _mistakes(wrong: Array, right: Array) -> Iterator[str]:
    if wrong.size < _FEWEST or wrong.dtype.kind not in "fiu":
        return
    if wrong.itemsize > 1 and is_close(wrong.byteswap(), right):
        yield "the bytes of each value are in the other order"
    for name in (each for each in _TYPES if each != wrong.dtype.name):
        count = min(wrong.nbytes // np.dtype(name).itemsize, wrong.size)
        written = np.frombuffer(wrong.data, name, count)
        if count > 1 and np.ptp(right[:count]) and is_close(written, right[:count]):
            yield f"{name} values were written to memory that is read as {wrong.dtype.name}"
    if wrong.dtype.kind == "f" and np.array_equal(wrong, right.astype(np.float16)):
        yield "the values went through float16"
    if wrong.any() and any(np.array_equal(wrong, cut(right)) for cut in (np.trunc, np.rint)):
        yield "the values were cut to whole numbers"
    if _has_wrapped(numbers(wrong), numbers(right)):
        yield "bytes were read as signed, so the levels from 128 up have wrapped around"


def _has_wrapped(wrong: Array, right: Array) -> bool:
    """The upper values have all dropped by one amount, to below the rest."""
    drop = (right - wrong).max()
    upper = right - wrong > drop / 2
    if not drop > np.ptp(right) or upper.all() or right[upper].min() <= right[~upper].max():
        return False
    return is_close(wrong + drop * upper, right)
