"""Whether a graph allows inputs of certain sizes. The CPU provider accepts more than it does."""

from collections.abc import Mapping
from contextlib import suppress

from onnx import ModelProto, NodeProto, shape_inference

from epaudit.model import graph
from epaudit.model.cutting import with_fixed_inputs
from epaudit.model.signature import slot_of


def allows(model: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> bool | None:
    """Whether each pool has room for a window. None where the size before one is not inferred."""
    if not (pools := [n for n in graph.all_nodes(model.graph) if _windows(n)]):
        return True
    fixed, found = with_fixed_inputs(model, shapes), {}
    fixed.graph.ClearField("value_info")
    with suppress(shape_inference.InferenceError):
        typed = shape_inference.infer_shapes(fixed, data_prop=True).graph
        values = (v for scope in graph.all_graphs(typed) for v in (*scope.input, *scope.value_info))
        found = {value.name: slot_of(value.name, value.type).dims for value in values}
    is_known = True
    for node in pools:
        sizes = (found.get(node.input[0]) or (None,) * 9)[2:]
        for size, least in zip(sizes, _windows(node), strict=False):
            if isinstance(size, int) and size < least:
                return False
            is_known &= isinstance(size, int) or least <= 1
    return is_known or None


def least_size(model: ModelProto) -> int:
    """An estimate of the side that leaves each pool a window, after the strides before it."""
    strides: dict[str, int] = {}
    least = 0
    for node in graph.all_nodes(model.graph):
        before = max((strides.get(name, 1) for name in node.input), default=1)
        least, step = (
            max([least, *(before * n for n in _windows(node))]),
            graph.attribute(node, "strides"),
        )
        own = max(step.ints) if step and node.op_type != "ConvTranspose" else 1
        strides |= dict.fromkeys(node.output, before * own)
    return least


def _windows(node: NodeProto) -> list[int]:
    """Of a pool: the least size along each axis. Padding makes room."""
    given = {each.name: each for each in node.attribute}
    if not node.op_type.endswith("Pool") or "kernel_shape" not in given:
        return []
    if "auto_pad" in given and b"SAME" in given["auto_pad"].s:
        return []
    sides, rank = given["kernel_shape"].ints, len(given["kernel_shape"].ints)
    dilations = given["dilations"].ints if "dilations" in given else [1] * rank
    pads = given["pads"].ints if "pads" in given else [0] * 2 * rank
    return [dilations[n] * (sides[n] - 1) + 1 - pads[n] - pads[n + rank] for n in range(rank)]
