"""An audit without the model's names, pictures or messages. Its figures and shapes stay."""

import re
from collections.abc import Mapping

from epaudit.base import replace
from epaudit.records import (
    Audit,
    Bisection,
    Cause,
    Coverage,
    Culprit,
    CulpritNode,
    Fault,
    TargetResult,
    Verdict,
)
from epaudit.report.allowed import allowed_of
from epaudit.report.portable import with_pins, with_texts, without_paths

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
    "binding",
    "concurrency",
    "outside",
    "race",
    "shared",
    "loop",
    "kernel",
    "ignored",
    "formula",
    "narrowed",
    "tactic",
    "limit",
    "order",
}
_CAUSE_WORDS = {
    "range": "a value leaves the range of fp16",
    "fusion": "a fusion of these nodes: it goes away when they are kept apart",
    "converter": "the copy computes something other than its original",
    "export": "the cached path differs from running the whole sequence again",
    "engine": "the engine is wrong, and a fresh build of the model is right",
    "source": "the exported graph computes something other than the model it came from",
    "quantisation": "quantisation loses this much",
    "rebound": "a CUDA graph goes on using buffers that were bound anew",
    "type": "a tensor has one type in the program, and another in the engine",
    "strides": "a tensor is not contiguous",
    "size": "a buffer is too small",
    "overlap": "an output overlaps another buffer",
    "changed-input": "an input was changed while its call was running",
    "stale-result": "a call got the result of another",
    "dynamic-shapes": "dynamic shapes: it goes away when the input shapes are fixed",
}


def anonymous_audit(audit: Audit) -> Audit:
    """Built from the allowed fields alone, with the names in those replaced."""
    anonymous: Audit = with_texts(allowed_of(_renamed(with_pins(audit))), without_paths)
    return anonymous


def anonymous_bisection(found: Bisection) -> Bisection:
    """Its releases and their outcomes."""
    steps = tuple(replace(step, reason="") for step in found.steps)
    return replace(found, model=replace(found.model, name="model.onnx"), steps=steps)


def _renamed(audit: Audit) -> Audit:
    inputs = (replace(info, name=f"input{i}", origin="") for i, info in enumerate(audit.inputs))
    withheld = len(audit.warnings)
    return replace(
        audit,
        model=replace(audit.model, name="model.onnx"),
        original=audit.original and replace(audit.original, name="original.onnx"),
        inputs=tuple(inputs),
        inputs_differ=audit.inputs_differ
        and tuple(replace(each, input="withheld", detail="") for each in audit.inputs_differ),
        results=tuple(map(_result, audit.results)),
        fingerprint=replace(audit.fingerprint, variables=impersonal(audit.fingerprint.variables)),
        coverage=audit.coverage
        and Coverage(
            variations=tuple(dict.fromkeys(map(_nameless, audit.coverage.variations))),
            not_checked=tuple(dict.fromkeys(map(_nameless, audit.coverage.not_checked))),
        ),
        reference_varies=("withheld",) * len(audit.reference_varies),
        notes=("names, pictures and logs are withheld (--anonymize)",),
        warnings=(f"{withheld} about the inputs or outputs, withheld",) if withheld else (),
    )


def _nameless(words: str) -> str:
    """A variation, a branch or a trigger."""
    words = re.sub(r"(?<=branch of ).*", "an If", words, flags=re.S)
    has_names = re.search(r"=|exactly|^any | (over|under|of) \d", words)
    return "a certain value or size" if has_names and words != "sizes of 1" else words


def _result(result: TargetResult) -> TargetResult:
    outputs = tuple(
        replace(
            o,
            name=f"output{i}",
            reason="the shape differs" if o.symptom == "shape" else o.reason,
        )
        for i, o in enumerate(result.outputs)
    )
    names = {old.name: new.name for old, new in zip(result.outputs, outputs, strict=True)}
    answers = (replace(a, outputs=tuple(map(names.__getitem__, a.outputs))) for a in result.answers)
    nodes = (replace(node, name=f"node{i}") for i, node in enumerate(result.node_errors, 1))
    metrics = {f"metric{i}": value for i, value in enumerate(result.metrics.values())}
    result = replace(
        result, outputs=outputs, answers=tuple(answers), node_errors=tuple(nodes), metrics=metrics
    )
    if agreement := result.agreement:
        holding = tuple(names[name] for name in agreement.outputs if name in names)
        result = replace(result, agreement=replace(agreement, outputs=holding))
    reason, faults = result.reason, result.faults and tuple(map(_fault, result.faults))
    if result.symptom == "error":  # of the other failures, the words are epaudit's own
        reason = "raised an error"
    elif result.verdict is Verdict.FAILED:
        reason = reason.partition(" the model on ")[0]
    elif result.verdict is Verdict.DIVERGED and not any(o.verdict.fault for o in outputs):
        reason = "it is wrong in a node, or on inputs other than the samples"
    elif result.worst and not result.verdict.clean:
        reason = f"{result.worst.name}: {result.worst.reason}"
    return replace(
        result,
        reason=reason,
        options=impersonal(result.options),
        session=impersonal(result.session),
        samples=tuple(replace(sample, label=_sizes(sample.label)) for sample in result.samples),
        cause=faults[0].cause if faults else result.cause and _cause(result.cause),
        culprit=result.culprit and _culprit(result.culprit),
        faults=faults,
    )


def impersonal(settings: Mapping[str, str]) -> dict[str, str]:
    """Those whose values cannot be a name or a path of the user's."""
    plain = re.compile(r"\d+|[Tt]rue|[Ff]alse|[A-Z_\d]+")
    return {k: v for k, v in settings.items() if k == "disabled_optimizers" or plain.fullmatch(v)}


def _fault(fault: Fault) -> Fault:
    """A remedy that names something of the user's is withheld whole: a part of it is none."""
    remedy, cause = fault.remedy, fault.cause and _cause(fault.cause)
    if remedy and (env := remedy.target.partition("@")[2]) and not env.startswith("onnxruntime"):
        remedy = replace(remedy, target=remedy.target.removesuffix(f"@{env}"))
    if remedy and (
        remedy.keep
        or remedy.shapes
        or remedy.rewrites
        or any(impersonal(each) != each for each in (remedy.session, remedy.options))
    ):
        remedy, cause = None, cause and replace(cause, fix="")
    culprit = fault.culprit and _culprit(fault.culprit)
    trigger = _nameless(fault.trigger)
    return replace(fault, cause=cause, culprit=culprit, remedy=remedy, trigger=trigger)


def _sizes(label: str) -> str:
    """Of a sweep. The label of a prompt or a step has no names."""
    return "x".join(re.findall(r"=(\d+)(?:,|$)", label)) if "=" in label else label


def _cause(cause: Cause) -> Cause:
    experiments = (
        replace(each, change="in another environment") if each.change.startswith("in ") else each
        for each in cause.experiments
    )
    onset = cause.onset and _sizes(cause.onset)
    cause = replace(cause, onset=onset, experiments=tuple(experiments))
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
        original=tuple(f"o{number}" for number in range(1, len(culprit.original) + 1)),
        costs=tuple(
            replace(
                cost, name=f"layer{number}", nodes=tuple(names[n] for n in cost.nodes if n in names)
            )
            for number, cost in enumerate(culprit.costs, 1)
        ),
        arbiter=culprit.arbiter.partition(" (")[0],
    )
