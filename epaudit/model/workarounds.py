"""Edits that keep a graph's meaning, and steer it round a faulty fusion or kernel."""

from collections.abc import Collection, Mapping

from onnx import ModelProto

from epaudit.model import graph, operators
from epaudit.model.builder import Builder

_WIDER = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    "float32": "float64",
    "int32": "int64",
}
ON_THE_CPU = "epaudit_cpu"  # the annotation of the nodes that a setting can then place


def with_barriers(model: ModelProto, values: Collection[str]) -> ModelProto:
    """Each value's readers get it through a Reshape to its own shape, which no fusion crosses."""
    build = Builder(model, "barrier")
    zeros = {"allowzero": 1} if build.opset >= 14 else {}
    for scope in list(graph.all_graphs(build.model.graph)):
        build.nodes, passed = [], dict[str, str]()
        for node in scope.node:
            for position, name in enumerate(node.input):
                if name in values:
                    if name not in passed:
                        passed[name] = build.op(
                            "Reshape", name, build.op("Shape", name), output="", **zeros
                        )
                    node.input[position] = passed[name]
        scope.node.extend(build.nodes)
    graph.sort(build.model.graph)
    return build.model


def in_wider_types(
    model: ModelProto, labels: Collection[str], dtypes: Mapping[str, str]
) -> ModelProto:
    """These nodes compute in the next wider type, between casts."""
    build = Builder(model, "wider")
    for scope in list(graph.all_graphs(build.model.graph)):
        build.nodes, wide = [], dict[str, str]()
        for node in (each for each in scope.node if graph.label(each) in labels and each.input):
            if (dtype := dtypes.get(node.input[0], "")) not in _WIDER or node.op_type == "Cast":
                continue
            node.name = graph.label(node)
            for position, name in enumerate(node.input):
                if dtypes.get(name) == dtype and not operators.is_setting(node, position):
                    wide[name] = node.input[position] = wide.get(name) or build.cast(
                        name, _WIDER[dtype]
                    )
            for position, name in enumerate(node.output):
                if dtypes.get(name) == dtype:
                    wide[name] = node.output[position] = build.fresh()
                    build.cast(wide[name], dtype, output=name)
        scope.node.extend(build.nodes)
    graph.sort(build.model.graph)
    graph.prune(build.model.graph)
    return build.model


def annotated(model: ModelProto, labels: Collection[str]) -> ModelProto:
    """These nodes are marked, and have names, so that a setting can put them on the CPU."""
    copy = graph.copy_of(model)
    for node in graph.all_nodes(copy.graph):
        if graph.label(node) in labels:
            node.name = graph.label(node)
            node.metadata_props.add(key="layer_ann", value=ON_THE_CPU)
    return copy
