"""How much of an output is lost, where any loss is rounding and only its size is in question."""

import math
from typing import NamedTuple

import numpy as np

from epaudit.judge import margins
from epaudit.judge.spread import flatten, is_continuous, measure
from epaudit.model.rounding import APPROXIMATION
from epaudit.model.values import SMALLEST_NORMAL, Array, Values


class LostPart(NamedTuple):
    """Slices along one axis that are mostly error, though the whole may be close."""

    axis: int
    slices: tuple[int, ...]
    error: float  # relative, of the worst
    worst: tuple[int, ...]  # the position of the worst value in it


def lost_part(expected: Array, got: Array) -> LostPart | None:
    """Scores that share one scale with boxes are the usual case."""
    if expected.shape != got.shape or not is_continuous(expected) or expected.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):
        size = np.abs(np.nan_to_num(expected.astype(np.float32), posinf=0, neginf=0))
        error = np.abs(np.nan_to_num(got.astype(np.float32) - expected, posinf=0, neginf=0))
        for axis, count in enumerate(expected.shape):
            if count < 2 or expected.size < margins.LOST_VALUES * count:
                continue
            others = tuple(each for each in range(expected.ndim) if each != axis)
            ratios = np.sqrt(np.square(error).sum(others) / np.square(size).sum(others))
            ratios[size.max(others) <= margins.LOST_FROM * min(1, size.max())] = 0
            if (lost := np.flatnonzero(ratios > margins.LOST)).size:
                worst = int(ratios.argmax())
                part = np.take(error, [worst], axis)
                index = [int(n) for n in np.unravel_index(part.argmax(), part.shape)]
                index[axis] = worst
                return LostPart(axis, tuple(lost.tolist()), float(ratios[worst]), tuple(index))
    return None


def without_shifts(expected: Array, got: Array) -> float:
    """The relative error of logits, once each row's mean is taken away on both sides."""
    first, second = (flatten(a - a.mean(-1, np.float64, keepdims=True)) for a in (expected, got))
    error = measure(first, second).relative
    return math.inf if error is None else error


def negligible(approximates: bool) -> float:
    """The largest absolute error that no relative one can make a matter of."""
    return margins.NEGLIGIBLE * (APPROXIMATION if approximates else SMALLEST_NORMAL)


def loss(expected: Values, got: Values, parts: bool = False, least: float = 0) -> float:
    """The largest relative error of any output or, with `parts`, of a lost part. Inf for none.

    An output that is off by no more than `least` anywhere has none.
    """
    errors = [0.0]
    for name, value in expected.items():
        ours, theirs = flatten(value), flatten(got.get(name))
        if (error := (spread := measure(ours, theirs)).relative) is None:
            return math.inf
        errors.append(error * (spread.peak * spread.scale > least))
        if parts and (part := lost_part(ours.array, theirs.array)):
            errors.append(part.error)
    return max(errors)
