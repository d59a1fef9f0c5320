"""Reads a detector's outputs in their usual layouts, and matches two lists of boxes by overlap."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epaudit.model.values import Array

SCORE = 0.25  # from which a box is a detection
_NEARLY = 0.8 * SCORE  # its match may score this, or a hair's change would lose it
_OVERLAP = 0.5
_MOST_BOXES, _MOST_ITEMS = 1000, 64  # which keep the time linear in the output

Arrays = Mapping[str, Array]


class Boxes(NamedTuple):
    """As [..., N, 4], [..., N] and [..., N]."""

    corners: Array
    scores: Array
    labels: Array


class Layout(NamedTuple):
    """The outputs that hold the detections, and how to read them."""

    names: tuple[str, ...]
    read: Callable[[Arrays], Boxes]
    raw: bool = False  # before non-maximum suppression


@dataclass
class Detections:
    """Counts, over any number of samples."""

    expected: int = 0
    relabelled: int = 0
    lost: int = 0
    new: int = 0
    best: float = 0.0  # the highest score among those that changed

    @property
    def changed(self) -> bool:
        return bool(self.relabelled or self.lost or self.new)

    def __str__(self) -> str:
        noun = f"{self.expected:,} detection{'s' * (self.expected != 1)} scoring over {SCORE}"
        if not self.changed:
            return f"the same {noun}" if self.expected else f"no detection scores over {SCORE}"
        counts = {"with another label": self.relabelled, "lost": self.lost, "new": self.new}
        changes = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
        return f"{noun}: {changes}; the best of those scores {self.best:.3g}"

    def add(self, layout: Layout, expected: Arrays, got: Arrays) -> None:
        first, second = (_items(layout.read(side)) for side in (expected, got))
        for ours, theirs in zip(first, second, strict=False):
            found = _detected(ours, layout.raw)
            self.expected += len(found.scores)
            in_place, same = _matched(found, theirs)
            self.relabelled += int((in_place & ~same).sum())
            self.lost += int((~in_place).sum())
            added = _detected(theirs, layout.raw)
            _, was_there = _matched(added, ours)
            replaces = (_overlaps(added.corners, found.corners[~same]) >= _OVERLAP).any(1)
            self.new += int((new := ~was_there & ~replaces).sum())
            self.best = float(max([self.best, *found.scores[~same], *added.scores[new]]))


def layout_of(outputs: Arrays) -> Layout | None:
    """Told from the reference's outputs."""
    floats = {
        n: a for n, a in outputs.items() if a.dtype.kind == "f" and a.ndim in (2, 3) and a.size
    }
    for name, array in floats.items():
        if array.shape[-1] == 4 and (found := _apart(name, outputs)):
            return found
    for name, array in floats.items():
        if found := _in_rows(name, outputs) or _in_grid(name, array):
            return found
    return None


