"""Runs a small graph with onnx.reference. A child process: it is slow to load and may not end."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.reference.ops  # now, while nothing waits for it
from onnx import version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from epaudit.backends.attention import GroupQueryAttention
from epaudit.backends.values import read_values
from epaudit.backends.worker import serving, wire
from epaudit.model import graph, operators

_MOST_VALUES = 1 << 21
_FIRST_DEQUANTIZE = 19  # onnx.reference has no DequantizeLinear for earlier opsets


class BatchNormalization(OpRun):
    """For opsets 9 to 13, onnx's own mixes the batch's statistics into inference."""

    def _run(self, x: Any, *parameters: Any, epsilon: float = 1e-5, **_: Any) -> tuple[Any]:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class _WideSums(ReferenceEvaluator):
    """onnx.reference adds 16-bit floats up in their own type, and would side with an overflow."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for node in self.rt_nodes_:
            if operators.accumulates(node.op_type):
                node.run = partial(_in_float32, node.run)


def _in_float32(run: Callable[..., Any], *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    narrow = inputs[0].dtype
    if narrow.name not in ("float16", "bfloat16"):
        return tuple(run(*inputs, **keywords))
    return _retyped(run(*_retyped(inputs, narrow, np.float32), **keywords), np.float32, narrow)


def _retyped(values: Iterable[Any], old: Any, new: Any) -> tuple[Any, ...]:
    return tuple(v.astype(new) if v is not None and v.dtype == old else v for v in values)


def _alone(node: onnx.NodeProto, inputs: Iterable[str]) -> onnx.GraphProto:
    fed = [onnx.ValueInfoProto(name=name) for name in inputs]
    return onnx.GraphProto(
        node=[node], input=fed, output=[onnx.ValueInfoProto(name=node.output[0])]
    )


class Evaluator:
    def run(self, model: str, inputs: list[str], output: str) -> None:
        proto = onnx.load(model)
        ops = {node.op_type for node in graph.all_nodes(proto.graph)}
        if "DequantizeLinear" in ops and graph.opset(proto) < _FIRST_DEQUANTIZE:
            proto = version_converter.convert_version(proto, _FIRST_DEQUANTIZE)
        overrides: list[type[OpRun]] = [BatchNormalization] if graph.opset(proto) < 14 else []
        overrides.append(GroupQueryAttention)
        feed = read_values(map(Path, inputs), {value.name for value in proto.graph.input})
        with np.errstate(all="ignore"):
            values = _WideSums(proto, new_ops=overrides).run(None, feed)
        names = [value.name for value in proto.graph.output]
        wire.write(Path(output), dict(zip(names, values, strict=True)))

    def nodes(self, model: str, values: str, output: str) -> None:
        """Each node alone, in float64, on finite inputs from `values`. Others are left out."""
        proto, results = onnx.load(model), {}
        opsets = {"": graph.opset(proto)}
        for node in proto.graph.node:
            given = {
                n: np.asarray(v)
                for n, v in read_values(Path(values), {*node.input, node.output[0]}).items()
            }
            like = given.pop(node.output[0])
            most = _MOST_VALUES // (8 if node.op_type == "Conv" else 1)
            if all(0 < a.size < most and np.isfinite(a).all() for a in (like, *given.values())):
                wide = {n: a.astype(float) if a.dtype.kind == "f" else a for n, a in given.items()}
                with suppress(Exception), np.errstate(all="ignore"):
                    evaluator = ReferenceEvaluator(_alone(node, wide), opsets=opsets)
                    (result,) = evaluator.run(None, wide)
                    results[node.output[0]] = np.asarray(result, like.dtype)
        wire.write(Path(output), results)


if __name__ == "__main__":
    serving.serve(Evaluator())
