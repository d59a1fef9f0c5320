"""Makes a copy of a graph that keeps its structure, but none of its names, metadata or weights."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from epaudit.base import EpauditError
from epaudit.model import graph, operators
from epaudit.model.builder import editable
from epaudit.model.signature import Slot, slot_of
from epaudit.model.values import Array, is_float, name_of
from epaudit.model.weights import to_array

SMALL = 8  # integer constants of up to this many values are shapes, axes and pads
_PLAIN_DOMAINS = ("", "ai.onnx", "com.microsoft")


def without_notes(model: ModelProto) -> ModelProto:
    """Exporters write stack traces there, with the paths of their author's files."""
    copy = graph.copy_of(model)
    parts: list[Any] = [copy, *graph.all_tensors(copy)]
    for scope in graph.all_graphs(copy.graph):
        parts += [scope, *scope.node, *scope.input, *scope.output, *scope.value_info]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return copy


def random_like(array: Array, random: np.random.Generator) -> Array:
    """Of the same type, and as large to the nearest power of two, so that kernels behave alike."""
    dtype = name_of(array)
    if dtype == "string":
        return random.choice(np.array(list("abcdefgh"), object), array.shape)
    if dtype == "bool" or not array.size:
        return np.asarray(random.random(array.shape) < 0.5).astype(array.dtype)
    if not is_float(dtype):
        # Within the power of two below the largest value, so that indices stay in range.
        largest, smallest = int(array.max()), int(array.min())
        high = min(1 << max(largest.bit_length() - 1, 0), max(largest, 0), 2**62)
        low = -(1 << (-smallest).bit_length() - 1) if smallest < 0 else min(smallest, 1)
        return np.asarray(random.integers(low, high, array.shape, endpoint=True)).astype(
            array.dtype
        )
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    mean, spread = (_coarse(float(figure)) for figure in (values.mean(), values.std()))
    if abs(mean) < spread:
        mean = 0.0
    fresh = random.normal(mean, spread or abs(mean) / 4, array.shape)
    return np.asarray(np.abs(fresh) if values.min() >= 0 else fresh).astype(array.dtype)


def _coarse(figure: float) -> float:
    return math.copysign(2.0 ** round(math.log2(abs(figure))), figure) if figure else 0.0


class Anonymizer:
    def __init__(self, random: np.random.Generator, keep_scalars: bool) -> None:
        """Fusions look for an exponent of 2 or an epsilon, so a fault may need the scalars."""
        self.random, self.keep_scalars = random, keep_scalars
        self.names: dict[str, str] = defaultdict(lambda: f"v{len(self.names)}", {"": ""})
        self.kept = 0  # constants that are still the user's
        self._dims: dict[str, str] = defaultdict(lambda: f"d{len(self._dims)}")
        self._nodes = 0

    def model(self, model: ModelProto) -> ModelProto:
        """Built up from nothing, so that no field is passed on by oversight."""
        source = editable(model)
        self._settings = {
            name
            for node in graph.all_nodes(source.graph)
            for position, name in enumerate(node.input)
            if node.op_type in ("Resize", "Upsample") and operators.is_setting(node, position)
        }
        copy = ModelProto(ir_version=source.ir_version, graph=self._graph(source.graph))
        copy.opset_import.extend(o for o in source.opset_import if o.domain in _PLAIN_DOMAINS)
        return copy

    def _graph(self, source: GraphProto) -> GraphProto:
        if source.sparse_initializer:
            raise EpauditError("it has sparse weights")
        copy = GraphProto(name="graph")
        for values, copies in ((source.input, copy.input), (source.output, copy.output)):
            for value in values:
                slot = slot_of(value.name, value.type)
                dims = slot.dims and tuple(
                    self._dims[d] if isinstance(d, str) else d for d in slot.dims
                )
                if slot.dtype == "undefined":
                    copies.add(name=self.names[value.name])
                else:
                    copies.append(
                        Slot(self.names[value.name], slot.dtype, dims, slot.kind).value_info()
                    )
        copy.initializer.extend(self._tensor(t, t.name) for t in source.initializer)
        copy.node.extend(map(self._node, source.node))
        return copy

    def _node(self, source: NodeProto) -> NodeProto:
        if source.domain not in _PLAIN_DOMAINS:
            raise EpauditError(
                "it has operators that keep their data in attributes, or are your own"
            )
        self._nodes += 1
        copy = NodeProto(op_type=source.op_type, domain=source.domain, name=f"n{self._nodes}")
        copy.input.extend(self.names[name] for name in source.input)
        copy.output.extend(self.names[name] for name in source.output)
        for attribute in source.attribute:
            is_text = attribute.s or attribute.strings
            is_data = source.op_type in (
                "Constant",
                "TfIdfVectorizer",
                "StringNormalizer",
                "RegexFullMatch",
            )
            if attribute.type == AttributeProto.GRAPH:
                copy.attribute.add(
                    name=attribute.name, type=attribute.type, g=self._graph(attribute.g)
                )
            elif attribute.type == AttributeProto.TENSOR:
                copy.attribute.add(
                    name=attribute.name, type=attribute.type, t=self._tensor(attribute.t, "")
                )
            elif attribute.type > AttributeProto.STRINGS or (
                is_data and (is_text or attribute.floats or attribute.ints[SMALL:])
            ):
                raise EpauditError(f"a {source.op_type} node keeps its data in an attribute")
            else:
                copy.attribute.append(attribute)
                copy.attribute[-1].ClearField("doc_string")
        return copy

    def _tensor(self, tensor: TensorProto, name: str) -> TensorProto:
        array = to_array(tensor)
        is_structure = array.dtype.kind in "ib" and array.itemsize != 1 and array.size <= SMALL
        is_scalar = self.keep_scalars and array.size == 1 and name_of(array) != "string"
        if is_structure or is_scalar or name in self._settings:
            self.kept += 1
        else:
            array = random_like(array, self.random)
        return numpy_helper.from_array(array, self.names[name])
