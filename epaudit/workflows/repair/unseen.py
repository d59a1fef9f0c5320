"""Samples that a repair is checked on, and that its search never sees."""

import itertools
from collections.abc import Iterator

import numpy as np

from epaudit.backends import Call, Runner, Workload, read_values
from epaudit.inputs.roles import roles
from epaudit.inputs.variations import Variation
from epaudit.judge import Case
from epaudit.judge.varier import Answered
from epaudit.model.signature import input_slots
from epaudit.model.values import Value, Values, is_float, name_of

_HELD_BACK = 4  # one in so many of the samples
_NEW = 2
_MOVED = 0.02  # of a value, and so far more than any rounding that is repaired


def held_back(case: Case) -> list[Call]:
    return list(case.samples[_HELD_BACK - 1 :: _HELD_BACK])


def new_samples(runner: Runner, case: Case, seed: int) -> list[Answered]:
    """Like the case's own, with their floats moved a little and their tokens in another order."""
    first = 1 + max(10**6, *case.answers.by_sample)
    some = _answered(runner, case, np.random.default_rng([seed, first]), first)
    return list(itertools.islice(some, _NEW))


def _answered(
    runner: Runner, case: Case, random: np.random.Generator, first: int
) -> Iterator[Answered]:
    kinds = {
        n: role.kind for n, role in roles(case.model.proto, input_slots(case.model.graph)).items()
    }
    for number, call in enumerate(itertools.islice(itertools.cycle(case.samples), 2 * _NEW), first):
        values = read_values(call.inputs)
        moved: Values = {
            name: _moved(value, kinds.get(name, ""), random) for name, value in values.items()
        }
        new = Call((runner.save(moved),), number)
        if run := runner.run(case.model.reference, Workload((new,))).outputs:
            yield Answered(Variation(""), new, run[0])


def _moved(value: Value, kind: str, random: np.random.Generator) -> Value:
    if (
        not isinstance(value, np.ndarray)
        or value.size < 2
        or kind in ("mask", "position", "length", "setting")
    ):
        return value
    if is_float(name_of(value)):
        scale = 1 + _MOVED * random.uniform(-1, 1, value.shape)
        return (value.astype(np.float64) * scale).astype(value.dtype)
    width = value.shape[-1]
    if width < 4:
        return np.roll(value, 1)
    order, half = np.arange(width), max(3, width // 2)  # marks and padding keep their places
    order[1:half] = np.roll(order[1:half], random.integers(1, half - 1))
    return np.ascontiguousarray(value[..., order])
