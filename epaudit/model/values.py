"""Values as numpy holds them, and ONNX's element types by name and number."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = "Array | list[Value] | dict[Any, Any] | None"
Values: TypeAlias = dict[str, Value]

# TensorProto.DataType: the number is the position.
_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
_FIRST_OUTSIDE_NUMPY = _NAMES.index("bfloat16")
FP16_MAX = 65504.0
FP16_TINY = 2.0**-24
SMALLEST_NORMAL = 2.0**-126  # of float32. Many kernels flush what lies below it to zero


def type_name(code: int) -> str:
    return _NAMES[code] if code < len(_NAMES) else f"type {code}"


def type_code(name: str) -> int:
    return _NAMES.index(name)


def is_known(name: str) -> bool:
    return name in _NAMES[1:]


def in_numpy(name: str) -> bool:
    return name in _NAMES[1:_FIRST_OUTSIDE_NUMPY]


def dtype_of(name: str) -> np.dtype[Any]:
    if name == "string":
        return np.dtype(object)
    if in_numpy(name):
        return np.dtype(name)
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def name_of(array: Array) -> str:
    return "string" if array.dtype.kind in "OUS" else str(array.dtype.name)


def is_float(name: str) -> bool:
    return "float" in name


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))
