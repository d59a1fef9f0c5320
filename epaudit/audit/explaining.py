"""Looks into the checks that need it, sharing each budget among them."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.case.case import Case
from epaudit.deep.nodes import check_nodes
from epaudit.explain.elsewhere import cause_elsewhere
from epaudit.explain.faults import Lead, cured, find_faults
from epaudit.explain.tf32 import harmless_tf32
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement

_TO_SETTLE = 0.7  # of a target's share of the budget
_FOR_EXTREMES = 10  # seconds, since they leave the verdict alone


def explained(
    case: Case,
    checks: Sequence[Check],
    options: Options,
    is_news: Callable[[Check], bool] = lambda check: True,
) -> list[Check]:
    """`is_news` leaves out the faults that were explained before."""
    if not options.explain:
        return list(checks)
    executor, done = case.executor, []
    pending = [
        check
        for check in checks
        if (check.verdict.needs_explaining or check.leads) and is_news(check)
    ]
    if any(check.verdict.fault for check in pending):
        executor.evaluator()
    with executor.within(options.explain_budget):
        for check in checks:
            if pending and check is pending[0]:
                with executor.within(executor.seconds_left / len(pending)):
                    check = _with_faults(case, pending.pop(0))
            elif (
                check.verdict is Verdict.NOISE
                and can_run(check)
                and check.target.configuration.rounding == "tf32"
            ):
                with suppress(OutOfTime):
                    others = [other.judgement for other in checks]
                    check = replace(check, cause=harmless_tf32(case, check.judgement, others))
            done.append(check)
    return done


def can_run(check: Check) -> bool:
    """Whether it is a provider that answered its workload."""
    return not check.judgement.failure and not check.target.given


def with_nodes(case: Case, check: Check, every: bool) -> Check:
    """On the worst sample; or on `every` one, with the variations that are cheap or steer."""
    judgement, varier = check.judgement, case.varier
    worst, *others = sorted(case.workload.samples, key=lambda call: call.sample != judgement.sample)
    is_light = varier and varier.variations.light
    calls = [
        worst,
        *(c for c in others if every and (is_light or not c.variation or c in case.steering)),
    ]
    with progress.task(check.target.label):
        progress.say(f"checking the nodes of {check.target.label}")
        unstable = judgement.verdict is Verdict.UNSTABLE
        nodes = check_nodes(case, judgement.run.configuration, calls, unstable)
        progress.end((check := replace(check, nodes=nodes)).verdict)
    return check


def _with_faults(case: Case, check: Check) -> Check:
    """An unstable result is first settled: is the provider right at every node?"""
    if check.target.given:
        worst = check.judgement.worst
        with suppress(OutOfTime):
            if check.verdict.fault and worst and worst.basis != "limit":
                progress.say("explaining the outputs that you gave")
                return replace(check, cause=cause_elsewhere(case, check.judgement))
        return check
    if check.judgement.verdict is Verdict.UNSTABLE and not check.nodes:
        with case.executor.within(_TO_SETTLE * case.executor.seconds_left):
            check = with_nodes(case, check, every=False)
    with progress.task(check.target.label):
        progress.say(f"explaining {check.target.label}")
        if check.judgement.verdict.needs_explaining or (check.nodes and check.nodes.wrong):
            check = replace(check, faults=find_faults(case, _suspect(check), check.nodes))
        ordinary = [_followed(case, lead) for lead in check.leads if not lead.extreme]
        with case.executor.within(min(_FOR_EXTREMES, case.executor.seconds_left)):
            extreme = [_followed(case, lead) for lead in check.leads if lead.extreme]
        progress.end(check.verdict)
    return replace(check, leads=(*ordinary, *extreme))


def _followed(case: Case, lead: Lead) -> Lead:
    """Its remedy must leave the audit's own workload clean too."""
    if lead.faults:
        return lead
    faults, remedy = find_faults(lead.case, lead.judgement, None), None
    with suppress(OutOfTime):
        if faults.remedy and cured(case, faults.remedy.run.configuration):
            remedy = faults.remedy
    return replace(lead, faults=replace(faults, remedy=remedy))


def _suspect(check: Check) -> Judgement:
    """Our own cache is no suspect: a fault that came out of it was checked again without."""
    run = check.judgement.run
    if check.target.cache in ("user", "warm"):
        return check.judgement
    fresh = run.configuration.uncached
    return replace(check.judgement, run=replace(run, configuration=fresh))
