"""Sets a classifier's answers on a target beside the reference's, and beside the labels."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from epaudit.backends import read_values
from epaudit.inputs.rows import Row
from epaudit.judge.case import Case
from epaudit.judge.intervals import Tally
from epaudit.judge.judgement import Judgement
from epaudit.options import DEFAULT_DROP
from epaudit.records import Accuracy, Agreement, ChangedSample

_LISTED = 1000
_ABOVE_CHANCE = 2  # deviations


class Choice(NamedTuple):
    """What each side has made of one row, in one sample of the case."""

    row: Row
    sample: int
    expected: str
    got: str


def choices_of(case: Case, seen: Judgement) -> list[Choice]:
    """In the user's order. There are none unless the target has given every answer."""
    dataset, expected = case.dataset, case.answers.by_sample
    if not (dataset and (classifier := dataset.classifier)) or seen.failure:
        return []

    def answers(file: Path) -> list[str]:
        return classifier.answers(read_values(file, classifier.outputs))

    found: list[Choice] = []
    for call, file in seen.worst_outputs.items():
        if rows := dataset.of(call.sample):
            ours, theirs = answers(expected[call.sample]), answers(file)
            if len(ours) != len(theirs):
                return []
            found += (
                Choice(r, call.sample, *two) for r, *two in zip(rows, ours, theirs, strict=False)
            )
    return sorted(found, key=lambda choice: choice.row.number)


def agreement_of(case: Case, choices: list[Choice]) -> Agreement | None:
    if not (choices and case.dataset and case.dataset.classifier):
        return None
    changed, named = list(_changed(choices)), case.dataset.classifier.name_of
    listed = (
        ChangedSample(
            sample=row.number,
            name=row.name,
            expected=named(expected),
            got=named(got),
            label=named(row.label),
        )
        for row, _, expected, got in changed[:_LISTED]
    )
    numbers = tuple(each.row.number for each in changed)
    outputs = case.dataset.classifier.outputs
    return Agreement(outputs=outputs, samples=len(choices), changed=numbers, listed=tuple(listed))


def tally_of(choices: list[Choice]) -> Tally:
    """Of those that have a label."""
    moved = [each for each in _changed(choices) if each.row.label]
    return Tally(
        sum(bool(each.row.label) for each in choices),
        gained=sum(each.got == each.row.label for each in moved),
        lost=sum(each.expected == each.row.label for each in moved),
    )


def accuracy_of(
    case: Case, seen: Judgement, choices: list[Choice], max_drop: float | None
) -> Accuracy | None:
    """Without a `max_drop`, that of the case holds."""
    if not (case.dataset and (tally := tally_of(choices)).samples):
        return None
    max_drop = max_drop or case.dataset.max_drop or DEFAULT_DROP
    right = sum(each.expected == each.row.label for each in choices)
    outcome, changed = tally.beside(max_drop), tuple(c.row.number for c in _changed(choices))
    is_unfit = not _beats_chance(case, choices, right, surely=outcome == "within")
    is_settled = _is_settled_without(case, seen, bool(changed)) and outcome != "beyond"
    can_decide = seen.verdict.clean or (_is_only_the_classes(case, seen) and not seen.verdict.fault)
    return Accuracy(
        samples=int(tally.samples),
        reference=right / tally.samples,
        target=(right + tally.gained - tally.lost) / tally.samples,
        interval=tally.interval,
        changed=changed,
        max_drop=max_drop,
        outcome="unfit" if is_unfit else outcome,
        decides=(can_decide or outcome == "beyond") and not (is_settled or seen.verdict.fault),
        needed=tally.needed(max_drop) if outcome == "open" and not is_unfit else None,
    )


def _changed(choices: list[Choice]) -> Iterator[Choice]:
    return (each for each in choices if each.got != each.expected)


def _beats_chance(case: Case, choices: list[Choice], right: int, surely: bool) -> bool:
    """Against labels that are not the model's, a loss would look like none, or like a gain."""
    assert case.dataset and case.dataset.classifier
    labels = [each.row.label for each in choices if each.row.label]
    chance = 1 / (len(case.dataset.classifier.classes) or max(2, len(set(labels))))
    spread = _ABOVE_CHANCE * math.sqrt(len(labels) * chance * (1 - chance))
    return right > len(labels) * chance + (spread if surely else -spread)


def _is_settled_without(case: Case, seen: Judgement, has_changed: bool) -> bool:
    """Whether a clean result stands, however few the labels: at fp32, or if none were asked for."""
    assert case.dataset
    is_exact = not any(output.max_error or output.relative_error for output in seen.outputs)
    is_full = case.limits.coarsest(seen.run.target.rounding) == "fp32" and not case.limits.quantised
    is_the_same = (is_exact or is_full) and not has_changed
    return seen.verdict.clean and (is_the_same or not case.dataset.is_asked)


def _is_only_the_classes(case: Case, seen: Judgement) -> bool:
    """Labels say nothing for another output, nor for one that is NaN."""
    assert case.dataset and case.dataset.classifier
    own, unclean = case.dataset.classifier.outputs, [o for o in seen.outputs if not o.verdict.clean]
    return all(output.name in own and output.symptom == "values" for output in unclean)
