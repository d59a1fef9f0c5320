"""Small example models. No result is prepared: they are audited like any other."""

import numpy as np
from msgspec import Struct
from onnx import ModelProto

from epaudit.model.builder import make_model, make_node
from epaudit.model.signature import Slot


class Example(Struct, frozen=True):
    name: str
    story: str
    model: ModelProto
    targets: tuple[str, ...] = ()
    repaired: str = ""  # the file that `fix` then writes


def examples() -> list[Example]:
    return [
        Example("convolution", "A healthy network, on every provider that is here.", convolution()),
        Example("variance", "A weight that fp16 cannot hold.", variance(), ("cpu:fp16",)),
        Example(
            "normalisation",
            "A layer norm that subtracts the other way round, which an optimiser can mistake "
            "for the usual one. epaudit is given no inputs and no hint.",
            normalisation(),
            ("cpu",),
            "repaired.onnx",
        ),
    ]


def _normal(*shape: int) -> np.typing.NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolution() -> ModelProto:
    return make_model(
        [
            make_node("Conv", ["image", "kernel"], "features", "conv", pads=[1, 1, 1, 1]),
            make_node("Relu", ["features"], "active", "relu"),
            make_node("MaxPool", ["active"], "pooled", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        ],
        [Slot("image", "float32", (1, 16, "height", "width"))],
        Slot("pooled", "float32", None),
        {"kernel": _normal(32, 16, 3, 3) / 12},
    )


def normalisation() -> ModelProto:
    return make_model(
        [
            make_node("MatMul", ["tokens", "first"], "x", "project"),
            make_node("ReduceMean", ["x"], "m", "mean", axes=[-1]),
            make_node("Sub", ["m", "x"], "c", "centre"),
            make_node("Pow", ["c", "two"], "s", "square"),
            make_node("ReduceMean", ["s"], "v", "variance", axes=[-1]),
            make_node("Add", ["v", "epsilon"], "e", "guard"),
            make_node("Sqrt", ["e"], "d", "deviation"),
            make_node("Div", ["c", "d"], "n", "divide"),
            make_node("Mul", ["n", "gamma"], "g", "scale"),
            make_node("Add", ["g", "beta"], "b", "shift"),
            make_node("MatMul", ["b", "second"], "features", "head"),
        ],
        [Slot("tokens", "float32", (1, 16, 24))],
        Slot("features", "float32", (1, 16, 8)),
        {
            "first": _normal(24, 32),
            "second": _normal(32, 8),
            "gamma": 1 + _normal(32) / 8,
            "beta": _normal(32) / 4,
            "two": np.array(2, np.float32),
            "epsilon": np.array(1e-5, np.float32),
        },
    )


def variance() -> ModelProto:
    statistics = ["gamma", "beta", "running_mean", "running_variance"]
    ones = np.ones(8, np.float32)
    return make_model(
        [
            make_node("Conv", ["image", "kernel"], "features", "conv"),
            make_node("BatchNormalization", ["features", *statistics], "normalised", "norm"),
            make_node("Relu", ["normalised"], "active", "relu"),
        ],
        [Slot("image", "float32", (1, 3, 32, 32))],
        Slot("active", "float32", None),
        {
            "kernel": 300 * _normal(8, 3, 3, 3),
            **dict(zip(statistics, [ones, ones / 2, ones, 2e6 * ones], strict=True)),
        },
    )
