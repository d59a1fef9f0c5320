"""Other ways to write an operator: naive ones that overflow, and equal ones that avoid a fault."""

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.rewrites import Dtypes, Form, Rewrite, in_form
from epaudit.model.weights import to_array

_COMBINING = {b"add": "Add", b"mul": "Mul", b"max": "Max", b"min": "Min"}
# Each as a sum: what is done to its terms, and then to its total.
_SUMS = {
    "ReduceMean": ("", ""),
    "ReduceL1": ("Abs", ""),
    "ReduceL2": ("Mul", "Sqrt"),
    "ReduceSumSquare": ("Mul", ""),
    "ReduceLogSum": ("", "Log"),
}


def naive(op: str) -> Rewrite | None:
    """By the formula in its definition, whose exponential overflows from 88 on."""
    formulas: dict[str, tuple[str, Form]] = {
        "ReduceLogSumExp": ("log(sum(exp(x)))", _naive_log_sum),
        "Softplus": ("log(1 + exp(x))", _naive_softplus),
    }
    return in_form(formulas[op][0], op, formulas[op][1]) if op in formulas else None


def equal(op: str) -> Rewrite | None:
    """The same function, by operators that runtimes get wrong less often."""
    if op in _SUMS:
        return in_form(f"write {op} with ReduceSum", op, _as_sum)
    if op == "ReduceLogSumExp":
        return in_form(f"write {op} with the maximum taken out first", op, _stable_log_sum)
    if op == "Softplus":
        return in_form(f"write {op} as relu(x) + log(1 + exp(-|x|))", op, _stable_softplus)
    if op == "ScatterND":
        return in_form(f"write {op}'s reduction as a GatherND and a plain {op}", op, _gathered)
    if op == "Constant":
        return Rewrite(f"write the integers of each {op} as a tensor", _as_tensors)
    return None


def _as_tensors(model: ModelProto, dtypes: Dtypes) -> ModelProto:
    copy = graph.copy_of(model)
    for node in filter(graph.holds_bare_integers, graph.all_nodes(copy.graph)):
        own = node.attribute[0]
        tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(own), np.int64))
        own.CopyFrom(helper.make_attribute("value", tensor))
    return copy


def _reduced(
    build: Builder, op: str, value: str, like: NodeProto, keepdims: int | None = None
) -> str:
    """Over the same axes as `like`, which the opset may take in another way for this operator."""
    stated = {each.name: each.i for each in like.attribute if each.name != "axes"}
    stated |= {} if keepdims is None else {"keepdims": keepdims}
    if (axes := graph.attribute(like, "axes")) is None:
        return build.op(op, value, *like.input[1:], output="", **stated)
    if op == "ReduceSum" and build.opset >= 13:
        return build.op(op, value, build.constant(axes.ints, "int64"), output="", **stated)
    return build.op(op, value, output="", axes=list(axes.ints), **stated)


def _as_sum(build: Builder, node: NodeProto, dtype: str) -> str:
    (before, after), x = _SUMS[node.op_type], node.input[0]
    terms = build.op(before, *[x] * (1 + (before == "Mul"))) if before else x
    total = _reduced(build, "ReduceSum", terms, node)
    if node.op_type == "ReduceMean":
        means = build.op("Size", total)
        none = build.cast(build.op("Equal", means, build.constant(0, "int64")), "int64")
        count = build.op("Div", build.op("Size", x), build.op("Add", means, none))
        return build.op("Div", total, build.cast(count, dtype))
    return build.op(after, total) if after else total


def _naive_log_sum(build: Builder, node: NodeProto, dtype: str) -> str:
    return build.op("Log", _reduced(build, "ReduceSum", build.op("Exp", node.input[0]), node))


def _stable_log_sum(build: Builder, node: NodeProto, dtype: str) -> str:
    x, largest = node.input[0], build.constant(np.finfo(dtype).max, dtype)
    top = _reduced(build, "ReduceMax", x, node, keepdims=1)
    top = build.op("Max", build.op("Min", top, largest), build.op("Neg", largest))
    terms = build.op("Exp", build.op("Sub", x, top))
    whole = build.op("Add", build.op("Log", _reduced(build, "ReduceSum", terms, node, 1)), top)
    return _reduced(build, "ReduceSum", whole, node)  # over axes of one, to drop them if it does


def _naive_softplus(build: Builder, node: NodeProto, dtype: str) -> str:
    return _log_of_one_plus_exp(build, node.input[0], dtype)


def _stable_softplus(build: Builder, node: NodeProto, dtype: str) -> str:
    rest = _log_of_one_plus_exp(build, build.op("Neg", build.op("Abs", node.input[0])), dtype)
    return build.op("Add", build.op("Relu", node.input[0]), rest)


def _log_of_one_plus_exp(build: Builder, x: str, dtype: str) -> str:
    return build.op("Log", build.op("Add", build.op("Exp", x), build.constant(1, dtype)))


def _gathered(build: Builder, node: NodeProto, dtype: str) -> str | None:
    """It is only the same where no place comes twice, so the indices must be constants."""
    (data, indices, updates), reduction = node.input, graph.attribute(node, "reduction")
    known = next((t for t in build.model.graph.initializer if t.name == indices), None)
    if not (known and reduction and reduction.s in _COMBINING):
        return None
    places = to_array(known).reshape(-1, known.dims[-1])
    if (places < 0).any() or len(np.unique(places, axis=0)) < len(places):
        return None
    combined = build.op(_COMBINING[reduction.s], build.op("GatherND", data, indices), updates)
    return build.op("ScatterND", data, indices, combined)
