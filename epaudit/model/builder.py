"""Adds nodes and constants to a copy of a model, under names that it does not use."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from epaudit.model import graph
from epaudit.model.signature import Slot
from epaudit.model.values import Array, type_code

Attribute = int | float | str | Sequence[int]


def make_node(
    op: str, inputs: Sequence[str], output: str, name: str = "", **attributes: Attribute
) -> NodeProto:
    return helper.make_node(op, inputs, [output], name, None, None, None, **attributes)


def make_model(
    nodes: Sequence[NodeProto], inputs: Sequence[Slot], output: Slot, weights: dict[str, Array]
) -> ModelProto:
    """A model old enough for every supported release."""
    model = ModelProto(ir_version=8, producer_name="epaudit")
    model.opset_import.add(version=13)
    model.graph.name = "graph"
    model.graph.node.extend(nodes)
    model.graph.input.extend(slot.value_info() for slot in inputs)
    model.graph.output.append(output.value_info())
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def editable(model: ModelProto) -> ModelProto:
    """A copy whose Constant nodes are initializers, as they become inside ONNX Runtime."""
    copy = graph.copy_of(model)
    if copy.ir_version < 4:  # before 4, every initializer had to be listed as an input
        fed = set(graph.fed_names(copy.graph))
        holder = GraphProto(input=[value for value in copy.graph.input if value.name in fed])
        copy.graph.ClearField("input")
        copy.graph.MergeFrom(holder)
        copy.ir_version = 4
    _hoist_constants(copy.graph)
    return copy


def _hoist_constants(scope: GraphProto) -> None:
    outputs = {value.name for value in scope.output}
    kept = []
    for node in scope.node:
        for inner in graph.subgraphs(node):
            _hoist_constants(inner)
        value = graph.attribute(node, "value") if node.op_type == "Constant" else None
        if value is None or node.output[0] in outputs:
            kept.append(node)
        else:
            scope.initializer.append(value.t)
            scope.initializer[-1].name = node.output[0]
    if len(kept) < len(scope.node):
        graph.set_nodes(scope, kept)


class Builder:
    def __init__(self, model: ModelProto, purpose: str) -> None:
        self.model = editable(model)
        if not graph.opset(self.model):
            self.model.opset_import.add(version=13)
        self.opset = graph.opset(self.model)
        self.nodes: list[NodeProto] = []  # of the graph that is being rewritten
        self.owner = ""  # the node that new ones stand for, whose name then ends theirs
        self._numbers = itertools.count()
        self._scalars: dict[float, str] = {}
        self._prefix = f"{purpose}~"
        serialized = self.model.SerializeToString()
        while self._prefix.encode() in serialized:
            self._prefix += "~"

    def fresh(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def constant(self, value: ArrayLike, dtype: str = "float32") -> str:
        name = self.fresh()
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def scalar(self, value: float) -> str:
        if value not in self._scalars:
            self._scalars[value] = self.constant(value)
        return self._scalars[value]

    def input(self) -> str:
        name = self.fresh()
        self.model.graph.input.append(Slot(name, "float32", ()).value_info())
        return name

    def op(self, op: str, *inputs: str, output: str = "", **attributes: Attribute) -> str:
        output = output or self.fresh()
        name = self.fresh() + f"~{self.owner}" * bool(self.owner)
        self.nodes.append(make_node(op, inputs, output, name, **attributes))
        return output

    def cast(self, value: str, dtype: str, output: str = "") -> str:
        return self.op("Cast", value, output=output, to=type_code(dtype))

    def clip(self, value: str, limit: float) -> str:
        if self.opset < 11:
            return self.op("Clip", value, min=-limit, max=limit)
        return self.op("Clip", value, self.scalar(-limit), self.scalar(limit))
