"""Says which side is wrong, by running the culprit as the ONNX specification defines it."""

from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from msgspec import Struct

from epaudit.core.run import Run, RunFailed, Workload
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.model.weights import weight_bytes
from epaudit.records import Side, Verdict
from epaudit.runtime.executor import Executor

_SECONDS = 30
_MAX_WEIGHT_BYTES = 256 << 20


class Ruling(Struct, frozen=True):
    """Which side is wrong, and why that is thought."""

    side: Side = "unknown"
    words: str = ""
    values: Path | None = None  # the specification's outputs


NO_RULING = Ruling()


def rule(shown: Shown, partial: bool = False) -> Ruling:
    """On the worst call of a fault. With `partial`, that may lack some outputs."""
    case, fault, executor = shown.case, shown.fault, shown.case.executor
    if fault.symptom in ("crash", "hang"):
        return Ruling("target", f"a {fault.symptom} is never right")
    if fault.verdict is Verdict.UNSTABLE or case.reference.proto is None:
        return NO_RULING
    if weight_bytes(case.reference.proto) > _MAX_WEIGHT_BYTES:
        return Ruling(words="the culprit is too large for onnx.reference")
    values, call = executor.store.new_path(".values"), fault.run.workload.calls[fault.worst_call]
    model = case.reference.configuration.model
    request = {"do": "run", "model": model, "inputs": call.inputs, "output": values}
    try:
        executor.ask(executor.evaluator(), request, "run", _SECONDS)
    except RunFailed as error:
        why = str(error).partition(", known functions:")[0]  # which say nothing of the fault
        return Ruling(words=f"onnx.reference cannot run the culprit ({shorten(why, 200)})")
    once = Workload((call,))
    specified = replace(case, expected=Run(case.expected.configuration, once, (values,)))

    def agrees(run: Run, got: Path | None) -> bool:
        one = Run(run.configuration, once, (got,) if got else ())
        return bool(got) and specified.judge(one, partial=partial).verdict.clean

    reference = agrees(case.expected, case.expected.by_sample[call.sample])
    if reference == agrees(fault.run, fault.got):
        return Ruling(words=f"onnx.reference agrees with {'both' if reference else 'neither'}")
    if reference:
        return Ruling("target", "onnx.reference agrees with the reference", values)
    return Ruling("reference", "onnx.reference agrees with the target", values)


def by_the_book(executor: Executor, nodes: Path, values: Path) -> Path | None:
    """The outputs of a model's nodes, each worked out alone from `values`."""
    output = executor.store.new_path(".values")
    request = {"do": "nodes", "model": nodes, "values": values, "output": output}
    with suppress(RunFailed):
        executor.ask(executor.evaluator(), request, "run", _SECONDS)
        return output
    return None
