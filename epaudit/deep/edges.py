"""Gives single nodes the edge values of their operators, which no input may ever reach."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from epaudit.case.branches import along_branches
from epaudit.case.case import Case
from epaudit.case.cuts import Cuts
from epaudit.case.varying import Varier, elements
from epaudit.core.run import RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.deep.search import Attempt
from epaudit.frozen import replace
from epaudit.inputs.changes import Random, scalars_of
from epaudit.model import graph, operators
from epaudit.model.values import Array, Value
from epaudit.verdict.spread import flatten, is_continuous

EDGES = "edge values of single nodes"
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -3.0, 6.0, 10.0, -10.0, 2.0**-10)
_COMPUTING = {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Cast", "ReduceSum", "CumSum"}


def edge_attempts(case: Case, varier: Varier) -> Iterator[Attempt]:
    """One for each kind of node, with the shapes of the smallest sample but one."""
    if case.reference.proto is None:
        return
    calls = sorted(case.workload.samples, key=elements)
    cuts = Cuts(along_branches(case.on(calls[1:2] or calls)))
    cutter, random = cuts.cutter, np.random.default_rng([varier.seed, 2])
    main = cutter.model.graph
    varying = graph.input_dependents(main, through_shapes=False)
    weights = {tensor.name: tensor for tensor in main.initializer}
    for index in graph.one_of_each_kind(cutter.nodes):
        node = cutter.nodes[index]
        data = [
            n
            for i, n in enumerate(node.input)
            if n in varying and not operators.is_setting(node, i)
        ]
        moves_only = node.op_type in operators.EXACT - {"Relu", "Neg", "Abs"}
        if (
            not data
            or moves_only
            or node.op_type in operators.CONTRACTIONS
            or any(graph.subgraphs(node))
        ):
            continue
        with suppress(RunFailed):
            usual = cuts.case_of([index])
            (call,) = usual.workload.calls
            edges = [*_FLOATS, *scalars_of(node, weights)]
            given = read_values(call.inputs, data)
            # Negative values may lie outside its domain.
            for some in (edges, [edge for edge in edges if edge > 0]):
                values = {n: _edged(v, some, node.op_type, random) for n, v in given.items()}
                inputs = (case.executor.save(values), *call.inputs)
                edged = replace(call, inputs=inputs, variation=f"edge values of {node.op_type}")
                alone = Case.of(usual.reference, Workload((edged,)))
                if all(map(_is_modest, read_values(alone.expected.outputs).values())):
                    yield Attempt((EDGES,), alone)
                    break


def _edged(value: Value, edges: list[float], op: str, random: Random) -> Value:
    if not isinstance(value, np.ndarray) or not value.size:
        return value
    chosen: Array = np.array(edges)
    if value.dtype.kind in "iu" and op in _COMPUTING:
        top = min(np.iinfo(value.dtype).max, 2**31 - 1)
        chosen = np.array(
            [1, 2, 7, top // 2 + 1, top // 127, top, *[-1, -7] * (value.dtype.kind == "i")]
        )
    elif value.dtype.kind != "f":
        return value
    return np.asarray(random.choice(chosen, value.shape)).astype(value.dtype)


def _is_modest(value: Value) -> bool:
    """Finite, even in fp16."""
    array = flatten(value).array
    return not is_continuous(array) or bool((np.abs(array) < 6e4).all())
