"""Values at other levels: another scale, mean or deviation."""

from collections.abc import Iterator

import numpy as np

from epaudit.model.values import Array
from epaudit.programs.mixups.change import Change

_FEWEST_LEVELS = 4  # a line goes through any two
_RUN = 256  # values


def rescalings(here: Array, there: Array, is_swapped: bool) -> Iterator[tuple[list[Change], Array]]:
    """The simplest first, each with what it makes of `there`. Both have a row for a channel.

    `is_swapped`: the first and third channels of `here` have been put back.
    """
    yield [], there
    if np.unique(there[:, :256]).size < _FEWEST_LEVELS and np.unique(there).size < _FEWEST_LEVELS:
        return
    ours, theirs = _smoothed(here), _smoothed(there)
    slopes, offsets = _line(ours, theirs, 1)
    if is_swapped and slopes[0] > 0:  # before each channel got its own mean and deviation
        made = there.copy()
        made[0], made[2] = slopes[0] * there[0] + offsets[0], (there[2] - offsets[0]) / slopes[0]
        yield [], made
    ranges = f"it runs from {_range(here)} here, and from {_range(there)} there"
    if (factor := np.vdot(ours, theirs) / np.vdot(theirs, theirs)) and np.isfinite(factor):
        how = f"{factor:.4g} times as large" if abs(factor) > 1 else f"divided by {1 / factor:.4g}"
        yield [Change("scale", f"{how} here: {ranges}")], factor * there
    for slope, offset in [_line(ours, theirs, None), (slopes, offsets)][: len(there)]:
        if np.isfinite(slope).all() and ((slope > 0).all() or (slope < 0).all()):
            words = f"{_normalised(here, there, slope, offset)}: {ranges}"
            yield [Change("scale", words)], slope * there + offset


def _smoothed(rows: Array) -> Array:
    """The means of short runs, so that another resize filter does not tilt the line."""
    run = max(min(rows.shape[1] // _RUN, _RUN), 1)
    return np.asarray(rows[:, : rows.shape[1] // run * run].reshape(len(rows), -1, run).mean(2))


def _line(here: Array, there: Array, axis: int | None) -> tuple[Array, Array]:
    """The slope and the offset that bring `there` nearest to `here`."""
    ours, theirs = (each.mean(axis, keepdims=True) for each in (here, there))
    spread = np.square(there - theirs).sum(axis, keepdims=True)
    slope = ((here - ours) * (there - theirs)).sum(axis, keepdims=True) / spread
    return slope, ours - slope * theirs


def _normalised(here: Array, there: Array, slope: Array, offset: Array) -> str:
    """Said of the side whose values lie further below zero, as a normalised picture's do."""
    if here.min() / np.ptp(here) < there.min() / np.ptp(there):
        return f"here it is (there - {_figures(-offset / slope)}) / {_figures(1 / slope)}"
    return f"there it is (here - {_figures(offset)}) / {_figures(slope)}"


def _figures(values: Array) -> str:
    words = [f"{round(value, 6) + 0:.4g}" for value in values.ravel()]
    return f"[{', '.join(words)}]" if words[1:] else words[0]


def _range(values: Array) -> str:
    return f"{values.min():.3g} to {values.max():.3g}"
