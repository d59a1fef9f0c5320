"""Replaces each If by the branch that a case takes, so that its inside can be looked at."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from epaudit.case.case import Case
from epaudit.case.envelope import DrawnEnvelope
from epaudit.core.run import RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.model.cutting import with_outputs
from epaudit.model.scopes import with_branches


def along_branches(case: Case) -> Case:
    """An If stays where the samples take both its branches."""
    reference, model = case.reference, case.reference.proto
    with suppress(RunFailed):
        while model and (asked := {n.input[0] for n in model.graph.node if n.op_type == "If"}):
            conditions = reference.rewrite(with_outputs(model, sorted(asked)))
            run = case.executor.execute(conditions, Workload(case.workload.samples)).succeeded()
            seen = [read_values(file) for file in run.outputs]
            ways = {name: {bool(np.asarray(each[name]).all()) for each in seen} for name in asked}
            if not (taken := {name: way.pop() for name, way in ways.items() if len(way) == 1}):
                break
            model = with_branches(model, taken)
    if model is None or model is reference.proto:
        return case
    flat = reference.of(model)
    return replace(case, reference=flat, envelope=DrawnEnvelope(flat))
