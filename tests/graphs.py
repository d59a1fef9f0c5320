"""Tiny models for the tests."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

DATA = Path(__file__).parent / "data"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model(text, opset=17, **weights):
    """From ONNX's text form, as in `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    made = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), n) for n, v in weights.items()
    )
    return made


def saved(folder, made, name="model.onnx"):
    onnx.save(made, folder / name)
    return folder / name


def layers(seed=0):
    """Stand-ins that go wrong do so in its one Softsign."""
    return model(
        """(float[batch, 16] x) => (float[batch, 16] y) {
            a = MatMul(x, first)
            b = Tanh(a)
            c = Neg(b)
            d = Softsign(c)
            e = MatMul(d, second)
            y = Neg(e)
        }""",
        first=normal(16, 16, seed=seed) / 4,
        second=normal(16, 16, seed=seed + 1) / 4,
    )


def identity(array):
    shape = ",".join(map(str, array.shape))
    kind = {"float32": "float", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    return model(f"({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")
