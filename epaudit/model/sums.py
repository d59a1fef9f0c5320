"""Measures, inside the graph that rounds, what a long sum loses in float32.

Rounding a million terms moves their total by next to nothing, while adding them up can lose a
thousandth of it. How much depends on the values, so the sum is made again in float64.
"""

import math
from collections.abc import Mapping

from onnx import NodeProto

from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.operators import ALONG_AXES, OVER_MAPS, OVER_ROWS, SUMMING
from epaudit.model.signature import Dims, Slot
from epaudit.model.weights import to_array

# Terms. Fewer lose no more than the rounding of their inputs stands in for, even where all are
# equal, as in a flat map, so that each step rounds the same way. The values of a row are not.
_LONG, _LONG_AXIS, _LONG_ROW = 1 << 8, 1 << 10, 1 << 13
# The CPU provider keeps several partial totals. OpenVINO may keep one, and loses up to eight times
# as much, as may any provider that works on many channels at once.
_OTHER_ORDERS = 4.0
_LOST_BY_TERM = 2.0**-27  # at most, as a share of the result. More is a fault of the reference
_FINITE, _SQUARABLE = 1e30, 1e6


class Sums:
    """Those of the model in `build`, whose values have these `slots`."""

    def __init__(self, build: Builder, slots: Mapping[str, Slot]) -> None:
        self.build, self.slots = build, slots
        self.fed = set(graph.fed_names(build.model.graph))
        scopes = graph.all_graphs(build.model.graph)
        self.constants = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}

    def may_be_long(self, node: NodeProto) -> bool:
        """Ask before its inputs are replaced."""
        if node.op_type not in SUMMING or node.domain not in ("", "ai.onnx"):
            return False
        if node.op_type == "GroupNormalization" and self.build.opset < 21:  # a withdrawn form
            return False
        if (slot := self.slots.get(node.input[0])) is None or slot.dtype != "float32":
            return False
        # Every transformer sums rows whose length it does not state, and those are short.
        is_row = node.op_type in OVER_ROWS or (not slot.dims and self._axes(node) == [-1])
        unstated = 1 if is_row else math.inf
        summed = self._summed(node, slot.dims) if slot.dims else (None,)
        terms = math.prod(size if isinstance(size, int) else unstated for size in summed)
        return terms > (_LONG_ROW if is_row else _LONG if summed[1:] else _LONG_AXIS)

    def products(self, node: NodeProto) -> float:
        """The terms in each of its sums of products. Infinite where an input's length decides."""
        if node.op_type not in ("MatMul", "Gemm", "Conv"):
            return 0
        first, second = (self._dims(name) for name in node.input[:2])
        is_turned = (turned := graph.attribute(node, "transB")) and turned.i
        sizes = [second[-1 if is_turned or not second[1:] else -2]] if second else []
        if node.op_type == "Conv":
            sizes = [math.prod(n if isinstance(n, int) else 1 for n in second[1:])]
        sizes += first[-1:] if node.op_type == "MatMul" else ()
        is_fed = node.op_type == "MatMul" and not self.fed.isdisjoint(node.input)
        return next((size for size in sizes if isinstance(size, int)), math.inf if is_fed else 0)

    def partial(self, node: NodeProto) -> str:
        """How large its sums of products grow on the way: more than a total that cancels."""
        build, total = self.build, str(node.output[0])
        if node.op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            return total
        twin, factors = NodeProto(), [build.clip(name, _SQUARABLE) for name in node.input[:2]]
        twin.CopyFrom(node)
        twin.name, twin.output[:] = build.fresh(), [squares := build.fresh()]
        twin.input[:] = [build.op("Mul", name, name) for name in factors]
        if node.op_type == "Gemm" and build.opset < 11:  # it must have a bias
            twin.input.append(build.scalar(0.0))
        build.nodes.append(twin)
        return build.op("Max", build.op("Abs", total), build.op("Sqrt", build.op("Abs", squares)))

    def last_size(self, name: str) -> str:
        """As a float32 scalar."""
        build = self.build
        size = build.op("Gather", build.op("Shape", name), build.constant(-1, "int64"))
        return build.cast(size, "float32")

    def _dims(self, name: str) -> Dims:
        if name in self.constants:
            return tuple(self.constants[name].dims)
        return self.slots[name].dims or () if name in self.slots else ()

    def lost(self, node: NodeProto) -> str:
        """How far another order of adding may move its result."""
        build = self.build
        again = self._of_maps(node) if node.op_type in OVER_MAPS else self._in_float64(node)
        own, exact = build.clip(node.output[0], _FINITE), build.clip(again, _FINITE)
        terms = build.cast(build.op("Size", node.input[0]), "float32")
        share = build.op("Mul", terms, build.scalar(_LOST_BY_TERM))
        most = build.op("Mul", build.op("Add", build.op("Abs", own), build.scalar(1.0)), share)
        lost = build.op("Mul", build.op("Sub", exact, own), build.scalar(_OTHER_ORDERS))
        return build.op("Max", build.op("Min", lost, most), build.op("Neg", most))

    def _summed(self, node: NodeProto, dims: Dims) -> Dims:
        if node.op_type in OVER_MAPS:
            return dims[1:] if node.op_type == "GroupNormalization" else dims[2:]
        if node.op_type in OVER_ROWS:
            is_old = self.build.opset < 13 and "Softmax" in node.op_type
            axis = given.i if (given := graph.attribute(node, "axis")) else 1 if is_old else -1
            return dims[axis:] if is_old or "Layer" in node.op_type else dims[axis:][:1]
        return tuple(dims[axis % len(dims)] for axis in self._axes(node)) or dims

    def _axes(self, node: NodeProto) -> list[int]:
        if node.op_type in ALONG_AXES and node.input[1:] and node.input[1] in self.constants:
            return list(map(int, to_array(self.constants[node.input[1]]).flat))
        return list(given.ints) if (given := graph.attribute(node, "axes")) else []

    def _in_float64(self, node: NodeProto) -> str:
        build, twin = self.build, NodeProto()
        twin.CopyFrom(node)
        twin.name, twin.output[:] = build.fresh(), [result := build.fresh()]
        floats = node.input[: None if node.op_type == "LayerNormalization" else 1]
        twin.input[: len(floats)] = [name and build.cast(name, "float64") for name in floats]
        if node.op_type in ("ReduceL1", "ReduceL2"):  # older releases lack these in float64
            twin.op_type = "ReduceSumSquare"
        if node.op_type == "ReduceL1":
            twin.input[0] = build.op("Sqrt", build.op("Abs", twin.input[0]))
        build.nodes.append(twin)
        if node.op_type == "ReduceL2":
            result = build.op("Sqrt", result)
        return build.cast(result, "float32")

    def _of_maps(self, node: NodeProto) -> str:
        """No release has these in float64."""
        build = self.build

        def mean_of(rows: str) -> str:
            if build.opset < 18:
                return build.op("ReduceMean", rows, axes=[1])
            return build.op("ReduceMean", rows, build.constant([1], "int64"))

        rows, shape = self._rows(node), build.op("Shape", node.output[0])
        mean = mean_of(wide := build.cast(rows, "float64"))
        centre = build.cast(mean, "float32")
        if node.op_type == "GlobalAveragePool":
            return build.op("Reshape", centre, shape)
        power = mean_of(build.op("Mul", wide, wide))
        variance = build.cast(build.op("Sub", power, build.op("Mul", mean, mean)), "float32")
        epsilon = build.scalar(given.f if (given := graph.attribute(node, "epsilon")) else 1e-5)
        deviation = build.op("Sqrt", build.op("Add", build.op("Abs", variance), epsilon))
        maps = build.op("Reshape", build.op("Div", build.op("Sub", rows, centre), deviation), shape)
        zeros = build.op("Sub", node.input[1], node.input[1])
        ones = build.op("Add", zeros, build.scalar(1.0))
        # With these statistics it only scales and shifts each channel, whatever the rank.
        return build.op("BatchNormalization", maps, *node.input[1:], zeros, ones, epsilon=0.0)

    def _rows(self, node: NodeProto) -> str:
        """Its input, with one row for each sum."""
        build, groups = self.build, graph.attribute(node, "num_groups")
        if not groups:
            return build.op("Flatten", node.input[0], axis=2)
        items = build.op("Flatten", node.input[0], axis=1)
        more = build.op("Mul", build.op("Shape", items), build.constant([groups.i, 1], "int64"))
        return build.op(
            "Reshape", items, build.op("Div", more, build.constant([1, groups.i], "int64"))
        )
