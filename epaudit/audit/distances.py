"""How far the targets other than the CPU are from each other."""

import itertools
from collections.abc import Iterator, Sequence

from epaudit.audit.checking import Check
from epaudit.core.providers import CPU
from epaudit.core.run import Run
from epaudit.core.stored import read_values
from epaudit.records import Distance
from epaudit.verdict.spread import flatten, measure


def distances(checks: Sequence[Check]) -> tuple[Distance, ...]:
    """One for each two that both answered."""
    ran = [
        (c.target.label, c.judgement.run)
        for c in checks
        if c.target.configuration.traits is not CPU
    ]
    found = []
    for (first, ours), (second, theirs) in itertools.combinations(ran, 2):
        if errors := list(_errors(ours, theirs)):
            largest = None if None in errors else max(filter(None, errors), default=0.0)
            found.append(Distance(first=first, second=second, relative_error=largest))
    return tuple(found)


def _errors(ours: Run, theirs: Run) -> Iterator[float | None]:
    """On the first and the last sample, which are the ends of a sweep."""
    samples = {call.sample for call in ours.workload.calls if not call.variation}
    shared = samples & ours.by_sample.keys() & theirs.by_sample.keys()
    for sample in {min(shared), max(shared)} if shared else ():
        first, second = (read_values(run.by_sample[sample]) for run in (ours, theirs))
        for name, value in first.items():
            yield measure(flatten(value), flatten(second.get(name))).relative
