"""Runs a small graph with onnx.reference. A child process: it is slow to load and may not end."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from epaudit.backends.spec.corrections import alone, by_the_book, retyped
from epaudit.backends.values import read_values
from epaudit.backends.worker import serving, wire
from epaudit.model.values import Values

_MOST_VALUES = 1 << 21


class Evaluator:
    """Each method is a request."""

    def run(self, model: str, inputs: list[str], output: str) -> None:
        proto = onnx.load(model)
        feed = read_values(map(Path, inputs), {value.name for value in proto.graph.input})
        names = [value.name for value in proto.graph.output]
        wire.write(Path(output), dict(zip(names, by_the_book(proto, feed), strict=True)))

    def nodes(self, model: str, values: str, output: str) -> None:
        """Each node alone, in float64, on finite inputs from `values`. Others are left out."""
        proto, results = onnx.load(model), {}
        for node in proto.graph.node:
            held = read_values(Path(values), {*node.input, node.output[0]})
            given = {name: np.asarray(value) for name, value in held.items()}
            like = given.pop(node.output[0])
            most = _MOST_VALUES // (8 if node.op_type == "Conv" else 1)
            if (like.size or given[node.input[0]].size) and all(
                a.size < most and np.isfinite(a).all() for a in (like, *given.values())
            ):
                wide: Values = dict(zip(given, retyped(given.values(), "f4", "f8"), strict=True))
                with suppress(Exception):
                    result = by_the_book(alone(node, wide, proto), wide)[0]
                    results[node.output[0]] = np.asarray(result, like.dtype)
        wire.write(Path(output), results)


if __name__ == "__main__":
    serving.serve(Evaluator())
