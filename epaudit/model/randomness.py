"""Replaces random operators by reads from fixed, seeded values, so that two runs can agree."""

import math

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from epaudit.base import EpauditError
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.values import Array, type_name
from epaudit.model.weights import to_array

_GENERATORS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_POOL = 16381  # a prime, so that rows of any usual width get different values


def random_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for node in graph.all_nodes(model.graph) if _is_random(node, model)]


def training_nodes(model: ModelProto) -> list[NodeProto]:
    """Those that were exported in training mode."""

    def trains(node: NodeProto) -> bool:
        mode = graph.attribute(node, "training_mode")
        return bool(mode and mode.i) or (node.op_type == "Dropout" and _is_random(node, model))

    return list(filter(trains, graph.all_nodes(model.graph)))


def _is_random(node: NodeProto, model: ModelProto) -> bool:
    if node.op_type != "Dropout":
        return node.op_type in (*_GENERATORS, "Bernoulli", "Multinomial")
    if len(node.input) < 3 or not node.input[2]:
        return False
    for scope in graph.all_graphs(model.graph):
        fixed: list[TensorProto] = [t for t in scope.initializer if t.name == node.input[2]]
        constants = (n for n in scope.node if n.op_type == "Constant")
        fixed += [n.attribute[0].t for n in constants if n.output[0] == node.input[2]]
        if fixed:
            return bool(to_array(fixed[0]).any())
    return True


def derandomized(model: ModelProto, seed: int) -> ModelProto:
    build = Builder(model, "fixed")
    if build.opset < 11:
        raise EpauditError(
            f"the model has random operators and opset {build.opset}, and epaudit can only fix "
            "their values from opset 11; convert it with onnx.version_converter"
        )
    _Fixing(build, np.random.default_rng(seed)).scope(build.model.graph)
    return build.model


class _Fixing:
    def __init__(self, build: Builder, generator: np.random.Generator) -> None:
        self.build, self.generator = build, generator
        self.types = graph.element_types(build.model)

    def scope(self, scope: GraphProto) -> None:
        outer, self.build.nodes = self.build.nodes, []
        for node in scope.node:
            for inner in graph.subgraphs(node):
                self.scope(inner)
            self.build.owner = graph.label(node)
            if not _is_random(node, self.build.model):
                self.build.nodes.append(node)
            elif node.op_type == "Dropout":
                self._dropout(node)
            elif node.op_type == "Multinomial":
                self._multinomial(node)
            else:
                self._generator(node)
        graph.set_nodes(scope, self.build.nodes)
        self.build.nodes = outer

    def _filled(self, shape: str, pool: Array) -> str:
        build = self.build
        zero, one, period = (build.constant(n, "int64") for n in (0, 1, _POOL))
        positions = build.op("Range", zero, build.op("ReduceProd", shape, keepdims=0), one)
        values = build.op("Gather", build.constant(pool), build.op("Mod", positions, period))
        return build.op("Reshape", values, shape)

    def _uniform_like(self, value: str) -> str:
        return self._filled(self.build.op("Shape", value), self.generator.random(_POOL))

    def _cast_like(self, value: str, model: str) -> str:
        if code := self.types.get(model):  # TensorRT 8 has no CastLike
            return self.build.cast(value, type_name(code))
        if self.build.opset >= 15:
            return self.build.op("CastLike", value, model)
        return self.build.cast(value, "float32")

    def _generator(self, node: NodeProto) -> None:
        build = self.build
        settings = {a.name: a.f for a in node.attribute}
        if node.op_type == "Bernoulli":
            chance = build.cast(node.input[0], "float32")
            values = build.op("Less", self._uniform_like(chance), chance)
        else:
            if "Normal" in node.op_type:
                pool = self.generator.normal(
                    settings.get("mean", 0), settings.get("scale", 1), _POOL
                )
            else:
                pool = self.generator.uniform(
                    settings.get("low", 0), settings.get("high", 1), _POOL
                )
            if sizes := graph.attribute(node, "shape"):
                fixed = np.resize(pool, math.prod(sizes.ints)).reshape(tuple(sizes.ints))
                values = build.constant(fixed)
            else:
                values = self._filled(build.op("Shape", node.input[0]), pool)
        if dtype := graph.attribute(node, "dtype"):
            values = build.cast(values, type_name(dtype.i))
        elif node.input:
            values = self._cast_like(values, node.input[0])
        build.op("Identity", values, output=node.output[0])

    def _dropout(self, node: NodeProto) -> None:
        build, (data, ratio, training) = self.build, node.input
        ratio = build.cast(ratio, "float32") if ratio else build.scalar(0.5)
        ratio = build.op("Mul", ratio, build.cast(training, "float32"))
        mask = node.output[1] if len(node.output) > 1 else ""
        kept = build.op("Not", build.op("Less", self._uniform_like(data), ratio), output=mask)
        scale = build.op("Sub", build.scalar(1.0), ratio)
        factor = self._cast_like(build.op("Div", build.cast(kept, "float32"), scale), data)
        build.op("Mul", data, factor, output=node.output[0])

    def _multinomial(self, node: NodeProto) -> None:
        """The largest of the log-probabilities plus Gumbel noise is a sample from them."""
        build = self.build
        settings = {a.name: a.i for a in node.attribute}
        logits = build.op("Reshape", node.input[0], build.constant([0, 1, -1], "int64"))
        repeats = build.constant([1, settings.get("sample_size", 1), 1], "int64")
        tiled = build.op("Tile", build.cast(logits, "float32"), repeats)
        noise = self._filled(build.op("Shape", tiled), self.generator.gumbel(size=_POOL))
        chosen = build.op("ArgMax", build.op("Add", tiled, noise), axis=2, keepdims=0)
        dtype = type_name(settings.get("dtype", TensorProto.INT32))
        build.cast(chosen, dtype, output=node.output[0])


def rerandomized(model: ModelProto, source: ModelProto) -> ModelProto:
    """An edit of `derandomized(source)`, with the random operators of `source` again."""
    random = {node.output[0]: node for node in random_nodes(source)}
    if not random:
        return model
    copy, later = graph.copy_of(model), {n for node in random.values() for n in node.output[1:]}
    for scope in reversed(list(graph.all_graphs(copy.graph))):
        kept = (node for node in scope.node if later.isdisjoint(node.output))
        graph.set_nodes(scope, [random.get(node.output[0], node) for node in kept])
    graph.prune(copy.graph)
    return copy
