"""Converts a graph to float16, for providers that have no switch for it, and back to float32.

Inputs and outputs keep their types. Weights outside float16's range are clamped to it, as the
usual converters and TensorRT do.
"""

import re
from collections.abc import Container, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, defs

from epaudit.model import graph, operators
from epaudit.model.builder import Builder, editable
from epaudit.model.values import FP16_MAX, FP16_TINY, Array, type_name
from epaudit.model.weights import Store, pieces
from epaudit.records import Precision

# com.microsoft operators, whose schemas onnx does not have.
_CONTRIB = {
    *("Attention", "MultiHeadAttention", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "FusedMatMul"),
    *("SimplifiedLayerNormalization", "GroupQueryAttention", "RotaryEmbedding", "MatMulNBits"),
}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def halved(
    model: ModelProto, dtypes: Mapping[str, str], store: Store, keep: Container[str] = ()
) -> ModelProto:
    """`keep` names the nodes that stay in float32."""
    rewrite = _Halving(model, dtypes, store, keep)
    rewrite.scope(rewrite.build.model.graph, {}, {})
    graph.prune(rewrite.build.model.graph)
    return rewrite.build.model


def clamped(model: ModelProto, store: Store) -> ModelProto:
    """Still in float32, with the weights that float16 cannot hold as `halved` makes them."""
    copy = editable(model)
    nodes = list(graph.all_nodes(copy.graph))
    settings = {
        n for node in nodes for i, n in enumerate(node.input) if operators.is_setting(node, i)
    }
    for tensor in (each for scope in graph.all_graphs(copy.graph) for each in scope.initializer):
        is_data = tensor.data_type == TensorProto.FLOAT and tensor.name not in settings
        if is_data and any((_clamp(piece) != piece).any() for piece in pieces(tensor)):
            tensor.CopyFrom(store.converted(tensor, tensor.name, "float32", _clamp))
    return copy


def original_name(name: str) -> str:
    """Of a value that a converted node makes."""
    return re.sub(r"^fp16~+\d+~", "", name)


def is_added_cast(name: str) -> bool:
    """Whether a node was added by this conversion, or by ONNX Runtime to undo it on the CPU."""
    return name.startswith(("fp16~", "InsertedPrecisionFreeCast", "InsertedCast"))


def _clamp(values: Array) -> Array:
    sizes, held = np.abs(values), values.copy()
    beyond = ((sizes < FP16_TINY) & (sizes > 0)) | ((sizes > FP16_MAX) & (sizes < np.inf))
    held[beyond] = np.copysign(np.clip(sizes[beyond], FP16_TINY, FP16_MAX), values[beyond])
    return held


class _Halving:
    """Gives each float32 value a float16 twin where one is used, and casts between the two."""

    def __init__(
        self, model: ModelProto, dtypes: Mapping[str, str], store: Store, keep: Container[str]
    ) -> None:
        self.build = Builder(model, "fp16")
        main = self.build.model.graph
        self.varying = graph.input_dependents(main, through_shapes=False)
        self.dtypes, self.store, self.keep = dtypes, store, keep

    def scope(
        self, scope: GraphProto, twins: dict[str, str], weights: dict[str, TensorProto]
    ) -> None:
        outer, self.build.nodes = self.build.nodes, []
        twins = dict(twins)
        weights = weights | {tensor.name: tensor for tensor in scope.initializer}
        for node in scope.node:
            for inner in graph.subgraphs(node):
                self.scope(inner, twins, weights)
            inputs, outputs = self._convertible(node)
            for position in inputs:
                name = node.input[position]
                if name not in twins:
                    twins[name] = self._twin(name, weights.get(name))
                node.input[position] = twins[name]
            self.build.nodes.append(node)
            for position in outputs:
                name = node.output[position]
                twins[name] = node.output[position] = f"{self.build.fresh()}~{name}"
                self.build.cast(twins[name], "float32", output=name)
        graph.set_nodes(scope, self.build.nodes)
        self.build.nodes = outer

    def _twin(self, name: str, weight: TensorProto | None) -> str:
        if weight is not None:
            twin = self.store.converted(weight, self.build.fresh(), "float16", _clamp)
            self.build.model.graph.initializer.append(twin)
            return twin.name
        if name not in self.varying:  # computed from constants, so clamped like one
            name = self.build.clip(name, FP16_MAX)
        return self.build.cast(name, "float16")

    def _convertible(self, node: NodeProto) -> tuple[list[int], list[int]]:
        """The positions of the inputs and outputs that become float16."""
        inputs = [i for i, name in enumerate(node.input) if self.dtypes.get(name) == "float32"]
        outputs = [i for i, name in enumerate(node.output) if self.dtypes.get(name) == "float32"]
        inputs = [i for i in inputs if not operators.is_setting(node, i)]
        if (
            self.varying.isdisjoint(node.input)
            or any(name and name not in self.dtypes for name in node.input)
            or graph.label(node) in self.keep
            or any(graph.subgraphs(node))
            or any(word in node.op_type for word in ("Sequence", "Optional", "Quantize"))
        ):
            return [], []
        if not defs.has(node.op_type, self.build.opset, node.domain):
            return (inputs, outputs) if node.op_type in _CONTRIB else ([], [])
        schema = defs.get_schema(node.op_type, self.build.opset, node.domain)
        formal_in = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in inputs}
        formal_out = {i: schema.outputs[min(i, len(schema.outputs) - 1)] for i in outputs}
        inputs = [i for i in inputs if "tensor(float16)" in formal_in[i].types]
        changed = {formal_in[i].type_str for i in inputs}
        return inputs, [i for i in outputs if formal_out[i].type_str in changed]


