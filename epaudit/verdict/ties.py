"""Puts detections back in order where only their near-tied scores swapped them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from epaudit.model.values import Array, Values
from epaudit.records import Rounding
from epaudit.verdict import margins
from epaudit.verdict.spread import is_continuous

_MAX_ROWS = 20_000
_ROWS_TO_BE_SURE = 6  # without a ranking operator, fewer could be sorted by chance


def tie_unit(rounding: Rounding) -> float:
    """The relative distance at which two scores are tied."""
    return margins.THRESHOLD * 2.0 ** -margins.BITS[rounding].other


def untangle(expected: Values, got: Values, unit: float, ranks: bool) -> tuple[Values, int]:
    """`got` with such rows put back, and their number.

    `unit` is the relative distance at which scores are tied; `ranks` says that the graph sorts.
    """
    groups: dict[tuple[int, ...], list[tuple[str, Array, Array]]] = defaultdict(list)
    for name, first in expected.items():
        second = got.get(name)
        if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
            continue
        if first.shape == second.shape and first.size and first.dtype.kind in "fiub":
            for depth in range(1, min(first.ndim, 2) + 1):
                if first.ndim - depth <= 1 or ranks:
                    groups[first.shape[:depth]].append((name, first, second))
    result, moved = dict(got), 0
    for lead, members in groups.items():
        if not (2 if ranks else _ROWS_TO_BE_SURE) <= lead[-1] <= _MAX_ROWS:
            continue
        members = [member for member in members if result[member[0]] is member[2]]
        if not members:  # they were put in order along another axis
            continue
        tables = [(_rows(first, lead), _rows(second, lead)) for _, first, second in members]
        orders = [
            _order([(a[i], b[i]) for a, b in tables], unit, ranks) for i in range(_items(lead))
        ]
        if changed := sum(int((order != np.arange(lead[-1])).sum()) for order in orders):
            moved += changed
            for (name, _, second), (_, rows) in zip(members, tables, strict=True):
                ordered = [item[order] for item, order in zip(rows, orders, strict=True)]
                result[name] = np.stack(ordered).reshape(second.shape)
    return result, moved


def _items(lead: tuple[int, ...]) -> int:
    return lead[0] if len(lead) == 2 else 1


def _rows(array: Array, lead: tuple[int, ...]) -> Array:
    return array.reshape(_items(lead), lead[-1], -1)


def _scores(tables: list[tuple[Array, Array]], ranks: bool) -> Iterator[tuple[Array, Array]]:
    """Columns that are sorted as scores are."""
    for first, second in tables:
        if is_continuous(first) and first.shape[1] <= 128:
            ordered = (first[1:] <= first[:-1]).all(0) | (ranks & (first[1:] >= first[:-1]).all(0))
            for column in np.flatnonzero(ordered):
                scores = first[:, column].astype(np.float64)
                distinct = np.unique(scores).size
                is_chance = scores[0] <= 1 and scores[-1] >= 0 and 2 * distinct > scores.size
                if (ranks and distinct > 1) or is_chance:
                    yield scores, second[:, column].astype(np.float64)


def _order(tables: list[tuple[Array, Array]], unit: float, ranks: bool) -> Array:
    rows = len(tables[0][0]) if tables else 0
    order = np.arange(rows)
    # A class id can be sorted too. The score is the column with the most distinct values.
    found = max(_scores(tables, ranks), key=lambda pair: np.unique(pair[0]).size, default=None)
    if found is None:
        return order
    scores, theirs = found
    # Sorted scores are the same in any order of rows, so their own error shows what a tie is.
    # That error is judged like any other.
    reach = unit * np.abs(scores) + 2 * np.abs(np.sort(theirs) - np.sort(scores)).max()
    first, second = (np.hstack([t[side].astype(np.float64) for t in tables]) for side in (0, 1))
    sizes = np.abs(first).max(0) + np.finfo(np.float64).tiny
    first, second = first / sizes, second / sizes
    own = np.abs(first - second).max(1)
    free = own > unit
    for row in np.flatnonzero(free):
        near = np.flatnonzero(free & (np.abs(scores - scores[row]) <= reach[row]))
        if not near.size:
            return np.arange(rows)
        order[row] = near[np.abs(second[near] - first[row]).max(1).argmin()]
        free[order[row]] = False
    return order
