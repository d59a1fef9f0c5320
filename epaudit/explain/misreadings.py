"""Finds how a runtime has misread a culprit, with no build: the reference does the same."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from onnx import TensorProto

from epaudit.backends import Cure, RunFailed, Runner, Target
from epaudit.backends.networks import rewritten
from epaudit.base import replace
from epaudit.explain.cuts import FEW
from epaudit.explain.experiments import Experiments
from epaudit.judge import Case, Judgement, answered, judge
from epaudit.model import forms, graph
from epaudit.model.halving import widened
from epaudit.model.misreadings import (
    BOXES_BY_SCORE,
    IN_INT32,
    NO_INTEGERS,
    best_boxes_only,
    omissions,
)
from epaudit.model.rewrites import Rewrite
from epaudit.records import Verdict

_MOST_BOXES = (5000, 2000)  # TensorRT's limit, and that on its smallest GPUs


def misread(tests: Experiments) -> Cure | None:
    """Its target is one that may get round the fault. That is left to the remedy to show."""
    network = tests.case.model
    is_culprit = network.whole and len(network.graph.graph.node) <= FEW
    if tests.fault.verdict is not Verdict.DIVERGED or not (is_culprit or network.nodes == 1):
        return None
    for op, cure in _guesses(tests):
        if cure.misreading and gives_the_same(
            tests.runner, tests.case, tests.fault, cure.misreading
        ):
            tests.note(cure.change, "same")
            return replace(cure, target=_way_round(tests, op))
    return None


def gives_the_same(runner: Runner, case: Case, fault: Judgement, misreading: Rewrite) -> bool:
    """Whether the reference is wrong too once it reads the graph so, and as the target is."""
    with suppress(RunFailed):
        network = rewritten(runner, case.model.reference.rewritten(misreading))
        mimic = answered(runner, network, fault.run.workload, off_grid=case.off_grid)
        as_target = fault.run.given(mimic.answers.workload.calls, mimic.answers.outputs)
        is_wrong = judge(runner, case, as_target).verdict.fault
        return is_wrong and judge(runner, mimic, fault.run).verdict.clean
    return False


def _guesses(tests: Experiments) -> Iterator[tuple[str, Cure]]:
    """Each with the operator that it is about."""
    model, name = tests.case.model.graph, tests.target.traits.name
    nodes, dtypes = model.graph.node, tests.runner.dtypes(tests.case.model)

    def guess(kind: str, claim: str, how: str, edit: Rewrite) -> Cure:
        summary = f"{name} {claim}: {how}, the reference gives the same values"
        return Cure(kind, summary, change=f"the reference, {how}", misreading=edit)

    for node in (nodes[index] for index in graph.one_of_each_kind(nodes)):
        op = node.op_type
        for edit in omissions(node, graph.opset(model)):
            yield op, guess("ignored", f"ignores {edit.words}", "with that left out", edit)
        if graph.holds_bare_integers(node):
            yield op, guess("ignored", f"ignores {NO_INTEGERS.words}", "without them", NO_INTEGERS)
        if naive := forms.naive(op):
            claim = f"computes {op} as {naive.words}, which overflows"
            yield op, guess("formula", claim, "by that formula", naive)
        for count in _MOST_BOXES if op == "NonMaxSuppression" else ():
            edit = best_boxes_only(count)
            yield op, guess("limit", f"only looks at {edit.words}", "with no others", edit)
        if op == "NonMaxSuppression":
            claim = "lists the boxes by score, and not class by class"
            yield op, guess("order", claim, "in that order", BOXES_BY_SCORE)
    types = {dtypes.get(value) for node in nodes for value in (*node.input, *node.output)}
    if "float64" in types:
        in_single = partial(widened, store=tests.runner.store, types=[TensorProto.DOUBLE])
        edit = Rewrite("float64 narrowed to float32", lambda model, _: in_single(model))
        yield "", guess("narrowed", "narrows float64 to float32", "in float32", edit)
    if "int64" in types:
        claim = "narrows int64 to int32, which cannot hold these values"
        yield "", guess("narrowed", claim, "in int32", IN_INT32)


def _way_round(tests: Experiments, op: str) -> Target | None:
    """The operator in another form; or else left to another provider."""
    runner, target, nodes = tests.runner, tests.target, tests.case.model.graph.graph.node
    if other := forms.equal(op):
        edited = rewritten(runner, target.rewritten(other)).graph
        if edited.graph.node != nodes:
            return target.rewritten(other)
    ways = target.backend.exclusions(runner, target, [n for n in nodes if op in ("", n.op_type)])
    return next((way for way, by_type in ways if by_type), None)
