"""The workloads of a search for inputs that provoke a fault. The seed fixes them."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from epaudit.backends import Call, RunFailed, Runner, Workload, read_values
from epaudit.backends.values import elements
from epaudit.base import replace
from epaudit.explain.cuts import Cuts
from epaudit.inputs.changes import Random, scalars_of
from epaudit.judge import Case, answered
from epaudit.judge.branches import along_branches
from epaudit.judge.spread import flatten, is_continuous
from epaudit.judge.varier import Answered, Varier, distinct
from epaudit.model import graph, operators
from epaudit.model.values import Array, Value

_AT_ONCE = 8  # variations for one session
_LINEAR = 1 << 20  # values in one tensor
_REPEATS, _THREADS = 24, 4
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -3.0, 6.0, 10.0, -10.0, 2.0**-10)
_COMPUTING = {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Cast", "ReduceSum", "CumSum"}


class Attempt(NamedTuple):
    """A case to check every target on, and what it covers."""

    covers: tuple[str, ...]
    case: Case


def ordinary_attempts(runner: Runner, case: Case, varier: Varier) -> Iterator[Attempt]:
    """Inputs that an application may well have, and ways in which it may call."""
    variations, known = varier.variations, list(case.workload.samples)
    choices = itertools.chain(variations.ordinary(), variations.further())
    answers = itertools.chain(
        map(partial(varier.first_of, runner), choices),
        _growing(runner, case, varier) if case.model.proto else (),
    )
    while some := list(itertools.islice(answers, _AT_ONCE)):
        if new := distinct(some, known):
            known += [each.call for each in new]
            case = case.plus(new)
            yield Attempt(tuple(each.call.variation for each in new), case.only(new))
    if not variations.light:  # the usual sample is what takes the time
        known = sorted(known, key=elements)[: _AT_ONCE // 2]
    rising = sorted(known[: 8 * _AT_ONCE], key=elements)
    mixed = random.Random(varier.seed).sample(rising, len(rising))
    if rising[1:]:
        yield Attempt(("calls in other orders",), case.on([*rising, *reversed(rising), *mixed]))
    repeats = _REPEATS if variations.light else _THREADS
    yield Attempt(("repeated calls",), case.on(rising[-1:] * repeats))
    together: list[Call] = [*itertools.islice(itertools.cycle(mixed), repeats * 2)]
    yield Attempt(("concurrent calls",), case.on(together, _THREADS))


def extreme_attempts(runner: Runner, case: Case, varier: Varier) -> Iterator[Attempt]:
    """One for each, as any of them may end the session."""
    for each in filter(None, map(partial(varier.first_of, runner), varier.variations.extreme())):
        yield Attempt((each.call.variation,), case.only([each]))


def _growing(runner: Runner, case: Case, varier: Varier) -> Iterator[Answered]:
    """Work that grows with the square of a length would fill the memory at the next one."""
    has_attention = any(
        "Attention" in op or "Suppression" in op for op in graph.operators_in(case.model.proto)
    )
    for variation in varier.variations.growing():
        if (each := varier.answer(runner, variation)) is None:
            return
        yield each
        with suppress(RunFailed):
            sizes = Cuts(runner, along_branches(runner, case.only([each]))).sizes().values()
            if not has_attention and max(sizes, default=0) < _LINEAR:
                continue
        return


def edge_attempts(runner: Runner, case: Case, varier: Varier) -> Iterator[Attempt]:
    """Each kind of node alone, on the edge values of its operator, which no input may reach.

    It has the shapes of the smallest sample but one.
    """
    if case.model.proto is None:
        return
    calls = sorted(case.workload.samples, key=elements)
    cuts = Cuts(runner, along_branches(runner, case.on(calls[1:2] or calls)))
    cutter, chance = cuts.cutter, np.random.default_rng([varier.seed, 2])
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
                values = {n: _edged(v, some, node.op_type, chance) for n, v in given.items()}
                inputs = (runner.save(values), *call.inputs)
                edged = replace(call, inputs=inputs, variation=f"edge values of {node.op_type}")
                alone = answered(runner, usual.model, Workload((edged,)))
                if all(map(_is_modest, read_values(alone.answers.outputs).values())):
                    yield Attempt(("edge values of single nodes",), alone)
                    break


def _edged(value: Value, edges: list[float], op: str, chance: Random) -> Value:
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
    return np.asarray(chance.choice(chosen, value.shape)).astype(value.dtype)


def _is_modest(value: Value) -> bool:
    """Finite, even in fp16."""
    array = flatten(value).array
    return not is_continuous(array) or bool((np.abs(array) < 6e4).all())
