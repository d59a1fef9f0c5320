"""Finds where a graph quantises, and rewrites it so that those roundings fall another way."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.values import type_name
from epaudit.model.weights import Store

_QUANTISED = re.compile(r"Quantiz|Dequantiz|^Q[A-Z]|Integer|NBits|Bnb4|Q4")
_STATIC = re.compile(r"^(QuantizeLinear|QLinear|QGemm)")
_DYNAMIC = re.compile(r"^DynamicQuantize|^MatMulNBits")
_CODES = re.compile(r"u?int([248]|16)$|float[48]")
_ZERO_POINTS = {"QuantizeLinear": 2, "DequantizeLinear": 2, "MatMulNBits": 3}
_ZERO_POINTS["GatherBlockQuantized"] = 3
_REAL = "~real"
_FEW_CODES = 1024


def quantises(nodes: Iterable[NodeProto]) -> bool:
    return any(_QUANTISED.search(node.op_type) for node in nodes)


def saturates(nodes: Iterable[NodeProto]) -> bool:
    """Whether any of them has a range that was fixed beforehand."""
    return any(_STATIC.match(node.op_type) for node in nodes)


def is_quantised_from(copy: ModelProto, original: ModelProto) -> bool:
    """Whether the copy has roundings to a grid that the original lacks."""

    def roundings(model: ModelProto) -> Counter[object]:
        nodes = [n for n in graph.all_nodes(model.graph) if "QuantizeLinear" in n.op_type]
        tensors = _codes(model) if quantises(graph.all_nodes(model.graph)) else {}
        codes = ((t.data_type, math.prod(t.dims)) for t in tensors.values() if t.dims)
        return Counter([*codes, *(node.op_type for node in nodes)])

    return bool(roundings(copy) - roundings(original))


def _codes(model: ModelProto) -> dict[str, TensorProto]:
    """The quantised weights, without their zero points."""
    nodes = list(graph.all_nodes(model.graph))
    decoded = {node.input[0] for node in nodes if node.op_type == "DequantizeLinear"}
    points = {n for node in nodes for n in node.input[_ZERO_POINTS.get(node.op_type, 99) :]}
    return {
        tensor.name: tensor
        for tensor in graph.all_tensors(model)
        if tensor.name not in points
        if tensor.name in decoded or (_CODES.match(type_name(tensor.data_type)) and tensor.dims[1:])
    }


def exposed(model: ModelProto, dtypes: Mapping[str, str]) -> ModelProto:
    """Integers that pass between two quantised operators go through a float, with no loss."""
    build, done = Builder(model, "exposed"), dict[str, str]()
    main = build.model.graph
    varying = graph.input_dependents(main, through_shapes=False)
    makers = {name: node for node in main.node for name in node.output}
    for node in main.node:
        for position, name in enumerate(node.input):
            is_code = name in varying and dtypes.get(name) in ("int8", "uint8")
            if is_code and (grid := _grid(node, position, maker := makers.get(name))):
                if name not in done:
                    build.owner = graph.label(maker) if maker else ""
                    real = build.op("DequantizeLinear", name, *grid, output=name + _REAL)
                    build.owner = graph.label(node)
                    done[name] = build.op("QuantizeLinear", real, *grid)
                node.input[position] = done[name]
        build.nodes.append(node)
    graph.set_nodes(main, build.nodes)
    return build.model if done else model


def _grid(node: NodeProto, position: int, maker: NodeProto | None) -> list[str]:
    """The scale and zero point of a node's input, where they were fixed beforehand."""
    if saturates([node]) and node.op_type != "QuantizeLinear" and node.input[position + 2 :]:
        return list(node.input[position + 1 : position + 3])
    is_plain = maker and maker.op_type == "QuantizeLinear" and not graph.attribute(maker, "axis")
    return list(maker.input[1:]) if maker and is_plain and "Integer" in node.op_type else []


