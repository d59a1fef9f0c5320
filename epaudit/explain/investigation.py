"""Explains one fault, step by step. What is known when the budget ends is kept."""

from collections.abc import Callable, Sequence, Set

from onnx import NodeProto

from epaudit.backends import Cure, OutOfTime, RunFailed, Runner
from epaudit.base import progress, replace
from epaudit.explain import arbiter
from epaudit.explain.calls import narrowed
from epaudit.explain.causes import find_cause
from epaudit.explain.culprit import locate, wrong_twins
from epaudit.explain.cuts import can_cut
from epaudit.explain.experiments import Experiments
from epaudit.explain.finding import OUT_OF_TIME, Finding, Ruling
from epaudit.explain.ranges import keeping, out_of_range, scaled_into_range
from epaudit.explain.triggers import shrunk
from epaudit.model import graph
from epaudit.records import Verdict

_FOR_THE_SEARCH = 0.85  # of the time that is left; naming the optimiser and the side take the rest

Part = Callable[[Runner, Finding], Finding]


def investigate(runner: Runner, known: Finding) -> Finding:
    """Its trigger, its cause, its culprit, and the side that is wrong."""
    steps: list[Part] = [narrowed, shrunk, _with_cause, with_culprit, _made_specific, _ruled]
    if known.target.traits.tunes:  # an experiment on the whole model would take minutes
        steps = [narrowed, shrunk, _with_overflow, _with_cause_of_culprit, _ruled]
    return through(runner, known, *steps)


def investigate_unstable(
    runner: Runner, known: Finding, magnifiers: Sequence[tuple[NodeProto, float]]
) -> Finding:
    """Where the check of the nodes has shown which magnify the error, those are its culprit."""
    known = through(runner, known, narrowed, _with_cause)
    if not magnifiers:
        return through(runner, known, with_culprit)
    nodes, factors = zip(*magnifiers, strict=True)
    return known.at(nodes, magnify=factors)


def investigate_another(runner: Runner, shown: Finding, known: Set[str]) -> Finding | None:
    """A fault outside the nodes that make the `known` values. Its cause is sought on its cut."""
    progress.say("  looking for another fault")
    found = locate(runner, shown, known)
    return found and through(runner, found, _with_cause, _sharpened, _ruled)


def through(runner: Runner, known: Finding, *steps: Part) -> Finding:
    try:
        for step in steps:
            known = step(runner, known) if known.reproducible else known
    except OutOfTime:
        return replace(known, notes=(*known.notes, OUT_OF_TIME))
    except RunFailed as error:
        stopped = f"the explanation stopped, as the reference failed: {error}"
        return replace(known, notes=(*known.notes, stopped))
    return known


def with_culprit(runner: Runner, known: Finding) -> Finding:
    if not can_cut(known.case, known.target):
        return known
    progress.say("  cutting the graph")
    with runner.within(_FOR_THE_SEARCH * runner.seconds_left):
        kept = known.cure and known.cure.target and known.cure.target.keep
        known = locate(runner, known, suspects=kept or ()) or known
        return replace(known, notes=(*known.notes, *[OUT_OF_TIME] * (runner.seconds_left <= 0)))


def _with_overflow(runner: Runner, known: Finding) -> Finding:
    """The reference's values show where one would be, so no search is needed for it."""
    tests = Experiments(runner, known)
    if not (cure := scaled_into_range(tests)):
        return replace(known, experiments=(*known.experiments, *tests.made))
    makers = (node for node in known.case.model.graph.graph.node if cure.tensor in node.output)
    known = replace(known, cure=cure, experiments=(*known.experiments, *tests.made))
    return known.at(makers, minimal=True)


def _with_cause_of_culprit(runner: Runner, known: Finding) -> Finding:
    return known if known.cure else through(runner, known, with_culprit, _with_cause, _sharpened)


def _with_cause(runner: Runner, known: Finding) -> Finding:
    tests = Experiments(runner, known.smallest)
    if tests.case.workload.concurrency > 1:  # `narrowed` has tried one thread
        tests.note("one thread", "cured")
        summary = "concurrent calls: it goes away when one thread calls at a time"
        cure = Cure("concurrency", summary, tests.target, specific=True)
    else:
        cure = find_cause(tests) or tests.uncured()
    if known.cut and cure.kind == "dynamic-shapes":  # a cut's inputs are not the model's
        target = known.target.on(known.case.tested)
        others = target.backend.experiments(runner, target, known.case.workload.samples)
        cure = next((each for each in others if each.kind == cure.kind), replace(cure, target=None))
    return replace(known, cure=cure, experiments=(*known.experiments, *tests.made))


def _made_specific(runner: Runner, known: Finding) -> Finding:
    """A second fault can hide a cure on the whole model, and some are only sought in a cut."""
    if known.kind == "unknown" and known.cut and known.cut.judgement.verdict.fault:
        found = find_cause(tests := Experiments(runner, known.cut))
        if found and found.kind != "dynamic-shapes":
            known = replace(known, cure=found, experiments=(*known.experiments, *tests.made[-1:]))
    return _sharpened(runner, known)


def _sharpened(runner: Runner, known: Finding) -> Finding:
    """With a narrower cure than the blunt one that it has."""
    cure, tests, culprit = known.cure, Experiments(runner, known.smallest), known.culprit
    if cure is None or cure.specific or tests.fault.verdict is Verdict.UNSTABLE:
        return known
    better = tests.target.backend.sharpened(cure, tests.target, tests.tried)
    if cure.kind == "precision" and culprit and culprit.minimal and tests.target.converts:
        kept, better = keeping(tests.target, culprit.nodes), out_of_range(tests)
        if not (better and better.target) and tests.cures("its nodes kept in fp32", kept):
            twins = list(map(graph.label, wrong_twins(runner, known)))
            summary = "fp16 in these nodes: it goes away with them kept in fp32"
            summary += f". The same in {len(twins)} more of their kind" * bool(twins)
            better = Cure("precision", summary, keeping(kept, twins), specific=True)
    return replace(known, cure=better or cure, blunter=cure)


def _ruled(runner: Runner, known: Finding) -> Finding:
    if known.kind == "limit":  # onnx.reference would take minutes over so many boxes
        return replace(known, ruling=Ruling("target", "ONNX sets no such limit"))
    ruling = arbiter.rule(runner, known.smallest)
    # What made the target agree with a wrong reference is no cure. An overflow that the CPU
    # provider hides is the model's own, whatever the specification says of it.
    if ruling.side != "reference" or known.kind == "range":
        return replace(known, ruling=ruling)
    runtime = runner.runtime(known.case.model.reference)
    summary = f"the reference, {runtime.package} {runtime.version}, is wrong here, not the target"
    return replace(known, ruling=ruling, cure=Cure("reference", summary), blunter=None)
