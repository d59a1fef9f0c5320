"""Questions about a graph's structure. Nothing here recurses along the nodes, so depth is free."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, shape_inference


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for inner in all_graphs(graph):
        yield from inner.node


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    def of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.HasField("g"):
                    yield from of_graph(attribute.g)

    def of_graph(graph: GraphProto) -> Iterator[TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        yield from of_nodes(graph.node)

    yield from of_graph(model.graph)
    for function in model.functions:
        yield from of_nodes(function.node)


def operators_in(model: ModelProto | None) -> set[str]:
    return {node.op_type for node in all_nodes(model.graph)} if model else set()


def element_types(model: ModelProto) -> dict[str, int]:
    """Of the values at any depth, as far as ONNX can infer them."""
    found: dict[str, int] = {}
    for scope in all_graphs(shape_inference.infer_shapes(model).graph):
        declared = (*scope.input, *scope.output, *scope.value_info)
        found |= {v.name: code for v in declared if (code := v.type.tensor_type.elem_type)}
        found |= {tensor.name: tensor.data_type for tensor in scope.initializer}
    return found


def holds_bare_integers(node: NodeProto) -> bool:
    """Whether it is a Constant that has them as a number or a list, and not as a tensor."""
    return node.op_type == "Constant" and node.attribute[0].name in ("value_int", "value_ints")


def attribute(node: NodeProto, name: str) -> AttributeProto | None:
    return next((found for found in node.attribute if found.name == name), None)


def opset(model: ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def weight_names(graph: GraphProto) -> set[str]:
    return {t.name for t in graph.initializer} | {s.values.name for s in graph.sparse_initializer}


def fed_names(graph: GraphProto) -> list[str]:
    """The inputs that a caller must give: those that no initializer stands behind."""
    weights = weight_names(graph)
    return [value.name for value in graph.input if value.name not in weights]


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    names = [name for name in node.input if name]
    return names + [name for inner in subgraphs(node) for name in captured(inner)]


def defined(graph: GraphProto) -> set[str]:
    """The values that one graph brings into being."""
    made = (name for node in graph.node for name in node.output if name)
    return {*made, *weight_names(graph), *(value.name for value in graph.input)}


def values_of(nodes: Iterable[NodeProto]) -> frozenset[str]:
    """What the nodes make, at any depth. Unlike a node's name, that is never absent or shared."""
    inner = (each for node in nodes for each in (node, *_inside(node)))
    return frozenset(name for node in inner for name in node.output if name)


def _inside(node: NodeProto) -> Iterator[NodeProto]:
    return (each for inner in subgraphs(node) for each in all_nodes(inner))


def all_names(graph: GraphProto) -> set[str]:
    """Of the nodes and the values, at any depth."""
    values = (name for scope in all_graphs(graph) for name in defined(scope))
    return {*values, *(node.name for node in all_nodes(graph) if node.name)}


def captured(graph: GraphProto) -> list[str]:
    """The outer values that a subgraph reads."""
    local = defined(graph)
    used = [name for node in graph.node for name in reads(node)]
    return [name for name in [*used, *(value.name for value in graph.output)] if name not in local]


def producers(nodes: Sequence[NodeProto]) -> dict[str, int]:
    return {name: index for index, node in enumerate(nodes) for name in node.output if name}


def ancestors(
    nodes: Sequence[NodeProto], names: Iterable[str], known: Container[str] = ()
) -> list[int]:
    """Positions of the sorted `nodes` that it takes to compute `names` from what is `known`."""
    wanted = {name for name in names if name not in known}
    found = []
    for index in reversed(range(len(nodes))):
        if not wanted.isdisjoint(nodes[index].output):
            found.append(index)
            wanted.update(name for name in reads(nodes[index]) if name not in known)
    return found[::-1]


