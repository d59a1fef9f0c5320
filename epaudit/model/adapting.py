"""Gives a converted copy the inputs and outputs of its original, so that both take one sample."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto, ModelProto

from epaudit.base import EpauditError, listed
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.load import Model
from epaudit.model.signature import Slot, input_slots, output_slots
from epaudit.model.values import is_float, type_code


def matched(ours: Sequence[Slot], theirs: Sequence[Slot]) -> dict[str, Slot]:
    """Their slot for each of our names: by name, or where only one of theirs can be meant."""
    names = {slot.name for slot in ours}
    found = {slot.name: slot for slot in theirs if slot.name in names}
    left = [slot for slot in ours if slot.name not in found and not slot.overridable]
    free = [slot for slot in theirs if slot.name not in found and not slot.overridable]
    for is_named in (True, False):
        pairs = [
            (a, b)
            for a in left
            for b in free
            if _alike(a, b) and (not is_named or a.name in b.name or b.name in a.name)
        ]
        for a, b in pairs:
            if sum(a is x or b is y for x, y in pairs) == 1:
                found[a.name] = b
                left.remove(a)
                free.remove(b)
    return found


def _alike(first: Slot, second: Slot) -> bool:
    if (first.kind, is_float(first.dtype)) != (second.kind, is_float(second.dtype)):
        return False
    if first.dims is None or second.dims is None:
        return True
    sizes = zip(first.dims, second.dims, strict=False)
    fixed = (a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
    return len(first.dims) == len(second.dims) and all(fixed)


def adapted(model: ModelProto, like: ModelProto) -> ModelProto:
    """With the names and types of `like`, where they match; or itself, if it has them."""
    pairs = [
        (slot, theirs[slot.name])
        for slots in (input_slots, output_slots)
        for theirs in [matched(slots(model), slots(like))]
        for slot in slots(model)
        if slot.name in theirs and not slot.overridable
    ]
    if all((a.name, a.dtype) == (b.name, b.dtype) for a, b in pairs):
        return model
    build = Builder(model, "adapted")
    main, names = build.model.graph, {a.name: b.name for a, b in pairs}
    graph.rename(main, {taken: build.fresh() for taken in names.values()} | names)
    for ours, theirs in pairs:
        if ours.dtype != theirs.dtype and ours.kind == "tensor" and theirs.dtype != "undefined":
            _retype(build, theirs.name, ours.dtype, theirs.dtype)
    main.node.extend(build.nodes)
    graph.sort(main)
    graph.prune(main)
    return build.model


def _retype(build: Builder, name: str, dtype: str, wanted: str) -> None:
    """The inside keeps its type. A cast that an earlier adaptation added is taken out again."""
    main, inner = build.model.graph, f"{name}~{dtype}"
    declared = [value for value in (*main.input, *main.output) if value.name == name]
    for value in declared:
        value.type.tensor_type.elem_type = type_code(wanted)
    graph.rename(main, {name: inner}, declarations=False)
    for value in main.value_info:
        value.name = inner if value.name == name else value.name
    if _without_cast(main, inner, before := f"{name}~{wanted}"):
        graph.rename(main, {before: name}, declarations=False)
        graph.drop_value_info(main, {before})
    if any(value.name == name for value in main.input):
        build.cast(name, dtype, output=inner)
    elif name not in graph.defined(main):
        build.cast(inner, wanted, output=name)


def _without_cast(main: GraphProto, first: str, second: str) -> bool:
    """Whether there was one between the two values. One that leads out stays for its readers."""
    for position, node in enumerate(main.node):
        if node.op_type == "Cast" and {*node.input, *node.output} == {first, second}:
            if node.input[0] == first:
                del main.node[position]
            return True
    return False


def narrowed_to(model: ModelProto, like: ModelProto) -> ModelProto:
    """With the input sizes that `like` fixes, and the outputs that it has; or itself."""
    copy, theirs = graph.copy_of(model), matched(input_slots(model), input_slots(like))
    for value in (each for each in copy.graph.input if each.name in theirs):
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, theirs[value.name].dims or (), strict=False):
            if isinstance(size, int) and dim.dim_value <= 0:
                dim.dim_value = size
    shared = matched(output_slots(model), output_slots(like))
    holder = GraphProto(output=[value for value in copy.graph.output if value.name in shared])
    copy.graph.ClearField("output")
    copy.graph.MergeFrom(holder)
    return model if copy == model else copy


def check_signatures(copy: Model, original: Model) -> Iterator[str]:
    """Raises if the two cannot take one sample. Yields warnings on what is left unchecked."""
    ours, theirs, name = copy.editable_graph(), original.editable_graph(), copy.path.name
    inputs = matched(input_slots(ours), input_slots(theirs))
    outputs = matched(output_slots(ours), output_slots(theirs))
    for kind, slots, found in (("input", input_slots, inputs), ("output", output_slots, outputs)):
        left = [s.name for s in slots(ours) if s.name not in found and not s.overridable]
        if left and (kind == "input" or not found):
            known = listed(s.name for s in slots(theirs) if not s.overridable)
            raise EpauditError(
                f"the {kind} {listed(left)} of {name} has no plain match in {original.path.name}, "
                f"which has {known}; check --against, or give them the same names"
            )
    if extra := [slot.name for slot in output_slots(ours) if slot.name not in outputs]:
        yield f"the original has no output {listed(extra)}, so that was not compared with it"
    taken = {slot.name for slot in outputs.values()}
    if missing := [slot.name for slot in output_slots(theirs) if slot.name not in taken]:
        yield f"{name} lacks the original's output {listed(missing)}"
