"""How far the targets other than the CPU are from each other."""

import itertools
from collections.abc import Iterator, Sequence

from epaudit.audit.running import TargetRun
from epaudit.audit.tally import Tally
from epaudit.records import Distance
from epaudit.runtime.providers import CPU
from epaudit.runtime.transport import read_values
from epaudit.verdict.spread import flatten, measure


def distances(runs: Sequence[TargetRun]) -> tuple[Distance, ...]:
    ran = [(r.target.label, r.tally) for r in runs if r.tally and r.setup.provider is not CPU]
    found = []
    for (first, ours), (second, theirs) in itertools.combinations(ran, 2):
        if errors := list(_errors(ours, theirs)):
            largest = None if None in errors else max(filter(None, errors), default=0.0)
            found.append(Distance(first=first, second=second, relative_error=largest))
    return tuple(found)


def _errors(ours: Tally, theirs: Tally) -> Iterator[float | None]:
    """On the first and the last sample, which are the ends of a sweep."""
    for number in {0, len(ours.case.samples) - 1} & ours.files.keys() & theirs.files.keys():
        first, second = read_values(ours.files[number]), read_values(theirs.files[number])
        for name, value in first.items():
            yield measure(flatten(value), flatten(second.get(name))).relative
