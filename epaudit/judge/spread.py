"""Summarises how two outputs differ. A target's error and the envelope are both such summaries.

Arrays are read a block at a time, so that judging needs no float64 copy of a large output.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from epaudit.base import shape_text
from epaudit.judge import margins
from epaudit.model.values import Array, Value, is_float, name_of

_BLOCK = 1 << 18
LOWEST = -160  # the exponent of the histogram's first bin
_BINS = 320


class Flat(NamedTuple):
    array: Array
    layout: str  # equal for two values that can be compared element by element


class Spread(Struct, frozen=True, kw_only=True):
    """Lengths are in units of `scale`, which keeps the squares of large float64 values finite."""

    comparable: bool = True  # the layouts and types agree
    continuous: bool = True
    size: int = 0
    differing: int = 0
    nonfinite: int = 0  # positions where only one side is NaN, or not the same infinity
    scale: float = 1.0
    l2: float = 0.0
    peak: float = 0.0
    worst: int = 0
    reference_l2: float = 0.0
    reference_peak: float = 0.0
    cosine: float | None = None
    outsized: float = 0.0  # the largest relative error among values that are left out of the rest
    counts: dict[int, int] = {}  # of errors, by the exponent below them

    @property
    def relative(self) -> float | None:
        """The relative L2 error or, for values that move in steps, the share that differs."""
        if not self.comparable or self.nonfinite:
            return None
        if not self.continuous:
            return self.differing / max(self.size, 1)
        if not self.l2:
            return self.outsized
        return self.l2 / self.reference_l2 if self.reference_l2 else None


def flatten(value: Value) -> Flat:
    """A sequence or a map becomes one array. Its structure is then its layout."""
    if isinstance(value, np.ndarray):
        return Flat(value, shape_text(value.shape))
    if value is None:
        return Flat(np.empty(0), "no value")
    if isinstance(value, dict):
        keys = sorted(value)
        return Flat(np.array([value[key] for key in keys]), f"a map of {keys}")
    parts = [flatten(item) for item in value]
    if not parts:
        return Flat(np.empty(0), "an empty sequence")
    if len({part.layout for part in parts}) == 1:
        return Flat(np.stack([p.array for p in parts]), f"{len(parts)} times {parts[0].layout}")
    layout = f"a sequence of {', '.join(part.layout for part in parts)}"
    return Flat(np.concatenate([part.array.ravel() for part in parts]), layout)


def is_continuous(array: Array) -> bool:
    """Floats of 8 bits or fewer move in steps, as quantised integers do."""
    name = name_of(array)
    return (is_float(name) or "complex" in name) and array.itemsize > 1


def identical(first: Array, second: Array) -> bool:
    if first.shape != second.shape or name_of(first) != name_of(second):
        return False
    if name_of(first) == "string":
        return bool((first == second).all())
    pairs = zip(_blocks(first), _blocks(second), strict=True)
    return all(a.tobytes() == b.tobytes() for a, b in pairs)


def measure(expected: Flat, got: Flat) -> Spread:
    reference, target = expected.array, got.array
    if expected.layout != got.layout or name_of(reference) != name_of(target):
        return Spread(comparable=False)
    if reference.dtype.kind == "c":
        reference, target = (np.stack([a.real, a.imag], -1) for a in (reference, target))
    with np.errstate(all="ignore"):
        return _Sums(reference).of(reference, target)


def _blocks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def _exponents(magnitudes: Array) -> Array:
    """Counts by octave. Zeros land in the first bin, which is not used."""
    counts = np.bincount(magnitudes.view(np.int64) >> 52, minlength=2048)
    return np.add.reduceat(counts, [0, *range(1024 + LOWEST, 1023 + LOWEST + _BINS)])


def _magnitudes(reference: Array) -> Iterator[Array]:
    for block in _blocks(reference):
        values = np.abs(block.astype(np.float64))
        yield values if np.isfinite(values.max()) else values[np.isfinite(values)]


def _largest(reference: Array) -> float:
    if reference.size and reference.dtype in (np.float32, np.float64):
        quick = max(float(reference.max()), -float(reference.min()))
        if math.isfinite(quick):
            return quick
    return max((float(block.max(initial=0)) for block in _magnitudes(reference)), default=0.0)


def _outsized_from(reference: Array, largest: float) -> float:
    if largest < margins.OUTSIZED_FROM:
        return math.inf
    used = np.flatnonzero(sum(map(_exponents, _magnitudes(reference)), np.zeros(_BINS))[1:]) + 1
    for below, above in itertools.pairwise(used):
        if (
            above - below > margins.OUTSIZED_GAP
            and 2.0 ** (above + LOWEST) >= margins.OUTSIZED_FROM
        ):
            return float(2.0 ** (above + LOWEST))
    return math.inf


class _Sums:
    def __init__(self, reference: Array) -> None:
        self.continuous = is_continuous(reference)
        # Wider integers are ids, counts or hashes: off by one is as wrong as off by a thousand.
        self.sized = self.continuous or (reference.itemsize <= 2 and reference.dtype.kind != "O")
        largest = _largest(reference) if self.continuous else 0.0
        self.cut = _outsized_from(reference, largest)
        extreme = largest > 1e38 or 0 < largest < 1e-30
        self.scale = 2.0 ** math.floor(math.log2(min(largest, self.cut))) if extreme else 1.0
        self.nonfinite = self.differing = self.first_nonfinite = 0
        self.outsized = 0.0
        self.work = np.empty((3, min(reference.size, _BLOCK)))  # fresh memory would double the time

    def of(self, reference: Array, target: Array) -> Spread:
        counts, squares = np.zeros(_BINS, np.int64), np.zeros(4)
        peak, worst, reference_peak, start = 0.0, 0, 0.0, 0
        for first, second in zip(_blocks(reference), _blocks(target), strict=True):
            a, b, error = self._errors(first, second, start)
            if (largest := float(error[position := int(error.argmax())])) > peak:
                peak, worst = largest, start + position
            reference_peak = max(reference_peak, float(a.max()), -float(a.min()))
            squares += [np.einsum("i,i", x, y) for x, y in ((error, error), (a, a), (b, b), (a, b))]
            counts += _exponents(error)
            start += _BLOCK
        l2, reference_l2, target_l2 = map(math.sqrt, squares[:3])
        has_angle = self.continuous and 0 < reference_l2 * target_l2 < math.inf
        return Spread(
            continuous=self.continuous,
            size=reference.size,
            differing=self.differing,
            nonfinite=self.nonfinite,
            scale=self.scale,
            l2=min(l2, 1e300),
            peak=min(peak, 1e300),
            worst=self.first_nonfinite if self.nonfinite else worst,
            reference_l2=reference_l2,
            reference_peak=reference_peak,
            cosine=float(squares[3] / (reference_l2 * target_l2)) if has_angle else None,
            outsized=min(self.outsized, 1e300),
            counts={int(i) + LOWEST: int(counts[i]) for i in np.flatnonzero(counts) if i},
        )

    def _errors(self, first: Array, second: Array, start: int) -> tuple[Array, Array, Array]:
        """Both blocks in float64 and the size of their difference, all zero where set aside."""
        a, b, error = self.work[:, : first.size]
        if not self.sized:
            a[:], b[:], error[:] = 0, 0, first != second
            self.differing += int(error.sum())
            return a, b, error
        a[:], b[:] = first, second
        if not math.isfinite(a.sum() + b.sum()):
            aside = ~(np.isfinite(a) & np.isfinite(b))
            wrong = aside & (a != b) & ~(np.isnan(a) & np.isnan(b))
            if wrong.any() and not self.nonfinite:
                self.first_nonfinite = start + int(wrong.argmax())
            self.nonfinite += int(wrong.sum())
            a[aside] = b[aside] = 0
        self.differing += int(np.count_nonzero(a != b))
        if self.cut < math.inf:
            aside = np.abs(a) >= self.cut
            self.outsized = max(
                self.outsized, float(np.abs(b[aside] / a[aside] - 1).max(initial=0))
            )
            a[aside] = b[aside] = 0
        if self.scale != 1:
            a, b = a / self.scale, b / self.scale
        return a, b, np.abs(np.subtract(b, a, out=error), out=error)