def unexposed(model: ModelProto) -> ModelProto:
    """Without the detours of `exposed` that still lead from integers to the same ones."""
    copy = graph.copy_of(model)
    nodes = copy.graph.node
    sources = {n.output[0]: n.input[0] for n in nodes if n.op_type == "DequantizeLinear"}
    direct = {
        node.output[0]: sources[node.input[0]]
        for node in nodes
        if node.op_type == "QuantizeLinear" and node.input[0] in sources
        if node.input[0].endswith(_REAL)
    }
    for node in nodes:
        node.input[:] = [direct.get(name, name) for name in node.input]
    graph.prune(copy.graph)
    return copy


def unquantised_name(name: str) -> str:
    """What a float of `exposed` was likely called in the original."""
    return re.sub(f"(_quantized)?{_REAL}$", "", name)


def jittered(model: ModelProto, dtypes: Mapping[str, str], store: Store) -> ModelProto:
    """Each quantised value is off by as much again as rounding it to its grid has made it."""
    build, random = Builder(model, "jitter"), np.random.default_rng(0)
    packed = {
        node.input[node.op_type.startswith("MatMul")]: bits.i if bits else 4
        for node in graph.all_nodes(build.model.graph)
        if re.search("NBits|Bnb4|BlockQuantized", node.op_type)
        for bits in [graph.attribute(node, "bits")]
    }
    for name, tensor in _codes(build.model).items():
        kind = re.match(r"\D+(\d+)", type_name(tensor.data_type))
        bits = min(packed.get(name, 99), int(kind[1]) if kind else 8)
        tensor.CopyFrom(store.patched(tensor, partial(_flipped, bits, random)))
    _dither(
        build,
        build.model.graph,
        graph.input_dependents(build.model.graph, through_shapes=False),
        dtypes,
    )
    return build.model


def _flipped(bits: int, random: np.random.Generator, data: bytes) -> bytes:
    """Rounding errs by a twelfth of a step squared, as does one step in every twelfth value."""
    count = len(data) * 8 // bits
    flips = np.zeros((count, bits), np.uint8)
    flips[:, 0] = random.integers(12, size=count, dtype=np.uint8) == 0 if count > _FEW_CODES else 1
    return bytes((np.frombuffer(data, np.uint8) ^ np.packbits(flips, bitorder="little")).data)


def _dither(
    build: Builder, scope: GraphProto, varying: set[str], dtypes: Mapping[str, str]
) -> None:
    def largest(name: str, op: str = "ReduceMax") -> str:
        return build.op(op, build.cast(name, "float32"), keepdims=0)

    def moved(name: str, step: str, like: str, output: str = "") -> str:
        wide = build.cast(name, "float32")
        noise = build.op("RandomUniformLike", wide, low=-0.5, high=0.5, seed=1.0)
        dtype = dtypes.get(like.partition("~apart~")[0], "float32")
        return build.cast(build.op("Add", wide, build.op("Mul", noise, step)), dtype, output)

    outer, build.nodes = build.nodes, []
    computed = varying | graph.values_of(n for n in scope.node if n.op_type == "QuantizeLinear")
    for node in scope.node:
        for inner in graph.subgraphs(node):
            _dither(build, inner, varying, dtypes)
        level = graph.attribute(node, "accuracy_level")
        if _DYNAMIC.match(node.op_type) and (
            node.op_type != "MatMulNBits" or (level and level.i == 4)
        ):
            name = node.input[0]
            span = build.op("Sub", largest(name), largest(name, "ReduceMin"))
            node.input[0] = moved(name, build.op("Div", span, build.scalar(255.0)), name)
        build.nodes.append(node)
        if node.op_type == "DequantizeLinear" and node.input[0] in computed:
            result, node.output[0] = node.output[0], build.fresh()
            moved(node.output[0], largest(node.input[1]), result, result)
    graph.set_nodes(scope, build.nodes)
    build.nodes = outer
