"""Rewrites a graph so that it rounds its floats as a provider of lower precision would.

    x ---+------------------------------------(+)--> x + gain * (round(x) - x)
         '-- clip -- Veltkamp's split -- (*gain)

Real rounding keeps exact values such as 2.0 exact and equal values equal, which added noise would
not. The number of bits and the gains are inputs, so one session serves every precision and draw.
"""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto

from epaudit.model import graph, operators, trees
from epaudit.model.builder import Builder
from epaudit.model.signature import Slot
from epaudit.model.sums import Sums
from epaudit.model.values import FP16_TINY, Values

# The split overflows above this. Larger values, such as masks of -3.4e38, pass through unchanged.
_LARGEST_SPLIT = 1e30
# The absolute error of approximated functions: ONNX Runtime's Sigmoid is off by about 1e-7.
APPROXIMATION = 2.0**-23
# Values that the model itself holds in a narrow type keep one bit fewer than the type has. The
# reference may or may not have rounded them already, and they must move in either case.
_NARROW_BITS = {"float16": 10, "bfloat16": 7}
# What MatMulNBits may make of its input, by its accuracy_level: fp16, bf16, or int8 in blocks.
_ALLOWED_BITS = {2: 11, 3: 8, 4: 6}
_FLOATS = {"float32", "float64", *_NARROW_BITS}
_GAINS = 16
DOUBLE_BITS = 44  # float64 keeps nine fewer than it has, as its sums are not measured
_DOUBLE_SPLITTER = 2.0 ** (53 - DOUBLE_BITS) + 1
# A sum of products that is made term by term errs with the root of its length. Up to the first
# length, one rounding of a 16-bit total stands for that; in float32 it only tells from the second.
_SHORT_PRODUCTS, _LONG_PRODUCTS = 256, 1 << 13
_DRIFTING_PRODUCTS = 4096  # a vast one of one sign also drifts, by a rounding for so many terms
# In fp16, a provider may work out Sigmoid as 1 - 1 / (1 + exp(-|x|)).
_NARROW_APPROXIMATION = 2.0**-13
# One that even sums in fp16 works out exp(x) - 1 so too. And Erf, from five terms that cancel.
_ALL_NARROW, _ALL_NARROW_ERF = 2.0**-12, 2.0**-9
# Adding this and taking it away again leaves a multiple of float16's smallest step.
_SUBNORMAL = 0.75
# Scaled by a factor in this range, an exact value no longer is. Equal values still stay equal.
_OFF_GRID = 1.1, 1.9
_LARGEST_OFFSET = 20.0  # beyond it, Softplus is taken as its input or as zero
_KEEP_ORDER = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"}


def _splitter(bits: int) -> float:
    return 2.0 ** (24 - bits) + 1


class Bits(NamedTuple):
    """Significand bits that are kept. 24 leaves a float32 as it is."""

    contraction: int  # on the inputs of sums of products, weights included
    other: int  # on other values that depend on the inputs
    constant: int  # on other constants that meet such values
    total: int = 24  # on the results of sums of products, where the sums themselves are narrow
    underflows: bool = False  # small values lose their bits, as in float16
    tanh: float = APPROXIMATION  # its absolute error
    narrows: bool = False  # float64 is rounded as float32 is


class Step(NamedTuple):
    """One way to round. Number 0 is to nearest; numbers 2n and 2n + 1 mirror each other."""

    number: int
    gain: float = 1.0
    local: bool = False  # with underflow and coarse approximations, which only small values feel


class Choice(NamedTuple):
    """The scores among which an output holds positions."""

    scores: str  # the name of an extra output of the rounded graph
    axis: int


