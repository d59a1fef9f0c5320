"""Adds to each result what its difference means for the task, and the user's own figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from epaudit.answers.tasks import Answers
from epaudit.case.case import Case
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.model.values import Values
from epaudit.records import TargetResult, Verdict
from epaudit.verdict.judge import Judgement

Metric = Callable[[Values, Values, Values], Mapping[str, float]]


def with_answers(result: TargetResult, case: Case, judgement: Judgement) -> TargetResult:
    """For the tasks that epaudit can tell from the outputs."""
    if judgement.verdict is Verdict.IDENTICAL:
        return result
    answers = Answers()
    for values in _samples(case, judgement):
        answers.add(*values)
    return replace(result, answers=tuple(answers))


def with_metric(
    result: TargetResult, case: Case, judgement: Judgement, metric: Metric | None
) -> TargetResult:
    """Each of its figures is the mean over the samples."""
    if metric is None:
        return result
    figures = defaultdict(list)
    for values in _samples(case, judgement):
        for name, figure in _figures(metric, *values).items():
            figures[name].append(figure)
    means = {name: sum(some) / len(some) for name, some in figures.items()}
    return replace(result, metrics={n: m if math.isfinite(m) else None for n, m in means.items()})


def _samples(case: Case, judgement: Judgement) -> Iterator[tuple[Values, Values, Values]]:
    """The expected outputs, the target's, and the inputs. A sample counts with its worst call."""
    run, expected = judgement.run, case.expected.by_sample
    scored = zip(
        () if run.failure else judgement.scores, run.workload.calls, run.outputs, strict=False
    )
    ranked = sorted(scored, key=lambda each: (each[0].verdict.severity, each[0].error or 0))
    for call, file in {call: file for _, call, file in ranked if not call.variation}.items():
        yield read_values(expected[call.sample]), read_values(file), read_values(call.inputs)


def _figures(metric: Metric, expected: Values, got: Values, inputs: Values) -> dict[str, float]:
    figures = metric(expected, got, inputs)
    try:
        return {str(name): float(np.asarray(each).item()) for name, each in figures.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise EpauditError(
            f"--metric: metric() gave {figures!r:.60}; return a dict of names and single numbers"
        ) from error
