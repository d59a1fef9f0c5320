"""Rewrites a graph so that it rounds its floats as a provider of lower precision would.

    x ---+------------------------------------(+)--> x + gain * (round(x) - x)
         '-- clip -- Veltkamp's split -- (*gain)

Real rounding keeps exact values such as 2.0 exact and equal values equal, which added noise would
not. The number of bits and the gains are inputs, so one session serves every precision and draw.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epaudit.model import graph, operators
from epaudit.model.builder import Builder
from epaudit.model.proto import GraphProto, ModelProto, NodeProto
from epaudit.model.values import Values

# The split overflows above this. Larger values, such as masks of -3.4e38, pass through unchanged.
_LARGEST_SPLIT = 1e30
# The absolute error of approximated functions: ONNX Runtime's Sigmoid is off by about 1e-7.
APPROXIMATION = 2.0**-23
# Values that the model itself holds in a narrow type keep one bit fewer than the type has. The
# reference may or may not have rounded them already, and they must move in either case.
_NARROW_BITS = {"float16": 10, "bfloat16": 7}
_FLOATS = {"float32", "float64", *_NARROW_BITS}
_GAINS = 16


def _splitter(bits: int) -> float:
    return 2.0 ** (24 - bits) + 1


class Bits(NamedTuple):
    """Significand bits that are kept. 24 leaves a float32 as it is."""

    contraction: int  # on the inputs of sums of products, weights included
    other: int  # on other values that depend on the inputs
    constant: int  # on other constants that meet such values
    total: int = 24  # on the results of sums of products, where the sums themselves are narrow


@dataclass(frozen=True)
class Rounded:
    model: ModelProto
    splitters: tuple[str, ...]  # the inputs that stand for the fields of Bits
    gains: tuple[str, ...]

    def controls(self, bits: Bits, draw: int, gain: float) -> Values:
        """The extra inputs. Draw 0 rounds to nearest; draws 2n and 2n + 1 mirror each other."""
        chooser = random.Random(draw // 2)
        signs = [chooser.choice((-1, 1)) if draw > 1 else 1 for _ in self.gains]
        settings = {
            **dict(zip(self.splitters, map(_splitter, bits), strict=True)),
            **{n: gain * sign * (-1) ** draw for n, sign in zip(self.gains, signs, strict=True)},
        }
        return {name: np.array(value, np.float32) for name, value in settings.items()}


def rounded(model: ModelProto, dtypes: Mapping[str, str], totals: bool) -> Rounded:
    """`totals` adds the nodes that `Bits.total` needs."""
    rewrite = _Rewrite(model, dtypes, totals)
    rewrite.scope(rewrite.build.model.graph)
    return Rounded(rewrite.build.model, rewrite.splitters, rewrite.gains)


class _Rewrite:
    def __init__(self, model: ModelProto, dtypes: Mapping[str, str], totals: bool) -> None:
        self.build = Builder(model, "rounded")
        main = self.build.model.graph
        self.varying = graph.dependents(main, graph.fed_names(main), through_shapes=False)
        self.dtypes = dtypes
        self.totals = totals
        self.splitters = tuple(self.build.input() for _ in Bits._fields)
        self.contraction, self.other, self.constant, self.total = self.splitters
        self.gains = tuple(self.build.input() for _ in range(_GAINS))
        self.turn = 0

    def scope(self, scope: GraphProto) -> None:
        outer, self.build.nodes = self.build.nodes, []
        done: dict[tuple[str, bool], str] = {}
        for node in scope.node:
            for inner in graph.subgraphs(node):
                self.scope(inner)
            contraction = node.op_type in operators.CONTRACTIONS
            meets_values = not self.varying.isdisjoint(node.input)
            for position, name in enumerate(node.input):
                if self._rounds(node, position) and (contraction or meets_values):
                    if (name, contraction) not in done:
                        done[name, contraction] = self._round(name, contraction)
                    node.input[position] = done[name, contraction]
            self.build.nodes.append(node)
            if contraction and self.totals and self.dtypes.get(node.output[0]) == "float32":
                result, node.output[0] = node.output[0], self.build.fresh()
                self.build.op(
                    "Add", node.output[0], self._error(node.output[0], self.total), output=result
                )
            elif node.op_type in operators.APPROXIMATED:
                self._nudge(node)
        graph.set_nodes(scope, self.build.nodes)
        self.build.nodes = outer

    def _rounds(self, node: NodeProto, position: int) -> bool:
        return (
            self.dtypes.get(node.input[position]) in _FLOATS
            and node.op_type not in operators.EXACT
            and not operators.is_setting(node, position)
        )

    def _gain(self) -> str:
        self.turn += 1
        return self.gains[self.turn % _GAINS]

    def _round(self, name: str, contraction: bool) -> str:
        build, dtype = self.build, self.dtypes[name]
        varies = name in self.varying
        splitter = self.contraction if contraction else self.other if varies else self.constant
        if dtype in _NARROW_BITS and (contraction or varies):
            splitter = build.op("Max", splitter, build.scalar(_splitter(_NARROW_BITS[dtype])))
        single = name if dtype == "float32" else build.cast(name, "float32")
        error = self._error(single, splitter)
        if dtype == "float64":
            return build.op("Add", name, build.cast(error, dtype))
        moved = build.op("Add", single, error)
        return moved if dtype == "float32" else build.cast(moved, dtype)

    def _error(self, name: str, splitter: str) -> str:
        build = self.build
        x = build.clip(name, _LARGEST_SPLIT)
        scaled = build.op("Mul", x, splitter)
        nearest = build.op("Sub", scaled, build.op("Sub", scaled, x))
        return build.op("Mul", build.op("Sub", nearest, x), self._gain())

    def _nudge(self, node: NodeProto) -> None:
        build, result = self.build, node.output[0]
        if self.dtypes.get(result) != "float32" or result not in self.varying:
            return
        node.output[0] = exact = build.fresh()
        step = build.op("Mul", self._gain(), build.scalar(APPROXIMATION))
        if (middle := operators.APPROXIMATED[node.op_type]) is not None:
            # Inwards by one step at either end of the range, and sideways by half of one.
            inwards = build.op("Mul", build.op("Abs", step), build.scalar(2.0 if middle else 1.0))
            pull = build.op("Mul", build.op("Sub", build.scalar(middle), exact), inwards)
            step = build.op("Add", pull, build.op("Mul", step, build.scalar(0.5)))
        build.op("Add", exact, step, output=result)
