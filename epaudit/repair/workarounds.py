"""Tries the ways round a provider's fault, from those that live in the file to the bluntest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from epaudit import progress
from epaudit.case.case import Case
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import RunFailed
from epaudit.explain.experiments import Cure
from epaudit.explain.investigation import Explanation
from epaudit.explain.remedies import combined
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.proto import ModelProto, NodeProto
from epaudit.model.workarounds import ON_THE_CPU, annotated, in_wider_types, with_barriers
from epaudit.records import Edit
from epaudit.repair.candidate import Candidate
from epaudit.text import counted, some_of

_MOST_BARRIERS, _MOST_NODES = 16, 48
# These cures leave the target, or the way in which the application calls it.
_NOT_REPAIRS = (
    "version",
    "environment",
    "reference",
    "shared",
    "concurrency",
    "binding",
    "precision",
)


class _Way(Struct, frozen=True):
    """`edit` serves the model and any cut of it. `everywhere` also takes in nodes like its own."""

    record: Edit
    configuration: Configuration
    edit: Callable[[Reference], ModelProto] = lambda model: model.graph
    everywhere: "_Way | None" = None

    def cures(self, case: Case) -> bool:
        with suppress(RunFailed):
            copy = case.reference.unless_same(self.edit(case.reference))
            seen = replace(case, copy=copy).check(self.configuration)
            is_cut_out = case.reference.whole and seen.failure and seen.failure.kind == "Idle"
            return seen.verdict.clean or bool(is_cut_out)
        return False


def worked_around(
    candidate: Candidate, fault: Explanation, configuration: Configuration
) -> Candidate | None:
    """`configuration` shows the fault, and may be the candidate's at a higher precision."""
    whole, small = fault.shown.case, fault.smallest.case
    for way in _ways(candidate.model, fault, configuration):
        progress.say(f"  trying {way.record.summary}")
        if not way.cures(small):
            continue
        if small is not whole and not way.cures(whole):
            if way.everywhere and way.everywhere.cures(whole):
                way = way.everywhere
            elif way.record in candidate.edits or _breaks(way, whole):
                continue
        settings = combined(candidate.configuration, configuration, way.configuration)
        return candidate.after(
            way.record, candidate.model.unless_same(way.edit(candidate.model)), settings
        )
    return None


def _breaks(way: _Way, case: Case) -> bool:
    copy = case.reference.unless_same(way.edit(case.reference))
    return bool(replace(case, copy=copy).check(way.configuration).failure)


def _ways(model: Reference, fault: Explanation, given: Configuration) -> Iterator[_Way]:
    located, cure = fault.located, fault.cure
    nodes = [n for n in located.nodes if n.op_type != "Constant"] if located else []
    nodes = nodes if len(nodes) <= _MOST_NODES else []
    kinds = {node.op_type for node in nodes}
    twins = [node for node in graph.all_nodes(model.graph.graph) if node.op_type in kinds]
    yield from _barriers(model, nodes, given)  # some fusions are made with optimisation off too
    if nodes:
        yield replace(_wider(nodes, given), everywhere=_wider(twins, given))
    yield from _setting(cure if cure and cure.specific else None, fault, given)
    if nodes and given.traits.key != "cpu":
        ways = (list(_elsewhere(model, some, given)) for some in (nodes, twins))
        yield from (replace(way, everywhere=wider) for way, wider in zip(*ways, strict=True))
    yield from _setting(fault.blunter or cure, fault, given)


def _barriers(model: Reference, nodes: Sequence[NodeProto], given: Configuration) -> Iterator[_Way]:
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


def _wider(nodes: Sequence[NodeProto], given: Configuration) -> _Way:
    labels = tuple(map(graph.label, nodes))
    record = Edit(
        kind="wider", summary=f"{some_of(labels, 3)} computed in a wider type", nodes=labels
    )
    return _Way(record, given, lambda model: in_wider_types(model.graph, labels, model.dtypes))


def _elsewhere(
    model: Reference, nodes: Sequence[NodeProto], given: Configuration
) -> Iterator[_Way]:
    """Each way that this provider and release have to leave the nodes to another."""
    labels, kinds = tuple(map(graph.label, nodes)), sorted({node.op_type for node in nodes})
    moved = Edit(
        kind="placement",
        summary=f"{counted(len(labels), 'node')} on the CPU: {some_of(labels, 3)}",
        nodes=labels,
    )
    release, key = model.executor.installed(given).release, given.traits.key

    def marked(model: Reference) -> ModelProto:
        return annotated(model.graph, labels)

    def with_option(name: str, values: Sequence[str], mark: str) -> Configuration:
        before = filter(None, given.own_options.get(name, "").split(mark))
        return replace(
            given, options={**given.options, f"{key}.{name}": mark.join([*before, *values])}
        )

    if option := given.traits.excludes_types:
        record = Edit(kind="placement", summary=f"{', '.join(kinds)} kept off {key}", nodes=labels)
        yield _Way(record, with_option(option, kinds, ","))
    if option := given.traits.excludes_names:
        yield _Way(moved, with_option(option, labels, "\n"), marked)
    if release >= (1, 25):
        yield _Way(
            moved,
            given.with_session({"session.layer_assignment_settings": f"cpu(={ON_THE_CPU})"}),
            marked,
        )
    if release >= (1, 28):
        yield _Way(
            moved,
            given.with_session({"session.name_based_layer_assignment": f"cpu({','.join(labels)})"}),
            marked,
        )


def _setting(cure: Cure | None, fault: Explanation, given: Configuration) -> Iterator[_Way]:
    if cure and cure.configuration and cure.kind not in _NOT_REPAIRS:
        settings = combined(given, fault.smallest.fault.run.configuration, cure.configuration)
        yield _Way(Edit(kind="setting", summary=f"a setting against {cure.summary}"), settings)
