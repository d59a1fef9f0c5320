"""Runs a random model as it was given. Everywhere else, its random nodes read fixed values."""

import itertools
from collections import Counter

from epaudit.backends import Cure, Network, Run, Runner, Target, Workload
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.explain.finding import Finding
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.checks import run_on
from epaudit.judge.draws import unsteady
from epaudit.judge.judgement import Score
from epaudit.model.adapting import adapted
from epaudit.records import OutputResult, Verdict

_CALLS, _FEW_CALLS = 24, 6  # of a small model, and of any other
_AS_AN_INPUT = "give the random values to the model as an input"


def with_random_nodes(runner: Runner, case: Case, seen: Judgement) -> Judgement:
    """Skipped, if its target cannot run them: the fixed values in their place have hidden that."""
    target = seen.run.target
    is_random = target.traits.takes_edits and case.tested.source.random_nodes
    if seen.failure or seen.verdict.fault or not is_random:
        return seen
    plain = target.in_fp32 if target.converts else target
    first = replace(case.on(case.workload.calls[:1]), copy=_as_given(case.tested))
    run = run_on(runner, first, plain.uncached)
    if not (failure := target.backend.diagnosed(runner, run).failure):
        return seen
    why = f"it does not run the model with its random operators: {failure.message}"
    return Judgement(seen.run.skipped(why, failure.fix or _AS_AN_INPUT))


def unless_random(runner: Runner, case: Case, given: Judgement) -> Judgement:
    """The user's own outputs were made with other draws, so they are not wrong for differing.

    They can still be judged where the draws change nothing, as with a noise that is scaled by 0.
    """
    if given.verdict.clean or not case.tested.source.random_nodes:
        return given
    again = Workload(given.run.workload.calls * _FEW_CALLS)  # one draw may agree by chance
    drawn = runner.run(_as_given(case.tested).reference, again)
    if not drawn.failure and judge(runner, case, drawn).verdict.clean:
        return given
    why = "the model draws random numbers, so no two runs of it agree"
    return Judgement(given.run.skipped(why, _AS_AN_INPUT))


def lost_randomness(runner: Runner, case: Case, target: Target) -> list[Finding]:
    """A target that gives the same each time, where the model is meant to be random."""
    if not (nodes := case.tested.source.random_nodes):
        return []
    network, call = _as_given(case.tested), case.workload.calls[0]
    workload = Workload((call,) * (_CALLS if network.is_small else _FEW_CALLS))
    target, right = target.on(network).uncached, runner.run(network.reference, workload)
    varying = [
        name for name, count in _distinct(right).items() if 4 * count > 3 * len(workload.calls)
    ]

    def tried(changed: Target) -> tuple[bool, Run]:
        counts = _distinct(run := runner.run(changed, workload))
        return bool(counts) and all(counts[name] > 1 for name in varying), run

    if not varying or (run := runner.run(target, workload)).failure:
        return []
    reason = f"it is the same in {len(run.outputs)} calls, and random on the reference"
    outputs = tuple(
        OutputResult(
            name=name,
            verdict=Verdict.DIVERGED,
            relative_error=None,
            excess=None,
            reason=reason,
            symptom="values",
        )
        for name, count in _distinct(run).items()
        if count == 1 and name in varying
    )
    if not outputs:
        return []
    scores = (Score(Verdict.DIVERGED, None),) * len(run.outputs)
    seen = Judgement(run, scores, outputs, {output.name: 0 for output in outputs})
    found = Finding(case, seen, "randomness", reproducible=False).at(nodes, minimal=not nodes[1:])
    for cure in target.backend.experiments(runner, target, [call]):
        if cure.target and tried(cure.target)[0]:
            cure = target.backend.sharpened(cure, target, tried) or cure
            return [replace(found, cure=cure, remedy=tried(cure.target or target)[1])]
    return [replace(found, cure=Cure("unknown", "none of the changes that were tried cures it"))]


def _as_given(network: Network) -> Network:
    """With its random operators. A copy keeps the names and types of its original."""
    own = adapted(network.source.editable_graph(), network.graph)
    before = {role: _as_given(part) for role, part in network.before.items()}
    return Network(network.source, own, network.answerer, before=before)


def _distinct(run: Run) -> Counter[str]:
    """How many different values each output has had. Sums in another order make none."""
    counts = Counter(list(wire.manifest(run.outputs[0])) if not run.failure else ())
    for before, after in itertools.pairwise(run.outputs if counts else ()):
        counts.update(unsteady(before, after))
    return counts
