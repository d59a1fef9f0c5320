"""The worker of a mended reference. Each node runs alone: on the CPU provider, or by the book."""

import os
import platform
import time
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort

from epaudit.backends.spec.backend import LACKS
from epaudit.backends.spec.corrections import alone, by_the_book
from epaudit.backends.values import read_values
from epaudit.backends.worker import serving, wire
from epaudit.model import graph
from epaudit.model.values import Values


class Worker:
    """Each method is a request."""

    def __init__(self) -> None:
        self._gaps: dict[str, dict[str, str]] = {}  # by the model that the nodes are from
        self.close()

    def hello(self) -> dict[str, Any]:
        package = getattr(ort, "package_name", "") or "onnxruntime"
        versions = {"python": platform.python_version(), "numpy": np.__version__}
        runtime = {"package": package, "version": ort.__version__, **versions}
        return {"pid": os.getpid(), "runtime": runtime}

    def open(self, model: str, source: str, operators: list[str]) -> None:
        """`model` may be a cut of `source`. Nodes of these `operators` always go by the book."""
        self.model, self.operators = onnx.load(model), operators
        self._own_gaps = self.gaps(source)

    def close(self) -> None:
        self.model = onnx.ModelProto()
        self.sessions: dict[int, Any] = {}

    def usage(self) -> dict[str, Any]:
        return {"libraries": {}, "memory": None}

    def gaps(self, source: str) -> dict[str, str]:
        """The nodes that the CPU provider has refused so far, each with what it said."""
        return self._gaps.setdefault(source, {})

    def call(self, inputs: list[list[str]], outputs: list[str], peaks: bool) -> list[float]:
        started, main = time.perf_counter(), self.model.graph
        for files, output in zip(inputs, outputs, strict=True):
            values: Values = {t.name: onnx.numpy_helper.to_array(t) for t in main.initializer}
            values |= read_values(map(Path, files), {value.name for value in main.input})
            for number, node in enumerate(main.node):
                feed = {name: values[name] for name in graph.reads(node)}
                made = self._outputs(number, node, feed)
                values.update(zip(filter(None, node.output), made, strict=True))
            results = {value.name: values[value.name] for value in main.output}
            wire.write(Path(output), wire.peaks(results) if peaks else results)
        return [time.perf_counter() - started] * len(outputs)

    def _outputs(self, number: int, node: onnx.NodeProto, feed: Values) -> list[Any]:
        if node.op_type not in self.operators:
            try:
                if number not in self.sessions:
                    self.sessions[number] = _session(alone(node, feed, self.model))
                return list(self.sessions[number].run(None, feed))
            except Exception as error:
                if number not in self.sessions or LACKS.search(str(error)):
                    self._own_gaps.setdefault(graph.label(node), str(error))
                elif not _has_foreign_types(self.sessions[number]):
                    raise  # it has the kernel, so the inputs are wrong
        return list(map(np.asarray, by_the_book(alone(node, feed, self.model), feed)))


def _has_foreign_types(session: Any) -> bool:
    """Whether it takes or gives one that the Python API cannot pass, such as bfloat16."""
    types = (
        value.type[len("tensor(") : -1] for value in (*session.get_inputs(), *session.get_outputs())
    )
    return not wire.FOREIGN.keys().isdisjoint(map(wire.dtype_name, types))


def _session(model: onnx.ModelProto) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(
        model.SerializeToString(), options, providers, read_config_from_model=0
    )


if __name__ == "__main__":
    serving.serve(Worker())
