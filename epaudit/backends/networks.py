"""The types in a network, and the edits of it that a target asks for."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnx import ModelProto

from epaudit.backends.run import Failure, RunFailed, Workload
from epaudit.backends.target import Network, Target
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import tapped, with_fixed_inputs
from epaudit.model.halving import halved, widened
from epaudit.model.rewrites import Rewrite
from epaudit.model.scopes import lifted
from epaudit.model.signature import Slot, input_slots
from epaudit.model.values import type_name

if TYPE_CHECKING:
    from epaudit.backends.runner import Runner


class Types(NamedTuple):
    """Of every value, at any depth. The reference knows its own operators too."""

    slots: Mapping[str, Slot]
    dtypes: Mapping[str, str]  # of the tensors, weights included


def types_of(runner: "Runner", network: Network) -> Types:
    """They take a session of the reference. Raises RunFailed."""

    def slots_in(model: ModelProto) -> dict[str, Slot]:
        opened = runner.run(network.rewrite(tapped(model)), Workload()).succeeded()
        found = {slot.name: slot for slot in (*opened.gives, *input_slots(model))}
        for node in model.graph.node:
            for inner in graph.subgraphs(node):
                with suppress(RunFailed, KeyError):  # then nothing in it is rounded or converted
                    found = slots_in(lifted(model, node, inner, found)) | found
        return found

    def types() -> Types:
        slots = slots_in(model := editable(network.graph))
        dtypes = {n: s.dtype for n, s in slots.items() if s.kind == "tensor" and not s.optional}
        for scope in graph.all_graphs(model.graph):
            weights = (*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer))
            dtypes |= {tensor.name: type_name(tensor.data_type) for tensor in weights}
        return Types(slots, dtypes)

    return types_of(runner, network.whole) if network.whole else network.once("types", types)


def rewritten(runner: "Runner", target: Target) -> Network:
    """Its network after its `rewrites`. Raises RunFailed."""

    def after(network: Network, rewrite: Rewrite) -> Network:
        return network.once(
            rewrite, lambda: network.of(rewrite.edit(network.graph, runner.dtypes(network)))
        )

    return reduce(after, target.rewrites, target.network)


def edited(runner: "Runner", target: Target) -> ModelProto:
    """The graph that a target runs. Raises RunFailed."""
    if target.network.proto is None:
        raise RunFailed(Failure("error", "start", "it is in the .ort format"))
    proto = (network := rewritten(runner, target)).graph
    if target.widened:
        proto = widened(proto, runner.store)
    elif target.converts:
        proto = halved(proto, runner.dtypes(network), runner.store, set(target.keep or ()))
    return with_fixed_inputs(proto, target.shapes) if target.shapes else proto


def file_of(runner: "Runner", target: Target) -> Path:
    """The file of that graph: the user's own, where nothing has changed. Raises RunFailed."""
    network, source = target.network, target.network.source
    edits = target.converts, target.widened, *target.shapes.items(), *target.rewrites
    if not any(edits) and network.proto is source.proto:
        return source.file
    return network.once((*edits, target.keep), lambda: runner.store.save(edited(runner, target)))
