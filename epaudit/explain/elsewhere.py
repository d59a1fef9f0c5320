"""Explains outputs that were made elsewhere. Nothing can run there, so suspects are ruled out."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from epaudit.backends import Run, RunFailed, Runner, read_values
from epaudit.base import replace
from epaudit.explain import arbiter
from epaudit.explain.finding import Finding
from epaudit.explain.ranges import first_overflow
from epaudit.judge import Case, Judgement, check, judge
from epaudit.records import Cause, Precision

_COARSER: dict[Precision, tuple[Precision, ...]] = {"fp32": ("fp16", "tf32"), "tf32": ("fp16",)}


def cause_elsewhere(runner: Runner, case: Case, fault: Judgement) -> Cause:
    """Its kind is `outside` only when fp16 is not the reason, and the reference is shown right."""
    run = fault.run
    if fitting := list(_coarser(runner, case, run)):
        fix = f"give --outputs-precision {' or '.join(fitting)}, if they were made at that"
        summary = f"rounding at {' or '.join(fitting)} explains them"
        return Cause(kind="precision", summary=summary, fix=fix)
    with suppress(RunFailed):
        if cause := _of_fp16(runner, case, fault):
            return cause
    ruling = arbiter.rule(runner, Finding(case, fault), partial=True)
    if ruling.side == "reference":
        return Cause(kind="reference", summary="onnx.reference agrees with them", fix="")
    # The evaluator's own message, in brackets, may quote the model.
    kind, words = "outside" if ruling.side == "target" else "unknown", ruling.words.split(" (")[0]
    summary = f"fp16 does not explain them, and {words or 'the reference cannot be checked'}"
    return Cause(kind=kind, summary=summary, fix=_if_from_the_source(case) * (kind == "outside"))


def _coarser(runner: Runner, case: Case, run: Run) -> Iterator[Precision]:
    """TF32 rounds as fp16 does, but for its results, which stay in fp32."""
    for precision in _COARSER.get(run.target.precision, ()):
        coarser = replace(run, target=replace(run.target, precision=precision))
        if not judge(runner, case, coarser, partial=True).verdict.fault:
            yield precision
            if _are_halves(run):
                return


def _are_halves(run: Run) -> bool:
    values = read_values(run.outputs[0]).values()
    floats = (each for each in values if isinstance(each, np.ndarray) and each.dtype.kind == "f")
    with np.errstate(over="ignore"):
        return all(np.array_equal(a, a.astype(np.float16), equal_nan=True) for a in floats)


def _if_from_the_source(case: Case) -> str:
    """They may be right, and the graph wrong."""
    is_torch = bool(case.model.proto and "torch" in case.model.graph.producer_name)
    first = "call eval() before you take them. Then " * is_torch
    return (
        f"if they come from {'PyTorch' if is_torch else 'the model that was exported'}, {first}"
        "suspect the export, in which tracing may have frozen a branch or a size: --against "
        "SOURCE.py finds the place"
    )


def _of_fp16(runner: Runner, case: Case, fault: Judgement) -> Cause | None:
    if case.model.proto is None or fault.symptom in ("shape", "dtype"):
        return None
    halved = replace(case.model.reference, precision="fp16", is_reference=False)
    ours = check(runner, case.on(case.workload.samples), halved)
    theirs = replace(fault.run, target=ours.run.target)
    stray = first_overflow(runner, case)
    is_wrong, in_fp16 = not (ours.failure or ours.verdict.clean), replace(case, answers=ours.run)
    if is_wrong and not judge(runner, in_fp16, theirs, partial=True).verdict.fault:
        summary = f"the model gives the same in fp16{f': {stray}' if stray else ''}"
        return Cause(kind="range", summary=summary, fix="", tensor=stray.name if stray else None)
    if stray and fault.symptom == "nonfinite":  # which the CPU provider may hide
        return Cause(kind="range", summary=f"fp16 may be the reason: {stray}", fix="")
    return None
