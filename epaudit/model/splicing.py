"""Divides a copy and its original into segments that do the same job, and swaps them.

    copy      a -- Quantize -- MatMulInteger -- Cast -- Mul --> b
    original  a ------------------ MatMul --------------------> b

The ends of a segment are anchors: values of the copy that have a twin in the original.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import cast

from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.cutting import Cutter
from epaudit.model.signature import Slot


class Side(Struct, frozen=True, dict=True):
    cutter: Cutter
    dtypes: Mapping[str, str]

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on what the inputs hold, and not only on their shapes."""
        return graph.input_dependents(self.cutter.model.graph, through_shapes=False)

    def nodes(self, positions: Iterable[int]) -> tuple[NodeProto, ...]:
        """With those that derive their constants."""
        return tuple(self.cutter.nodes[index] for index in self.cutter.closed(list(positions)))


class Segment(Struct, frozen=True):
    """What lies between one anchor and those before it. Nodes are positions in their graph."""

    value: str
    twin: str
    nodes: tuple[int, ...]
    originals: tuple[int, ...]  # none where the copy only rounds a value
    reads: tuple[str, ...]  # the anchors that the copy's nodes read
    fed: tuple[tuple[str, str], ...]  # the values that the original's read, each with its anchor


class Pairing:
    """`anchors` maps values of the copy to their twins. Both graphs have the original's inputs."""

    def __init__(self, copy: Side, original: Side, anchors: Mapping[str, str]) -> None:
        self.copy, self.original = copy, original
        self.inputs = graph.fed_names(original.cutter.model.graph)
        self.anchors = {**anchors, **{name: name for name in self.inputs}}
        made_by = copy.cutter.made_by
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.anchors, key=lambda name: made_by.get(name, -1)):
            self._aliases[self.anchors[name]].append(name)
        made = sorted((name for name in self.anchors if name in made_by), key=made_by.__getitem__)
        self.segments = [self._segment(name) for name in made]

    def with_anchors(self, anchors: Mapping[str, str]) -> "Pairing":
        """The same graphs, divided elsewhere."""
        return Pairing(self.copy, self.original, anchors)

    def _segment(self, value: str) -> Segment:
        ours, theirs, twin = self.copy.cutter, self.original.cutter, self.anchors[value]
        last = ours.made_by[value]
        inner = ours.upstream(
            ours.reads[last], lambda n: n in ours.variable and n not in self.anchors
        )
        nodes = tuple(sorted({*inner, last}))
        reads = tuple(ours.needs(nodes))

        def anchor(name: str) -> str | None:
            earlier = [a for a in self._aliases.get(name, ()) if ours.made_by.get(a, -1) < last]
            return next((a for a in earlier if a in reads), earlier[-1] if earlier else None)

        originals = theirs.upstream([twin], lambda n: n in theirs.variable and not anchor(n))
        needs = theirs.needs(originals) if originals else [twin]
        fed = tuple((name, found) for name in needs if (found := anchor(name)))
        return Segment(value, twin, nodes, tuple(sorted(originals)), reads, fed)

    def spliced(self, restored: Collection[Segment], into: ModelProto | None = None) -> ModelProto:
        """The copy with the original's nodes in these segments. `into` has its Ifs still."""
        return _Splice(self, into or self.copy.cutter.model, restored, ()).finished()

    def switchboard(self, switched: list[Segment]) -> tuple[ModelProto, str]:
        """A graph with both sides of the `switched` segments, and the name of a further input.

        That has one bool for each: whether the original's side is taken.
        """
        splice = _Splice(self, self.copy.cutter.model, (), switched)
        return splice.finished(), splice.switches

    def apart(
        self, segments: Iterable[Segment], of_copy: bool, shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[ModelProto, list[str]]:
        """One side of each segment, standing alone on the copy's values; and the outputs' names."""
        side = self.copy if of_copy else self.original
        model = side.cutter.model
        empty = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        graft, fed = _Graft(Builder(empty, "apart"), side), dict[str, None]()
        outputs = []
        for segment in segments:
            given = {name: name for name in segment.reads} if of_copy else dict(segment.fed)
            fed |= dict.fromkeys(given.values())
            typed = {n: graft.typed(a, self.dtype(a), side.dtypes.get(n)) for n, a in given.items()}
            chosen = (
                (segment.nodes, segment.value) if of_copy else (segment.originals, segment.twin)
            )
            outputs.append(graft.build.op("Identity", graft.add(*chosen, typed)))
        main = graft.build.model.graph
        main.name = "apart"
        main.node.extend(graft.build.nodes)
        main.input.extend(self._declared(name, shapes.get(name)) for name in fed)
        main.output.extend(ValueInfoProto(name=name) for name in outputs)
        graph.name_nodes_apart(main)
        return graft.build.model, outputs

    def dtype(self, anchor: str) -> str | None:
        """In the copy."""
        return self.copy.dtypes.get(anchor) or self.original.dtypes.get(anchor)

    def _declared(self, anchor: str, shape: tuple[int, ...] | None) -> ValueInfoProto:
        if anchor in self.inputs:
            return cast(ValueInfoProto, self.original.cutter.inputs[anchor])
        return Slot(anchor, self.copy.dtypes[anchor], shape).value_info()


class _Graft:
    """Copies nodes of one side into another graph. Those with the same inputs are copied once."""

    def __init__(self, build: Builder, side: Side) -> None:
        self.build, self.side = build, side
        self._weights = {tensor.name: tensor for tensor in side.cutter.model.graph.initializer}
        self._names: dict[object, str] = {}

    def typed(self, name: str, dtype: str | None, wanted: str | None) -> str:
        if dtype == wanted or not wanted:
            return name
        if (name, wanted) not in self._names:
            self._names[name, wanted] = self.build.cast(name, wanted)
        return self._names[name, wanted]

    def add(self, positions: Collection[int], result: str, given: Mapping[str, str]) -> str:
        """The new name of `result`."""
        cutter, names = self.side.cutter, dict(given)
        for index in cutter.closed(positions):
            names |= {name: self._weight(name) for name in cutter.reads[index] if name not in names}
            key = index, *(names[name] for name in cutter.reads[index])
            is_new = key not in self._names
            mark = self._names.setdefault(key, f"~{self.build.fresh()}")
            made = {name: name + mark for name in graph.values_of([cutter.nodes[index]])}
            if is_new:
                graph.rename(holder := GraphProto(node=[cutter.nodes[index]]), names | made)
                self.build.nodes += holder.node
            names = made | names
        return names.get(result) or self._weight(result)

    def _weight(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = f"{name}~{self.build.fresh()}"
            main, source = self.build.model.graph, self.side.cutter.model.graph
            if name in self.side.cutter.inputs and not main.output:  # a caller may override it
                main.input.append(self.side.cutter.inputs[name])
                self._names[name] = name
            if name in self._weights:
                main.initializer.append(self._weights[name])
                main.initializer[-1].name = self._names[name]
            for sparse in (s for s in source.sparse_initializer if s.values.name == name):
                main.sparse_initializer.append(sparse)
                main.sparse_initializer[-1].values.name = self._names[name]
        return self._names[name]


class _Splice:
    """Between two segments of the original, a value keeps the original's type."""

    def __init__(
        self,
        pairing: Pairing,
        into: ModelProto,
        restored: Collection[Segment],
        switched: Collection[Segment],
    ) -> None:
        self.pairing, self.build = pairing, Builder(into, "original")
        build, main = self.build, self.build.model.graph
        self.switches = build.fresh()
        if switched:
            main.input.append(Slot(self.switches, "bool", (len(switched),)).value_info())
        self._numbers = {segment: number for number, segment in enumerate(switched)}
        restored = set(restored)
        self._wide: dict[str, str] = {}
        self._makers = {
            name: (scope, node)
            for scope in graph.all_graphs(main)
            for node in scope.node
            for name in node.output
        }
        grafts: dict[int, _Graft] = {}  # what one branch has computed, another cannot read
        for segment in pairing.segments:
            if segment in restored or segment in self._numbers:
                scope, maker = self._makers[segment.value]
                self._swap(
                    segment, maker, grafts.setdefault(id(scope), _Graft(build, pairing.original))
                )
                scope.node.extend(build.nodes)
                build.nodes = []

    def _swap(self, segment: Segment, maker: NodeProto, graft: _Graft) -> None:
        pairing, build, value = self.pairing, self.build, segment.value
        wide, narrow = pairing.original.dtypes.get(segment.twin), pairing.dtype(value)
        given = {
            name: self._wide.get(anchor)
            or graft.typed(anchor, pairing.dtype(anchor), pairing.original.dtypes.get(name))
            for name, anchor in segment.fed
        }
        result = graft.add(segment.originals, segment.twin, given)
        maker.output[list(maker.output).index(value)] = own = build.fresh()
        if segment in self._numbers:
            switch = build.op(
                "Gather", self.switches, build.constant(self._numbers[segment], "int64")
            )
            result = build.op("Where", switch, result, graft.typed(own, narrow, wide))
        self._wide[value] = result
        if narrow and narrow != wide:
            build.cast(result, narrow, output=value)
        else:
            build.op("Identity", result, output=value)

    def finished(self) -> ModelProto:
        model, original = self.build.model, self.pairing.original.cutter
        domains = {each.domain for each in model.opset_import}
        model.opset_import.extend(o for o in original.model.opset_import if o.domain not in domains)
        graph.sort(model.graph)
        graph.prune(model.graph)
        missing = set(graph.captured(model.graph))
        model.graph.input.extend(original.inputs[n] for n in self.pairing.inputs if n in missing)
        for scope in graph.all_graphs(model.graph):
            graph.name_nodes_apart(scope)
        return model