def narrowest_float(model: ModelProto) -> Precision:
    """Among its weights, inputs and casts."""
    codes = {tensor.data_type for tensor in graph.all_tensors(model)}
    codes |= {value.type.tensor_type.elem_type for value in model.graph.input}
    codes |= {each.i for node in graph.all_nodes(model.graph) for each in _stated_types(node)}
    return "bf16" if _NARROW[1] in codes else "fp16" if _NARROW[0] in codes else "fp32"


def holds_narrow_floats(model: ModelProto) -> bool:
    return narrowest_float(model) != "fp32"


def _stated_types(node: NodeProto, types: Container[int] = _NARROW) -> list[AttributeProto]:
    return [a for a in node.attribute if a.name in _TYPE_ATTRIBUTES and a.i in types]


def widened(model: ModelProto, store: Store, types: Container[int] = _NARROW) -> ModelProto:
    """The same model computing in float32 where it had float16 or bfloat16, or other `types`."""
    build = Builder(model, "fp32")
    main = build.model.graph
    # A weight that a caller may override keeps its type, and is cast like any other input.
    given = {value.name for value in main.input}
    for tensor in graph.all_tensors(build.model):
        if tensor.data_type in types and tensor.name not in given:
            tensor.CopyFrom(store.converted(tensor, tensor.name, "float32", lambda piece: piece))
    inner_graphs = list(graph.all_graphs(main))[1:]
    for value in (value for inner in inner_graphs for value in (*inner.input, *inner.output)):
        if value.type.tensor_type.elem_type in types:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.all_nodes(main):
        for stated in _stated_types(node, types):
            stated.i = TensorProto.FLOAT
    narrow = {
        value.name: type_name(value.type.tensor_type.elem_type)
        for value in (*main.input, *main.output)
        if value.type.tensor_type.elem_type in types
    }
    weights = {tensor.name: tensor for tensor in main.initializer if tensor.name not in given}
    wide = {name: build.fresh() for name in narrow}
    for scope in (main, *inner_graphs):
        scope.ClearField("value_info")
    graph.rename(main, wide, declarations=False)
    for name in narrow:
        if name in given:
            build.cast(name, "float32", output=wide[name])
        elif name in weights:
            weights[name].name = wide[name]
    build.nodes += main.node
    for name in narrow:
        if name not in given:
            build.cast(wide[name], narrow[name], output=name)
    graph.set_nodes(main, build.nodes)
    return build.model


def overflowing(model: ModelProto, names: Container[str]) -> ModelProto:
    """A copy in which these float32 values become infinite where float16 would."""
    build = Builder(model, "overflow")
    for scope in reversed(list(graph.all_graphs(build.model.graph))):
        build.nodes = []
        for node in scope.node:
            build.nodes.append(node)
            for position, name in enumerate(node.output):
                if name in names:  # from 65536 on, the product is beyond float32
                    node.output[position] = own = build.fresh()
                    large = build.op("Mul", own, build.scalar(2.0**112))
                    build.op("Mul", large, build.scalar(2.0**-112), output=name)
        graph.set_nodes(scope, build.nodes)
    return build.model
