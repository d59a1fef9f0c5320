"""How many times larger an error is than rounding explains. Pure arithmetic on spreads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from epaudit.judge import margins
from epaudit.judge.spread import Spread


class Moved(NamedTuple):
    spread: Spread
    gain: float


class Floor(NamedTuple):
    relative: float  # one rounding of the output itself
    absolute: float = 0.0  # the step between the smallest values of the type


class Excess(NamedTuple):
    ratio: float
    measure: str  # the one that gave it
    peak: float  # the envelope's, or the floor's
    l2: float


def _ratio(error: float, allowed: float) -> float:
    return 0.0 if not error else error / allowed if allowed else math.inf


def continuous_excess(error: Spread, moves: Sequence[Moved], floor: Floor) -> Excess:
    """The largest of several ratios, since each norm hides what another shows."""
    moves = [Moved(s, gain * error.scale / s.scale) for s, gain in moves if s.size == error.size]
    step = floor.absolute / error.scale
    least_peak = max(floor.relative * error.reference_peak, step)
    least_l2 = max(floor.relative * error.reference_l2, step * math.sqrt(error.size))
    peak = max([least_peak, *(spread.peak / gain for spread, gain in moves)])
    l2 = max([least_l2, *(spread.l2 / gain for spread, gain in moves)])
    outsized = max([floor.relative, *(spread.outsized for spread, _ in moves)])
    ratios = {
        "norm": _ratio(error.l2, l2),
        "peak": _ratio(error.peak, peak),
        "count": _rank_ratio(error, moves, least_peak),
        "outsized": _ratio(error.outsized, outsized),
    }
    over = [name for name, ratio in ratios.items() if ratio > margins.THRESHOLD]
    return Excess(max(ratios.values()), (over or ["norm"])[0], peak * error.scale, l2 * error.scale)


def discrete_excess(error: Spread, moves: Sequence[Moved]) -> Excess:
    """Nothing may differ unless the rounded runs moved too, and then not in many more places."""
    moves = [move for move in moves if move.spread.size == error.size and move.spread.differing]
    count = max((max(1, spread.differing / gain) for spread, gain in moves), default=0)
    peak = max((spread.peak for spread, _ in moves), default=0)
    ratio = max(_ratio(error.differing, count), _ratio(error.peak, peak))
    return Excess(ratio, "norm", peak, math.sqrt(count))


def _rank_ratio(error: Spread, moves: Sequence[Moved], least: float) -> float:
    """The k-th largest error over the envelope's (k / THRESHOLD)-th largest."""
    largest, count = 0.0, 0
    for exponent in sorted(error.counts, reverse=True):
        count += error.counts[exponent]
        if count >= margins.RANK_VALUES:
            rank = count / margins.THRESHOLD
            allowed = max([least, *(_at_rank(spread, rank) / gain for spread, gain in moves)])
            largest = max(largest, _ratio(2.0**exponent, allowed))
    return largest


def _at_rank(spread: Spread, rank: float) -> float:
    count = 0
    for exponent in sorted(spread.counts, reverse=True):
        count += spread.counts[exponent]
        if count >= rank:
            return 2.0 ** (exponent + 1)
    return 0.0
