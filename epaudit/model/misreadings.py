"""Edits a graph into what a runtime may take it for."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, numpy_helper

from epaudit.base import joined
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.rewrites import Dtypes, Rewrite, in_form
from epaudit.model.weights import to_array

_INT32 = np.iinfo(np.int32)


def omissions(node: NodeProto, opset: int) -> Iterator[Rewrite]:
    """Each of its optional attributes and inputs left out, and then each two of them."""
    if not defs.has(node.op_type, opset, node.domain):
        return
    schema = defs.get_schema(node.op_type, opset, node.domain)
    optional: dict[str, str | int] = {
        f"the attribute {each.name!r}": each.name
        for each in node.attribute
        if each.name in schema.attributes and not schema.attributes[each.name].required
    }
    for position, (name, formal) in enumerate(zip(node.input, schema.inputs, strict=False)):
        if name and formal.option == defs.OpSchema.FormalParameterOption.Optional:
            optional[f"the input {formal.name!r}"] = position
    for some in (*itertools.combinations(optional, 1), *itertools.combinations(optional, 2)):
        words = f"{joined(some)} of {node.op_type}"
        yield _without(words, node.op_type, [optional[each] for each in some])


def _without(words: str, op: str, left_out: Collection[str | int]) -> Rewrite:
    def edit(model: ModelProto, dtypes: Dtypes) -> ModelProto:
        copy = graph.copy_of(model)
        for node in (each for each in graph.all_nodes(copy.graph) if each.op_type == op):
            for position in reversed(range(len(node.attribute))):
                if node.attribute[position].name in left_out:
                    del node.attribute[position]
            node.input[:] = [name * (n not in left_out) for n, name in enumerate(node.input)]
            while node.input and not node.input[-1]:
                del node.input[-1]
        return _undeclared(copy)

    return Rewrite(words, edit)


def _without_integers(model: ModelProto, dtypes: Dtypes) -> ModelProto:
    """TensorRT 8 reads these attributes as floats, and so finds 0, or an empty list."""
    copy = graph.copy_of(model)
    for node in filter(graph.holds_bare_integers, graph.all_nodes(copy.graph)):
        node.attribute[0].ClearField("ints")
        if node.attribute[0].name == "value_int":
            node.attribute[0].i = 0
    return _undeclared(copy)


NO_INTEGERS = Rewrite("the numbers in a Constant's 'value_int' and 'value_ints'", _without_integers)


def _undeclared(model: ModelProto) -> ModelProto:
    """Its values may have other shapes now."""
    model.graph.ClearField("value_info")
    for value in (each for each in model.graph.output if each.type.HasField("tensor_type")):
        value.type.tensor_type.ClearField("shape")
    return model


def _in_int32(model: ModelProto, dtypes: Dtypes) -> ModelProto:
    """Weights are clamped, and any other value wraps round."""
    build = Builder(model, "narrowed")
    main = build.model.graph
    for tensor in (each for each in main.initializer if each.data_type == TensorProto.INT64):
        clamped = np.asarray(np.clip(to_array(tensor), _INT32.min, _INT32.max))
        tensor.CopyFrom(numpy_helper.from_array(clamped, tensor.name))
    fed = {name: build.fresh() for name in graph.fed_names(main) if dtypes.get(name) == "int64"}
    for name, wrapped in fed.items():
        build.cast(build.cast(name, "int32"), "int64", output=wrapped)
    for node in main.node:
        node.input[:] = [fed.get(name, name) for name in node.input]
        build.nodes.append(node)
        for position, name in enumerate(node.output):
            if dtypes.get(name) == "int64":
                node.output[position] = own = build.fresh()
                build.cast(build.cast(own, "int32"), "int64", output=name)
    graph.set_nodes(main, build.nodes)
    return build.model


IN_INT32 = Rewrite("int64 narrowed to int32", _in_int32)


def best_boxes_only(count: int) -> Rewrite:
    """NonMaxSuppression that looks at so many of each batch item's scores, the highest."""

    def form(build: Builder, node: NodeProto, dtype: str) -> str:
        boxes, scores, *others = [*node.input, "", "", ""][:5]
        flat = build.op("Flatten", scores, axis=1)
        width = build.op("Gather", build.op("Shape", flat), build.constant([1], "int64"))
        best = build.op("TopK", flat, build.op("Min", width, build.constant([count], "int64")))
        build.nodes[-1].output.append(build.fresh())
        last = build.op("Gather", best, build.constant([[-1]], "int64"), axis=1)
        lowest = build.constant([np.finfo(dtype).min], dtype)
        kept = build.op("Where", build.op("Less", scores, last), lowest, scores)
        stated = {each.name: each.i for each in node.attribute}
        return build.op(node.op_type, boxes, kept, *others[:2], others[2] or lowest, **stated)

    return in_form(f"the best {count:,} boxes", "NonMaxSuppression", form)


def _boxes_by_score(build: Builder, node: NodeProto, dtype: str) -> str:
    """TopK leaves equal keys in their order, so the second sort keeps the order of the first."""

    def sorted_by(rows: str, keys: str) -> str:
        build.op("TopK", keys, build.op("Shape", keys))
        build.nodes[-1].output.append(order := build.fresh())
        return build.op("Gather", rows, order)

    stated = {each.name: each.i for each in node.attribute}
    rows = build.op(node.op_type, *node.input, **stated)
    rows = sorted_by(rows, build.op("GatherND", node.input[1], rows))
    items = build.cast(build.op("Gather", rows, build.constant(0, "int64"), axis=1), dtype)
    return sorted_by(rows, build.op("Neg", items))


BOXES_BY_SCORE = in_form("boxes in order of score", "NonMaxSuppression", _boxes_by_score)