class Rounded(Struct, frozen=True):
    """A graph that rounds, and the names of the inputs that say how."""

    model: ModelProto
    settings: tuple[str, ...]
    gains: tuple[str, ...]

    def controls(self, bits: Bits, step: Step) -> Values:
        chooser, is_coarse = random.Random(step.number // 2), step.local and bits.underflows
        signs = [chooser.choice((-1, 1)) if step.number > 1 else 1 for _ in self.gains]
        values = (
            *map(_splitter, bits[:4]),
            *((_NARROW_APPROXIMATION, _SUBNORMAL) if is_coarse else (APPROXIMATION, 0)),
            chooser.uniform(*_OFF_GRID),
            _NARROW_APPROXIMATION * step.local,
            _NARROW_APPROXIMATION if is_coarse else bits.tanh,
            *(step.gain * sign * (-1) ** step.number for sign in signs),
        )
        names = (*self.settings, *self.gains)
        return {name: np.array(v, np.float32) for name, v in zip(names, values, strict=True)}


def choices(model: ModelProto) -> dict[str, Choice]:
    """The outputs that are those of TopK, ArgMax or ArgMin, in the same order."""
    made_by = {name: node for node in model.graph.node for name in node.output}
    found = {}
    for output in model.graph.output:
        name = output.name
        while name in made_by and made_by[name].op_type in _KEEP_ORDER:
            name = made_by[name].input[0]
        if (node := made_by.get(name)) and node.op_type in operators.CHOOSING:
            position, default = operators.CHOOSING[node.op_type]
            axis = graph.attribute(node, "axis")
            if node.output[position] == name:
                found[output.name] = Choice(f"scores~{name}", axis.i if axis else default)
    return found


def rounded(
    model: ModelProto,
    dtypes: Mapping[str, str],
    slots: Mapping[str, Slot],
    bits: Bits,
    off_grid: bool,
) -> Rounded:
    """It serves all `Bits` with the same `total`, `underflows` and `narrows`.

    `off_grid` is for inputs that are rounded already: they move all the same.
    """
    build = Builder(model, "rounded")
    rewrite = _Rewrite(build, dtypes, Sums(build, slots), bits, off_grid)
    rewrite.scope(build.model.graph)
    return Rounded(build.model, rewrite.settings, rewrite.gains)


class _Rewrite:
    def __init__(
        self, build: Builder, dtypes: Mapping[str, str], sums: Sums, bits: Bits, off_grid: bool
    ) -> None:
        self.build, self.sums = build, sums
        self.varying = graph.input_dependents(build.model.graph, through_shapes=False)
        self.dtypes, self.bits, self.off_grid = dtypes, bits, off_grid
        self.as_given = trees.untouched_inputs(build.model)  # no provider rounds those for a tree
        self.scores = {choice.scores for choice in choices(build.model).values()}
        self.settings = tuple(self.build.input() for _ in range(9))
        self.contraction, self.other, self.constant, self.total = self.settings[:4]
        self.approximation, self.subnormal, self.stretch, self.in_float16 = self.settings[4:8]
        self.tanh = self.settings[8]
        self.gains = tuple(self.build.input() for _ in range(_GAINS))
        self.turn = 0

    def scope(self, scope: GraphProto) -> None:
        outer, self.build.nodes = self.build.nodes, []
        done: dict[tuple[str, bool, bool, int], str] = {}
        for node in scope.node:
            for inner in graph.subgraphs(node):
                self.scope(inner)
            contraction = node.op_type in operators.CONTRACTIONS
            meets_values = not self.varying.isdisjoint(node.input)
            has_floats = bool(node.input) and self._rounds(node, 0)
            off_grid = node.op_type in operators.INEXACT or (
                self.off_grid and node.op_type not in operators.JUMPING
            )
            level, is_long = graph.attribute(node, "accuracy_level"), self.sums.may_be_long(node)
            terms = self.sums.products(node)
            for position, name in enumerate(node.input):
                if self._rounds(node, position) and (contraction or meets_values):
                    most = _ALLOWED_BITS.get(level.i, 24) if level and not position else 24
                    key = name, contraction, off_grid and name in self.varying, most
                    node.input[position] = done[key] = done.get(key) or self._round(*key)
            self.build.nodes.append(node)
            for scores in self.scores.intersection(f"scores~{name}" for name in node.output):
                if has_floats:
                    scope.output.add(name=self.build.op("Identity", node.input[0], output=scores))
            self._move_results(node, is_long, terms)
        graph.set_nodes(scope, self.build.nodes)
        self.build.nodes = outer

    def _move_results(self, node: NodeProto, is_long: bool, terms: float) -> None:
        """By what its sums lose, and by the error of an approximation."""
        build, last = self.build, node
        is_narrow = self.bits.total < 24 and node.op_type in operators.CONTRACTIONS
        is_moved = is_long or is_narrow or terms > _LONG_PRODUCTS
        if is_moved and self.dtypes.get(result := node.output[0]) == "float32":
            node.output[0] = own = build.fresh()
            if is_long:
                error = build.op("Mul", self.sums.lost(node), self.gains[self.turn % _GAINS])
            else:
                # Off the grid, or one large total that happens to be round would never move.
                size = self.sums.partial(node) if is_narrow else own
                splitter = self.total if is_narrow else build.scalar(_splitter(20))
                error = self._error(size, splitter, off_grid=is_narrow)
                error = build.op("Mul", error, self._growth_of(node, terms))
            build.op("Add", own, error, output=result)
            last = build.nodes[-1]
        for position in range(len(last.output)) if node.op_type in operators.APPROXIMATED else ():
            self._nudge(node, last, position)

    def _growth_of(self, node: NodeProto, terms: float) -> str:
        """How many times a short sum's error it may have."""
        build = self.build
        count = build.scalar(terms) if terms < math.inf else self.sums.last_size(node.input[0])
        share = build.op("Div", count, build.scalar(_SHORT_PRODUCTS))
        root = build.op("Sqrt", build.op("Max", share, build.scalar(1.0)))
        return build.op("Max", root, build.op("Div", count, build.scalar(_DRIFTING_PRODUCTS)))

    def _rounds(self, node: NodeProto, position: int) -> bool:
        return (
            self.dtypes.get(node.input[position]) in _FLOATS
            and node.op_type not in operators.EXACT
            and not operators.is_setting(node, position)
            and not (node.op_type.startswith("TreeEnsemble") and node.input[0] in self.as_given)
        )

    def _gain(self) -> str:
        self.turn += 1
        return self.gains[self.turn % _GAINS]

    def _round(self, name: str, contraction: bool, off_grid: bool, most: int) -> str:
        build, dtype = self.build, self.dtypes[name]
        if dtype == "float64" and not self.bits.narrows:
            return self._round_double(name, off_grid)
        varies = name in self.varying
        splitter = self.contraction if contraction else self.other if varies else self.constant
        if (most := min(most, _NARROW_BITS.get(dtype, 24))) < 24 and (contraction or varies):
            splitter = build.op("Max", splitter, build.scalar(_splitter(most)))
        single = name if dtype == "float32" else build.cast(name, "float32")
        error = self._error(single, splitter, off_grid, not varies)
        moved = build.op("Add", single, error)
        return moved if dtype == "float32" else build.cast(moved, dtype)

    def _round_double(self, name: str, off_grid: bool) -> str:
        """No target's precision applies to it."""
        build = self.build
        splitter, largest = (build.constant(n, "float64") for n in (_DOUBLE_SPLITTER, 1e290))
        x = build.op("Max", build.op("Min", name, largest), build.op("Neg", largest))
        x = build.op("Mul", x, build.cast(self.stretch, "float64")) if off_grid else x
        scaled = build.op("Mul", x, splitter)
        error = build.op("Sub", build.op("Sub", scaled, build.op("Sub", scaled, x)), x)
        return build.op("Add", name, build.op("Mul", error, build.cast(self._gain(), "float64")))

    def _error(
        self, name: str, splitter: str, off_grid: bool = False, is_weight: bool = False
    ) -> str:
        build = self.build
        x = build.clip(name, _LARGEST_SPLIT)
        gain = self._gain()
        if off_grid:
            x = build.op("Mul", x, self.stretch)
            gain = build.op("Div", gain, self.stretch)
        scaled = build.op("Mul", x, splitter)
        nearest = build.op("Sub", scaled, build.op("Sub", scaled, x))
        if self.bits.underflows:
            nearest = build.op("Sub", build.op("Add", nearest, self.subnormal), self.subnormal)
        if self.bits.underflows and is_weight:  # converters keep those from becoming zero
            least = build.op("Mul", self.subnormal, build.scalar(FP16_TINY / _SUBNORMAL))
            size = build.op("Max", build.op("Abs", nearest), least)
            nearest = build.op("Mul", build.op("Sign", x), size)
        return build.op("Mul", build.op("Sub", nearest, x), gain)

    def _nudge(self, node: NodeProto, last: NodeProto, position: int) -> None:
        """`last` gives the node's result."""
        build, result = self.build, last.output[position]
        dtype = self.dtypes.get(result)
        if dtype not in ("float32", "float16") or result not in self.varying:
            return
        last.output[position] = build.fresh()
        exact = build.cast(last.output[position], "float32")
        size = self.tanh if node.op_type in operators.WITH_TANH else self.approximation
        size = size if dtype == "float32" else self.in_float16
        if self.bits.total < 24:
            size = build.scalar(_ALL_NARROW_ERF if node.op_type == "Erf" else _ALL_NARROW)
        step = build.op("Mul", self._gain(), size)
        if node.op_type in operators.OFFSET:
            size = build.op(
                "Abs", build.clip(build.cast(node.input[0], "float32"), _LARGEST_OFFSET)
            )
            step = build.op("Mul", step, build.op("Max", size, build.scalar(1.0)))
        if (middle := operators.APPROXIMATED[node.op_type]) is not None:
            # Inwards by one step at either end of the range, and sideways by half of one.
            inwards = build.op("Mul", build.op("Abs", step), build.scalar(2.0 if middle else 1.0))
            pull = build.op("Mul", build.op("Sub", build.scalar(middle), exact), inwards)
            step = build.op("Add", pull, build.op("Mul", step, build.scalar(0.5)))
        build.cast(build.op("Add", exact, step), dtype, output=result)
