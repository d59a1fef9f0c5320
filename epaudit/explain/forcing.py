"""Proves a hidden overflow with a build that has no choice but fp16, and checks its remedy."""

from collections.abc import Sequence
from contextlib import suppress

from epaudit.backends import OutOfTime, RunFailed, Runner
from epaudit.base import progress, replace
from epaudit.explain.faults import cured
from epaudit.explain.finding import Finding
from epaudit.explain.overflow import hidden_overflows
from epaudit.judge import check
from epaudit.model.scaling import forced_to_fp16
from epaudit.records import Experiment, Verdict


def proven(runner: Runner, overflows: list[Finding]) -> list[Finding]:
    """Those of one target. A clean run is no remedy, where the provider hides what is left."""
    with suppress(OutOfTime, RunFailed):
        if overflows and overflows[0].target.may_use_fp16:
            values = [each.cure.tensor for each in overflows if each.cure and each.cure.tensor]
            overflows[:1] = [_forced(runner, overflows[0], values) if values else overflows[0]]
        for first in overflows[:1]:
            cure = first.cure and first.cure.target
            if cure and not hidden_overflows(runner, first.case, cure):
                remedy = cured(runner, first.case, cure)
                overflows = [replace(each, remedy=remedy) for each in overflows]
    return overflows


def _forced(runner: Runner, found: Finding, values: Sequence[str]) -> Finding:
    """Where that build shows it, so can a script."""
    assert found.cure
    progress.say("  forcing fp16 there")
    forcing = forced_to_fp16(values, runner.store)
    seen = check(runner, found.case, found.target.rewritten(forcing))
    is_shown = seen.verdict is Verdict.DIVERGED
    words = f"A build with {forcing.words} {'is wrong' if is_shown else 'did not show it'}"
    return replace(
        found,
        cure=replace(found.cure, summary=f"{found.cure.summary}. {words}"),
        experiments=(
            Experiment(change=forcing.words, outcome="same" if is_shown else "inconclusive"),
        ),
        cut=Finding(found.case, seen) if is_shown else None,
        reproducible=is_shown,
    )
