"""What the differences mean: for the task, for the user, and to each other."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from epaudit.backends import Runner, read_values
from epaudit.base import EpauditError, mapped, replace
from epaudit.explain.finding import Check
from epaudit.judge import Case, Judgement
from epaudit.judge.answers.tasks import Answers
from epaudit.judge.checks import envelope_of, threads_for
from epaudit.judge.spread import flatten, measure
from epaudit.judge.ties import tie_unit, untangle
from epaudit.model.values import Values
from epaudit.records import Distance, TargetResult, Verdict

Metric = Callable[[Values, Values, Values], Mapping[str, float]]


def with_answers(result: TargetResult, case: Case, seen: Judgement) -> TargetResult:
    """For the tasks that epaudit can tell from the outputs."""
    answers = Answers()
    for values in _samples(case, seen) if seen.verdict is not Verdict.IDENTICAL else ():
        answers.add(*values)
    return replace(result, answers=tuple(answers))


def metrics_of(case: Case, seen: Judgement, metric: Metric) -> dict[str, float | None]:
    """Each of its figures is the mean over the samples."""
    figures = defaultdict(list)
    for values in _samples(case, seen):
        given = metric(*values)
        try:
            for name, figure in given.items():
                figures[str(name)].append(float(np.asarray(figure).item()))
        except (AttributeError, TypeError, ValueError) as error:
            raise EpauditError(
                f"--metric: metric() gave {given!r:.60}; return a dict of names and single numbers"
            ) from error
    means = {name: sum(some) / len(some) for name, some in figures.items()}
    return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}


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


def _samples(case: Case, seen: Judgement) -> Iterator[tuple[Values, Values, Values]]:
    """The expected outputs, the target's, and the inputs. A sample counts with its worst call."""
    run, expected = seen.run, case.answers.by_sample
    scored = zip(() if run.failure else seen.scores, run.workload.calls, run.outputs, strict=False)
    ranked = sorted(scored, key=lambda each: (each[0].verdict.severity, each[0].error or 0))
    for call, file in {call: file for _, call, file in ranked if not call.variation}.items():
        yield read_values(expected[call.sample]), read_values(file), read_values(call.inputs)
