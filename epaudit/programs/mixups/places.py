"""Values in other places: another layout, channel order or direction."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from epaudit.base import shape_text
from epaudit.model.values import Array
from epaudit.programs.mixups.change import Change

_MOST_AXES = 4  # of more than one place, whose orders are tried
_NARROWEST = 4  # of a picture's sides
_SHIFTS = range(-2, 3)


class Picture(NamedTuple):
    """Where a tensor has its axes."""

    channels: int
    down: int
    across: int


class Arrangement(NamedTuple):
    """A way to read the one input so that its values are in the other's places."""

    changes: tuple[Change, ...]
    values: Array  # a view, whose flat order is the other's
    order: tuple[tuple[int, Array], ...] = ()  # of the places along some of the other's axes

    def at(self, places: Array, shape: tuple[int, ...]) -> Array:
        """The values for some flat places, without a copy of them all."""
        index = list(np.unravel_index(places, shape))
        for axis, order in self.order:
            index[axis] = order[index[axis]]
        return np.asarray(self.values.flat[np.ravel_multi_index(index, shape)])

    def applied(self, shape: tuple[int, ...]) -> Array:
        values = self.values.reshape(shape)
        for axis, order in self.order:
            values = values.take(order, axis)
        return values


def picture_of(shape: tuple[int, ...]) -> Picture | None:
    rank = len(shape)
    if rank in (3, 4, 5) and shape[-3] in (1, 3, 4) and min(shape[-2:]) > _NARROWEST:
        return Picture(rank - 3, rank - 2, rank - 1)
    if rank in (3, 4, 5) and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) > _NARROWEST:
        return Picture(rank - 1, rank - 3, rank - 2)
    return None


def arrangements(here: Array, shape: tuple[int, ...]) -> Iterator[Arrangement]:
    """All that are tried. `shape` is the other input's."""
    picture = picture_of(shape)
    turns = list(_turns(picture, shape)) if picture else []
    for layout, chosen in product(_layouts(here, shape), product(*([None, t] for t in turns))):
        changes = tuple(turn[0] for turn in chosen if turn)
        order = tuple((turn[1], turn[2]) for turn in chosen if turn)
        yield Arrangement(layout.changes + changes, layout.values, order)


def shift_of(here: Array, there: Array) -> Iterator[tuple[Change, Array, Array]]:
    """For each small shift, the parts of the two pictures that would then be equal."""
    if here.shape != there.shape or not (picture := picture_of(there.shape)):
        return
    here, there = (np.moveaxis(each, picture[1:], (0, 1)) for each in (here, there))
    edge, (height, width) = max(_SHIFTS), there.shape[:2]
    for down, across in product(_SHIFTS, _SHIFTS):
        if (down or across) and min(height, width) > 4 * edge:
            moved = here[edge + down : height - edge + down, edge + across : width - edge + across]
            words = f"shifted here by {across} in x and {down} in y"
            yield Change("shift", words), moved, there[edge:-edge, edge:-edge]


def _turns(picture: Picture, shape: tuple[int, ...]) -> Iterator[tuple[Change, int, Array]]:
    if shape[axis := picture.channels] >= 3:
        words = "BGR here, RGB there, or the reverse: the first and third channels are swapped"
        yield Change("channels", words), axis, np.array([2, 1, 0, 3][: shape[axis]])
    for words, axis in (("upside down", picture.down), ("mirrored", picture.across)):
        yield Change("flip", f"{words} here"), axis, np.arange(shape[axis])[::-1]


def _layouts(here: Array, shape: tuple[int, ...]) -> Iterator[Arrangement]:
    shapes = f"{shape_text(here.shape)} here, and {shape_text(shape)} there"
    reshaped = Change("layout", f"the same memory is declared as {shapes}")
    yield Arrangement((reshaped,) * (here.shape != shape), here)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for moved in list(permutations(axes))[1:] if len(axes) <= _MOST_AXES else ():
        order = [moved[axes.index(axis)] if axis in axes else axis for axis in range(len(shape))]
        as_laid = here.reshape([shape[axis] for axis in order])
        yield Arrangement(
            (_laid(shape, order, "here", "there"),), as_laid.transpose(np.argsort(order))
        )
        if here.shape == shape:
            yield Arrangement((_laid(shape, order, "there", "here"),), here.transpose(order))


def _laid(shape: tuple[int, ...], order: list[int], side: str, other: str) -> Change:
    if (picture := picture_of(shape)) and len(shape) <= 4:
        letters = dict(zip(picture, "CHW", strict=True))
        usual, laid = (
            "".join(letters.get(a, "N") for a in each) for each in (sorted(order), order)
        )
        return Change("layout", f"{laid} in memory {side}, {usual} {other}")
    words = f"{side}, the memory has its axes in the order {tuple(order)}, as a transposed view has"
    return Change("layout", words)
