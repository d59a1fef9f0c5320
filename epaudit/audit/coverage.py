"""Says what an audit covered, and what it did not."""

from collections.abc import Sequence

from epaudit.audit.checking import Check
from epaudit.audit.searching import Search
from epaudit.case.branches import branches_taken, untaken
from epaudit.case.case import Case
from epaudit.options import Options
from epaudit.records import Coverage


def coverage_of(case: Case, checks: Sequence[Check], search: Search, options: Options) -> Coverage:
    """A variation counts once a target has answered it, or has failed on it."""
    runs = (check.judgement.run for check in checks if check.judgement.run.outputs)
    made = {call for run in runs for call in run.workload.calls[: len(run.outputs) + 1]}
    added = (call.variation for call in case.workload.samples if call in made)
    covered = tuple(filter(None, dict.fromkeys([*added, *search.covered])))
    taken = branches_taken(case.reference, case.workload.samples)
    missed = untaken(case.reference, taken)
    if more := len(untaken(case.reference, taken, by_shapes=True)) - len(missed):
        missed.append(f"{more} branch{'es' * (more > 1)} that other shapes would take")
    missed += ["real inputs"] * case.generated
    if case.varier and case.varier.variations.knobs:
        wanted = (choices[0].name for choices in case.varier.variations.ordinary())
        missed += [name for name in dict.fromkeys(wanted) if name not in covered]
    elif not covered:
        missed.append("other values and sizes")
    elif any(slot.dynamic for slot in case.expected.takes):
        missed.append("other sizes")
    if not options.deep:
        missed.append("what --deep adds")
    return Coverage(variations=covered, not_checked=(*missed, *search.missed))
