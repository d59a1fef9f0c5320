"""Gives a case its varier, and the variations that every audit of generated inputs runs."""

import itertools
from collections.abc import Callable, Mapping

from epaudit.backends import Runner
from epaudit.backends.values import elements
from epaudit.base import replace
from epaudit.inputs.changes import THRESHOLDS, Change
from epaudit.inputs.sizes import Knob
from epaudit.inputs.variations import Variation, Variations
from epaudit.judge.branches import branches_taken, untaken
from epaudit.judge.case import Case
from epaudit.judge.varier import Answered, Varier, distinct, is_light
from epaudit.model.values import Values

# As shares of the usual sample's cost. A call has a part that no small input saves: its weights.
_MOST, _EACH_CALL = 0.5, 0.08


def with_varier(
    case: Case,
    make: Callable[[Mapping[str, int]], Values],
    knobs: Mapping[str, Knob],
    changes: Mapping[str, Change],
    seed: int,
) -> Case:
    """`make` gives the first sample at other sizes of the `knobs`."""
    network, answers, call = case.model, case.answers, case.workload.calls[0]
    variations = Variations(network.proto, knobs, changes, is_light(network, call), elements(call))
    first = Answered(Variation(""), call, answers.outputs[0])
    numbers = itertools.count(len(answers.outputs))
    varier = Varier(network, make, variations, first, seed, numbers, answers.seconds)
    varier.made[call] = first.variation
    return replace(case, varier=varier)


def with_variations(runner: Runner, case: Case, varier: Varier) -> Case:
    """A light model gets them all. Any other gets the first, and more while they stay cheap."""
    chosen, left = _for_branches(runner, case, varier), _MOST
    case = replace(case, steering=frozenset(each.call for each in chosen))
    usual = max(1, elements(varier.first.call))
    for choices in varier.variations.ordinary():
        is_due = varier.variations.light or choices[0].name == THRESHOLDS  # a tree's only check
        if left < _EACH_CALL and not is_due:
            break
        known = (*case.workload.samples, *(each.call for each in chosen))
        for answered in distinct([varier.first_of(runner, choices)], known):
            cost = _EACH_CALL + elements(answered.call) / usual
            if is_due or cost <= left or left == _MOST:
                chosen, left = [*chosen, answered], left - cost
    if chosen and varier.variations.light:  # a second call is best judged on the usual sample
        case = case.on((*case.workload.calls, varier.first.call))
    return case.plus(distinct(chosen, case.workload.samples))


def _for_branches(runner: Runner, case: Case, varier: Varier) -> list[Answered]:
    """One for each branch of an If that the samples leave out, and that an input reaches."""
    chosen: list[Answered] = []
    taken = branches_taken(runner, case.model, case.workload.samples)
    for choices in varier.variations.branches():
        if not untaken(case.model, taken):
            break
        answered = varier.first_of(runner, choices)
        if answered and (new := branches_taken(runner, case.model, [answered.call]) - taken):
            chosen, taken = [*chosen, answered], taken | new
    return chosen
