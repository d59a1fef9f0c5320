"""A graph as text: one line for each value that it is given, and one for each node."""

from collections.abc import Iterator, Mapping

from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

from epaudit.base import shape_text
from epaudit.model.builder import editable
from epaudit.model.signature import slot_of
from epaudit.model.values import type_name
from epaudit.model.weights import extent_of, to_array

_SHOWN_VALUES = 8  # of a constant; a larger one gets only its shape


def listing(model: ModelProto, seen: Mapping[str, str]) -> str:
    """`seen` has the type and shape that each value had in a run."""
    opsets = ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in model.opset_import)
    return "\n".join([f"opset  {opsets}", *_lines(editable(model).graph, seen)]) + "\n"


def _lines(scope: GraphProto, seen: Mapping[str, str]) -> Iterator[str]:
    def typed(name: str) -> str:
        return f"{name}: {seen[name]}" if name in seen else name

    for value in scope.input:
        declared = str(slot_of(value.name, value.type))
        given = f", given {seen[value.name]}" if seen.get(value.name, declared) != declared else ""
        yield f"input  {value.name}: {declared}{given}"
    yield from (f"weight {tensor.name}: {_tensor(tensor)}" for tensor in scope.initializer)
    for node in scope.node:
        op = ".".join(filter(None, (node.domain, node.op_type)))
        plain = (f"{a.name}={_attribute(a)}" for a in node.attribute if not a.HasField("g"))
        arguments = ", ".join([*(name or '""' for name in node.input), *plain])
        named = f"  # {node.name}" * bool(node.name)
        yield f"{', '.join(map(typed, filter(None, node.output)))} = {op}({arguments}){named}"
        for attribute in (each for each in node.attribute if each.HasField("g")):
            yield f"  {attribute.name}:"
            yield from (f"    {line}" for line in _lines(attribute.g, seen))
    yield f"output {', '.join(value.name for value in scope.output)}"


def _tensor(tensor: TensorProto) -> str:
    text = f"{type_name(tensor.data_type)} {shape_text(tensor.dims)}"
    if extent_of(tensor) or (values := to_array(tensor)).size > _SHOWN_VALUES:
        return text
    return f"{text} = [{', '.join(map(str, values.ravel()))}]"


def _attribute(attribute: AttributeProto) -> str:
    if attribute.HasField("t"):
        return _tensor(attribute.t)
    singles = {
        AttributeProto.INT: str(attribute.i),
        AttributeProto.FLOAT: f"{attribute.f:.8g}",
        AttributeProto.STRING: repr(attribute.s.decode(errors="replace")),
    }
    items = [
        *map(str, attribute.ints),
        *(f"{number:.8g}" for number in attribute.floats),
        *(repr(text.decode(errors="replace")) for text in attribute.strings),
    ]
    shown = [*items[: 2 * _SHOWN_VALUES], *["..."] * (len(items) > 2 * _SHOWN_VALUES)]
    return singles.get(attribute.type, f"[{', '.join(shown)}]")
