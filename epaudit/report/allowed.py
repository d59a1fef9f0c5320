"""The fields that an anonymous report may hold. Any other, and so any new one, is left out."""

from typing import Any

from epaudit import records
from epaudit.records import Record

# Where a field can hold a name of the user's, `anonymous.py` has replaced that first.
_ALLOWED: dict[type[Record], str] = {
    records.Audit: """schema created model reference fingerprint inputs samples results exit_code
        conclusion notes warnings distances upgrade reference_runtime reference_varies coverage
        application original inputs_differ batches""",
    records.Application: "blame process asked ran calls kept ways threads status",
    records.InputDifference: "input kind detail",
    records.ModelInfo: "name sha256 size nodes opset precision",
    records.InputInfo: "name dtype shape origin changed",
    records.Fingerprint: """schema epaudit platform os architecture cpu container gpus driver
        driver_cuda runtime variables unavailable findings""",
    records.Diagnosis: "rule cause fix",
    records.Gpu: "index name compute_capability memory cuda_device mig",
    records.Runtime: "python package version numpy cuda_build packages libraries",
    records.TargetResult: """target verdict reason outputs provider precision required symptom
        sample fix options variables runtime placement cost repeatable cache samples cause culprit
        history session binding concurrency faults nodes_checked node_errors answers metrics
        original_cost generation known builds blame agreement accuracy""",
    records.Agreement: "outputs samples changed",
    records.Accuracy: """samples reference target interval changed max_drop outcome decides
        needed""",
    records.Known: "state",
    records.Generation: "tokens compared agreement kl largest_kl first_difference curves",
    records.Flip: "prompt step margin near_tie",
    records.Curve: "label errors wrong flips",
    records.OutputResult: """name verdict relative_error excess reason symptom dtype shape sample
        max_error worst_index cosine psnr top_k basis allowed_max allowed_l2 histogram patterns
        reordered local""",
    records.Pattern: "kind summary offset columns axes items value",
    records.Histogram: "low counts exact",
    records.TopK: "k top1 overlap",
    records.LocalError: "index error allowed",
    records.Placement: "share nodes elsewhere estimated",
    records.Cost: "build_seconds latency_ms host_memory gpu_memory shared",
    records.CacheUse: "kind used",
    records.SampleResult: "label verdict relative_error rows",
    records.History: "change recorded summary placement latency_ms max_slowdown slowdown",
    records.Fault: "inputs trigger cause culprit remedy sample blame step",
    records.Cause: "kind summary fix onset experiments",
    records.Experiment: "change outcome",
    records.Culprit: """nodes optimizers wrong_side minimal arbiter graph probes magnify original
        costs""",
    records.LayerCost: "name op error nodes",
    records.CulpritNode: "name op after",
    records.Remedy: "target session options binding concurrency keep widened",
    records.NodeError: "name op own accumulated excess wrong",
    records.Answer: "kind outputs changed summary",
    records.Distance: "first second relative_error",
    records.Upgrade: "recorded safe changes reference",
    records.Difference: "field before after",
    records.Coverage: "variations not_checked",
}


def allowed_of(value: Any) -> Any:
    """A record built anew from its allowed fields, at any depth. The others have their defaults."""
    if isinstance(value, Record):
        names = _ALLOWED[type(value)].split()
        return type(value)(**{name: allowed_of(getattr(value, name)) for name in names})
    return tuple(map(allowed_of, value)) if isinstance(value, tuple) else value
