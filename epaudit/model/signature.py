"""What a model takes: each input's kind, element type and dimensions."""

from typing import Literal

from msgspec import Struct
from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from epaudit.base import replace, shape_text
from epaudit.model.graph import weight_names
from epaudit.model.values import in_numpy, type_code, type_name

Dims = tuple[int | str | None, ...]


class Slot(Struct, frozen=True):
    """One declared value. For a sequence or a map, `dtype` and `dims` are its elements'."""

    name: str
    dtype: str
    dims: Dims | None  # None where the rank is unknown
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    key: str = ""  # a map's key type
    optional: bool = False
    overridable: bool = False  # an initializer stands behind it, so it need not be given

    @property
    def dynamic(self) -> bool:
        return self.dims is None or not all(isinstance(size, int) for size in self.dims)

    @property
    def is_bindable(self) -> bool:
        """Whether it fits a plain buffer."""
        return self.kind == "tensor" and self.dtype != "string" and in_numpy(self.dtype)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.dims is None or (
            len(shape) == len(self.dims)
            and all(not isinstance(d, int) or d == n for d, n in zip(self.dims, shape, strict=True))
        )

    def __str__(self) -> str:
        """A dimension's name is left out where a shape could not be read with it."""
        if self.dims is None:
            return f"{self.dtype} of any shape"
        is_plain = all(not isinstance(dim, str) or dim.isidentifier() for dim in self.dims)
        dims = (dim if is_plain or isinstance(dim, int) else None for dim in self.dims)
        return f"{self.dtype} {shape_text(dims)}"

    def value_info(self) -> ValueInfoProto:
        is_sequence = self.kind == "sequence"
        make = (
            helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
        )
        return make(self.name, type_code(self.dtype), self.dims)


def slot_of(name: str, declared: TypeProto) -> Slot:
    if declared.HasField("optional_type"):
        return replace(slot_of(name, declared.optional_type.elem_type), optional=True)
    if declared.HasField("sequence_type"):
        return replace(slot_of(name, declared.sequence_type.elem_type), kind="sequence")
    if declared.HasField("map_type"):
        element = slot_of(name, declared.map_type.value_type)
        return replace(element, kind="map", key=type_name(declared.map_type.key_type))
    tensor = declared.tensor_type
    dims = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in ("", "?", "None", "-1") else None)
        for dim in tensor.shape.dim
    )
    return Slot(name, type_name(tensor.elem_type), dims if tensor.HasField("shape") else None)


def input_slots(model: ModelProto) -> list[Slot]:
    weights = weight_names(model.graph)
    return [
        replace(slot_of(value.name, value.type), overridable=value.name in weights)
        for value in model.graph.input
        if model.ir_version >= 4 or value.name not in weights
    ]


def output_slots(model: ModelProto) -> list[Slot]:
    return [slot_of(value.name, value.type) for value in model.graph.output]
