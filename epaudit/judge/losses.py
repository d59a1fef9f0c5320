"""How much of an output is lost, where any loss is rounding and only its size is in question."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from epaudit.backends import Run, read_values
from epaudit.backends.values import shapes_in
from epaudit.judge import margins
from epaudit.judge.spread import Spread, flatten, is_continuous, measure
from epaudit.model.rounding import APPROXIMATION
from epaudit.model.values import SMALLEST_NORMAL, Array, Values

FEW_VALUES = 64  # so many can all lie near zero by chance, as the logits of a toss-up do
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 64  # that say how large an output usually is

Sizes = Mapping[str, float]  # by output: the root mean square that its values usually have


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


def usual_sizes(reference: Run) -> Sizes:
    """Of the outputs that have few values: the median over the samples."""
    pairs = zip(reference.workload.calls, reference.outputs, strict=False)
    files = list(dict.fromkeys(file for call, file in pairs if not (call.variation or call.link)))
    sizes = defaultdict(list)
    for file in files[:: len(files) // _MOST_SAMPLES + 1] if len(files) >= _LEAST_SAMPLES else ():
        small = [n for n, shape in shapes_in([file]).items() if 0 < math.prod(shape) <= FEW_VALUES]
        for name, value in read_values(file, small).items():
            if is_continuous(array := flatten(value).array) and np.isfinite(array).all():
                sizes[name].append(math.hypot(*map(float, np.abs(array).flat)) / array.size**0.5)
    return {n: statistics.median_low(s) for n, s in sizes.items() if len(s) >= _LEAST_SAMPLES}


def relative_error(spread: Spread, usual: float) -> float | None:
    """A few values that are smaller than `usual` count as being of that size."""
    least = usual * math.sqrt(spread.size) / spread.scale
    is_sized = spread.continuous and spread.l2 and not spread.nonfinite
    if is_sized and spread.size <= FEW_VALUES and spread.reference_l2 < least:
        return spread.l2 / least
    return spread.relative


def loss(
    expected: Values, got: Values, parts: bool = False, least: float = 0, usual: Sizes | None = None
) -> float:
    """The largest relative error of any output or, with `parts`, of a lost part. Inf for none.

    An output that is off by no more than `least` anywhere has none.
    """
    errors = [0.0]
    for name, value in expected.items():
        ours, theirs = flatten(value), flatten(got.get(name))
        spread = measure(ours, theirs)
        if (error := relative_error(spread, (usual or {}).get(name, 0))) is None:
            return math.inf
        errors.append(error * (spread.peak * spread.scale > least))
        if parts and (part := lost_part(ours.array, theirs.array)):
            errors.append(part.error)
    return max(errors)
