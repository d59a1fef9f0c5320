"""Leaves padded positions out of the comparison of an export with its source."""

import numpy as np

from epaudit.backends import Run, Runner, read_values
from epaudit.base import replace
from epaudit.inputs.roles import roles
from epaudit.judge import Case
from epaudit.model.signature import input_slots


def without_padding(runner: Runner, case: Case, run: Run) -> Case | None:
    """With the run's own values as the answers there. None if nothing is padded.

    A position that may attend to nothing has no right value, and each kernel gives another.
    """
    slots = input_slots(case.model.graph)
    masks = [name for name, role in roles(case.model.graph, slots).items() if role.kind == "mask"]
    right, files = case.answers.by_sample, {}
    for call, file in zip(run.workload.calls, run.outputs, strict=False):
        expected, got = read_values(right[call.sample]), read_values(file)
        for mask in (np.asarray(each) for each in read_values(call.inputs, masks).values()):
            for name, value in expected.items() if mask.ndim == 2 and not mask.all() else ():
                own = got.get(name)
                if not (isinstance(value, np.ndarray) and np.shape(own) == value.shape):  # type: ignore[arg-type]
                    continue
                # By row and position; or, as a cache is, by row, head and position.
                for axis in (a for a in (1, 2) if value.ndim > a + 1 and a == value.ndim - 2):
                    if len(value) == len(mask) and value.shape[axis] <= mask.shape[1]:
                        shown = mask[:, mask.shape[1] - value.shape[axis] :] != 0
                        shape = (len(mask), *[1] * (axis - 1), -1, 1)
                        expected[name] = np.where(shown.reshape(shape), value, np.asarray(own))
                        files[call] = runner.save(expected)
    if not files:
        return None
    calls = run.workload.calls
    return replace(
        case, answers=case.answers.given(calls, (files.get(c, right[c.sample]) for c in calls))
    )
