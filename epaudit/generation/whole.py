"""A decoder as a plain function from tokens to logits, as its source model is called."""

from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from epaudit.backends import Network
from epaudit.base import EpauditError, replace
from epaudit.generation.export import Export
from epaudit.generation.wiring import Block, Wiring
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import with_outputs
from epaudit.model.scopes import with_branches
from epaudit.model.signature import input_slots
from epaudit.model.weights import to_array

_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def whole_sequence(network: Network, wiring: Wiring) -> Network:
    """It takes one row, of any length. Its cache is empty, and is no input."""
    if wiring.has_encoder:
        raise EpauditError(
            "a source is set beside one graph, or a decoder alone; give the encoder's or the "
            "decoder's .onnx file, and a source that returns that part"
        )
    first = network.before.get("first", network)
    branch, ones = wiring.named("branch"), np.ones((1, 1), np.int64)
    model = with_branches(first.graph, {branch: False}) if branch else first.graph
    model = with_outputs(model, [wiring.logits])
    model.graph.output[0].CopyFrom(
        next(v for v in first.graph.graph.output if v.name == wiring.logits)
    )
    feed, slots = wiring.feed(Block(ones, ones, ones), None), input_slots(model)
    model.graph.ClearField("input")
    for slot in slots:
        if slot.name in map(wiring.named, ("tokens", "mask", "positions")):
            model.graph.input.append(replace(slot, dims=(1, "sequence")).value_info())
        elif not slot.overridable:
            empty = numpy_helper.from_array(np.asarray(feed[slot.name]), slot.name)
            model.graph.initializer.append(empty)
    model.graph.ClearField("value_info")
    return first.of(model)


def frozen_switch(export: Export) -> Iterator[str]:
    """A warning, if its configuration changes the positions past a length and its graph cannot."""
    scaling = export.settings.get("rope_scaling") or export.settings.get("rope_parameters")
    scaling = scaling if isinstance(scaling, dict) else {}
    kind, key = scaling.get("rope_type") or scaling.get("type"), "original_max_position_embeddings"
    length = scaling.get(key) or export.settings.get(key)
    if kind not in ("longrope", "su") or not isinstance(length, int):
        return
    main = editable(export.editable_graph()).graph
    single = (
        t for scope in graph.all_graphs(main) for t in scope.initializer if set(t.dims) <= {1}
    )
    limits = {t.name for t in single if to_array(t).item() in (length - 1, length, length + 1)}
    if not any(n.op_type in _COMPARING and limits & set(n.input) for n in graph.all_nodes(main)):
        yield (
            f"config.json asks for other rope factors past {length:,} positions ({kind}), and the "
            "graph has no such switch, so one side of it is likely wrong; check it with --against "
            "SOURCE.py"
        )
