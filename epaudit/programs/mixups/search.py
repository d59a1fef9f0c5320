"""Finds the simplest changes that turn one input into another."""

import numpy as np
from PIL import Image

from epaudit.base import shape_text
from epaudit.model.values import Array, is_float, is_integer, name_of
from epaudit.programs.mixups.bits import of_type
from epaudit.programs.mixups.change import Change, is_close, numbers, sampled
from epaudit.programs.mixups.levels import rescalings
from epaudit.programs.mixups.places import Arrangement, arrangements, picture_of, shift_of
from epaudit.programs.mixups.tokens import of_tokens

# Two programs seldom resize or decode a picture alike, so a change need not explain everything.
_WORTH_A_CHANGE = 1.3  # times less error that it must leave
_MOST_LEFT = 0.35  # error that all changes may leave, over the deviation of the values
_FINE_DETAIL = 0.05  # the same, for two pictures that are blurred
_BLURRED_SIDE, _BLURRED_BLOCK = 32, 4
_FEWEST_VALUES = 8


def changes_between(here: Array, there: Array) -> list[Change]:
    """Of two inputs that are not close. What no change explains is of the kind `other`."""
    if "string" in (name_of(here), name_of(there)) or here.dtype.kind == "c":
        return [_other(here, there)]
    with np.errstate(all="ignore"):
        if change := of_type(here, there):
            return [change]
        are_ids = is_integer(name_of(here)) and is_integer(name_of(there))
        return (are_ids and of_tokens(here, there)) or _of_numbers(here, there)


def _of_numbers(here: Array, there: Array) -> list[Change]:
    ours, theirs = numbers(here), numbers(there)
    is_finite = np.isfinite(ours).all() and np.isfinite(theirs).all()
    if not is_finite or min(here.size, there.size) < 2:
        return [_other(here, there)]
    if here.size != there.size:
        shapes = f"{shape_text(here.shape)} here, and {shape_text(there.shape)} there"
        is_resized = _is_alike_when_blurred(ours, theirs, 4 * _FINE_DETAIL)
        return [
            Change("size", f"the same picture at {shapes}") if is_resized else _other(here, there)
        ]
    arranged = _best_arrangement(ours, theirs)
    moved = arranged.applied(there.shape)
    is_swapped = any(change.kind == "channels" for change in arranged.changes)
    rescaled, made = _best_rescaling(moved, theirs, is_swapped)
    changes = [*arranged.changes, *rescaled]
    if changes and is_close(moved.astype(here.dtype), made):
        return changes
    if shift := next((c for c, *parts in shift_of(ours, theirs) if is_close(*parts)), None):
        return [shift]
    if here.shape == there.shape and is_close(np.sort(here, None), np.sort(there, None)):
        return [Change("layout", "the same values are in another order")]
    left = _error(moved, made) / moved.std()
    if _is_alike_when_blurred(moved, made, min(_FINE_DETAIL, left / 2)):
        words = f"fine detail differs by {left:.1%}, and goes when both are blurred"
        return [*changes, Change("resize", f"{words}: another resize filter or decoder")]
    if changes and left < _MOST_LEFT and here.size > 8 * _FEWEST_VALUES:
        return [*changes, Change("other", f"after that, the values still differ by {left:.1%}")]
    return [_other(here, there)]


def _best_arrangement(here: Array, there: Array) -> Arrangement:
    """By a sample of the values, and whatever their levels."""
    places, picture = sampled(there.size), picture_of(there.shape)
    channel = np.unravel_index(places, there.shape)[picture.channels] if picture else 0 * places
    groups, wanted = [channel == each for each in np.unique(channel)], there.flat[places]

    def error(each: Arrangement) -> float:
        got = each.at(places, there.shape)
        fits = np.nan_to_num([np.corrcoef(got[some], wanted[some])[0, 1] for some in groups])
        return float(np.sqrt(np.mean(1 - np.square(fits)).clip(1e-10)))

    tried = sorted(arrangements(here, there.shape), key=lambda each: len(each.changes))
    errors = list(map(error, tried))
    return next(a for a, e in zip(tried, errors, strict=True) if e <= _WORTH_A_CHANGE * min(errors))


def _best_rescaling(here: Array, there: Array, is_swapped: bool) -> tuple[list[Change], Array]:
    picture = picture_of(there.shape)
    here, there = (
        np.moveaxis(a, picture.channels, 0) if picture else a[None] for a in (here, there)
    )
    ours, theirs = (each.reshape(len(each), -1) for each in (here, there))
    tried = [
        (_error(ours, made), changes, made)
        for changes, made in rescalings(ours, theirs, is_swapped)
    ]
    enough = _WORTH_A_CHANGE * min(error for error, *_ in tried)
    changes, made = next((c, m) for e, c, m in tried if e <= enough or is_close(ours, m))
    made = made.reshape(there.shape)
    return changes, np.moveaxis(made, 0, picture.channels) if picture else made[0]


def _error(first: Array, second: Array) -> float:
    return float(np.sqrt(np.mean(np.square(first - second))))


def _is_alike_when_blurred(first: Array, second: Array, most: float) -> bool:
    planes = []
    for each in (first, second):
        if not (picture := picture_of(each.shape)):
            return False
        each = np.moveaxis(each, picture[1:], (-2, -1)).astype(np.float32)
        planes.append(each.reshape(-1, *each.shape[-2:]))
    if len(planes[0]) != len(planes[1]):
        return False
    sides = np.minimum(planes[0].shape[:0:-1], planes[1].shape[:0:-1]) // _BLURRED_BLOCK
    size = tuple(sides.clip(1, _BLURRED_SIDE).tolist())
    ours, theirs = (
        np.array([Image.fromarray(p).resize(size, Image.Resampling.BILINEAR) for p in some])
        for some in planes
    )
    return bool(_error(ours, theirs) < most * first.std())


def _other(here: Array, there: Array) -> Change:
    if here.shape != there.shape:
        return Change(
            "other", f"{shape_text(here.shape)} here, and {shape_text(there.shape)} there"
        )
    differing = np.asarray((here != there) & ((here == here) | (there == there)))
    words = f"{differing.sum():,} of {here.size:,} values differ"
    if is_float(name_of(here)) and is_float(name_of(there)):
        differing = np.nan_to_num(np.abs(numbers(here) - numbers(there)), nan=np.inf) * differing
    place = np.unravel_index(np.nan_to_num(differing).argmax(), here.shape)
    values = [f"{each[place]!s:.40}" for each in (here, there)]
    return Change(
        "other", f"{words}; at {list(map(int, place))}, {values[0]} here and {values[1]} there"
    )
