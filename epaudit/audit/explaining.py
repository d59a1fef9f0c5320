"""Looks into the checks that need it, sharing each budget among them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.audit.external import EXTERNAL
from epaudit.case.case import Case
from epaudit.deep.nodes import check_nodes
from epaudit.explain.arbiter import Arbiter
from epaudit.explain.elsewhere import cause_elsewhere
from epaudit.explain.faults import find_faults
from epaudit.explain.tf32 import harmless_tf32
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement

_TO_SETTLE = 0.7  # of a target's share of the budget


def with_nodes_checked(case: Case, checks: Sequence[Check], options: Options) -> list[Check]:
    """With --deep, for each target that ran. The worst samples come first."""
    executor, done = case.executor, list(checks)
    ran = [n for n, check in enumerate(checks) if options.deep and _can_run(check)]
    with executor.within(options.deep_budget):
        for before, position in enumerate(ran):
            with executor.within(executor.seconds_left / (len(ran) - before)):
                done[position] = _with_nodes(case, checks[position], len(case.workload.samples))
    return done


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
    pending = [check for check in checks if check.verdict.needs_explaining and is_news(check)]
    arbiter = Arbiter(executor) if pending else None
    with executor.within(options.explain_budget):
        for check in checks:
            if arbiter and pending and check is pending[0]:
                with executor.within(executor.seconds_left / len(pending)):
                    check = _with_faults(case, pending.pop(0), arbiter)
            elif (
                check.verdict is Verdict.NOISE
                and _can_run(check)
                and check.target.configuration.rounding == "tf32"
            ):
                with suppress(OutOfTime):
                    others = [other.judgement for other in checks]
                    check = replace(check, cause=harmless_tf32(case, check.judgement, others))
            done.append(check)
    return done


def _can_run(check: Check) -> bool:
    return not check.judgement.failure and check.target.label != EXTERNAL


def _with_nodes(case: Case, check: Check, samples: int) -> Check:
    judgement = check.judgement
    calls = sorted(case.workload.samples, key=lambda call: call.sample != judgement.sample)
    with progress.task(check.target.label):
        progress.say(f"checking the nodes of {check.target.label}")
        unstable = judgement.verdict is Verdict.UNSTABLE
        nodes = check_nodes(case, judgement.run.configuration, calls[:samples], unstable)
        progress.end((check := replace(check, nodes=nodes)).verdict)
    return check


def _with_faults(case: Case, check: Check, arbiter: Arbiter) -> Check:
    """An unstable result is first settled: is the provider right at every node?"""
    if check.target.label == EXTERNAL:
        worst = check.judgement.worst
        with suppress(OutOfTime):
            if check.verdict.fault and worst and worst.basis != "limit":
                progress.say("explaining the outputs that you gave")
                return replace(check, cause=cause_elsewhere(case, check.judgement, arbiter))
        return check
    if check.verdict is Verdict.UNSTABLE and not check.nodes:
        with case.executor.within(_TO_SETTLE * case.executor.seconds_left):
            check = _with_nodes(case, check, 1)
    with progress.task(check.target.label):
        progress.say(f"explaining {check.target.label}")
        check = replace(check, faults=find_faults(case, _suspect(check), check.nodes, arbiter))
        progress.end(check.verdict)
    return check


def _suspect(check: Check) -> Judgement:
    """Our own cache is no suspect: a fault that came out of it was checked again without."""
    run = check.judgement.run
    if check.target.cache in ("user", "warm"):
        return check.judgement
    fresh = replace(run.configuration, cache=None)
    return replace(check.judgement, run=replace(run, configuration=fresh))
