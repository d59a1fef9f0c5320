"""Explains the checks that need it, sharing one budget among them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.case.case import Case
from epaudit.explain.arbiter import Arbiter
from epaudit.explain.faults import find_faults
from epaudit.explain.tf32 import harmless_tf32
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement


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
    pending = [c for c in checks if c.judgement.verdict.needs_explaining and is_news(c)]
    arbiter = Arbiter(executor) if pending else None
    with executor.within(options.explain_budget):
        for check in checks:
            judgement = check.judgement
            if arbiter and pending and check is pending[0]:
                with (
                    progress.task(check.target.label),
                    executor.within(executor.seconds_left / len(pending)),
                ):
                    progress.say(f"explaining {check.target.label}")
                    check = replace(
                        pending.pop(0), faults=find_faults(case, _suspect(check), arbiter)
                    )
                    progress.end(judgement.verdict)
            elif (
                judgement.verdict is Verdict.NOISE
                and judgement.run.configuration.rounding == "tf32"
            ):
                with suppress(OutOfTime):
                    others = [other.judgement for other in checks]
                    check = replace(check, harmless=harmless_tf32(case, judgement, others))
            done.append(check)
    return done


def _suspect(check: Check) -> Judgement:
    """Our own cache is no suspect: a fault that came out of it was checked again without."""
    run = check.judgement.run
    if check.target.cache in ("user", "warm"):
        return check.judgement
    fresh = replace(run.configuration, cache=None)
    return replace(check.judgement, run=replace(run, configuration=fresh))
