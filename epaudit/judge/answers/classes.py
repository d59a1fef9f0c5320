"""Reads a classifier's answer for each row, and matches the user's labels to its classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeGuard

import numpy as np
from onnx import ModelProto

from epaudit.backends import Run, read_values
from epaudit.base import replace
from epaudit.inputs.configs import Configs
from epaudit.judge.answers.tasks import kind_of_rows
from epaudit.model import graph
from epaudit.model.values import Array, Value, Values, is_float, name_of
from epaudit.records import Record

NO_ANSWER = "NaN"
_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")  # of ai.onnx.ml
_TRUTHS = {"true": "1", "false": "0"}


class Classifier(Record, frozen=True, kw_only=True):
    """An answer is text: a label that the model gives, or else the number of the best score."""

    outputs: tuple[str, ...]  # the first has the answers, and any others their scores
    classes: tuple[str, ...]  # the answers that it can give, where those are known
    names: dict[str, str]  # of those, where they have any
    threshold: float | None = None  # for one score that stands for two classes

    def answers(self, outputs: Values) -> list[str]:
        """One for each row. None where the output is missing, or is not what it should be."""
        value = outputs.get(self.outputs[0])
        if _is_zipped(value):
            return [str(max(row, key=row.__getitem__)) for row in value]
        if (table := _as_table(value, self.threshold is not None)) is None:
            return []
        if not is_float(name_of(table)):
            return [str(int(x) if isinstance(x, bool) else x) for x in table[:, 0].tolist()]
        if table.shape[1] != (len(self.classes) if self.threshold is None else 1):
            return []
        scores = table.astype(np.float64)
        best = scores.argmax(1) if self.threshold is None else scores[:, 0] > self.threshold
        pairs = zip(best.tolist(), np.isnan(scores.max(1)), strict=True)
        return [NO_ANSWER if is_broken else self.classes[n] for n, is_broken in pairs]

    def name_of(self, answer: str) -> str:
        return self.names.get(answer, answer)

    def matched(self, labels: Iterable[str]) -> dict[str, str]:
        """The answer that each label stands for. Those that fit none are left out.

        They are names, where that fits more of them than the model's own answers do.
        """
        spellings = {answer: _spellings(name) for answer, name in self.names.items()}
        uses = Counter(word for some in spellings.values() for word in some)
        by_name = {w: answer for answer, some in spellings.items() for w in some if uses[w] == 1}
        by_name |= {name: answer for answer, name in self.names.items()}
        own = {_plain(c): c for c in self.classes} | {c: c for c in self.classes}
        own |= {
            str(n): c for n, c in enumerate(self.classes) if not _plain(c).lstrip("-").isdigit()
        }
        given = set(filter(None, labels))
        own = own or {label: _plain(label) for label in given if _plain(label).isdigit()}
        named, plain = (
            {x: found for x in given if (found := known.get(x) or known.get(_plain(x)))}
            for known in (by_name, own)
        )
        return plain | named if len(named) >= len(plain) else named | plain


def classifier_of(reference: Run, is_asked: bool) -> Classifier | None:
    """From its first outputs. With `is_asked`, the user has said that it is one."""
    model, outputs = reference.target.network.proto, read_values(reference.outputs[0])
    columns = {slot.name for slot in reference.gives if slot.dims and slot.dynamic}
    tables = {n: t for n, v in outputs.items() if (t := _as_table(v, n in columns)) is not None}
    floats = {name: table for name, table in tables.items() if is_float(name_of(table))}
    single = [name for name, t in tables.items() if name not in floats and t.shape[1] == 1]
    labels = [name for name in single if kind_of_rows(name, tables[name]) == "classes"]
    scores = [name for name, value in outputs.items() if _is_zipped(value)]
    scores += [n for n, t in floats.items() if kind_of_rows(n, t.astype(float)) == "classes"]
    if is_asked and not (labels or scores):
        named = [name for name in floats if re.search("logit|prob|score", name, re.I)]
        labels, scores = single[:1], named or list(floats) * (len(floats) == 1)
    if not (found := (*labels[:1], *scores)):
        return None
    width = floats[scores[0]].shape[1] if scores and scores[0] in floats else 0
    classes = _listed_classes(model) or tuple(map(str, range(width + (width == 1))))
    if not labels and width and len(classes) != max(width, 2):
        classes = tuple(map(str, range(max(width, 2))))
    threshold = 0.0 if width == 1 and not labels else None
    return Classifier(outputs=found, classes=classes, names={}, threshold=threshold)


def with_names(classifier: Classifier, configs: Configs) -> Classifier:
    """Those in the config.json beside the model, if that is about these classes."""
    names = configs.setting("id2label")
    if not names and isinstance(numbers := configs.setting("label2id"), Mapping):
        names = {number: name for name, number in numbers.items()}
    names = {str(k): str(v) for k, v in names.items()} if isinstance(names, Mapping) else {}
    is_other = bool(classifier.classes) and names.keys() != set(classifier.classes)
    return classifier if is_other else replace(classifier, names=names)


def with_threshold(classifier: Classifier, outputs: Iterable[Values]) -> Classifier:
    """A single score is a probability if it never leaves 0 to 1, and else a logit."""
    if classifier.threshold is None or "logit" in (name := classifier.outputs[0]).lower():
        return classifier
    arrays = (np.asarray(each[name], float) for each in outputs)
    is_share = not any(((array < 0) | (array > 1)).any() for array in arrays)
    return replace(classifier, threshold=0.5 * is_share)


def without_other_heads(classifier: Classifier, outputs: Iterable[Values]) -> Classifier:
    """Further outputs stay if they give the same answers, as probabilities beside logits do."""
    first, *others = classifier.outputs
    for values in outputs if others else ():
        answers = classifier.answers(values)
        others = [n for n in others if replace(classifier, outputs=(n,)).answers(values) == answers]
    return replace(classifier, outputs=(first, *others))


def _as_table(value: Value, is_column: bool) -> Array | None:
    """As [rows, values]. Floats of one axis are the scores of one row, unless it `is_column`."""
    if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind == "c":
        return None
    if value.ndim < 2:
        return value.reshape((1, -1) if is_float(name_of(value)) and not is_column else (-1, 1))
    return value.reshape(len(value), -1) if value[0].size in value.shape[1:] else None


def _is_zipped(value: object) -> TypeGuard[list[dict[str | int, float]]]:
    """Whether it is what ZipMap makes: for each row, the score of each class."""
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and x for x in value)


def _listed_classes(model: ModelProto | None) -> tuple[str, ...]:
    nodes = reversed(model.graph.node if model else ())
    for listed in (found for n in nodes for key in _LISTS if (found := graph.attribute(n, key))):
        return (*(text.decode() for text in listed.strings), *map(str, listed.ints))
    return ()


def _plain(label: str) -> str:
    """As a spreadsheet or a folder's name may have it: 1.0 for 1, and Sea_Lion for sea lion."""
    with suppress(ValueError, OverflowError):
        if (number := float(label.replace(",", "."))) == int(number):
            return str(int(number))
    words = " ".join(re.split(r"[\s_]+", label.strip())).casefold()
    return _TRUTHS.get(words, words)


def _spellings(name: str) -> Sequence[str]:
    """ImageNet's names list their synonyms."""
    return list({_plain(name), *map(_plain, name.split(","))})
