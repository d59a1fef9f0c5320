"""Says which side is wrong, by running the culprit as the ONNX specification defines it."""

from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from epaudit.backends import Run, RunFailed, Runner
from epaudit.backends.networks import file_of
from epaudit.base import replace
from epaudit.explain.finding import Finding, Ruling
from epaudit.judge import judge
from epaudit.model.weights import weight_bytes
from epaudit.records import Verdict

_SECONDS = 30
_MAX_WEIGHT_BYTES = 256 << 20


def rule(runner: Runner, shown: Finding, partial: bool = False) -> Ruling:
    """On the worst call of a fault. With `partial`, that may lack some outputs."""
    case, fault = shown.case, shown.judgement
    if fault.symptom in ("crash", "hang"):
        return Ruling("target", f"a {fault.symptom} is never right")
    if fault.verdict is Verdict.UNSTABLE or case.model.proto is None:
        return Ruling()
    if weight_bytes(case.model.proto) > _MAX_WEIGHT_BYTES:
        return Ruling(words="the culprit is too large for onnx.reference")
    values, call = runner.store.new_path(".values"), fault.run.workload.calls[fault.worst_call]
    model = file_of(runner, case.model.reference)
    request = {"do": "run", "model": model, "inputs": call.inputs, "output": values}
    try:
        runner.ask(runner.evaluator(), request, "run", _SECONDS)
    except RunFailed as error:
        why = str(error).partition(", known functions:")[0]  # which say nothing of the fault
        return Ruling(words=f"onnx.reference cannot run the culprit ({shorten(why, 200)})")
    specified = replace(case, answers=case.answers.given([call], [values]))

    def agrees(run: Run, got: Path | None) -> bool:
        return bool(
            got
            and judge(runner, specified, run.given([call], [got]), partial=partial).verdict.clean
        )

    reference = agrees(case.answers, case.answers.by_sample[call.sample])
    if reference == agrees(fault.run, fault.got):
        return Ruling(words=f"onnx.reference agrees with {'both' if reference else 'neither'}")
    if reference:
        return Ruling("target", "onnx.reference agrees with the reference", values)
    return Ruling("reference", "onnx.reference agrees with the target", values)


def by_the_book(runner: Runner, nodes: Path, values: Path) -> Path | None:
    """The outputs of a model's nodes, each worked out alone from `values`."""
    output = runner.store.new_path(".values")
    request = {"do": "nodes", "model": nodes, "values": values, "output": output}
    with suppress(RunFailed):
        runner.ask(runner.evaluator(), request, "run", _SECONDS)
        return output
    return None
