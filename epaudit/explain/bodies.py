"""Makes a case of the body of each Loop and Scan, from its first iterations."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from epaudit.backends import Call, RunFailed, Runner, Workload, read_values
from epaudit.backends.networks import types_of
from epaudit.judge import Case, answered
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import with_outputs
from epaudit.model.scopes import lifted
from epaudit.model.values import Value, Values

_ITERATIONS = 3  # the first often has a state of zeros


def body_cases(runner: Runner, case: Case) -> Iterator[Case]:
    """`case` has one call, and so has each of these."""
    model = editable(case.model.graph)
    for node in model.graph.node:
        if node.op_type == "Loop" or (node.op_type == "Scan" and graph.opset(model) >= 9):
            with suppress(RunFailed, KeyError):  # its nodes then stay unchecked
                yield from _iterations(runner, case, model, node, *graph.subgraphs(node))


def _iterations(
    runner: Runner, case: Case, model: ModelProto, node: NodeProto, body: GraphProto
) -> Iterator[Case]:
    network, results = case.model, [value.name for value in body.output]
    before = network.of(with_outputs(model, dict.fromkeys(graph.reads(node))))
    outer = read_values(runner.answer(before, case.workload.samples).outputs)
    alone = lifted(model, node, body, types_of(runner, network).slots)
    inner = network.of(with_outputs(alone, dict.fromkeys(results)))
    scanned = graph.attribute(node, "num_scan_inputs")
    given = node.input[: len(node.input) - scanned.i] if scanned else node.input[1:]
    state = [outer[name] if name else np.array(True) for name in given]
    for number in range(_ITERATIONS):
        fed = _scan_inputs(node, outer, state, number) if scanned else None
        if not scanned and np.all(np.asarray(state[0])):
            is_due = not node.input[0] or np.all(number < np.asarray(outer[node.input[0]]))
            fed = [np.array(number, np.int64), *state] if is_due else None
        if fed is None:
            return
        values = outer | dict(zip((value.name for value in body.input), fed, strict=True))
        yield (one := answered(runner, inner, Workload((Call((runner.save(values),)),))))
        after = read_values(one.answers.outputs)
        state = [after[name] for name in results[: len(state)]]


def _scan_inputs(
    node: NodeProto, outer: Values, state: list[Value], number: int
) -> list[Value] | None:
    axes, backwards = (graph.attribute(node, f"scan_input_{n}") for n in ("axes", "directions"))
    fed = list(state)
    for position, name in enumerate(node.input[len(state) :]):
        array, axis = np.asarray(outer[name]), axes.ints[position] if axes else 0
        if number >= array.shape[axis]:
            return None
        index = -1 - number if backwards and backwards.ints[position] else number
        fed.append(np.asarray(array.take(index, axis)))
    return fed