def dependents(graph: GraphProto, sources: Iterable[str], *, through_shapes: bool) -> set[str]:
    """Values, at any depth, that depend on `sources`; on their shapes too if `through_shapes`."""
    found = set(sources)
    for node in graph.node:
        if node.op_type in ("Shape", "Size") and not through_shapes:
            continue
        depends = not found.isdisjoint(reads(node))
        for inner in subgraphs(node):
            carried = [value.name for value in inner.input] if depends else []
            found = dependents(inner, found.union(carried), through_shapes=through_shapes)
        if depends:
            found.update(name for name in node.output if name)
    return found


def input_dependents(graph: GraphProto, *, through_shapes: bool) -> set[str]:
    """The `dependents` of what a caller gives."""
    return dependents(graph, fed_names(graph), through_shapes=through_shapes)


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    holder = GraphProto(node=nodes)  # copies them, as they may belong to `graph`
    graph.ClearField("node")
    graph.MergeFrom(holder)


def sort(graph: GraphProto) -> None:
    """Put the nodes of every graph in an order that runs, moving as few as possible."""
    nodes = list(graph.node)
    made_by = producers(nodes)
    needs = []
    users = defaultdict(list)
    for index, node in enumerate(nodes):
        for inner in subgraphs(node):
            sort(inner)
        needs.append({made_by[name] for name in reads(node) if name in made_by})
        for need in needs[-1]:
            users[need].append(index)
    if all(need < index for index, some in enumerate(needs) for need in some):
        return
    ready = [index for index, some in enumerate(needs) if not some]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            needs[user].discard(order[-1])
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) == len(nodes):  # otherwise there is a cycle, which ONNX Runtime will report
        set_nodes(graph, [nodes[index] for index in order])


def prune(graph: GraphProto) -> None:
    """Drop the nodes and weights that no output needs."""
    for node in graph.node:
        for inner in subgraphs(node):
            prune(inner)
    nodes = list(graph.node)
    used = {value.name for value in graph.output}
    set_nodes(graph, [nodes[index] for index in ancestors(nodes, used)])
    used.update(value.name for value in graph.input)
    used.update(name for node in graph.node for name in reads(node))
    holder = GraphProto(initializer=[t for t in graph.initializer if t.name in used])
    graph.ClearField("initializer")
    graph.MergeFrom(holder)


def drop_value_info(graph: GraphProto, names: Container[str]) -> None:
    """Forget what is declared of these inner values."""
    holder = GraphProto(value_info=[v for v in graph.value_info if v.name not in names])
    graph.ClearField("value_info")
    graph.MergeFrom(holder)


def name_nodes_apart(graph: GraphProto) -> None:
    """ONNX Runtime refuses two nodes of one name."""
    names: set[str] = set()
    for node in graph.node:
        while node.name and node.name in names:
            node.name += "'"
        names.add(node.name)


def rename(graph: GraphProto, names: Mapping[str, str], declarations: bool = True) -> None:
    """Rename values at every depth. Without `declarations`, the top graph's own lists stay."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            rename(inner, names)
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    declared: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for value in (*declared, *sparse) if declarations else ():
        value.name = names.get(value.name, value.name)


def make_names_unique(graph: GraphProto) -> None:
    """Two subgraphs may use one name for different values. Afterwards, a name means one thing."""
    scopes = list(all_graphs(graph))
    taken, seen = set().union(*map(defined, scopes)), set[str]()
    for scope in scopes:
        names = {}
        for name in sorted(defined(scope) & seen):
            names[name] = next(
                new for n in itertools.count(2) if (new := f"{name}~{n}") not in taken
            )
            taken.add(names[name])
        if names:
            rename(scope, names)
        seen |= defined(scope)


def one_of_each_kind(nodes: Sequence[NodeProto]) -> list[int]:
    """The position of the first node with each operator and set of attributes."""
    first: dict[object, int] = {}
    for index, node in enumerate(nodes):
        attributes = (each.SerializeToString() for each in node.attribute)
        first.setdefault((node.op_type, len(node.input), *attributes), index)
    return list(first.values())


def label(node: NodeProto) -> str:
    """A node's name or, for one without, that of its first output."""
    return node.name or next((name for name in node.output if name), node.op_type)


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy
