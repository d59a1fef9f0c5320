"""Replaces the calls of a model's own functions by their bodies."""

from onnx import GraphProto, ModelProto, inliner

from epaudit.model import graph


def inlined(model: ModelProto) -> ModelProto:
    """onnx's inliner drops an attribute that a call leaves to its default.

    So each call is given its defaults first. What a call inside a function leaves out is only
    known once that function is inlined, and so the outermost go first.
    """
    pending = {(each.domain, each.name, each.overload): each for each in model.functions}
    while pending:
        bodies = (
            n for each in pending.values() for n in graph.all_nodes(GraphProto(node=each.node))
        )
        inner = {(node.domain, node.op_type) for node in bodies}
        outer = {key: each for key, each in pending.items() if key[:2] not in inner}
        if not outer:  # they call each other, which the runtime refuses
            break
        for node in graph.all_nodes(model.graph):
            if function := outer.get((node.domain, node.op_type, node.overload)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
        model = inliner.inline_selected_functions(model, [key[:2] for key in outer])
        pending = {key: each for key, each in pending.items() if key not in outer}
    return model
