"""Takes single steps out of a loop, as ordinary calls that can be examined as any graph's."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from epaudit.backends import Call, Cure, OutOfTime, RunFailed, Runner
from epaudit.base import joined, progress, replace, some_of
from epaudit.explain.causes import find_cause
from epaudit.explain.copies.converter import examine_copy
from epaudit.explain.examination import examine_graph, explained
from epaudit.explain.experiments import Experiments
from epaudit.explain.faults import cured, held_to
from epaudit.explain.finding import OUT_OF_TIME, Check, Finding, Gaps, IsNews
from epaudit.explain.loops.consistency import check_export
from epaudit.generation.export import Export
from epaudit.generation.loop import Loop
from epaudit.generation.script import Script
from epaudit.judge import Case, Judgement, check
from epaudit.judge.checks import case_of_part
from epaudit.judge.loops import first_fault
from epaudit.model import graph
from epaudit.options import Options
from epaudit.records import Verdict

Found = list[tuple[Case, Check]]  # of one target, in each graph that was examined


def examine_loop(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options, is_news: IsNews
) -> tuple[list[Check], Gaps]:
    """The loop has given the verdicts. A broken export is a fault of every target that ran."""
    assert case.script
    gaps = _coverage(case, case.script)
    broken = check_export(runner, case, gaps, options)
    suspects = [c for c in checks if c.verdict.needs_explaining and options.explain and is_news(c)]
    deep = [each for each in checks if each.can_run and not options.quick]
    samples = [n for each in suspects for n in telling_samples(case.script, each.judgement)]
    samples += usual_samples(case.script)[: None if options.deep else 2] * bool(deep)
    found: dict[str, Found] = defaultdict(list)
    budget = options.explain_budget + options.deep_budget if options.deep else math.inf
    with runner.within(budget), suppress(RunFailed, OutOfTime):
        parts = stored_calls(runner, case, samples)
        for before, (role, calls) in enumerate(parts.items()):
            solved = {
                label for label, some in found.items() if any(c.verdict.fault for _, c in some)
            }
            unsolved = [each for each in suspects if each.target.label not in solved]
            if chosen := [each for each in checks if each in (*unsolved, *deep)]:
                progress.say(
                    f"looking into single calls of the {role}" + " step" * (role == "first")
                )
                share = min(options.deep_budget, runner.seconds_left) / (len(parts) - before)
                one = case_of_part(runner, case, role, calls)
                for each in _examined(
                    runner, one, chosen, replace(options, deep_budget=max(0, share)), gaps
                ):
                    found[each.target.label].append((one, each))
    if unseen := [each.target.label for each in deep if not found[each.target.label]]:
        gaps.warnings.append(f"single steps of {joined(unseen)} could not be looked into")
    with runner.within(options.explain_budget):
        checks = [_merged(runner, case, c, found[c.target.label], c in suspects) for c in checks]
    checks = explained(runner, case, checks, options, lambda each: False)
    return [
        c.plus(broken) if broken and c.verdict is not Verdict.SKIPPED else c for c in checks
    ], gaps


def stored_calls(runner: Runner, case: Case, samples: Iterable[int]) -> dict[str, list[Call]]:
    """By the graph that makes them, and with the encoder's call for each chain.

    Raises RunFailed.
    """
    assert case.script
    found: dict[str, dict[Call, None]] = defaultdict(dict)
    for sample in sorted(set(samples)):
        calls = case.script.leading_to(sample)
        if "encoder" in case.model.parts:
            found["encoder"][Call(calls[0].inputs[1:], calls[0].sample)] = None
        role, call = Loop(runner, case.model, case.script.wiring).stored(calls)
        found[role][call] = None
    return {role: list(found[role]) for role in case.model.parts if role in found}


def telling_samples(script: Script, seen: Judgement) -> list[int]:
    """Where its fault starts, and the steps that may have spoilt the cache for that one."""
    chain, step = script.place(sample := first_fault(script, seen))
    # At the first step, the outputs for the padding are anyone's guess.
    first = [sample - step] * (not chain.width or step <= 1)
    return [sample, *first, *[sample - 1] * (step > 1)]


def usual_samples(script: Script) -> list[int]:
    """The first and the last step of the first prompt, and the last of the batch and long ones."""
    others = (n for n, c in enumerate(script.chains) if not n or c.width or c.rows[0].long)
    return [0, *((number + 1) * script.steps - 1 for number in others)]


def _examined(
    runner: Runner, one: Case, checks: Sequence[Check], options: Options, gaps: Gaps
) -> list[Check]:
    inner = [Check(c.target, check(runner, one, c.judgement.run.target.uncached)) for c in checks]
    examine = examine_copy if one.copy else examine_graph
    options = replace(options, deep=options.deep and not one.copy)
    inner, theirs = examine(runner, one, inner, options, lambda each: True)
    gaps.warnings += theirs.warnings
    gaps.doubts += theirs.doubts
    return inner


def _merged(runner: Runner, case: Case, each: Check, found: Found, is_suspect: bool) -> Check:
    """A remedy only counts if the whole loop is clean with it."""
    if counted := [(one, c) for one, c in found if c.nodes_checked is not None]:
        sizes = [sum(1 for _ in graph.all_nodes(one.model.graph.graph)) for one, _ in counted]
        shares = [inner.nodes_checked or 0 for _, inner in counted]
        errors = tuple(error for _, inner in counted for error in inner.node_errors)
        each = replace(each, nodes_checked=statistics.fmean(shares, sizes), node_errors=errors)
    each = replace(each, notes=(*each.notes, *(note for _, c in found for note in c.notes)))
    worst = max((inner.verdict for _, inner in found), key=lambda v: v.severity, default=None)
    for one, inner in found:
        if inner.verdict is worst and (worst.fault or (is_suspect and worst.needs_explaining)):
            # A fault in the cache alone counts too, though the logits are right.
            each = each.plus(*held_to(runner, case, inner.faults(one)))
    return (
        each.plus(_in_the_loop(runner, case, each.judgement))
        if is_suspect and not each.findings
        else each
    )


def _in_the_loop(runner: Runner, case: Case, seen: Judgement) -> Finding:
    """No single step shows it, so the settings are tried on the whole loop."""
    assert case.script
    found = Finding(case, seen, reproducible=False)
    shortest = case.on(case.script.leading_to(first_fault(case.script, seen)))
    tests = Experiments(runner, replace(found, case=shortest))
    summary = "it needs the steps before it: on the reference's cache, each step is right"
    try:
        otherwise = tests.uncured() if seen.verdict is Verdict.UNSTABLE else Cure("loop", summary)
        cure = find_cause(tests) or otherwise
        found = replace(found, cure=cure, experiments=tuple(tests.made))
        return replace(found, remedy=cured(runner, case, cure.target) if cure.target else None)
    except OutOfTime:
        return replace(found, notes=(OUT_OF_TIME,))


def _coverage(case: Case, script: Script) -> Gaps:
    wiring, export = script.wiring, case.tested.source
    assert isinstance(export, Export)
    batch = "a batch" if wiring.hears else f"a batch with {script.writer.pads} padding"
    chains = (batch if c.width else c.label for c in script.chains if c.width or c.rows[0].long)
    gaps = Gaps([f"{script.steps} steps of each", *chains])
    if script.prompts.built_in:
        gaps.missed.append("real speech" if wiring.hears else "your own prompts")
    if not script.chains[-1].width:
        gaps.missed.append("a padded batch")
    longest = max(len(prompt.given) for prompt in script.prompts.each) + script.steps - 1
    if wiring.window and longest <= wiring.window:
        gaps.missed.append(f"lengths past the window of {wiring.window:,}")
    if export.others:
        gaps.missed.append(some_of(export.others, 3))
    return gaps
