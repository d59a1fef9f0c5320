"""Adds to each result what its difference means for the task, and the user's own figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from epaudit.answers.tasks import Answers
from epaudit.case.case import Case
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.model.values import Values
from epaudit.records import TargetResult, Verdict
from epaudit.verdict.judge import Judgement

Metric = Callable[[Values, Values, Values], Mapping[str, float]]


def with_meaning(
    result: TargetResult, case: Case, judgement: Judgement, metric: Metric | None
) -> TargetResult:
    """Each sample counts once, with its worst call."""
    if judgement.failure or (judgement.verdict is Verdict.IDENTICAL and not metric):
        return result
    run, expected = judgement.run, case.expected.by_sample
    scored = zip(judgement.scores, run.workload.calls, run.outputs, strict=False)
    ranked = sorted(scored, key=lambda each: (each[0].verdict.severity, each[0].error or 0))
    answers, figures = Answers(), defaultdict(list)
    for call, file in {call: file for _, call, file in ranked if not call.variation}.items():
        values = read_values(expected[call.sample]), read_values(file), read_values(call.inputs)
        answers.add(*values)
        for name, figure in _figures(metric, *values).items() if metric else ():
            figures[name].append(figure)
    means = {name: sum(some) / len(some) for name, some in figures.items()}
    return replace(
        result,
        answers=() if judgement.verdict is Verdict.IDENTICAL else tuple(answers),
        metrics={name: mean if math.isfinite(mean) else None for name, mean in means.items()},
    )


def _figures(metric: Metric, expected: Values, got: Values, inputs: Values) -> dict[str, float]:
    figures = metric(expected, got, inputs)
    try:
        return {str(name): float(np.asarray(each).item()) for name, each in figures.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise EpauditError(
            f"--metric: metric() gave {figures!r:.60}; return a dict of names and single numbers"
        ) from error
