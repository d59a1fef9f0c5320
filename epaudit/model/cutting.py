"""Cuts a set of nodes out of a graph, as a model of its own.

Constants stay constants, with the nodes that derive them, or fusions would stop. A control-flow
node is one node, and the outer values that it captures count as its inputs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from onnx import ModelProto, ValueInfoProto

from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.signature import Slot


class Cutter:
    def __init__(self, model: ModelProto) -> None:
        self.model = editable(model)
        main = self.model.graph
        self.nodes = list(main.node)
        self.reads = [graph.reads(node) for node in self.nodes]
        self.made_by = graph.producers(self.nodes)
        self.outputs = {value.name for value in main.output}
        self.inputs = {value.name: value for value in main.input}
        self.variable = graph.input_dependents(main, through_shapes=True)
        self.users: dict[str, set[int]] = defaultdict(set)
        for index, names in enumerate(self.reads):
            for name in names:
                self.users[name].add(index)

    def upstream(self, names: Iterable[str], follow: Callable[[str], bool]) -> set[int]:
        """The nodes that compute `names`, going back only through values that `follow` accepts."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self.made_by and self.made_by[name] not in found and follow(name):
                found.add(self.made_by[name])
                pending += self.reads[self.made_by[name]]
        return found

    def closed(self, chosen: Collection[int]) -> list[int]:
        """`chosen`, with the nodes that derive their constants."""
        needed = (name for index in chosen for name in self.reads[index])
        return sorted({*chosen, *self.upstream(needed, lambda name: name not in self.variable)})

    def needs(self, chosen: Collection[int]) -> list[str]:
        """The values that a cut must be fed."""
        inside = set(chosen)
        names = (name for index in sorted(inside) for name in self.reads[index])
        outside = (name for name in names if self.made_by.get(name) not in inside)
        return [name for name in dict.fromkeys(outside) if name in self.variable]

    def gives(self, chosen: Collection[int]) -> list[str]:
        """The values of a cut that the rest of the model, or its user, receives."""
        inside = set(chosen)
        return [
            name
            for index in sorted(inside)
            for name in self.nodes[index].output
            if name in self.outputs or not self.users[name] <= inside
        ]

    def ends(self, chosen: Collection[int]) -> list[str]:
        """Of what a cut gives, the values that it makes no further use of itself."""
        users = {index for index in chosen if self.nodes[index].op_type not in ("Shape", "Size")}
        given = self.gives(chosen)
        return [
            name for name in given if name in self.outputs or users.isdisjoint(self.users[name])
        ]

    def groups(self, chosen: Collection[int]) -> Iterator[list[int]]:
        """Each set of these nodes that hangs together, from the smallest on."""
        links = {(self.made_by.get(name), i) for i in chosen for name in self.reads[i]}
        level = {frozenset([index]) for index in chosen}
        while level:
            yield from sorted(map(sorted, level))
            level = {
                group | {other}
                for group in level
                for other in set(chosen) - group
                if any((other, index) in links or (index, other) in links for index in group)
            }

    def cut(
        self, chosen: Collection[int], slots: Mapping[str, Slot], outputs: Iterable[str]
    ) -> ModelProto:
        """`slots` types the values that are fed; outputs without one are left for inference."""
        order = self.closed(chosen)
        whole = self.model.graph
        cut = ModelProto(
            ir_version=self.model.ir_version,
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        part = cut.graph
        part.name = "cut"
        part.node.extend(self.nodes[index] for index in order)
        read = {name for index in order for name in self.reads[index]}
        part.initializer.extend(t for t in whole.initializer if t.name in read)
        part.sparse_initializer.extend(s for s in whole.sparse_initializer if s.values.name in read)
        part.input.extend(value for name, value in self.inputs.items() if name in read)
        part.input.extend(slots[n].value_info() for n in self.needs(order) if n not in self.inputs)
        part.output.extend(
            slots[name].value_info() if name in slots else ValueInfoProto(name=name)
            for name in outputs
        )
        return cut


def tapped(model: ModelProto) -> ModelProto:
    """A copy with every top-level value as an output."""
    copy = editable(model)
    present = {value.name for value in copy.graph.output}
    for node in copy.graph.node:
        copy.graph.output.extend(
            ValueInfoProto(name=n) for n in node.output if n and n not in present
        )
    return copy


def with_outputs(model: ModelProto, names: Iterable[str]) -> ModelProto:
    """A copy that computes only these top-level values."""
    copy = editable(model)
    copy.graph.ClearField("output")
    declared = {value.name: value for value in copy.graph.input}
    copy.graph.output.extend(declared.get(name, ValueInfoProto(name=name)) for name in names)
    graph.prune(copy.graph)
    return copy


def with_fixed_inputs(model: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> ModelProto:
    """A copy whose inputs have these shapes and no others."""
    copy = graph.copy_of(model)
    for value in copy.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            shape = value.type.tensor_type.shape
            shape.Clear()
            for size in shapes[value.name]:
                shape.dim.add(dim_value=size)
    return copy
