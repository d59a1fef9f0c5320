"""ONNX's protobuf classes, without the rest of the onnx package.

`import onnx` takes about a second (ml_dtypes 0.7), which is a third of a typical audit. The
generated module needs only protobuf, so it is run alone. It stays out of `sys.modules`, where it
would spoil the caller's own `import onnx`; protobuf hands both copies the same classes.
"""

import importlib.machinery
import importlib.util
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
    package = importlib.util.find_spec("onnx")
    assert package and package.submodule_search_locations
    name = "onnx.onnx_ml_pb2"
    spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
    globals().update({k: v for k, v in vars(_generated_module()).items() if k in __all__})
