"""The worker of the backend in test_toy_backend.py: onnx.reference, with a wrong Softsign."""

import os
import time
from pathlib import Path

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from epaudit.backends.worker import serving, wire


class Softsign(OpRun):
    def _run(self, x):
        return (x / (1 + abs(x)) * x.dtype.type(1.01),)


class Worker:
    def hello(self):
        return {"pid": os.getpid(), "version": onnx.__version__}

    def open(self, model):
        self.session = ReferenceEvaluator(onnx.load(model), new_ops=[Softsign])

    def call(self, inputs, outputs, peaks=False):
        seconds = []
        for files, output in zip(inputs, outputs, strict=True):
            feed = {n: v for file in reversed(files) for n, v in wire.read(Path(file)).items()}
            start = time.perf_counter()
            values = self.session.run(None, feed)
            seconds.append(time.perf_counter() - start)
            wire.write(Path(output), dict(zip(self.session.output_names, values, strict=True)))
        return seconds

    def usage(self):
        return {"libraries": {}, "memory": None}

    def close(self):
        self.session = None


serving.serve(Worker())
