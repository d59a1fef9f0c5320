"""Makes a case of the body of each Loop and Scan, from its first iterations."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from epaudit.case.case import Case
from epaudit.core.run import Call, RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import with_outputs
from epaudit.model.proto import GraphProto, ModelProto, NodeProto
from epaudit.model.scopes import lifted
from epaudit.model.values import Value, Values

_ITERATIONS = 3  # the first often has a state of zeros


def body_cases(case: Case) -> Iterator[Case]:
    """`case` has one call, and so has each of these."""
    assert case.reference.proto
    model = editable(case.reference.proto)
    for node in model.graph.node:
        if node.op_type == "Loop" or (node.op_type == "Scan" and graph.opset(model) >= 9):
            with suppress(RunFailed, KeyError):  # its nodes then stay unchecked
                yield from _iterations(case, model, node, *graph.subgraphs(node))


def _iterations(case: Case, model: ModelProto, node: NodeProto, body: GraphProto) -> Iterator[Case]:
    reference, results = case.reference, [value.name for value in body.output]
    before = reference.of(with_outputs(model, dict.fromkeys(graph.reads(node))))
    outer = read_values(before.answer(case.workload.samples).outputs)
    alone = lifted(model, node, body, reference.slots)
    inner = reference.of(with_outputs(alone, dict.fromkeys(results)))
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
        yield (one := Case.of(inner, Workload((Call((case.executor.save(values),)),))))
        after = read_values(one.expected.outputs)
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
