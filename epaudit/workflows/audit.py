"""The one audit: run each target on a case, judge it, and look into what is wrong."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from epaudit.backends import Run, Runner, Target, Workload
from epaudit.backends.cache_use import REPLACED, with_cache
from epaudit.backends.profiles import profile_of
from epaudit.base import ledger, progress, replace
from epaudit.base.threads import Leave, staggered
from epaudit.explain.copies.converter import examine_copy
from epaudit.explain.engines import within_a_known_precision
from epaudit.explain.examination import examine_graph
from epaudit.explain.exports.examination import with_export
from epaudit.explain.finding import Check, Gaps, IsNews
from epaudit.explain.loops.steps import examine_loop
from epaudit.explain.mending import set_right
from epaudit.explain.randomness import unless_random, with_random_nodes
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.bounded import check_bounds
from epaudit.judge.checks import run_on
from epaudit.options import Options
from epaudit.records import Verdict

# How often the first call is made again: for a fault that comes and goes, and for a latency.
_REPEATS, _FOR_A_LATENCY = 10, 3
_LIGHT_MODEL, _LIGHT_VALUES = 16 << 20, 4 << 20  # bytes


class Audited(Struct, frozen=True):
    """What an audit has found. `summary/` makes its record."""

    case: Case
    checks: tuple[Check, ...]
    gaps: Gaps


def audit(
    runner: Runner,
    case: Case,
    targets: Sequence[Target],
    options: Options,
    is_news: IsNews = lambda each: True,
    source: Case | None = None,
) -> Audited:
    """Nothing that a target does wrong is raised. Faults that are no news are not explained.

    `source` has the answers of the model that the graph was exported from.
    """
    ledger.check()  # by now, all that the audit reads has been opened
    check_bounds(runner, case.workload.samples, targets)
    progress.say(f"running {', '.join(target.label for target in targets)}")
    done: dict[str, Check] = {}
    for wave in waves(targets):
        checked = partial(_checked, runner, case, options.latency)
        found = staggered(checked, wave, runner.abreast(case.tested))
        done |= {each.target.label: each for each in found}
    checks = [done[target.label] for target in targets]
    for run in case.given:
        seen = unless_random(runner, case, judge(runner, case, run, partial=True))
        checks.append(Check(run.target, seen, is_given=True))
    examine = examine_loop if case.script else examine_copy if case.copy else examine_graph
    is_broken = case is source  # the reference cannot run the graph on any input
    checks, gaps = (
        (checks, Gaps()) if is_broken else examine(runner, case, checks, options, is_news)
    )
    case, checks = set_right(runner, case, checks, gaps)
    if source:
        case, checks = with_export(runner, case, source, checks, options, gaps)
    return Audited(case, tuple(checks), gaps)


def waves(targets: Sequence[Target]) -> list[list[Target]]:
    """The slowest to build go first. A warm cache is only there once its cold build has ended."""
    ordered = sorted(targets, key=lambda target: target.traits.is_cpu)
    return [
        [each for each in ordered if (each.caching == "warm") is warm] for warm in (False, True)
    ]


def measured(runner: Runner, case: Case, target: Target, alone: bool) -> Run:
    """The target's run of the workload, with repeats that follow from the model's size."""
    first = (*case.workload.calls[0].inputs, case.answers.outputs[0])
    is_light = target.traits.gpu or case.tested.source.size < _LIGHT_MODEL
    is_light = is_light and sum(file.stat().st_size for file in first) < _LIGHT_VALUES
    repeats = _REPEATS if is_light else _FOR_A_LATENCY if alone else 1
    return run_on(runner, case, target, partial(runner.measure, repeats=repeats, alone=alone))


def _checked(runner: Runner, case: Case, alone: bool, asked: Target, leave: Leave) -> Check:
    def tried(target: Target) -> tuple[Judgement, Verdict]:
        run = _diagnosed(runner, measured(runner, case, target, alone))
        leave()  # the next target may run while this one is judged
        seen = within_a_known_precision(runner, case, judge(runner, case, run))
        return seen, seen.verdict

    with progress.task(asked.label):
        progress.count("starting", 0, None)
        start = asked.backend.ready(runner, asked.on(case.tested))
        if case.workload.concurrency > 1 and not (start.failure or asked.traits.takes_threads):
            start = start.skipped("it is called from one thread", "leave out --concurrency")
        if start.failure:
            found = Check(asked, Judgement(_diagnosed(runner, start)))
        else:
            target, calls = start.target, case.workload.samples
            if target.traits.tunes:
                target = replace(target, profile=profile_of(target, calls))
            seen, use, notes = with_cache(runner, target, calls, tried)
            is_unused = (
                use and use.kind != "own" and not use.used and REPLACED not in "".join(notes)
            )
            if is_unused and seen.verdict.clean:  # so the cache has not been audited
                why = "the cache was not used: it holds no engine for this model and these options"
                fix = "give the precision and -O options that the cache was built with"
                seen = Judgement(seen.run.skipped(why, fix))
            found = Check(asked, with_random_nodes(runner, case, seen), cache=use, notes=notes)
        progress.end(found.verdict)
        return found


def _diagnosed(runner: Runner, run: Run) -> Run:
    """If the reference cannot load the model's conversion either, the target is innocent."""
    target, failure = run.target, run.failure
    if failure and failure.symptom == "error" and failure.kind != "Skip" and target.converts:
        converted = replace(target.network.reference, keep=target.keep or ())
        if problem := runner.run(converted, Workload()).failure:
            why = f"epaudit cannot convert this model to fp16: {problem.message}"
            return run.skipped(why, "audit an fp16 .onnx file of your own")
    return target.backend.diagnosed(runner, run)
