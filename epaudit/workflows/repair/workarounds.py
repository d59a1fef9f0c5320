"""Tries the ways round a provider's fault, from those that live in the file to the bluntest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from onnx import ModelProto, NodeProto

from epaudit.backends import Cure, Network, RunFailed, Runner, Target
from epaudit.base import counted, progress, replace, some_of
from epaudit.explain.finding import Finding
from epaudit.judge import Case, Judgement, check
from epaudit.model import graph
from epaudit.model.workarounds import annotated, in_wider_types, with_barriers
from epaudit.records import Edit
from epaudit.workflows.repair.candidate import Candidate

_MOST_BARRIERS, _MOST_NODES = 16, 48
# These cures leave the target, or the way in which the application calls it.
_NOT_REPAIRS = "version environment reference shared concurrency binding precision"


class _Way(Struct, frozen=True):
    """`edit` serves the model and any cut of it. `everywhere` also takes in nodes like its own."""

    record: Edit
    target: Target
    edit: Callable[[Network], ModelProto] = lambda model: model.graph
    everywhere: "_Way | None" = None

    def on(self, runner: Runner, case: Case) -> Judgement:
        return check(runner, replace(case, copy=case.model.of(self.edit(case.model))), self.target)

    def cures(self, runner: Runner, case: Case) -> bool:
        with suppress(RunFailed):
            seen = self.on(runner, case)
            is_cut_out = case.model.whole and seen.failure and seen.failure.kind == "Idle"
            return seen.verdict.clean or bool(is_cut_out)
        return False


def worked_around(runner: Runner, candidate: Candidate, fault: Finding) -> Candidate | None:
    """The target that shows the fault may be the candidate's at a higher precision."""
    whole, small, model = fault.case, fault.smallest.case, candidate.target.network
    for way in _ways(runner, model, fault):
        progress.say(f"  trying {way.record.summary}")
        if not way.cures(runner, small):
            continue
        if small is not whole and not way.cures(runner, whole):
            if way.everywhere and way.everywhere.cures(runner, whole):
                way = way.everywhere
            elif way.record in candidate.edits or way.on(runner, whole).failure:
                continue
        settings = candidate.target.changed_as(fault.target, way.target)
        return candidate.after(way.record, settings.on(model.of(way.edit(model))))
    return None


def _ways(runner: Runner, model: Network, fault: Finding) -> Iterator[_Way]:
    given = fault.target
    cure = fault.cure
    nodes = [n for n in fault.nodes if n.op_type != "Constant"]
    nodes = nodes if len(nodes) <= _MOST_NODES else []
    kinds = {node.op_type for node in nodes}
    twins = [node for node in graph.all_nodes(model.graph.graph) if node.op_type in kinds]
    if is_known := bool(cure and (cure.misreading or cure.kind == "range")):
        yield from _setting(cure, fault, given)
    yield from _barriers(model, nodes, given)  # some fusions are made with optimisation off too
    if nodes:
        yield replace(_wider(runner, nodes, given), everywhere=_wider(runner, twins, given))
    yield from _setting(cure if cure and cure.specific and not is_known else None, fault, given)
    if nodes:
        ways = (list(_elsewhere(runner, some, given)) for some in (nodes, twins))
        yield from (replace(way, everywhere=wider) for way, wider in zip(*ways, strict=True))
    yield from _setting(fault.blunter or cure, fault, given)


def _barriers(model: Network, nodes: Sequence[NodeProto], given: Target) -> Iterator[_Way]:
    every = list(graph.all_nodes(model.graph.graph))
    makers = {name: node for node in every for name in node.output}

    def way(values: list[str]) -> _Way:
        summary = f"a barrier against a wrong fusion, on {some_of(list(map(repr, values)), 3)}"
        labels = tuple(graph.label(makers[name]) for name in values if name in makers)
        record = Edit(kind="barrier", summary=summary, nodes=labels)
        return _Way(record, given, lambda model: with_barriers(model.graph, values))

    inside = graph.values_of(nodes)
    edges = [
        (name, node.op_type) for node in reversed(nodes) for name in node.input if name in inside
    ]
    for name, reader in edges[:_MOST_BARRIERS]:
        if name in makers:
            reads = (n for node in every if node.op_type == reader for n in node.input)
            alike = (n for n in reads if n in makers and makers[n].op_type == makers[name].op_type)
            yield replace(way([name]), everywhere=way(list(dict.fromkeys(alike))))


def _wider(runner: Runner, nodes: Sequence[NodeProto], given: Target) -> _Way:
    labels = tuple(map(graph.label, nodes))
    record = Edit(
        kind="wider", summary=f"{some_of(labels, 3)} computed in a wider type", nodes=labels
    )
    return _Way(
        record, given, lambda model: in_wider_types(model.graph, labels, runner.dtypes(model))
    )


def _elsewhere(runner: Runner, nodes: Sequence[NodeProto], given: Target) -> Iterator[_Way]:
    """Each way that its backend has to leave the nodes to another provider."""
    labels, kinds = tuple(map(graph.label, nodes)), sorted({node.op_type for node in nodes})
    for target, by_type in given.backend.exclusions(runner, given, nodes):
        summary = f"{counted(len(labels), 'node')} on the CPU: {some_of(labels, 3)}"
        summary = f"{', '.join(kinds)} kept off {given.traits.name}" if by_type else summary
        way = _Way(Edit(kind="placement", summary=summary, nodes=labels), target)
        yield way if by_type else replace(way, edit=lambda model: annotated(model.graph, labels))


def _setting(cure: Cure | None, fault: Finding, given: Target) -> Iterator[_Way]:
    if cure and cure.target and cure.kind not in _NOT_REPAIRS.split():
        settings = given.changed_as(fault.smallest.target, cure.target)
        yield _Way(edit_for(cure, given), settings)


def edit_for(cure: Cure, given: Target) -> Edit:
    """The record of what a cure's target changes."""
    rewrites = cure.target.rewrites if cure.target else ()
    if words := [each.words for each in rewrites if each not in given.rewrites]:
        return Edit(kind="rewrite", summary=", and ".join(words))
    if cure.kind == "range":
        return Edit(kind="precision", summary=f"fp32 against this: {cure.summary}")
    return Edit(kind="setting", summary=f"a setting against {cure.summary}")
