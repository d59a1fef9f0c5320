"""Runs a small graph with onnx.reference. A child process: it is slow to load and may not end."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from epaudit.core.stored import read_values
from epaudit.model import graph
from epaudit.worker import serving, wire

_FIRST_DEQUANTIZE = 19  # onnx.reference has no DequantizeLinear for earlier opsets


class BatchNormalization(OpRun):
    """For opsets 9 to 13, onnx's own mixes the batch's statistics into inference."""

    def _run(self, x: Any, *parameters: Any, epsilon: float = 1e-5, **_: Any) -> tuple[Any]:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        return (((x - mean) / np.sqrt(variance + epsilon) * scale + bias).astype(x.dtype),)


class Evaluator:
    def run(self, model: str, inputs: list[str], output: str) -> None:
        proto = onnx.load(model)
        ops = {node.op_type for node in graph.all_nodes(proto.graph)}
        if "DequantizeLinear" in ops and graph.opset(proto) < _FIRST_DEQUANTIZE:
            proto = version_converter.convert_version(proto, _FIRST_DEQUANTIZE)
        overrides: list[type[OpRun]] = [BatchNormalization] if graph.opset(proto) < 14 else []
        feed = read_values(map(Path, inputs), {value.name for value in proto.graph.input})
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(proto, new_ops=overrides).run(None, feed)
        names = [value.name for value in proto.graph.output]
        wire.write(Path(output), dict(zip(names, values, strict=True)))


if __name__ == "__main__":
    serving.serve(Evaluator())
