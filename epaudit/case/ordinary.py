"""Adds to a case of generated inputs the variations that every audit runs."""

from epaudit.case.branches import branches_taken, untaken
from epaudit.case.case import Case
from epaudit.case.varying import Answered, Varier, distinct, elements
from epaudit.frozen import replace

# As shares of the usual sample's cost. A call has a part that no small input saves: its weights.
_MOST, _EACH_CALL = 0.5, 0.08


def with_variations(case: Case, varier: Varier) -> Case:
    """A light model gets them all. Any other gets the first, and more while they stay cheap."""
    chosen, left = _for_branches(case, varier), _MOST
    case = replace(case, steering=frozenset(each.call for each in chosen))
    usual = max(1, elements(varier.first.call))
    for choices in varier.variations.ordinary():
        if left < _EACH_CALL and not varier.variations.light:
            break
        known = (*case.workload.samples, *(each.call for each in chosen))
        for answered in distinct([varier.first_of(choices)], known):
            cost = _EACH_CALL + elements(answered.call) / usual
            if varier.variations.light or cost <= left or left == _MOST:
                chosen, left = [*chosen, answered], left - cost
    if chosen and varier.variations.light:  # a second call is best judged on the usual sample
        case = case.on((*case.workload.calls, varier.first.call))
    return case.plus(distinct(chosen, case.workload.samples))


def _for_branches(case: Case, varier: Varier) -> list[Answered]:
    """One for each branch of an If that the samples leave out, and that an input reaches."""
    chosen: list[Answered] = []
    taken = branches_taken(case.reference, case.workload.samples)
    for choices in varier.variations.branches():
        if not untaken(case.reference, taken):
            break
        answered = varier.first_of(choices)
        if answered and (new := branches_taken(case.reference, [answered.call]) - taken):
            chosen, taken = [*chosen, answered], taken | new
    return chosen
