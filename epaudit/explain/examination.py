"""Looks into the checks of one graph that need it, sharing each budget among them."""

import math
from collections.abc import Sequence
from contextlib import suppress

from epaudit.backends import OutOfTime, Runner
from epaudit.base import progress, replace
from epaudit.explain.elsewhere import cause_elsewhere
from epaudit.explain.engines import explain_engine
from epaudit.explain.faults import explain, held_to
from epaudit.explain.finding import Check, Finding, Gaps, IsNews
from epaudit.explain.forcing import proven
from epaudit.explain.mending import within_gaps
from epaudit.explain.nodes import with_nodes
from epaudit.explain.search import searched
from epaudit.judge import Case, Judgement, check
from epaudit.judge.checks import envelope_of
from epaudit.model.rounding import Step
from epaudit.options import Options
from epaudit.records import Cause, Experiment, Verdict

_TO_SETTLE = 0.7  # of a target's share of the budget
_FOR_EXTREMES = 10  # seconds, since they leave the verdict alone
# TF32 keeps 13 bits fewer than fp32, so where it is used the error grows far more than this.
_TF32_GAIN, _ONE_ROUNDING = 16, 2.0**-23


def examine_graph(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options, is_news: IsNews
) -> tuple[list[Check], Gaps]:
    """With what lies beyond the outputs, and with each fault explained."""
    checks, gaps = searched(runner, case, within_gaps(runner, case, checks), options)
    return explained(runner, case, checks, options, is_news), gaps


def explained(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options, is_news: IsNews
) -> list[Check]:
    if not options.explain:
        return list(checks)
    pending = [c for c in checks if (c.verdict.needs_explaining or c.findings) and is_news(c)]
    if any(each.verdict.fault for each in pending):
        runner.evaluator()
    done = []
    with runner.within(options.explain_budget):
        for each in checks:
            if pending and each is pending[0]:
                with runner.within(runner.seconds_left / len(pending)):
                    each = _with_faults(runner, case, pending.pop(0))
            elif each.verdict is Verdict.NOISE and each.can_run and each.target.rounding == "tf32":
                with suppress(OutOfTime):
                    each = replace(each, cause=_harmless_tf32(runner, case, each.judgement, checks))
            done.append(each)
    return done


def _with_faults(runner: Runner, case: Case, each: Check) -> Check:
    """An unstable result is first settled: is the provider right at every node?"""
    seen, label = each.judgement, each.target.label
    if each.is_given:
        with suppress(OutOfTime):
            if each.verdict.fault and seen.worst and seen.worst.basis != "limit":
                progress.say("explaining the outputs that you gave")
                return replace(each, cause=cause_elsewhere(runner, case, seen))
        return each
    if not each.target.traits.takes_edits:
        with progress.task(label):
            progress.say(f"explaining {label}")
            return replace(each, findings=tuple(explain_engine(runner, Finding(case, seen))))
    if seen.verdict is Verdict.UNSTABLE and each.nodes_checked is None:
        with runner.within(_TO_SETTLE * runner.seconds_left):
            each = with_nodes(runner, case, each, every=False)
    # Our own cache is no suspect: a fault that came out of it was checked again without.
    if each.target.caching not in ("user", "warm"):
        seen = replace(seen, run=replace(seen.run, target=seen.run.target.uncached))
    with progress.task(label):
        progress.say(f"explaining {label}")
        if seen.worst and seen.worst.basis == "envelope" and not case.model.is_heavy:
            with suppress(OutOfTime):  # a gross fault has had one rounded run, which must repeat
                call = seen.run.workload.calls[seen.worst_call]
                envelope_of(runner, case).draw(call, seen.run.target.rounding, Step(0))
        nodes = [finding for finding in each.findings if finding.source == "nodes"]
        found = explain(runner, Finding(case, seen), nodes, each.magnifiers)
        found += proven(runner, [f for f in each.findings if f.source == "overflow"])
        for finding in sorted(each.findings, key=lambda finding: finding.source == "extreme"):
            if finding.source in ("search", "extreme"):
                with runner.within(_FOR_EXTREMES if finding.source == "extreme" else math.inf):
                    found += held_to(runner, case, explain(runner, finding))
            elif finding.source not in ("nodes", "overflow"):
                found.append(finding)
        progress.end(each.verdict)
    return replace(each, findings=tuple(found))


def _harmless_tf32(
    runner: Runner, case: Case, clean: Judgement, others: Sequence[Check]
) -> Cause | None:
    """It is what most users ask about. One of the `others` may be the run with TF32 off."""
    case, scores = case.on(case.samples), clean.by_sample
    errors = {call.sample: scores[call.sample].error or 0.0 for call in case.samples}
    if max(errors.values()) <= _TF32_GAIN * _ONE_ROUNDING:
        return None
    full = clean.run.target.without_tf32.uncached
    twins = (c.judgement for c in others if c.judgement.run.target.is_like(full) and not c.is_given)
    if not (without := next(twins, None) or check(runner, case, full)).verdict.clean:
        return None
    left = {n: score.error or 0.0 for n, score in without.by_sample.items() if n in errors}
    if not (
        affected := [n for n in errors if errors[n] > _TF32_GAIN * max(left[n], _ONE_ROUNDING)]
    ):
        return None
    return Cause(
        kind="tf32",
        summary="TF32, which is harmless rounding here; with it off the error is "
        f"{max(left.values()):.1e}",
        fix=full.backend.advice(runner, clean.run, replace(clean.run, target=full)),
        onset=case.onset(affected),
        experiments=(Experiment(change="TF32 off", outcome="cured"),),
    )
