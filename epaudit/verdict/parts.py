"""Holds each part of an output to what rounding does to that part.

A part is a slice along an axis, a row, or the values of one order of magnitude. Each value lies in
several, and the one that moves least decides: box coordinates then say nothing of the scores.
"""

from typing import NamedTuple

import numpy as np

from epaudit.model.values import Array
from epaudit.verdict import margins
from epaudit.verdict.excess import Floor

Axes = tuple[int, ...]
_MOST_AXES = 6  # of a higher rank, the leading ones are taken together


class Local(NamedTuple):
    """The value that is furthest off for its place."""

    ratio: float
    position: int = 0  # in the flattened output
    error: float = 0.0
    allowed: float = 0.0  # what its error may be, to count as noise


class Parts:
    """Of one array of floats, which is not empty.

    `still`, as a share of the largest value, is the error of a part that the draws hardly move.
    """

    def __init__(self, reference: Array, floor: Floor, still: float) -> None:
        shape = tuple(size for size in reference.shape if size > 1)
        self._shape = (-1, *shape[1 - _MOST_AXES :]) if shape[_MOST_AXES:] else shape or (1,)
        self._floor, self._drawn = floor, False
        self._size = self.distance(np.zeros((), reference.dtype), reference)
        self._still = still * float(self._size.max())
        self._reach = np.zeros_like(self._size)  # the furthest that any draw moved each value
        # Each partition is given by the axes that lie inside its parts.
        every = range(self._size.ndim)
        slices = (tuple(other for other in every if other != axis) for axis in every)
        rows = (tuple(every[start:]) for start in every[1:])
        self._norms = dict.fromkeys(filter(None, (*slices, *rows)), np.zeros(()))

    def distance(self, first: Array, second: Array) -> Array:
        """Zero where it is not finite, which is judged apart."""
        kind = first.dtype if first.itemsize >= 4 else np.float32
        with np.errstate(all="ignore"):
            gap = np.abs(second.astype(kind, copy=False) - first.astype(kind, copy=False))
        gap = np.asarray(gap).reshape(self._shape)
        return gap if np.isfinite(gap.max()) else np.where(np.isfinite(gap), gap, 0)

    def add(self, before: Array, after: Array, gain: float) -> None:
        """Take in one draw."""
        moved, self._drawn = self.distance(before, after) / gain, True
        np.maximum(self._reach, moved, out=self._reach)
        for axes, norms in self._norms.items():
            self._norms[axes] = np.maximum(norms, _norms(moved, axes))

    def scale(self) -> Array:
        """How far rounding may move each value. Before any draw, a floor of its part's largest."""
        reach = self._reach if self._drawn else self._floor.relative * self._size
        scale = np.full_like(reach, max(float(reach.max()), self._still))
        with np.errstate(over="ignore"):
            for axes in self._norms:
                peaks, totals = _peaks(reach, axes)
                np.minimum(scale, self._widened(peaks, peaks, totals), out=scale)
            if self._drawn:
                np.minimum(scale, self._by_magnitude(), out=scale)
        return np.maximum(scale, self._least(), out=scale)

    def worst(self, error: Array) -> Local:
        """`error` is a `distance`. A part's L2 norm counts too: it shows less, if all over it."""
        scale = self.scale() * (margins.PART_SLACK if self._drawn else 1)
        ratios = _ratios(error, scale)
        position, ratio = int(ratios.argmax()), float(ratios.max())
        allowed = margins.THRESHOLD * float(scale.flat[position])
        for axes, norms in self._norms.items() if self._drawn else ():
            peaks, totals = _peaks(self._reach, axes)
            members = error.size // peaks.size
            drawn = self._widened(norms, peaks, totals, members**0.5)
            parts = _ratios(_norms(error, axes), np.maximum(drawn, _norms(self._least(), axes)))
            if (largest := float(parts.max())) > ratio:
                position = int(np.where(parts == largest, error, 0).argmax())
                ratio = largest
                allowed = float(error.flat[position]) * margins.THRESHOLD / largest
        return Local(ratio, position, float(error.flat[position]), allowed)

    def keeps(self, error: Array, floors: float) -> bool:
        """Whether each value is within this many floors of its own size."""
        return bool((error <= floors * self._least()).all())

    def loses(self, error: Array) -> bool:
        """Whether any value is off by half of itself, as a sum that cancels may be."""
        return bool((2 * error > self._size + margins.THRESHOLD * self._floor.absolute).any())

    def _least(self) -> Array:
        return np.asarray(self._floor.relative * self._size + self._floor.absolute)

    def _by_magnitude(self) -> Array:
        size, reach = self._size.ravel(), self._reach.ravel()
        octaves = np.frexp(size)[1]
        octaves -= octaves.min() - 1
        octaves[size == 0] = 0
        totals = np.bincount(octaves, reach)
        peaks = np.zeros(totals.size, reach.dtype)
        np.maximum.at(peaks, octaves, reach)
        return self._widened(peaks, peaks, totals)[octaves].reshape(self._size.shape)

    def _widened(self, figures: Array, peaks: Array, totals: Array, stills: float = 1) -> Array:
        """Where few values move, all may have moved little by chance; the more so in many parts."""
        moving = np.maximum(_ratios(totals, peaks), 1)
        widened = figures * (margins.PART_CHANCE * peaks.size) ** (0.5 / moving)
        is_still = moving < margins.PART_MOVING
        return np.asarray(np.maximum(widened, is_still * (stills * self._still)), figures.dtype)


def _peaks(reach: Array, axes: Axes) -> tuple[Array, Array]:
    return reach.max(axes, keepdims=True), reach.sum(axes, keepdims=True)


def _norms(values: Array, axes: Axes) -> Array:
    every = list(range(values.ndim))
    kept = [axis for axis in every if axis not in axes]
    squares = np.einsum(values, every, values, every, kept, dtype=np.float64)
    return np.expand_dims(np.sqrt(squares), axes)


def _ratios(errors: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(errors > 0, np.fmax(errors / allowed, 0), 0)
