"""Says which side is wrong, by running the culprit as the ONNX specification defines it."""

from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from epaudit.backends import Call, Network, Run, RunFailed, Runner
from epaudit.backends.networks import file_of
from epaudit.backends.values import shapes_in
from epaudit.base import replace
from epaudit.explain.finding import Finding, Ruling
from epaudit.judge import judge
from epaudit.model import graph
from epaudit.model.specification import has_ties, is_checked, is_exact_resize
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
    call = fault.run.workload.calls[fault.worst_call]
    try:
        values = values_of(runner, case.model, call)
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
    target, proto = agrees(fault.run, fault.got), case.model.proto
    nodes, opset = list(graph.all_nodes(proto.graph)), graph.opset(proto)
    if not (reference or target or fault.failure) and all(map(is_exact_resize, nodes)):
        return with_detail(shown, Ruling("target", "onnx.reference says that both are", values))
    if reference == target:
        return Ruling(words=f"onnx.reference agrees with {'both' if reference else 'neither'}")
    words = f"onnx.reference agrees with the {'reference' if reference else 'target'}"
    if doubted := next((node for node in nodes if not is_checked(node, opset)), None):
        return Ruling(words=f"the two disagree. {words}, but is unproven on this {doubted.op_type}")
    return with_detail(shown, Ruling("target" if reference else "reference", words, values))


def with_detail(shown: Finding, ruling: Ruling) -> Ruling:
    """With what makes the nodes of a cut hard to get right, where that is known."""
    case, call = shown.case, shown.case.workload.calls[0]
    shapes = shapes_in([*call.inputs, case.answers.by_sample[call.sample]])
    if any(has_ties(node, shapes) for node in case.model.graph.graph.node):
        return replace(ruling, words=f"{ruling.words}; source coordinates fall on exact ties")
    return ruling


def values_of(runner: Runner, network: Network, call: Call) -> Path:
    """The outputs that onnx.reference gives. Raises RunFailed."""
    values, model = runner.store.new_path(".values"), file_of(runner, network.reference)
    request = {"do": "run", "model": model, "inputs": call.inputs, "output": values}
    runner.ask(runner.evaluator(), request, "run", _SECONDS)
    return values


def each_node(runner: Runner, nodes: Path, values: Path) -> Path | None:
    """The outputs of a model's nodes, each worked out alone from `values`."""
    output = runner.store.new_path(".values")
    request = {"do": "nodes", "model": nodes, "values": values, "output": output}
    with suppress(RunFailed):
        runner.ask(runner.evaluator(), request, "run", _SECONDS)
        return output
    return None
