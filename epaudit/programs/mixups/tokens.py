"""Differences between two rows of token ids, or of their masks."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from epaudit.model.values import Array
from epaudit.programs.mixups.change import Change

_MOST_SPECIAL = 2  # at one end


class _Row(NamedTuple):
    tokens: list[int]
    before: int  # places of padding
    after: int


def of_tokens(here: Array, there: Array) -> list[Change]:
    """The fewest changes that hold for every row."""
    if here.ndim not in (1, 2) or here.shape[:-1] != there.shape[:-1] or not here.size * there.size:
        return []
    ours, theirs = (each.reshape(-1, each.shape[-1]).tolist() for each in (here, there))
    found = (_changes(ours, theirs, *pads) for pads in product(_pads(ours), _pads(theirs)))
    return min(filter(None, found), key=len, default=[])


def _pads(rows: list[list[int]]) -> list[int]:
    """What may be padding: zero, or a value that repeats at an end."""
    ends = (end for row in rows for end in (row[:2], row[-2:]))
    return list(dict.fromkeys([0, *(end[0] for end in ends if end[1:] == end[:1])]))[:4]


def _trimmed(row: list[int], pad: int) -> _Row:
    real = [place for place, token in enumerate(row) if token != pad] or [0, -1]
    return _Row(row[real[0] : real[-1] + 1], real[0], len(row) - 1 - real[-1])


def _changes(here: list[list[int]], there: list[list[int]], *pads: int) -> list[Change]:
    ours = [_trimmed(row, pads[0]) for row in here]
    theirs = [_trimmed(row, pads[1]) for row in there]
    ends = [_ends(a.tokens, b.tokens) for a, b in zip(ours, theirs, strict=True)]
    if None in ends or len({each for each in ends if each and each.kind == "special"}) > 1:
        return []
    changes = [each for each in ends if each and each.kind][:1]
    changes += _padding(ours, theirs, pads)
    if not changes and len(here[0]) != len(there[0]):
        return [Change("padding", f"padded to {len(here[0])} here, and {len(there[0])} there")]
    return changes


def _ends(ours: list[int], theirs: list[int]) -> Change | None:
    """How one is the other with more at its ends. One of no kind, if they are equal."""
    if ours == theirs:
        return Change("", "")
    (short, less), (long, more) = sorted(
        [(ours, "here"), (theirs, "there")], key=lambda s: len(s[0])
    )
    for start in range(_MOST_SPECIAL + 1) if short else ():
        extra = {"start": long[:start], "end": long[start + len(short) :]}
        if long[start : start + len(short)] == short and len(extra["end"]) <= _MOST_SPECIAL:
            parts = " and ".join(f"{ids} at the {end}" for end, ids in extra.items() if ids)
            return Change("special", f"{parts} {more}, and not {less}, as with special tokens")
    is_cut = len(short) > _MOST_SPECIAL and short[:-1] == long[: len(short) - 1]
    if is_cut and len(set(long[len(short) :])) > 1:
        return Change("length", f"cut to {len(short)} tokens {less}, from {len(long)} {more}")
    return None


def _padding(ours: list[_Row], theirs: list[_Row], pads: tuple[int, ...]) -> Iterator[Change]:
    sides = [
        " and ".join(
            ["left"] * any(row.before for row in rows) + ["right"] * any(row.after for row in rows)
        )
        for rows in (ours, theirs)
    ]
    if all(sides) and sides[0] != sides[1] and " " not in "".join(sides):
        yield Change("padding", f"padded on the {sides[0]} here, and on the {sides[1]} there")
    if all(sides) and pads[0] != pads[1]:
        yield Change("padding", f"padded with {pads[0]} here, and with {pads[1]} there")
