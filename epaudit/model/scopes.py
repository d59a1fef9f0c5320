"""Brings the inside of If, Loop and Scan to the top level, where values can be outputs."""

from collections.abc import Mapping

from onnx import GraphProto, ModelProto, NodeProto

from epaudit.base import replace
from epaudit.model import graph
from epaudit.model.builder import editable, make_node
from epaudit.model.signature import Slot, slot_of


def lifted(
    model: ModelProto, node: NodeProto, inner: GraphProto, slots: Mapping[str, Slot]
) -> ModelProto:
    """A subgraph of `node` as a model of its own. `slots` types the top-level values."""
    alone = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=inner)
    top = alone.graph
    for field in ("input", "output", "value_info"):
        top.ClearField(field)
    for position, value in enumerate(inner.input):
        slot = slot_of(value.name, value.type)
        if slot.dtype == "undefined":  # it is typed by what the node is given
            counters = ("int64", "bool") if node.op_type == "Loop" else ()
            is_counter = position < len(counters)
            slot = Slot("", counters[position], ()) if is_counter else slots[node.input[position]]
        top.input.append(replace(slot, name=value.name, dims=None).value_info())
    captured = dict.fromkeys(graph.captured(inner))
    weights = [tensor for tensor in model.graph.initializer if tensor.name in captured]
    top.initializer.extend(weights)
    fed = [name for name in captured if name not in {tensor.name for tensor in weights}]
    top.input.extend(replace(slots[name], dims=None).value_info() for name in fed)
    return alone


def with_branches(model: ModelProto, taken: Mapping[str, bool]) -> ModelProto:
    """A copy in which each top-level If whose condition is in `taken` is just that branch."""
    copy = editable(model)
    nodes: list[NodeProto] = []
    for node in copy.graph.node:
        if node.op_type != "If" or node.input[0] not in taken:
            nodes.append(node)
            continue
        chosen = graph.attribute(node, "then_branch" if taken[node.input[0]] else "else_branch")
        assert chosen
        nodes += chosen.g.node
        copy.graph.initializer.extend(chosen.g.initializer)
        copy.graph.sparse_initializer.extend(chosen.g.sparse_initializer)
        results = zip(chosen.g.output, node.output, strict=True)
        nodes += [make_node("Identity", [value.name], name) for value, name in results if name]
    graph.set_nodes(copy.graph, nodes)
    graph.name_nodes_apart(copy.graph)  # two branches may use one name
    graph.prune(copy.graph)
    return copy