def _is_score(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(0 <= array.min() <= array.max() <= 1)


def _is_whole(array: Array) -> bool:
    return bool((array == np.round(array)).all() and array.min() >= -1)


def _as_corners(like: Array) -> Callable[[Array], Array]:
    """Where the reference's boxes are no corners, they are centres and sizes."""
    if (like[..., 2:] >= like[..., :2]).mean() > 0.97:
        return lambda boxes: boxes
    return lambda b: np.concatenate([b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2], -1)


def _beside(lead: tuple[int, ...], outputs: Arrays) -> dict[str, Array]:
    """The outputs with one number for each box."""
    fitting = ((n, a) for n, a in outputs.items() if a.shape in (lead, (*lead, 1)))
    return {name: array for name, array in fitting if array.dtype.kind in "fiu"}


def _apart(name: str, outputs: Arrays) -> Layout | None:
    """Boxes in one output; beside it, scores and labels, or a score for each class."""
    lead, corners = outputs[name].shape[:-1], _as_corners(outputs[name])
    beside = _beside(lead, outputs)
    label = next((n for n, array in beside.items() if _is_whole(array)), None)
    if score := next((n for n, array in beside.items() if n != label and _is_score(array)), None):

        def read(side: Arrays) -> Boxes:
            scores = side[score].reshape(side[name].shape[:-1])
            labels = side[label].reshape(scores.shape) if label else np.zeros_like(scores)
            return Boxes(corners(side[name]), scores, labels)

        return Layout((name, score, *filter(None, [label])), read)
    tables = (n for n, a in outputs.items() if n != name and a.shape[:-1] == lead)
    table = next((n for n in tables if outputs[n].dtype.kind == "f"), None)
    if table is None or not any(word in name.lower() for word in ("box", "loc", "det")):
        return None
    like = outputs[table]
    # A class that wins nearly everywhere, first or last, is the background of a softmax.
    wins = {end: (like.argmax(-1) == end % like.shape[-1]).mean() for end in (-1, 0)}
    background = next((end for end, share in wins.items() if share > 0.5), None)

    def read_table(side: Arrays) -> Boxes:
        scores = side[table].astype(np.float32)
        if not _is_score(like):
            powers = np.exp(scores - (0 if background is None else scores.max(-1, keepdims=True)))
            scores = powers / (1 + powers if background is None else powers.sum(-1, keepdims=True))
        if background is not None and scores.shape[-1] > 1:
            scores[..., background] = 0
        return Boxes(corners(side[name]), scores.max(-1), scores.argmax(-1))

    return Layout((name, table), read_table, raw=lead[-1] > _MOST_BOXES)


def _in_rows(name: str, outputs: Arrays) -> Layout | None:
    """Rows of a box, a score and a label, perhaps after the number of the batch item."""
    like = outputs[name]
    if not 5 <= like.shape[-1] <= 7:
        return None
    start = like.shape[-1] // 7
    rest, box = range(start + 4, like.shape[-1]), slice(start, start + 4)
    score = next((c for c in rest if _is_score(like[..., c]) and not _is_whole(like[..., c])), None)
    label = next((c for c in rest if c != score and _is_whole(like[..., c])), None)
    if score is None or like[..., box].max() <= 1.5 or (label is None and len(rest) > 1):
        return None
    corners = _as_corners(like[..., box])
    beside = next((n for n, a in _beside(like.shape[:-1], outputs).items() if _is_whole(a)), None)

    def read(side: Arrays) -> Boxes:
        rows = side[name]
        labels = side[beside].reshape(rows.shape[:-1]) if beside else np.zeros(rows.shape[:-1])
        labels = labels if label is None else np.round(rows[..., label])
        return Boxes(corners(rows[..., box]), rows[..., score], labels)

    return Layout((name, *filter(None, [beside])), read)


def _in_grid(name: str, like: Array) -> Layout | None:
    """YOLO's: for each anchor a box and a score for each class, perhaps after its objectness."""
    is_turned = like.ndim == 3 and like.shape[1] < like.shape[2]
    like = like.swapaxes(1, 2) if is_turned else like
    if like.ndim != 3 or like.shape[2] < 5 or like.shape[1] < 100:
        return None
    if like[..., :4].max() <= 1.5 or not _is_score(like[..., 4:]):
        return None
    has_objectness, corners = not is_turned and like.shape[2] > 5, _as_corners(like[..., :4])

    def read(side: Arrays) -> Boxes:
        rows = side[name].swapaxes(1, 2) if is_turned else side[name]
        scores = rows[..., 5:] * rows[..., 4:5] if has_objectness else rows[..., 4:]
        return Boxes(corners(rows[..., :4]), scores.max(-1), scores.argmax(-1))

    return Layout((name,), read, raw=True)


def _items(boxes: Boxes) -> list[Boxes]:
    """For each batch item, the best of the boxes that nearly count, best first."""
    batch = boxes if boxes.scores.ndim > 1 else Boxes(*(array[None] for array in boxes))
    items = []
    for corners, scores, labels in zip(*(array[:_MOST_ITEMS] for array in batch), strict=True):
        near = np.flatnonzero(scores >= _NEARLY)
        best = near[np.argsort(-scores[near], kind="stable")[:_MOST_BOXES]]
        items.append(Boxes(corners[best].astype(float), scores[best].astype(float), labels[best]))
    return items


def _detected(boxes: Boxes, raw: bool) -> Boxes:
    kept = boxes.scores > SCORE
    kept[_MOST_BOXES // 2 :] = False  # so that its match is among the other side's best
    if raw:
        hides = _overlaps(boxes.corners, boxes.corners) >= _OVERLAP
        for number in np.flatnonzero(kept):
            if kept[number]:
                rivals = hides[number] & (boxes.labels == boxes.labels[number])
                kept[number + 1 :] &= ~rivals[number + 1 :]
    return Boxes(*(array[kept] for array in boxes))


def _matched(some: Boxes, among: Boxes) -> tuple[Array, Array]:
    """For each, whether a box lies in its place, and whether one with its label does."""
    close = _overlaps(some.corners, among.corners) >= _OVERLAP
    alike = close & (some.labels[:, None] == among.labels)
    return np.asarray(close.any(1)), np.asarray(alike.any(1))


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union. A box with its corners the wrong way round is turned."""
    pairs = first.reshape(-1, 1, 2, 2), second.reshape(1, -1, 2, 2)
    (low, high), (other_low, other_high) = ((each.min(2), each.max(2)) for each in pairs)
    shared = (np.minimum(high, other_high) - np.maximum(low, other_low)).clip(0).prod(-1)
    union = (high - low).prod(-1) + (other_high - other_low).prod(-1) - shared
    same_point = np.isclose(low, other_low, 0.01).all(-1) & np.isclose(high, other_high, 0.01).all(
        -1
    )
    return np.where(same_point, 1, shared / np.maximum(union, 1e-30))
