"""Values at other levels: another scale, mean or deviation."""

from collections.abc import Iterator

import numpy as np

from epaudit.model.values import Array
from epaudit.programs.mixups.change import Change

_FEWEST_LEVELS = 4  # a line goes through any two


def rescalings(here: Array, there: Array) -> Iterator[tuple[list[Change], Array]]:
    """The simplest first, each with what it makes of `there`. Both have a row for a channel."""
    yield [], there
    if np.unique(there[:, :256]).size < _FEWEST_LEVELS and np.unique(there).size < _FEWEST_LEVELS:
        return
    ranges = f"from {_range(here)} here, and from {_range(there)} there"
    if factor := float(np.vdot(here, there) / np.vdot(there, there)):
        how = f"{factor:.4g} times as large" if abs(factor) > 1 else f"divided by {1 / factor:.4g}"
        yield [Change("scale", f"{how} here: it runs {ranges}")], factor * there
    for axis in (None, 1)[: len(there)]:
        ours, theirs = (each.mean(axis, keepdims=True) for each in (here, there))
        spread = np.square(there - theirs).sum(axis, keepdims=True)
        slope = ((here - ours) * (there - theirs)).sum(axis, keepdims=True) / spread
        if np.isfinite(slope).all() and (slope > 0).all() | (axis is None and bool(slope.all())):
            offset = ours - slope * theirs
            words = f"{_normalised(here, there, slope, offset)}: it runs {ranges}"
            yield [Change("scale", words)], slope * there + offset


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
