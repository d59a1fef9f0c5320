"""An audit without the model's names, pictures or messages. Its figures and shapes stay."""

import re

from msgspec.structs import replace

from epaudit.records import Audit, Cause, Culprit, CulpritNode, TargetResult, Verdict

# The summaries and fixes of other causes can quote a name from the model.
_PLAIN_CAUSES = {
    "optimizer",
    "tf32",
    "precision",
    "version",
    "reference",
    "sensitive",
    "unknown",
    "stale-cache",
    "intermittent",
}
_CAUSE_WORDS = {
    "range": "a value leaves the range of fp16",
    "dynamic-shapes": "dynamic shapes: it goes away when the input shapes are fixed",
}


def anonymous_audit(audit: Audit) -> Audit:
    inputs = (replace(info, name=f"input{i}", origin="") for i, info in enumerate(audit.inputs))
    withheld = len(audit.warnings)
    return replace(
        audit,
        model=replace(audit.model, name="model.onnx"),
        inputs=tuple(inputs),
        results=tuple(map(_result, audit.results)),
        command="",
        notes=("names, pictures and logs are withheld (--anonymize)",),
        warnings=(f"{withheld} about the inputs or outputs, withheld",) if withheld else (),
    )


def _result(result: TargetResult) -> TargetResult:
    outputs = tuple(
        replace(
            o,
            name=f"output{i}",
            pictures=None,
            reason="the shape differs" if o.symptom == "shape" else o.reason,
        )
        for i, o in enumerate(result.outputs)
    )
    result = replace(result, outputs=outputs)
    reason = result.reason
    if result.verdict is Verdict.FAILED:
        reason = reason.partition(": ")[0]
    elif result.worst and not result.verdict.clean:
        reason = f"{result.worst.name}: {result.worst.reason}"
    return replace(
        result,
        reason=reason,
        log="",
        notes=(),
        options={
            key: value
            for key, value in result.options.items()
            if re.fullmatch(r"\d+|True|False|[A-Z_\d]+", value)
        },
        samples=tuple(replace(sample, label=_sizes(sample.label)) for sample in result.samples),
        cause=result.cause and _cause(result.cause),
        culprit=result.culprit and _culprit(result.culprit),
    )


def _sizes(label: str) -> str:
    return "x".join(re.findall(r"=(\d+)(?:,|$)", label))


def _cause(cause: Cause) -> Cause:
    cause = replace(cause, tensor=None, onset=cause.onset and _sizes(cause.onset))
    if cause.kind in _PLAIN_CAUSES:
        return cause
    return replace(cause, summary=_CAUSE_WORDS.get(cause.kind, f"its kind is {cause.kind}"), fix="")


def _culprit(culprit: Culprit) -> Culprit:
    names = {name: f"n{number}" for number, name in enumerate(culprit.nodes, 1)}
    graph = (
        CulpritNode(name=names[n.name], op=n.op, after=tuple(names[a] for a in n.after))
        for n in culprit.graph
    )
    return replace(
        culprit,
        nodes=tuple(names.values()),
        graph=tuple(graph),
        arbiter=culprit.arbiter.partition(" (")[0],
    )
