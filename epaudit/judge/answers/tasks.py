"""Tells from the reference's outputs what a model does, and adds up its answers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

import numpy as np

from epaudit.judge.answers.detections import Detections, layout_of
from epaudit.judge.answers.rows import Classes, Embeddings, Mask
from epaudit.model.values import Array, Values, is_float, name_of
from epaudit.records import Answer

RowKind = Literal["classes", "tokens", "embedding"]

_SCORES = re.compile("logit|score|prob|softmax|class", re.I)
_LABELS = re.compile("label|class|pred", re.I)
_VECTORS = re.compile("embed|hidden|feature|pool", re.I)
_MASKS = re.compile("mask|seg|logit|prob|alpha|matte", re.I)
_NEITHER = re.compile("box|state|wav|audio|present|past", re.I)
_NARROWEST = 16  # pixels of a mask's side, and values of an embedding
_FEWEST_CLASSES = 10  # for an output whose name says nothing


class Answers:
    """Of one target, a sample at a time."""

    def __init__(self) -> None:
        self._boxes: dict[tuple[str, ...], Detections] = defaultdict(Detections)
        self._masks: dict[str, Mask] = defaultdict(Mask)
        # For the real rows, and for the padded ones.
        self._rows: dict[tuple[str, RowKind], tuple[Classes | Embeddings, ...]] = {}

    def add(self, expected: Values, got: Values, inputs: Values) -> None:
        theirs = _numbers(got)
        ours = {name: array for name, array in _numbers(expected).items() if name in theirs}
        with np.errstate(all="ignore"):
            if layout := layout_of(ours):
                with suppress(ValueError, IndexError):  # the target's are laid out otherwise
                    layout.read(theirs)
                    self._boxes[layout.names].add(layout, ours, theirs)
                return
            for name, array in ours.items():
                if array.shape != theirs[name].shape or not array.size:
                    continue
                if labels := _mask_reader(name, array):
                    self._masks[name].add(*(_labelled(labels, a) for a in (array, theirs[name])))
                elif kind := kind_of_rows(name, array):
                    self._add_rows(name, kind, array, theirs[name], inputs)

    def __iter__(self) -> Iterator[Answer]:
        for names, boxes in self._boxes.items():
            yield Answer(
                kind="detections", outputs=names, changed=boxes.changed, summary=str(boxes)
            )
        for name, mask in self._masks.items():
            yield Answer(kind="mask", outputs=(name,), changed=mask.changed, summary=str(mask))
        for (name, kind), (real, padded) in self._rows.items():
            summary = "; ".join(str(each) for each in (real, padded) if each.rows)
            yield Answer(kind=kind, outputs=(name,), changed=real.changed, summary=summary)

    def _add_rows(
        self, name: str, kind: RowKind, ours: Array, theirs: Array, inputs: Values
    ) -> None:
        lead = ours.shape[:-1] if ours.dtype.kind == "f" else ours.shape
        if (name, kind) not in self._rows:
            noun = "position" if lead[1:] else "embedding" if kind == "embedding" else "row"
            counter = Embeddings if kind == "embedding" else Classes
            self._rows[name, kind] = counter(noun), counter(f"padded {noun}")
        real, padded = self._rows[name, kind]
        first, second = (a.reshape(-1, *ours.shape[len(lead) :]) for a in (ours, theirs))
        if (is_real := _real_positions(lead, inputs)) is None or is_real.all():
            real.add(first, second)
        else:
            real.add(first[is_real], second[is_real])
            padded.add(first[~is_real], second[~is_real])


def _numbers(values: Values) -> dict[str, Array]:
    """And labels that are text."""
    arrays = (
        (name, value)
        for name, value in values.items()
        if isinstance(value, np.ndarray) and (value.dtype != object or kind_of_rows(name, value))
    )
    return {
        name: array.astype(np.float32) if is_float(name_of(array)) and array.itemsize < 4 else array
        for name, array in arrays
        if array.dtype.kind in "fiubO" or is_float(name_of(array))
    }


def _real_positions(lead: tuple[int, ...], inputs: Values) -> Array | None:
    """From an attention mask, which may also cover a past."""
    masks = (a for n, a in _numbers(inputs).items() if "mask" in n.lower() and a.ndim == 2)
    fitting = [m for m in masks if len(lead) == 2 and len(m) == lead[0] and m.shape[1] >= lead[1]]
    if len(fitting) != 1 or not np.isin(fitting[0], (0, 1)).all():
        return None
    return np.asarray(fitting[0][:, -lead[1] :] != 0).ravel()


def _mask_reader(name: str, like: Array) -> Callable[[Array], Array] | None:
    if like.ndim not in (3, 4) or min(like.shape[-2:]) < _NARROWEST:
        return None
    if like.dtype.kind != "f":
        return (lambda labels: labels) if like.ndim == 3 or like.shape[1] == 1 else None
    is_share, is_named = 0 <= like.min() <= like.max() <= 1, _MASKS.search(name)
    if like.ndim == 4 and like.shape[1] > 1:
        is_softmax = is_share and abs(like[0, :, 0, 0].sum() - 1) < 1e-2
        return (lambda scores: scores.argmax(1)) if is_named or is_softmax else None
    if (like.ndim == 4 and (is_share or is_named)) or "mask" in name.lower():
        return lambda scores: scores > (0.5 if is_share else 0)
    return None


def _labelled(labels: Callable[[Array], Array], scores: Array) -> Array:
    """A pixel with a NaN among its scores has a label of its own."""
    found, broken = labels(scores), scores != scores
    return np.where(broken if broken.shape == found.shape else broken.any(1), -1, found)


def kind_of_rows(name: str, like: Array) -> RowKind | None:
    """What each row of an output stands for, if that can be told."""
    if like.dtype.kind != "f":
        return "classes" if like.ndim in (1, 2) and _LABELS.search(name) else None
    if not 1 <= like.ndim <= 3 or like.shape[-1] < 2:
        return None
    first = like.reshape(-1, like.shape[-1])[0]
    if not _SCORES.search(name):
        is_unit = abs(np.linalg.norm(first) - 1) < 1e-3 and first.min() < 0
        if (_VECTORS.search(name) or is_unit) and first.size >= _NARROWEST:
            return "embedding"
        is_softmax = first.min() >= 0 and abs(first.sum() - 1) < 1e-2
        is_table = like.ndim == 2 and first.size >= _FEWEST_CLASSES and (np.diff(first) > 0).any()
        if _NEITHER.search(name) or not (is_softmax or is_table):
            return None
    return "tokens" if like.ndim == 3 else "classes"
