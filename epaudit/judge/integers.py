"""Excuses a value that moves in steps only where it is one of the real near-ties."""

import numpy as np

from epaudit.judge import margins
from epaudit.judge.envelope import Draw, Envelope
from epaudit.judge.excess import Floor
from epaudit.judge.parts import Parts
from epaudit.model.rounding import Choice
from epaudit.model.values import Array


class NearTies:
    """The values of one output that differ, and what the draws have shown in their places."""

    def __init__(self, name: str, expected: Array, got: Array, envelope: Envelope, floor: Floor):
        self._expected, self._got, self._envelope, self._floor = expected, got, envelope, floor
        self._places = np.flatnonzero((expected != got) & ((expected == expected) | (got == got)))
        self._values, right = (array.reshape(-1)[self._places] for array in (got, expected))
        self._ordered = expected.dtype.kind not in "OUb"
        self._moved, self._seen = np.zeros((2, self._places.size), bool)
        self._between = [right, right]  # the least and the most in each place
        self._range = [expected.min(), expected.max()] if self._ordered else []
        self._choice = envelope.choices.get(name)
        self._scores: tuple[Array, Parts] | None = None

    def add(self, before: Array, after: Array, draw: Draw, gain: float) -> None:
        here = after.reshape(-1)[self._places]
        self._moved |= here != before.reshape(-1)[self._places]
        self._seen |= here == self._values
        if self._envelope.ranks:  # a near-tie may bring a row to any of the places beside it
            self._seen |= np.isin(self._values, after[after != before])
        if self._ordered:
            self._between = [np.minimum(self._between[0], here), np.maximum(self._between[1], here)]
            self._range = [min(self._range[0], after.min()), max(self._range[1], after.max())]
        if self._choice and gain < margins.MAPPING_GAIN and (pair := draw.of(self._choice.scores)):
            scores, moved = (flat.array for flat in pair)
            self._scores = self._scores or (scores, Parts(scores, self._floor, 0))
            if scores.shape == moved.shape:
                self._scores[1].add(scores, moved, gain)

    def unexcused(self) -> Array:
        """Their positions in the flattened output."""
        once, values = self._envelope.jumps_once, self._values
        if self._choice and self._scores:
            possible = self._tied(self._choice, *self._scores).reshape(-1)[self._places]
        elif not self._ordered:
            possible = self._seen | (not once)
        elif once:
            between = (self._between[0] <= values) & (values <= self._between[1])
            possible = self._seen if self._envelope.selects else between
        else:  # after several jumps anything can move, but not far out of the output's range
            low, high = map(float, self._range)
            least = 0 if low >= 0 else 2 * low - high
            possible = self._seen | ((least <= values) & (values <= 2 * high - low + 1))
        return self._places[~(possible & (self._moved | (not once)))]

    def _tied(self, choice: Choice, scores: Array, parts: Parts) -> Array:
        """Whether each position that the target chose scores as the reference's does."""
        axis = choice.axis % scores.ndim
        shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
        right, theirs = (a.reshape(shape).astype(np.int64) for a in (self._expected, self._got))
        exists = (theirs >= 0) & (theirs < scores.shape[axis])
        both = [np.clip(each, 0, scores.shape[axis] - 1) for each in (right, theirs)]
        first, second = (np.take_along_axis(scores, at, axis).astype(float) for at in both)
        scale = parts.scale().reshape(scores.shape)
        reach = margins.THRESHOLD * np.maximum(
            *(np.take_along_axis(scale, at, axis) for at in both)
        )
        order = np.argsort(theirs, axis, kind="stable")
        in_order = np.take_along_axis(theirs, order, axis)
        is_twice = np.diff(in_order, axis=axis, prepend=-1) == 0
        is_twice |= np.diff(in_order, axis=axis, append=-1) == 0
        np.put_along_axis(repeated := np.zeros_like(exists), order, is_twice, axis)
        with np.errstate(invalid="ignore"):
            return np.asarray(exists & ~repeated & ~(np.abs(first - second) > reach))
