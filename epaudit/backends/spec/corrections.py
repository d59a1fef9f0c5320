"""onnx.reference, with operators of our own where it is wrong or has none."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_resize

from epaudit.backends.spec.attention import GroupQueryAttention
from epaudit.backends.spec.pools import AveragePool, MaxPool
from epaudit.model import graph, operators
from epaudit.model.signature import Slot
from epaudit.model.specification import is_exact_resize, source_place
from epaudit.model.values import Values, name_of

_FIRST_DEQUANTIZE = 19  # onnx.reference has no DequantizeLinear for earlier opsets
_HALF = Fraction(1, 2)
_NEAREST: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - _HALF),
    "round_prefer_ceil": lambda place: math.floor(place + _HALF),
}


class BatchNormalization(OpRun):
    """For opsets 9 to 13, onnx's own mixes the batch's statistics into inference."""

    def _run(self, x: Any, *parameters: Any, epsilon: float = 1e-5, **_: Any) -> tuple[Any]:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class Resize(op_resize.Resize):
    """To the nearest value at given sizes, in exact arithmetic: floats fall either way at a tie."""

    op_domain = ""

    def _run(self, x: Any, *more: Any, **attributes: Any) -> tuple[Any]:  # type: ignore[override]
        if not is_exact_resize(self.onnx_node):
            return super()._run(x, *more, **attributes)  # type: ignore[no-any-return]
        mode, nearest = attributes["coordinate_transformation_mode"], attributes["nearest_mode"]
        for axis, size in zip(attributes.get("axes") or range(x.ndim), more[2], strict=True):
            length, steps = x.shape[axis], range(size := int(size))
            places = [_NEAREST[nearest](source_place(mode, n, length, size)) for n in steps]
            # An exported model may rely on PyTorch, which works this form out in float32.
            as_torch = np.arange(size, dtype=np.float32) * np.float32(length / size)
            if (mode, nearest) == ("asymmetric", "floor") and (as_torch // 1 != places).any():
                raise NotImplementedError("the specification and PyTorch differ at these sizes")
            x = x.take(np.clip(places, 0, length - 1), axis)
        return (x,)


class Specification(ReferenceEvaluator):
    """onnx.reference adds 16-bit floats up in their own type, and would side with an overflow."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for node in self.rt_nodes_:
            if operators.accumulates(node.op_type):
                node.run = partial(_in_float32, node.run)


def by_the_book(model: onnx.ModelProto, feed: Values) -> list[Any]:
    """Its outputs."""
    if "DequantizeLinear" in graph.operators_in(model) and graph.opset(model) < _FIRST_DEQUANTIZE:
        model = version_converter.convert_version(model, _FIRST_DEQUANTIZE)
    ours: list[type[OpRun]] = [AveragePool, GroupQueryAttention, MaxPool, Resize]
    ours += [BatchNormalization] if graph.opset(model) < 14 else []
    with np.errstate(all="ignore"):
        return list(Specification(model, new_ops=ours).run(None, feed))


def alone(node: onnx.NodeProto, feed: Values, like: onnx.ModelProto) -> onnx.ModelProto:
    """A model of the one node, for these values, at the opsets of the one that it is from."""
    model = onnx.ModelProto(ir_version=max(like.ir_version, 4), opset_import=like.opset_import)
    model.graph.name = "alone"
    model.graph.node.append(node)
    for name, value in feed.items():
        kind: Any = "sequence" if isinstance(value, list) else "tensor"
        first = np.asarray(value[0] if isinstance(value, list) else value)
        model.graph.input.append(Slot(name, name_of(first), None, kind).value_info())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    return model


def _in_float32(run: Callable[..., Any], *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    narrow = inputs[0].dtype
    if narrow.name not in ("float16", "bfloat16"):
        return tuple(run(*inputs, **keywords))
    return retyped(run(*retyped(inputs, narrow, np.float32), **keywords), np.float32, narrow)


def retyped(values: Iterable[Any], old: Any, new: Any) -> tuple[Any, ...]:
    return tuple(v.astype(new) if v is not None and v.dtype == old else v for v in values)
