"""What the differences mean: for the task, for the user, and to each other."""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from epaudit.backends import Runner, read_values
from epaudit.base import EpauditError, mapped, replace
from epaudit.explain.finding import Check
from epaudit.inputs.rows import Row
from epaudit.judge import Case, Judgement
from epaudit.judge.accuracy import accuracy_of, agreement_of, choices_of
from epaudit.judge.answers.tasks import Answers
from epaudit.judge.checks import envelope_of, threads_for
from epaudit.judge.spread import flatten, measure
from epaudit.judge.ties import tie_unit, untangle
from epaudit.model.values import Array, Value, Values
from epaudit.records import Distance, TargetResult, Verdict

Metric = Callable[..., Mapping[str, float]]
Sides = tuple[Values, Values, Values]  # the expected outputs, the target's, and the inputs


def with_answers(result: TargetResult, case: Case, seen: Judgement) -> TargetResult:
    """For the tasks that epaudit can tell from the outputs."""
    answers = Answers()
    for _, values in _samples(case, seen) if seen.verdict is not Verdict.IDENTICAL else ():
        answers.add(*values)
    return replace(result, answers=tuple(answers))


def with_samples(
    result: TargetResult, case: Case, seen: Judgement, max_drop: float | None
) -> TargetResult:
    """With the user's samples in each batch, those whose class has changed, and the accuracy."""
    if not (dataset := case.dataset):
        return result
    choices, samples = choices_of(case, seen), result.samples
    if dataset.is_batched:
        numbers = (tuple(row.number for row in rows) for rows in dataset.calls)
        samples = tuple(replace(s, rows=rows) for s, rows in zip(samples, numbers, strict=False))
    accuracy = accuracy_of(case, seen, choices, max_drop)
    if accuracy and result.verdict.fault:  # in a node, which the outputs do not show
        accuracy = replace(accuracy, decides=False)
    agreement = agreement_of(case, choices)
    return replace(result, samples=samples, agreement=agreement, accuracy=accuracy)


def metrics_of(case: Case, seen: Judgement, metric: Metric) -> dict[str, float | None]:
    """Each of its figures is the mean over the samples, so a batch counts by its rows."""
    figures, weights, wanted = defaultdict(list), defaultdict(list), _label_parameter(metric)
    is_labelled = case.dataset and case.dataset.labelled
    for rows, values in _samples(case, seen):
        more = {wanted.name: _labels(rows) if is_labelled else None} if wanted else {}
        given = metric(*values, **more)
        try:
            for name, figure in given.items():
                figures[str(name)].append(float(np.asarray(figure).item()))
                weights[str(name)].append(len(rows) or 1)
        except (AttributeError, TypeError, ValueError) as error:
            raise EpauditError(
                f"--metric: metric() gave {given!r:.60}; return a dict of names and single numbers"
            ) from error
    means = {name: _mean(some, weights[name]) for name, some in figures.items()}
    return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}


def _mean(figures: Sequence[float], weights: Sequence[int]) -> float:
    return sum(f * weight for f, weight in zip(figures, weights, strict=True)) / sum(weights)


def distances(runner: Runner, case: Case, checks: Sequence[Check]) -> tuple[Distance, ...]:
    """Between each two targets other than the CPU, in the outputs that the table shows, on the
    first and the last sample. Near-tied rows are put in the reference's order.
    """

    def errors(*pair: Judgement) -> Iterator[float | None]:
        shared = {call.sample for call in case.samples}.intersection(
            *(j.run.by_sample for j in pair)
        )
        names, ranks = {j.worst.name for j in pair if j.worst}, envelope_of(runner, case).ranks
        for sample in {min(shared), max(shared)} if shared else ():
            right = read_values(case.answers.by_sample[sample])
            first, second = (
                untangle(
                    right, read_values(run.by_sample[sample]), tie_unit(run.target.rounding), ranks
                )
                for run in (each.run for each in pair)
            )
            for name in names & first.keys() & second.keys():
                yield measure(flatten(first[name]), flatten(second[name])).relative

    def between(pair: tuple[Check, Check]) -> Distance | None:
        found = list(errors(*(c.judgement for c in pair)))
        (first, second) = (c.target.label for c in pair)
        largest = None if None in found else max(filter(None, found), default=0.0)
        return Distance(first=first, second=second, relative_error=largest) if found else None

    others = [each for each in checks if not (each.target.traits.is_cpu or each.is_given)]
    pairs = list(itertools.combinations(others, 2))
    return tuple(filter(None, mapped(between, pairs, threads_for(runner, case))))


def _samples(case: Case, seen: Judgement) -> Iterator[tuple[Sequence[Row], Sides]]:
    """Each with the user's rows in it, and without those that only fill a batch."""
    expected = case.answers.by_sample
    for call, file in () if seen.failure else seen.worst_outputs.items():
        rows = case.dataset.of(call.sample) if case.dataset else ()
        sides = [read_values(each) for each in (expected[call.sample], file, call.inputs)]
        heights = {value.shape[:1] for value in sides[2].values() if isinstance(value, np.ndarray)}
        if rows and len(heights) == 1 and (height := heights.pop()) > (len(rows),):
            sides = [{n: _top(v, len(rows), *height) for n, v in s.items()} for s in sides]
        yield rows, (sides[0], sides[1], sides[2])


def _top(value: Value, rows: int, height: int) -> Value:
    is_batch = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
    return value[:rows] if is_batch and len(value) == height else value  # type: ignore[index, arg-type]


def _labels(rows: Sequence[Row]) -> Array:
    """As numbers, with -1 for none, unless the model's own labels are text."""
    labels = [row.label for row in rows]
    if all(label.lstrip("-").isdigit() for label in filter(None, labels)):
        return np.array([int(label or -1) for label in labels])
    return np.array(labels, object)


def _label_parameter(metric: Metric) -> inspect.Parameter | None:
    """The one that is called `labels`, or a fourth that has no default."""
    with suppress(ValueError):  # it has no signature
        for position, each in enumerate(inspect.signature(metric).parameters.values()):
            is_plain = each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty
            if position >= 3 and (each.name == "labels" or is_plain):
                return each
    return None
