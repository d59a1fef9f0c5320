"""ONNX's protobuf classes, without the rest of the onnx package.

`import onnx` takes about a second (ml_dtypes 0.7), which is a third of a typical audit. The
generated module needs only protobuf, so it is loaded alone, under the name that onnx will reuse.
"""

import importlib.machinery
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

__all__ = [
    "AttributeProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
]


def _generated_module() -> Any:
    name = "onnx.onnx_ml_pb2"
    if name not in sys.modules:
        package = importlib.util.find_spec("onnx")
        assert package and package.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        GraphProto,
        ModelProto,
        NodeProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    globals().update({name: getattr(_generated_module(), name) for name in __all__})
