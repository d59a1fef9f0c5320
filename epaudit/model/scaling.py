"""Keeps values within fp16's range by holding them divided by a power of two.

    d --------------- Pow(2) --> 1e6 -- ReduceMean ---------------> 2e4
    d -- Mul(1/16) -- Pow(2) --> 4e3 -- ReduceMean -- Mul(256) ---> 2e4

Unlike a cast to fp32, this holds whichever precision a runtime then picks for each layer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from onnx import AttributeProto, ModelProto, NodeProto

from epaudit.base import some_of
from epaudit.model import graph, operators
from epaudit.model.builder import Builder
from epaudit.model.cutting import Cutter
from epaudit.model.halving import halved, original_name
from epaudit.model.rewrites import Dtypes, Rewrite, exposing
from epaudit.model.values import FP16_MAX
from epaudit.model.weights import Store, to_array

_HEADROOM = 8  # for inputs that have not been seen
_LARGEST_STEP = 14  # fp16 holds a factor of up to this power of two, and its inverse

# A factor on the first input comes out as the same factor on the result.
_LINEAR = operators.RESHAPING | operators.named("""
    Relu LeakyRelu Neg Abs Gather MaxPool AveragePool GlobalAveragePool GlobalMaxPool ReduceSum
    ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 Resize DepthToSpace SpaceToDepth
""")
_ADDITIVE = operators.named("Add Sub Sum Mean Max Min Concat")  # the same, on all the inputs
_PRODUCTS = operators.named("Mul MatMul Gemm Conv ConvTranspose Div")
_NORMALISING = operators.named("LayerNormalization InstanceNormalization")
_POWERS = {"Sqrt": 0.5, "ReduceSumSquare": 2.0}

Peaks = Mapping[str, float]


def scalable(cutter: Cutter, peaks: Peaks) -> dict[str, float]:
    """Of the values that are too large, those whose whole chain can be scaled, and scaled back."""
    left = {name: peak for name, peak in peaks.items() if peak > FP16_MAX}
    stuck = [name for name in left if name not in cutter.made_by or name in cutter.outputs]
    near: dict[str, list[str]] = defaultdict(list)
    for node, reads in zip(cutter.nodes, cutter.reads, strict=True):
        large = [name for name in (*reads, *node.output) if name in left]
        stuck += [] if not large or _can_scale(cutter.model, node) else large
        for name in large:
            near[name] += large
    while stuck:
        if left.pop(name := stuck.pop(), None):
            stuck += near[name]
    return left


def scaled_down(peaks: Peaks) -> Rewrite:
    """`peaks` are those of values that are `scalable`."""
    words = f"scale {some_of(list(map(repr, peaks)), 3)} down by a power of two, and back up after"
    return Rewrite(words, lambda model, dtypes: _Scaling(model, dtypes, peaks).model, (*peaks,))


def forced_to_fp16(values: Collection[str], store: Store) -> Rewrite:
    """The nodes that make or read these values are converted, and the values become outputs.

    TensorRT 8 drops a pair of casts, but it must hand out an output in the type that it has.
    """

    def edit(model: ModelProto, dtypes: Dtypes) -> ModelProto:
        nodes = graph.all_nodes(model.graph)
        others = {graph.label(n) for n in nodes if {*n.input, *n.output}.isdisjoint(values)}
        half = halved(model, dtypes, store, others)
        made = [name for node in half.graph.node for name in node.output]
        twins = [name for name in made if name != original_name(name) in values]
        types = {**dtypes, **dict.fromkeys(twins, "float16")}
        narrow = [name for name in made if name in values and dtypes.get(name) == "float16"]
        return exposing(twins + narrow).edit(half, types)

    return Rewrite("fp16 forced there", edit)


def _can_scale(model: ModelProto, node: NodeProto) -> bool:
    known = node.op_type in {*_LINEAR, *_ADDITIVE, *_PRODUCTS, *_NORMALISING, "Shape", "Size"}
    is_single = node.op_type == "Split" or not any(node.output[1:])  # no indices or statistics
    return (known and is_single) or bool(_power_of(model, node))


def _power_of(model: ModelProto, node: NodeProto) -> float | None:
    """Where it raises its first input to a fixed, positive one."""
    if node.op_type != "Pow":
        return _POWERS.get(node.op_type)
    given = [to_array(t) for t in model.graph.initializer if t.name == node.input[1]]
    return float(given[0].item()) if given and given[0].size == 1 and given[0] > 0 else None


class _Scaling:
    """A value with the shift k is held divided by 2**k."""

    def __init__(self, model: ModelProto, dtypes: Dtypes, peaks: Peaks) -> None:
        self.build, self.dtypes = Builder(model, "fixed"), dtypes
        self.model, self.shifts = self.build.model, defaultdict[str, float](float)
        main = self.model.graph
        inner = peaks.keys() - {value.name for value in main.output}
        needs = {name: math.ceil(math.log2(peaks[name] * _HEADROOM / FP16_MAX)) for name in inner}
        for node in main.node:
            self.build.owner, shift = graph.label(node), 0.0
            need = max(needs.get(name, 0) for name in node.output)
            if need or any(self.shifts[name] for name in node.input):
                shift = self._with_inputs_shifted(node, need)
            self.build.nodes.append(node)
            for position, name in enumerate(node.output if shift else ()):
                if name in needs:
                    self.shifts[name] = shift
                else:
                    node.output[position] = own = self.build.fresh()
                    self._times(own, dtypes[name], shift)
                    self.build.nodes[-1].output[0] = name
        graph.set_nodes(main, self.build.nodes)

    def _with_inputs_shifted(self, node: NodeProto, need: float) -> float:
        """The shift that its results then have, which is at least what they `need`."""
        op, given = node.op_type, [self.shifts[name] for name in node.input]
        if op in ("Shape", "Size"):
            return 0
        if op in _NORMALISING:
            if not (epsilon := graph.attribute(node, "epsilon")):
                epsilon = node.attribute.add(name="epsilon", type=AttributeProto.FLOAT, f=1e-5)
            epsilon.f *= 4.0 ** -given[0]
            return 0
        if op in _ADDITIVE:
            shift = max(need, *given)
            wanted = dict.fromkeys(range(len(given)), shift)
        elif op in _PRODUCTS:
            shift = max(need, has := given[0] + (-given[1] if op == "Div" else given[1]))
            share = 0 if op == "Div" else (shift - has) // 2
            wanted = {0: given[0] + shift - has - share, 1: given[1] + share, 2: shift}
        else:
            power = _power_of(self.model, node) or 1
            wanted = {0: max(given[0], math.ceil(need / power))}
            shift = wanted[0] * power
        for position, name in enumerate(node.input):
            if name and position in wanted:
                change = given[position] - wanted[position]
                node.input[position] = self._times(name, self.dtypes[name], change)
        return shift

    def _times(self, name: str, dtype: str, exponent: float) -> str:
        while exponent:
            step = max(-_LARGEST_STEP, min(_LARGEST_STEP, exponent))
            name = self.build.op("Mul", name, self.build.constant(2.0**step, dtype))
            exponent -= step
        return name
