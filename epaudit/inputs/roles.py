"""Works out what each input is for, from how the graph uses it and what it is called."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct
from onnx import ModelProto, NodeProto, TensorProto

from epaudit.model import graph, operators
from epaudit.model.signature import Slot
from epaudit.model.values import is_float, is_integer
from epaudit.model.weights import to_array

_FORWARDING = operators.RESHAPING | {"Cast"}
_KEEPS_SHAPE = {"Identity", "Cast", "DequantizeLinear"}
_NEEDS_POSITIVE = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Div", 1), ("Mod", 1)}
_TABLE_READERS = {"Gather", "GatherElements", "GatherBlockQuantized"}


@dataclass
class Usage:
    table: int | None = None  # the smallest table that it indexes
    indexes: list[tuple[str, int]] = field(default_factory=list)  # other values, and their axis
    positive: bool = False
    compared_with: int | None = None
    channels: int | None = None
    width: int | None = None  # the rows of a matrix that it is multiplied by


class Role(Struct, frozen=True):
    kind: str
    usage: Usage


def roles(model: ModelProto | None, slots: list[Slot]) -> dict[str, Role]:
    usages = _usages(model, slots) if model else {}
    found = {}
    for slot in slots:
        usage = usages.get(slot.name, Usage())
        found[slot.name] = Role(_kind(slot, usage), usage)
    return found


def _kind(slot: Slot, usage: Usage) -> str:
    name, rank = slot.name.lower(), len(slot.dims or ())
    if rank >= 3 and is_float(slot.dtype) and re.search(r"past|cache", name):
        return "past"
    if "mask" in name and rank >= 2 and usage.channels is None:
        return "mask"
    if is_integer(slot.dtype):
        if "position" in name:
            return "position"
        if usage.table or usage.indexes:
            return "index"
        if re.search(r"(^|_)(seq)?len(s|gth|gths)?($|_)", name):
            return "length"
        if usage.compared_with is not None and rank <= 1:
            return "setting"
    if slot.dims and rank == 4 and (is_float(slot.dtype) or slot.dtype == "uint8"):
        channels = usage.channels or slot.dims[1]
        if channels in (1, 3) or (not isinstance(channels, int) and channels_last(slot) is False):
            return "image"
        if channels_last(slot):
            return "image"
    return "plain"


def channels_last(slot: Slot) -> bool:
    dims = slot.dims or ()
    return len(dims) >= 3 and dims[-1] in (1, 3) and dims[-3] not in (1, 3)


def _usages(model: ModelProto, slots: list[Slot]) -> dict[str, Usage]:
    users: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
    constants: dict[str, TensorProto] = {}
    for scope in graph.all_graphs(model.graph):
        constants.update((tensor.name, tensor) for tensor in scope.initializer)
        for node in scope.node:
            if node.op_type == "Constant" and (value := graph.attribute(node, "value")):
                constants[node.output[0]] = value.t
            elif node.op_type in _KEEPS_SHAPE and node.input and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
            for position, name in enumerate(node.input):
                users[name].append((node, position))
    usages = {}
    for slot in slots:
        usages[slot.name] = usage = Usage()
        pending, seen = [slot.name], {slot.name}
        while pending:
            name = pending.pop()
            for node, position in users[name]:
                _note(usage, node, position, constants, direct=name == slot.name)
                if node.op_type in _FORWARDING and position == 0:
                    pending += set(node.output) - seen
                    seen.update(node.output)
    return usages


def _note(
    usage: Usage, node: NodeProto, position: int, constants: dict[str, TensorProto], direct: bool
) -> None:
    op = node.op_type
    other = constants.get(node.input[1 - position]) if position < 2 <= len(node.input) else None
    if op in _TABLE_READERS and position == 1:
        axis = found.i if (found := graph.attribute(node, "axis")) else 0
        if other is None:
            usage.indexes.append((node.input[0], axis))
        elif -len(other.dims) <= axis < len(other.dims):
            usage.table = min(other.dims[axis], usage.table or other.dims[axis])
    elif (op, position) == ("RoiAlign", 2):
        usage.indexes.append((node.input[0], 0))
    elif op == "EmbedLayerNormalization" and position < 2:
        if table := constants.get(node.input[4 if position else 2]):
            usage.table = table.dims[0]
    elif (op, position) in _NEEDS_POSITIVE:
        usage.positive = True
    elif other is None:
        return
    elif op == "Equal" and other.data_type in (TensorProto.INT64, TensorProto.INT32):
        if set(other.dims) <= {1} and usage.compared_with is None:
            usage.compared_with = int(to_array(other).item())
    elif op == "Conv" and direct and position == 0 and len(other.dims) > 1:
        groups = graph.attribute(node, "group")
        usage.channels = other.dims[1] * (groups.i if groups else 1)
    elif op == "MatMul" and direct and position == 0 and len(other.dims) == 2:
        usage.width = other.dims[0]
