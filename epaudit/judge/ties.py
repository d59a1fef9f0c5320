"""Puts detections back in order where only their near-tied scores swapped them."""

from collections import defaultdict

import numpy as np

from epaudit.judge import margins
from epaudit.judge.spread import is_continuous
from epaudit.model.values import Array, Values
from epaudit.records import Rounding

_MAX_ROWS = 20_000
_MAX_SCORE_COLUMNS = 128
_ROWS_TO_BE_SURE = 6  # without a ranking operator, fewer could be sorted by chance
_FURTHEST = 256  # places that a row is looked for from its own, which keeps the time linear

Table = tuple[Array, Array]  # the reference's and the target's, as [items, rows, columns]


def tie_unit(rounding: Rounding) -> float:
    """The relative distance at which two scores are tied."""
    return margins.THRESHOLD * 2.0 ** -margins.BITS[rounding].other


def untangle(expected: Values, got: Values, unit: float, ranks: bool) -> Values:
    """`got` with such rows put back. An output in which none moved is the same object.

    `unit` is the relative distance at which scores are tied; `ranks` says that the graph sorts.
    """
    groups: dict[tuple[int, ...], dict[str, Table]] = defaultdict(dict)
    for name, first in expected.items():
        second = got.get(name)
        if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
            continue
        if first.shape == second.shape and first.size and first.dtype.kind in "fiub":
            for depth in range(1, min(first.ndim, 2) + 1):
                if (first.ndim - depth <= 1 or ranks) and second.dtype.kind in "fiub":
                    groups[first.shape[:depth]][name] = first, second
    result = dict(got)
    for lead, members in groups.items():
        shape = (lead[0] if lead[1:] else 1, lead[-1], -1)
        tables = {
            name: (first.reshape(shape), second.reshape(shape))
            for name, (first, second) in members.items()
            if result[name] is second  # or it was put in order along another axis
        }
        if not (2 if ranks else _ROWS_TO_BE_SURE) <= lead[-1] <= _MAX_ROWS:
            continue
        with np.errstate(all="ignore"):
            order = _order(list(tables.values()), unit, ranks)
        if order is not None:
            for name, (_, rows) in tables.items():
                ordered = np.take_along_axis(rows, order[..., None], 1)
                result[name] = ordered.reshape(members[name][0].shape)
    return result


def _scores(tables: list[Table], ranks: bool) -> Table | None:
    """Of the columns that are sorted as scores are, the one with the most distinct values."""
    best, most = None, 0
    for first, second in tables:
        if not is_continuous(first) or first.shape[2] > _MAX_SCORE_COLUMNS:
            continue
        later, earlier = first[:, 1:], first[:, :-1]
        ordered = (later <= earlier).all((0, 1)) | (ranks and (later >= earlier).all((0, 1)))
        for column in np.flatnonzero(ordered):
            scores = first[..., column]
            steps = int(np.count_nonzero(later[..., column] != earlier[..., column]))
            is_chance = 0 <= scores.min() <= scores.max() <= 1 and 2 * (steps + 1) > scores.size
            if steps > most and (ranks or is_chance):
                best, most = (scores, second[..., column]), steps
    return best


def _order(tables: list[Table], unit: float, ranks: bool) -> Array | None:
    """For each item, which of the target's rows stands for each of the reference's."""
    has_more_than_scores = sum(first.shape[2] for first, _ in tables) > 1
    if not has_more_than_scores or (found := _scores(tables, ranks)) is None:
        return None
    scores, theirs = (side.astype(np.float64) for side in found)
    items, rows = scores.shape
    # Sorted scores are the same in any order of rows, so their own error shows what a tie is.
    # That error is judged like any other.
    reach = unit * np.abs(scores) + 2 * np.abs(np.sort(theirs) - np.sort(scores)).max(1)[:, None]
    first, second = (
        np.concatenate([table[side] for table in tables], 2, dtype=np.float64).reshape(
            items * rows, -1
        )
        for side in (0, 1)
    )
    sizes = np.abs(first).max(0) + np.finfo(np.float64).tiny

    def apart(ours: Array, others: Array) -> Array:
        return np.asarray((np.abs(first[ours] - second[others]) / sizes).max(1))

    order = np.arange(items * rows)
    scores, reach, least = scores.ravel(), reach.ravel(), apart(order, order)
    free = least > unit
    for direction in (-1, 1):
        ours = np.flatnonzero(free)
        for step in range(direction, direction * min(rows, _FURTHEST), direction):
            ours = ours[(ours % rows + step >= 0) & (ours % rows + step < rows)]
            ours = ours[np.abs(scores[ours + step] - scores[ours]) <= reach[ours]]
            asked = ours[free[ours + step]]
            better = (gaps := apart(asked, asked + step)) < least[asked]
            order[asked[better]], least[asked[better]] = asked[better] + step, gaps[better]
            if not ours.size:
                break
    if (order == np.arange(order.size)).all():
        return None
    # A row that several claim goes to the closest. The others take what is left, in order.
    closest = np.argsort(least, kind="stable")
    taken, winners = np.unique(order[closest], return_index=True)
    every = np.arange(order.size)
    order[np.delete(every, closest[winners])] = np.delete(every, taken)
    return None if (order == every).all() else order.reshape(items, rows) % rows
