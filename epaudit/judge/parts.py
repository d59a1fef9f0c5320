"""Holds each part of an output to what rounding does to that part.

A part is a slice along an axis, a row, or the values of one order of magnitude. Each value lies in
several, and the one that moves least decides: box coordinates then say nothing of the scores.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from epaudit.judge import margins
from epaudit.judge.excess import Floor
from epaudit.model.values import Array

Axes = tuple[int, ...]
ByPart = dict[Axes, Array]  # each partition goes by the axes that lie inside its parts
_BLOCK = 1 << 18  # values that are worked on together, and stay in the cache meanwhile
_MOST_AXES = 6  # of a higher rank, the leading ones are taken together


class Local(NamedTuple):
    """The value that is furthest off for its place. Where all are noise, only `ratio` counts."""

    ratio: float
    position: int = 0  # in the flattened output
    error: float = 0.0
    allowed: float = 0.0  # what its error may be, to count as noise


def distance(first: Array, second: Array) -> Array:
    """In the shape that `Parts` works in. Zero where it is not finite, which is judged apart."""
    kind = first.dtype if first.itemsize >= 4 else np.float32
    with np.errstate(all="ignore"):
        gap = np.asarray(second.astype(kind, copy=False) - first.astype(kind, copy=False))
    shape = tuple(size for size in gap.shape if size > 1)
    gap = gap.reshape((-1, *shape[1 - _MOST_AXES :]) if shape[_MOST_AXES:] else shape or (1,))
    gap = np.abs(gap, out=None if gap.dtype.kind == "c" else gap)
    return gap if np.isfinite(gap.max()) else np.where(np.isfinite(gap), gap, 0)


class Parts:
    """Of one array of floats, which is not empty.

    `still`, as a share of the largest value, is the error of a part that the draws hardly move.
    """

    def __init__(self, reference: Array, floor: Floor, still: float) -> None:
        self._floor, self._drawn = floor, False
        self._size = distance(np.zeros((), reference.dtype), reference)
        self._still = still * float(self._size.max())
        self._reach = np.zeros_like(self._size)  # the furthest that any draw moved each value
        every = range(self._size.ndim)
        slices = (tuple(other for other in every if other != axis) for axis in every)
        rows = (tuple(every[start:]) for start in every[1:])
        self._norms: ByPart = dict.fromkeys(filter(None, (*slices, *rows)), np.zeros(()))

    def add(self, before: Array, after: Array, gain: float) -> None:
        moved, self._drawn = distance(before, after), True
        moved /= gain
        np.maximum(self._reach, moved, out=self._reach)
        for axes, norms in self._norms_of(moved).items():
            self._norms[axes] = np.maximum(self._norms[axes], norms)

    def scale(self) -> Array:
        """How far rounding may move each value. Before any draw, a floor of its part's largest."""
        blocks = [scale for _, scale in self._scales(*self._moves())]
        return np.concatenate(blocks).reshape(self._size.shape)

    def worst(self, error: Array) -> Local:
        """`error` is a `distance`. A part's L2 norm counts too: it shows less, if all over it."""
        (peaks, totals), table = self._moves(), _table(error)
        position, ratio, allowed, part = 0, -1.0, 0.0, None
        for rows, scale in self._scales(peaks, totals):
            with np.errstate(over="ignore"):
                scale *= margins.PART_SLACK if self._drawn else 1
            ratios = _ratios(table[rows], scale)
            if (largest := float(ratios.flat[inside := int(ratios.argmax())])) > ratio:
                position, ratio = rows.start * table.shape[1] + inside, largest
                allowed = margins.THRESHOLD * float(scale.flat[inside])
        for axes, errors in self._norms_of(error).items() if self._drawn else ():
            members = error.size // errors.size
            drawn = self._widened(self._norms[axes], peaks[axes], totals[axes], members**0.5)
            parts = _ratios(errors, np.maximum(drawn, self._least_norms[axes]))
            if (largest := float(parts.max())) > ratio:
                ratio, part = largest, parts == largest
        if part is not None and ratio > margins.THRESHOLD:
            position = int(np.where(part, error, 0).argmax())
            allowed = float(error.flat[position]) * margins.THRESHOLD / ratio
        return Local(ratio, position, float(error.flat[position]), allowed)

    def keeps(self, error: Array, floors: float) -> bool:
        """Whether each value is within this many floors of its own size."""
        return all((e <= floors * self._least(size)).all() for e, size in self._beside(error))

    def loses(self, error: Array) -> bool:
        """Whether any value is off by half of itself, as a sum that cancels may be."""
        least = margins.THRESHOLD * self._floor.absolute
        return any((2 * each > size + least).any() for each, size in self._beside(error))

    def _beside(self, values: Array) -> Iterator[tuple[Array, Array]]:
        """Each block of them, with the sizes at their places."""
        table, sizes = _table(values), _table(self._size)
        return ((table[rows], sizes[rows]) for rows in _blocks(table))

    def _least(self, size: Array) -> Array:
        return np.asarray(self._floor.relative * size + self._floor.absolute)

    @cached_property
    def _least_norms(self) -> ByPart:
        return self._norms_of(self._least(self._size))

    def _moves(self) -> tuple[ByPart, ByPart]:
        """The largest and the sum, in each part, of how far its values may have moved."""
        values, factor = (self._reach, 1.0) if self._drawn else (self._size, self._floor.relative)
        with np.errstate(over="ignore"):
            peaks, totals = (
                {axes: factor * each for axes, each in self._reduced(how, values).items()}
                for how in (np.maximum, np.add)
            )
        return peaks, totals

    def _scales(self, peaks: ByPart, totals: ByPart) -> Iterator[tuple[slice, Array]]:
        """Block by block. Every part but a column or an order of magnitude holds whole rows."""
        sizes, lead = _table(self._size), (*self._size.shape[:-1], 1)
        top = self._reach.max() if self._drawn else self._floor.relative * self._size.max()
        by_row = np.full(lead, max(float(top), self._still), sizes.dtype)
        by_column = np.full(sizes.shape[1], np.inf, sizes.dtype)
        with np.errstate(over="ignore"):
            for axes in self._norms:
                widened = self._widened(peaks[axes], peaks[axes], totals[axes])
                if len(lead) - 1 in axes:
                    np.minimum(by_row, widened, out=by_row)
                else:
                    by_column = widened.ravel()
            by_octave = self._by_magnitude() if self._drawn else None
        for rows in _blocks(sizes):
            scale = np.minimum(_table(by_row)[rows], by_column)
            if by_octave is not None:
                np.minimum(scale, by_octave.take(self._octaves[rows]), out=scale)
            yield rows, np.maximum(scale, self._least(sizes[rows]), out=scale)

    @cached_property
    def _octaves(self) -> Array:
        """Each value's order of magnitude, from 1. Zeros have their own."""
        sizes = _table(self._size)
        octaves = np.empty(sizes.shape, np.int16)
        for rows in _blocks(sizes):
            octaves[rows] = np.frexp(sizes[rows])[1]
        octaves -= octaves.min() - 1
        octaves *= sizes != 0
        return octaves

    def _by_magnitude(self) -> Array:
        reach, count = _table(self._reach), int(self._octaves.max()) + 1
        peaks, totals = np.zeros(count, reach.dtype), np.zeros(count)
        for rows in _blocks(reach):
            octaves, moved = self._octaves[rows].astype(np.intp).ravel(), reach[rows].ravel()
            totals += np.bincount(octaves, moved, count)
            further = np.flatnonzero(moved > peaks.take(octaves))  # few, after the first block
            np.maximum.at(peaks, octaves[further], moved[further])
        return self._widened(peaks, peaks, totals)

    def _reduced(self, how: np.ufunc, values: Array, rows: Array | None = None) -> ByPart:
        """`rows` are the values reduced along their last axis, from which most parts follow."""
        rows = how.reduce(values, -1, keepdims=True) if rows is None else rows
        last = rows.ndim - 1
        return {a: how.reduce(rows if last in a else values, a, keepdims=True) for a in self._norms}

    def _norms_of(self, values: Array) -> ByPart:
        table, shape = _table(values), values.shape
        rows, columns = (
            np.einsum(f"ij,ij->{kept}", table, table, dtype=np.float64) for kept in "ij"
        )
        columns = columns.reshape(*[1] * (len(shape) - 1), -1)
        squares = self._reduced(np.add, columns, rows.reshape(*shape[:-1], 1))
        return {axes: np.sqrt(each) for axes, each in squares.items()}

    def _widened(self, figures: Array, peaks: Array, totals: Array, stills: float = 1) -> Array:
        """Where few values move, all may have moved little by chance; the more so in many parts."""
        moving = np.maximum(_ratios(totals, peaks), 1)
        widened = figures * (margins.PART_CHANCE * peaks.size) ** (0.5 / moving)
        is_still = moving < margins.PART_MOVING
        return np.asarray(np.maximum(widened, is_still * (stills * self._still)), figures.dtype)


def _table(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _blocks(table: Array) -> Iterator[slice]:
    rows = max(1, _BLOCK // table.shape[1])
    return (slice(start, start + rows) for start in range(0, len(table), rows))


def _ratios(errors: Array, allowed: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.fmax(errors / allowed, 0))  # 0 / 0 is 0
