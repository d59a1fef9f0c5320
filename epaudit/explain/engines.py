"""Explains an engine that the user has built. It cannot be cut, so the model is built afresh."""

from contextlib import suppress

from epaudit.backends import Cure, OutOfTime, Runner, Target
from epaudit.base import progress, replace
from epaudit.explain.faults import explain
from epaudit.explain.finding import OUT_OF_TIME, Finding
from epaudit.explain.forcing import proven
from epaudit.explain.overflow import hidden_overflows
from epaudit.judge import Case, Judgement, check, judge
from epaudit.records import Experiment, Verdict

_FRESH = "a fresh build"


def within_a_known_precision(runner: Runner, case: Case, seen: Judgement) -> Judgement:
    """An engine does not say its precision. One that fp16 would explain is not called wrong."""
    run, worst = seen.run, seen.worst
    if not (run.target.is_guessed and seen.verdict is Verdict.DIVERGED and worst):
        return seen
    coarser = replace(run, target=replace(run.target, precision="fp16"))
    if worst.basis == "limit" or judge(runner, case, coarser).verdict.fault:
        return seen
    why = (
        f"its error, {worst.relative_error or 0:.1e}, is rounding at fp16 and a fault at "
        f"{run.target.precision}, and the file does not say which it was built for"
    )
    return Judgement(run.skipped(why, "if it was built with --fp16, give it as --engine FILE:fp16"))


def explain_engine(runner: Runner, fault: Finding) -> list[Finding]:
    """What the fresh build has too is explained on that. The rest is the engine's own."""
    found = [replace(fault, notes=(OUT_OF_TIME,))]
    with suppress(OutOfTime):
        found = _explained(runner, fault)
    return found


def _explained(runner: Runner, fault: Finding) -> list[Finding]:
    case, target = fault.case, fault.target
    rebuilt = target.backend.rebuilt(runner, target)
    assert rebuilt
    progress.say("  building the model afresh")
    start = rebuilt.backend.ready(runner, replace(rebuilt, is_int8=False))
    fresh = Judgement(start) if start.failure else check(runner, case, start.target)
    if fresh.failure and fresh.against(fault.judgement) != "same":
        summary = f"the model cannot be built afresh to compare: {fresh.failure.message}"
        return [replace(fault, cure=Cure("unknown", summary))]
    shared = [] if fresh.verdict.clean else explain(runner, Finding(case, fresh))
    if not fresh.verdict.fault:
        shared += _overflows(runner, fault, start.target)
    note = f"{_FRESH} has this too, so it was explained on that"
    shared = [replace(each, notes=(*each.notes, note)) for each in shared]
    if any(_is_alike(runner, case, fault.judgement, each.first) for each in shared):
        return shared
    how = "is right" if fresh.verdict.clean else "does not give these values"
    summary = f"{_FRESH} of the model at {target.precision} {how}: the engine is from another "
    summary += "model or other settings, or its build went wrong"
    summary += ", or its calibration to int8 costs this much" * target.is_int8
    own = replace(
        fault,
        cure=Cure("engine", summary),
        experiments=(Experiment(change=_FRESH, outcome="cured"),),
        remedy=fresh.run if fresh.verdict.clean else None,
    )
    return [own, *shared]


def _overflows(runner: Runner, fault: Finding, fresh: Target) -> list[Finding]:
    """The user's build may have chosen fp16 where this one did not."""
    if fault.target.is_guessed:
        fresh = fresh.backend.ready(runner, replace(fresh, precision="fp16")).target
    found = hidden_overflows(runner, fault.case, fresh)
    is_like = any(_is_alike(runner, fault.case, fault.judgement, each.first) for each in found)
    return [replace(each, source="outputs") for each in proven(runner, found)] if is_like else []


def _is_alike(runner: Runner, case: Case, engine: Judgement, other: Judgement) -> bool:
    """Whether the two are wrong in the same way, on the call where the other is worst."""
    if engine.failure or other.failure or "nonfinite" in (engine.symptom, other.symptom):
        return engine.symptom == other.symptom
    if engine.verdict is Verdict.UNSTABLE:
        return True
    call, got = other.run.workload.calls[other.worst_call], engine.run.by_sample
    if call.sample not in got or engine.by_sample[call.sample].verdict.clean or not other.got:
        return False
    theirs = replace(case, answers=other.run.given([call], [other.got]))
    return not judge(runner, theirs, other.run.given([call], [got[call.sample]])).verdict.fault
