"""Describes an error as a person would see it. A pattern is only named on strong evidence."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from epaudit.base import shape_text
from epaudit.judge.spread import is_continuous
from epaudit.model.values import Array, name_of
from epaudit.records import OutputResult, Pattern

_MAX_VALUES = 1 << 22  # of a larger output, only the leading items are looked at
_MAX_ROWS = 2000
_LEFT_OVER = 0.1  # a description must account for all but this share of the error
_CHANCE = 1e-4  # and be this unlikely to fit errors that fell at random
_FEWEST = 8  # values, below which almost anything fits


def find_patterns(expected: Array, got: Array, result: OutputResult) -> tuple[Pattern, ...]:
    if name_of(expected) == "string" or name_of(got) == "string" or expected.dtype.kind == "c":
        return ()
    if expected.size != got.size or expected.size < 2:
        return ()
    whole_expected = expected
    if expected.shape == got.shape:
        window = _window(expected.shape, result.worst_index)
        partial = expected[window].size < expected.size
        expected, got = expected[window], got[window]
    elif expected.size > _MAX_VALUES:
        return ()
    with np.errstate(all="ignore"):
        a, b = (_finite(array) for array in (expected, got))
        if a.shape != b.shape:
            return tuple(itertools.islice(_transposed(a, b, _norm(a - a.mean())), 1))
        error = np.abs(b - a)
        tolerance = (result.allowed_max or 0.0) if is_continuous(expected) else 0.0
        wrong = error > (tolerance if tolerance < error.max() else error.max() / 8)
        if (local := result.local) and is_continuous(expected):  # larger values have larger errors
            share = local.error / max(abs(float(whole_expected[local.index])), local.error)
            wrong = (error > local.allowed) & (error > share / 8 * np.abs(a))
        if result.symptom == "nonfinite":
            return tuple(_confined(np.isfinite(expected) != np.isfinite(got), partial))
        size = _norm(error)
        whole = itertools.chain(
            _zeros(a, b, wrong),
            _affine(a, b, size),
            _transposed(a, b, size),
            _shift(a, b),
        )
        found = list(itertools.islice(whole, 1))
        if not found or found[0].kind == "zeros":
            found += _rows(a, b, wrong, tolerance) or _confined(wrong, partial)
    if (top := result.top_k) and top.top1 < 1 and not any(p.kind == "rows" for p in found):
        words = (
            f"top-1 changed in {1 - top.top1:.0%} of rows; {top.overlap:.0%} of the top {top.k} "
            "remain"
        )
        found.append(Pattern(kind="top-k", summary=words, value=top.top1))
    return tuple(found)


def _window(shape: tuple[int, ...], worst: tuple[int, ...]) -> tuple[slice, ...]:
    """Leading axes are narrowed to the worst value's item, until what is left is small enough."""
    window: list[slice] = []
    for axis, size in enumerate(shape):
        if (rest := math.prod(shape[axis + 1 :])) * size <= _MAX_VALUES:
            break
        start = worst[axis] if worst and rest > 1 else 0
        window.append(slice(start, start + max(1, _MAX_VALUES // rest)))
    return tuple(window)


def _finite(array: Array) -> Array:
    wide = np.float32 if array.itemsize <= 2 or array.dtype == np.float32 else np.float64
    return np.asarray(np.nan_to_num(array.astype(wide), nan=0, posinf=0, neginf=0))


def _norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _zeros(a: Array, b: Array, wrong: Array) -> Iterator[Pattern]:
    count = int(wrong.sum())
    if not b.any():
        yield Pattern(kind="zeros", summary="the output is all zeros")
    elif count >= _FEWEST and not b[wrong].any():
        yield Pattern(
            kind="zeros", summary=f"{count:,} values are zero where the reference's are not"
        )


def _affine(a: Array, b: Array, size: float) -> Iterator[Pattern]:
    if a.size < 4:
        return
    offset = float(np.mean(b - a, dtype=np.float64))
    scale = float(np.sum(a * b, dtype=np.float64) / (_norm(a) ** 2 or math.inf))
    for kind, value, fitted in (("scale", scale, scale * a), ("offset", offset, a + offset)):
        # It must hold of every value, and of what is left of an output that has all but vanished.
        left, most = np.abs(b - fitted), min(np.abs(b - a).max(), np.abs(b).max())
        if _norm(left) < _LEFT_OVER * min(size, _norm(b)) and left.max() < 3 * _LEFT_OVER * most:
            words = (
                f"{scale:.5g} times the reference" if kind == "scale" else f"off by {offset:+.4g}"
            )
            yield Pattern(kind=kind, summary=f"every value is {words}", value=value)


def _transposed(a: Array, b: Array, size: float) -> Iterator[Pattern]:
    if not 2 <= a.ndim <= 5 or a.size < _FEWEST:
        return
    head = b.reshape(-1)[:4096]
    for axes in list(itertools.permutations(range(a.ndim)))[1:]:
        turned = a.transpose(axes)
        if turned.shape != b.shape and a.shape != b.shape:
            continue
        if _norm(turned.flat[: head.size] - head) >= _LEFT_OVER * size:
            continue
        if _norm(turned.reshape(b.shape) - b) < _LEFT_OVER * size:
            laid = "" if turned.shape == b.shape else f", laid out as {shape_text(turned.shape)}"
            words = f"the output is the reference with its axes in the order {axes}{laid}"
            yield Pattern(kind="transpose", summary=words, axes=axes)


def _shift(a: Array, b: Array) -> Iterator[Pattern]:
    last = a.ndim - 1
    planes = [(last - 1, last), (last - 2, last - 1), (last,)]
    for axes in (p for p in planes if p[0] >= 0 and all(a.shape[x] >= _FEWEST for x in p)):
        fits = {offset: _misfit(a, b, axes, offset) for offset in _likely_offsets(a, b, axes)}
        # Lines of text match nearly as well one pixel along, so only the best fit is exact.
        offset = min(fits, key=lambda each: round(fits[each], 4), default=())
        if offset and fits[offset] < 2 * _LEFT_OVER:
            words = f"the output is the reference shifted by {offset} along axes {axes}"
            yield Pattern(kind="shift", summary=words.replace(",)", ")"), offset=offset, axes=axes)


def _misfit(a: Array, b: Array, axes: tuple[int, ...], offset: tuple[int, ...]) -> float:
    """The share of the error that a shift leaves unexplained."""
    here, there = [slice(None)] * a.ndim, [slice(None)] * a.ndim
    for axis, step in zip(axes, offset, strict=True):
        size = a.shape[axis]
        here[axis] = slice(max(step, 0), size + min(step, 0))
        there[axis] = slice(max(-step, 0), size - max(step, 0))
    moved, source = b[tuple(here)], a[tuple(there)]
    # Against the overlap's own contrast too: two empty backgrounds match at any offset.
    error = min(_norm(moved - a[tuple(here)]), _norm(source - source.mean()))
    return _norm(moved - source) / error if error else math.inf


def _likely_offsets(a: Array, b: Array, axes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The peaks of the plain and of the whitened cross-correlation, smallest offset first."""
    sizes = tuple(a.shape[axis] for axis in axes)
    ends = range(-len(axes), 0)
    first, second = (np.moveaxis(x, axes, ends).reshape(-1, *sizes) for x in (a, b))
    step = max(1, first.size >> 19)
    spectra = [np.fft.rfftn(x[::step] - x.mean(), axes=ends) for x in (first, second)]
    cross = (spectra[1] * spectra[0].conj()).sum(0)
    offsets = set()
    for spectrum in (cross, cross / (np.abs(cross) + 1e-6 * np.abs(cross).max() + 1e-30)):
        surface = np.fft.irfftn(spectrum, sizes, axes=ends).ravel()
        for flat in np.argpartition(surface, -3)[-3:]:
            position = zip(np.unravel_index(flat, sizes), sizes, strict=True)
            offsets.add(tuple(int((p + n // 2) % n - n // 2) for p, n in position))
    return sorted(filter(any, offsets), key=lambda offset: sum(map(abs, offset)))


def _rows(a: Array, b: Array, wrong: Array, tolerance: float) -> list[Pattern]:
    """Match each row with the one that agrees in most columns, then look at what is left."""
    if a.ndim not in (2, 3) or not 3 <= a.shape[-2] <= _MAX_ROWS or a.shape[-1] < 2:
        return []
    rows, columns = a.shape[-2:]
    if a.size * rows > 1 << 28:
        return []
    first, second = a.reshape(-1, rows, columns), b.reshape(-1, rows, columns)
    # A column of small values, such as class ids, cannot be held to the tolerance of the largest.
    reach = np.minimum(tolerance, 0.02 * np.abs(first).max((0, 1))) + 1e-3 * first.std((0, 1))
    before = np.abs(second - first) > reach
    after, moved, unmatched = before.copy(), 0, 0
    for item, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        free = np.ones(rows, bool)
        free[before[item].sum(1) * 2 < columns] = False  # these match where they are
        for row in np.flatnonzero(free):
            misses = (np.abs(theirs - ours[row]) > reach).sum(1) + ~free * columns
            if misses[match := int(misses.argmin())] * 2 < columns:
                free[match], moved = False, moved + 1
                after[item, row] = np.abs(theirs[match] - ours[row]) > reach
            elif (unmatched := unmatched + 1) * 5 > len(first) * rows:
                return []
    matched = after.sum(2) * 2 < columns
    if moved < 2 or not wrong.any():
        return []
    words = f"{moved} of {matched.size} rows are in another order"
    left = _along((after & matched[..., None]).reshape(-1, columns), 1)
    return [
        Pattern(kind="rows", summary=words),
        *([_columns(left, "column", " once rows are matched")] if left else []),
    ]


def _along(wrong: Array, axis: int) -> tuple[int, ...]:
    """The few positions on `axis` that hold the errors, if that is no accident."""
    size = wrong.shape[axis]
    counts = wrong.sum(tuple(other for other in range(wrong.ndim) if other != axis))
    held = np.flatnonzero(counts > 0.02 * counts.max())
    if not 0 < 2 * held.size <= size or counts[held].sum() < 0.97 * counts.sum():
        return ()
    choices = math.lgamma(size + 1) - math.lgamma(held.size + 1) - math.lgamma(size - held.size + 1)
    chance = choices + int(counts[held].sum()) * math.log(held.size / size)
    dense = counts[held].mean() >= 0.2 * wrong.size / size
    return tuple(map(int, held)) if dense and chance < math.log(100 * _CHANCE) else ()


def _columns(held: tuple[int, ...], noun: str, condition: str = "") -> Pattern:
    words = f"only {_listed(noun, held)} {'are' if held[1:] else 'is'} wrong{condition}"
    return Pattern(kind="columns", summary=words, columns=held)


def _listed(noun: str, held: tuple[int, ...]) -> str:
    more = f" and {len(held) - 8} more" if held[8:] else ""
    return f"{noun}{'s' if held[1:] else ''} {', '.join(map(str, held[:8]))}{more}"


def _confined(wrong: Array, partial: bool) -> list[Pattern]:
    if wrong.ndim < 2 or partial or not wrong.any():
        return []
    if border := _border(wrong):
        return [border]
    found = []
    if len(items := _along(wrong, 0)) == 1:
        found.append(
            Pattern(kind="batch", summary=f"only batch item {items[0]} is wrong", items=items)
        )
    # Of three axes, the second is a sequence's positions as often as a signal's channels.
    second = "channel" if wrong.ndim > 3 else "position"
    for axis, noun in ((wrong.ndim - 1, "column"), (1, second))[: 1 + (wrong.ndim > 2)]:
        if held := _along(wrong, axis):
            return [*found, _columns(held, noun)]
    return found


def _border(wrong: Array) -> Pattern | None:
    last = wrong.ndim - 1
    for axes in ((last - 1, last), (last - 2, last - 1)):
        if wrong.ndim < 3 or min(wrong.shape[axis] for axis in axes) < 5:
            continue
        plane = wrong.any(tuple(other for other in range(wrong.ndim) if other not in axes))
        (height, width), (ys, xs) = plane.shape, np.nonzero(plane)
        depth = 1 + int(np.minimum.reduce([ys, height - 1 - ys, xs, width - 1 - xs]).max())
        share = 1 - (height - 2 * depth) * (width - 2 * depth) / plane.size
        is_thin = 4 * depth <= min(height, width) and share ** int(wrong.sum()) < _CHANCE
        # One edge of a 3-D output is a column of a table rather than the border of a picture.
        spans = min(np.mean(np.any(plane, axis)) for axis in (0, 1)) > 0.5
        if is_thin and (spans or (wrong.ndim > 3 and axes[1] == last and ys.size >= 5)):
            words = f"only the border is wrong, {depth} deep, along axes {axes}"
            return Pattern(kind="border", summary=words, axes=axes, value=depth)
    return None
