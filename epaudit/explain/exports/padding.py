"""Leaves padded positions out of the comparison of an export with its source."""

from pathlib import Path

import numpy as np

from epaudit.backends import Call, Runner, read_values
from epaudit.base import replace
from epaudit.inputs.roles import roles
from epaudit.judge import Case, Judgement, judge
from epaudit.model.signature import input_slots
from epaudit.model.values import Array
from epaudit.records import Verdict


def without_padding(runner: Runner, case: Case, seen: Judgement) -> Judgement:
    """A position that may attend to nothing has no right value, and each kernel gives another."""
    if seen.verdict is not Verdict.DIVERGED:
        return seen
    model, run, right = case.model.graph, seen.run, case.answers.by_sample
    masks = [name for name, role in roles(model, input_slots(model)).items() if role.kind == "mask"]
    if not masks:
        return seen

    def answer(call: Call) -> Path:
        expected, got = read_values(right[call.sample]), read_values(run.by_sample[call.sample])
        for mask in map(np.asarray, read_values(call.inputs, masks).values()):
            for name in expected.keys() & got.keys() if mask.ndim == 2 else ():
                expected[name] = _merged(mask, np.asarray(expected[name]), np.asarray(got[name]))
        return runner.save(expected)

    calls = run.workload.samples
    unpadded = replace(case, answers=case.answers.given(calls, map(answer, calls)))
    return judge(runner, unpadded, run, partial=True)


def _merged(mask: Array, expected: Array, got: Array) -> Array:
    """By row and position; or, as a cache is, by row, head and position."""
    rows, length = mask.shape
    is_alike = expected.shape == got.shape and expected.ndim in (3, 4) and len(got) == rows
    if not (is_alike and 0 < got.shape[-2] <= length):
        return expected
    shown = mask[:, length - got.shape[-2] :] != 0
    return np.where(shown.reshape(rows, *[1] * (got.ndim - 3), -1, 1), expected, got)
