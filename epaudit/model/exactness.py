"""Finds the floats in an output that no arithmetic has touched: ids, and values from a table.

    Concat(boxes, Gather(ids, best))  ->  Concat(0 for each box, Gather(1 for each id, best))

The nodes that only move values are run again, on marks in place of the values.
"""

from collections.abc import Container
from functools import cache

from onnx import ModelProto, NodeProto

from epaudit.model import graph, operators
from epaudit.model.builder import Builder
from epaudit.model.cutting import with_outputs

# Each with the inputs whose values it moves.
_MOVING = {
    **dict.fromkeys(operators.RESHAPING, slice(1)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Compress"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_DEEPEST = 64  # moves in a row that are followed


def _moved(node: NodeProto) -> list[str]:
    return list(node.input[_MOVING[node.op_type]]) if node.op_type in _MOVING else []


def sources(model: ModelProto, output: str) -> dict[str, str]:
    """The values that are only moved into it, each as "input", "table", "cast" or "computed"."""
    made_by = {name: node for node in model.graph.node for name in node.output}
    fed, found, pending = set(graph.fed_names(model.graph)), {}, {output}
    for depth in range(_DEEPEST + 1):
        names, pending = pending, set()
        for name in names:
            node = made_by.get(name)
            if node is None or node.op_type == "Constant":
                found[name] = "input" if name in fed else "table"
            elif depth < _DEEPEST and _moved(node):
                pending.update(_moved(node))
            else:
                found[name] = "cast" if node.op_type == "Cast" else "computed"
    return found


def marked(model: ModelProto, output: str, exact: Container[str]) -> ModelProto:
    """Its one output has that one's shape, and is 1 where the value is from the `exact` sources."""
    build, leaves = Builder(model, "marked"), sources(model, output)
    made_by = {name: node for node in model.graph.node for name in node.output}

    @cache
    def marks(name: str) -> str:
        if name in leaves:
            return build.op("Expand", build.scalar(float(name in exact)), build.op("Shape", name))
        twin, node = NodeProto(), made_by[name]
        twin.CopyFrom(node)
        twin.input[_MOVING[node.op_type]] = list(map(marks, _moved(node)))
        twin.name, twin.output[:] = build.fresh(), [build.fresh() for _ in node.output]
        build.nodes.append(twin)
        return str(twin.output[list(node.output).index(name)])

    result = marks(output)
    build.model.graph.node.extend(build.nodes)
    return with_outputs(build.model, [result])
