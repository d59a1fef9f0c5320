"""The frozen nouns and their JSON form. Every report is made from these records alone.

Saved files and users' programs depend on these names: add fields with defaults, never remove one.
"""

import hashlib
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Literal

import msgspec

SCHEMA = 1
APPLICATION = "application"  # the label of the outputs that a captured program got
THRESHOLD = 8.0  # an excess up to this is noise. Healthy runs stay near 1

Count = Annotated[int, msgspec.Meta(ge=0)]
Error = Annotated[float, msgspec.Meta(ge=0)]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]
# What an envelope is drawn for.
_Narrowed = Literal["fp32 narrowed", "tf32 narrowed", "fp16 narrowed", "bf16 narrowed"]
Rounding = Literal[Precision, "fp16 sums", "fp32 quick", "tf32 quick", _Narrowed]
Symptom = Literal["values", "shape", "dtype", "nonfinite", "crash", "hang", "error"]
Outcome = Literal["cured", "same", "inconclusive"]
Side = Literal["target", "reference", "unknown"]
Blame = Literal["provider", "option", "calling", "fallback", "unknown", "none", "unchecked"]
Culpable = Literal["", "converter", "provider", "engine", "export"]
Change = Literal["none", "rounding", "regression", "fixed", "known", "changed", "lost", "gained"]


class Verdict(StrEnum):
    """From best to worst."""

    IDENTICAL = "identical"
    NOISE = "noise"
    SKIPPED = "skipped"
    UNSTABLE = "unstable"
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def clean(self) -> bool:
        return self in (Verdict.IDENTICAL, Verdict.NOISE)

    @property
    def fault(self) -> bool:
        return self in (Verdict.DIVERGED, Verdict.FAILED)

    @property
    def needs_explaining(self) -> bool:
        return self.fault or self is Verdict.UNSTABLE


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of every record: frozen, and written without the fields that hold their defaults."""

    def to_json(self) -> str:
        """Strict JSON: a figure that is not finite becomes null."""
        return msgspec.json.format(msgspec.json.encode(self), indent=2).decode() + "\n"


class ModelInfo(Record, frozen=True, kw_only=True):
    """The audited model."""

    name: str
    sha256: str  # of the model's bytes followed by those of its external data files
    size: int
    nodes: int | None = None
    opset: int | None = None
    graphs: tuple[str, ...] = ()  # of a folder: the files that were run
    repository: str = ""  # on the Hugging Face hub, as OWNER/NAME
    revision: str = ""  # its commit there
    hashes: tuple[str, ...] = ()  # of each of the `graphs`. With several, `sha256` is of these
    # Of a converted file; int8 for any integers.
    precision: Literal["", "fp16", "bf16", "int8"] = ""

    def is_same(self, now: "ModelInfo") -> bool:
        """Before 0.3.0, a folder with one graph had the hash of that graph's hash."""
        return self.sha256 in (now.sha256, hashlib.sha256(now.sha256.encode()).hexdigest())


class InputInfo(Record, frozen=True, kw_only=True):
    """One input of the first sample, and where it came from."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    origin: str
    changed: bool = False  # the user's array had to be converted, renamed or reshaped


class Gpu(Record, frozen=True, kw_only=True):
    """One GPU, as NVML describes it."""

    index: int  # NVML's, as nvidia-smi shows it
    name: str | None
    compute_capability: str | None
    memory: int | None
    cuda_device: int | None  # the `device_id` that CUDA gives it; None when CUDA cannot see it
    mig: bool = False


class Runtime(Record, frozen=True, kw_only=True):
    """One environment, as its worker saw it."""

    python: str
    package: str
    version: str
    numpy: str
    cuda_build: str | None = None
    packages: dict[str, str] = {}
    libraries: dict[str, str] = {}  # only those that the process really loaded

    @property
    def is_tensorrt(self) -> bool:
        """Whether it is TensorRT's own module, with no ONNX Runtime around it."""
        return self.package.startswith("tensorrt")


class Diagnosis(Record, frozen=True, kw_only=True):
    """Something wrong with a set-up, and what to do about it."""

    rule: str
    cause: str
    fix: str


class ProviderStatus(Record, frozen=True, kw_only=True):
    """Whether a provider really starts."""

    name: str
    started: bool
    reason: str = ""
    fix: str = ""
    log: str = ""  # of a start that failed


class Fingerprint(Record, frozen=True, kw_only=True):
    """A machine and one environment on it."""

    schema: int
    epaudit: str
    platform: str
    os: str
    architecture: str
    cpu: str | None
    container: bool
    gpus: tuple[Gpu, ...]
    driver: str | None
    driver_cuda: str | None
    runtime: Runtime | None
    variables: dict[str, str]
    unavailable: dict[str, str]  # field -> why it could not be read
    providers: tuple[ProviderStatus, ...] = ()
    findings: tuple[Diagnosis, ...] = ()


class Pattern(Record, frozen=True, kw_only=True):
    """The form of an error, such as a shift or a wrong column."""

    kind: str
    summary: str
    offset: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()
    items: tuple[int, ...] = ()
    value: float | None = None


class Histogram(Record, frozen=True, kw_only=True):
    """counts[i] errors lie in [2**(low + i), 2**(low + i + 1)); `exact` values have none."""

    low: Annotated[int, msgspec.Meta(ge=-1100, le=1024)]
    counts: tuple[Count, ...]
    exact: Count


class TopK(Record, frozen=True, kw_only=True):
    """How far the best scores of each row agree."""

    k: int
    top1: float  # share of rows whose best entry is the reference's
    overlap: float  # mean share of the reference's best k that are among the target's


class Pictures(Record, frozen=True, kw_only=True):
    """Small PNG files."""

    reference: bytes
    target: bytes
    difference: bytes
    caption: str


class LocalError(Record, frozen=True, kw_only=True):
    """A value that is wrong for its own part of an output, though the whole is within rounding."""

    index: tuple[int, ...]
    error: float
    allowed: float


class WrongValue(Record, frozen=True, kw_only=True):
    """One position of an output. The values are text, since they may be NaN or strings."""

    index: tuple[int, ...]
    expected: str
    got: str


class OutputResult(Record, frozen=True, kw_only=True):
    """One output of a target, at its worst sample."""

    name: str
    verdict: Verdict
    relative_error: Error | None  # L2; for integers, bools and strings, the share that differs
    excess: float | None  # error over envelope; None where there is no finite ratio
    reason: str = ""
    symptom: Symptom | None = None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    sample: int = 0
    max_error: float | None = None
    worst_index: tuple[int, ...] = ()
    cosine: float | None = None
    psnr: float | None = None
    top_k: TopK | None = None
    basis: Literal["", "floor", "envelope", "fallback", "limit", "quantisation"] = ""
    allowed_max: float | None = None  # largest absolute error that still counts as noise
    allowed_l2: float | None = None
    histogram: Histogram | None = None
    patterns: tuple[Pattern, ...] = ()
    pictures: Pictures | None = None
    reordered: bool = False  # near-tied rows were put back in order before it was judged
    local: LocalError | None = None
    values: tuple[WrongValue, ...] = ()  # at the worst positions, where it is not clean


class Placement(Record, frozen=True, kw_only=True):
    """Which providers took the nodes."""

    share: float  # of the nodes, taken by the target's own provider
    nodes: dict[str, int]
    elsewhere: tuple[str, ...] = ()  # operator types left to other providers
    estimated: bool = False  # releases before 1.24 do not list the nodes of a compiled partition


class Cost(Record, frozen=True, kw_only=True):
    """Time and memory, the latter in bytes."""

    build_seconds: float
    latency_ms: float | None = None
    host_memory: int | None = None
    gpu_memory: int | None = None
    shared: bool = False  # other work was going on, so the latency is an upper bound


class Experiment(Record, frozen=True, kw_only=True):
    """One change that was tried against a fault."""

    change: str
    outcome: Outcome


class Cause(Record, frozen=True, kw_only=True):
    """Why a target differs, as a run has shown."""

    kind: str
    summary: str
    fix: str  # a run showed that it works, unless it is for an export or for given outputs
    tensor: str | None = None
    onset: str | None = None
    experiments: tuple[Experiment, ...] = ()
    warnings: tuple[str, ...] = ()  # the runtime's own, where they bear on it


class CulpritNode(Record, frozen=True, kw_only=True):
    """One node of a culprit, for drawing it."""

    name: str
    op: str
    after: tuple[str, ...] = ()  # the culprit's own nodes that feed it


class LayerCost(Record, frozen=True, kw_only=True):
    """What the rounding of one layer of a copy does to the outputs, with all others exact."""

    name: str
    op: str
    error: float | None
    nodes: tuple[str, ...]


class Culprit(Record, frozen=True, kw_only=True):
    """The fewest nodes that were found to show a fault."""

    nodes: tuple[str, ...]
    optimizers: tuple[str, ...]
    wrong_side: Side
    minimal: bool
    arbiter: str = ""
    graph: tuple[CulpritNode, ...] = ()
    probes: int = 0
    magnify: tuple[float, ...] = ()  # if the nodes are right: the factor of each on the error
    original: tuple[str, ...] = ()  # with --against: the nodes that do the same job there
    costs: tuple[LayerCost, ...] = ()  # if the nodes are right: the costliest layers of a copy


class Remedy(Record, frozen=True, kw_only=True):
    """Every setting of a run in which the target's whole workload was clean.

    `target`, `session`, `options`, `binding` and `concurrency` are what `compare` takes. The last
    four fields say how the model was changed for that run.
    """

    target: str
    session: dict[str, str]
    options: dict[str, str]
    binding: bool = False
    concurrency: int = 1
    keep: tuple[str, ...] | None = None  # as `convert_to_fp16` takes it
    widened: bool = False  # by `convert_to_fp32`
    shapes: dict[str, tuple[int, ...]] = {}  # inputs whose shapes were fixed
    rewrites: tuple[str, ...] = ()  # in words. `fix` makes them


class SourceLine(Record, frozen=True, kw_only=True):
    """A module of the model that a graph was exported from, and where its code is."""

    module: str
    file: str
    line: int


class Fault(Record, frozen=True, kw_only=True):
    """One thing that is wrong with a target. What could not be found out is None."""

    inputs: Literal["given", "ordinary", "extreme"]
    trigger: str  # what it takes to show it, beyond one call with the sample's inputs
    cause: Cause | None
    culprit: Culprit | None
    remedy: Remedy | None  # the target's whole workload is clean under it
    sample: int = 0
    nearby: str = ""  # an input like the trigger that is clean
    command: str = ""  # that shows it again, where epaudit's own inputs provoked it
    blame: Culpable = ""  # with --against or --engine
    source: SourceLine | None = None  # where the export first departs from it
    step: int | None = None  # of a generation: the first token that it touches, from 1


class NodeError(Record, frozen=True, kw_only=True):
    """One node of a tapped run. Errors are relative L2, and None where they are not finite."""

    name: str
    op: str
    own: Error | None  # on the target's own inputs
    accumulated: Error | None  # against a run of the reference alone
    excess: float | None
    wrong: bool = False


class Answer(Record, frozen=True, kw_only=True):
    """What a difference in the outputs means for the model's task, over all samples."""

    kind: Literal["classes", "tokens", "detections", "mask", "embedding"]
    outputs: tuple[str, ...]
    changed: bool
    summary: str


class ChangedSample(Record, frozen=True, kw_only=True):
    """A sample that a target puts in another class than the reference does."""

    sample: int
    name: str  # its text, or its file
    expected: str
    got: str
    label: str = ""


class Agreement(Record, frozen=True, kw_only=True):
    """A classifier's answers on a target, beside the reference's."""

    outputs: tuple[str, ...]  # that hold them, and their scores
    samples: int
    changed: tuple[int, ...]  # their numbers, from 0
    listed: tuple[ChangedSample, ...] = ()  # the first thousand of those


class Accuracy(Record, frozen=True, kw_only=True):
    """The shares of the labelled samples that each side has right."""

    samples: int
    reference: float
    target: float
    interval: tuple[float, float]  # for the target's less the reference's, at 95%
    changed: tuple[int, ...]  # as in `Agreement`
    max_drop: float
    # Where the interval lies beside `max_drop`. "unfit": the reference is no better than chance.
    outcome: Literal["within", "beyond", "open", "unfit"]
    decides: bool  # the exit code follows from that
    needed: int | None = None  # if it is open: about how many more samples would decide


class Flip(Record, frozen=True, kw_only=True):
    """A token that a target would choose, and the reference does not."""

    prompt: str  # the label of the sequence
    step: int  # from 1
    margin: float | None  # how far the reference's logit for it lies below its best
    near_tie: bool  # rounding explains that step
    expected: str = ""
    got: str = ""
    before: str = ""  # the text that both have made until then
    expected_text: str = ""  # from there on, with each side left to itself
    got_text: str = ""


class Curve(Record, frozen=True, kw_only=True):
    """The relative error of the logits at each step of one loop."""

    label: str
    errors: tuple[Error | None, ...]
    wrong: tuple[int, ...] = ()  # steps, from 1
    flips: tuple[int, ...] = ()


class Generation(Record, frozen=True, kw_only=True):
    """A target's loop, fed the reference's tokens. Steps after the end of a text do not count."""

    tokens: int  # steps for each prompt
    compared: int  # tokens in all
    agreement: float  # the share of those that the target would choose too
    kl: float | None  # from the reference's distribution, in nats: the mean
    largest_kl: float | None
    first_difference: Flip | None
    curves: tuple[Curve, ...] = ()


class Continuation(Record, frozen=True, kw_only=True):
    """What the reference has generated from one prompt, up to the end of its text."""

    label: str
    prompt: str
    tokens: tuple[int, ...]
    text: str


class CacheUse(Record, frozen=True, kw_only=True):
    """Whose engine cache a target had, and whether the provider read it."""

    kind: Literal["own", "user", "warm"]
    used: bool


class SampleResult(Record, frozen=True, kw_only=True):
    """A target's verdict on one sample."""

    label: str
    verdict: Verdict
    relative_error: Error | None
    rows: tuple[int, ...] = ()  # where it is a batch: the numbers of the user's samples in it


class History(Record, frozen=True, kw_only=True):
    """A target beside its baseline."""

    change: Change
    recorded: Verdict
    summary: str
    placement: Placement | None = None
    latency_ms: float | None = None
    max_slowdown: float | None = None
    slowdown: float | None = None  # against the recorded release, measured in turns

    @property
    def too_slow(self) -> bool:
        """Whether its latency is over the limit."""
        return bool(self.max_slowdown and (self.slowdown or 0) > self.max_slowdown)


class Known(Record, frozen=True, kw_only=True):
    """What has become of the fault that a suite accepts on a target."""

    state: Literal["present", "gone", "other"]  # the last: the target has a different fault
    reason: str = ""


class TargetResult(Record, frozen=True, kw_only=True):
    """All that is known of one target."""

    target: str
    verdict: Verdict
    reason: str
    outputs: tuple[OutputResult, ...]
    provider: str = ""
    precision: Precision | None = None
    required: bool = False  # named by the user or recorded, so that a skip is no pass
    symptom: Symptom | None = None
    sample: int = 0  # the worst one
    fix: str = ""
    log: str = ""
    options: dict[str, str] = {}
    variables: dict[str, str | None] = {}
    runtime: Runtime | None = None
    placement: Placement | None = None
    cost: Cost | None = None
    repeatable: bool | None = None
    cache: CacheUse | None = None
    samples: tuple[SampleResult, ...] = ()
    notes: tuple[str, ...] = ()
    cause: Cause | None = None
    culprit: Culprit | None = None
    history: History | None = None
    session: dict[str, str] = {}
    binding: bool = False
    concurrency: int = 1
    faults: tuple[Fault, ...] | None = None  # `cause` and `culprit` are the first's. None in 0.1.0
    nodes_checked: float | None = None  # the share that was checked on the target's own inputs
    node_errors: tuple[NodeError, ...] = ()
    answers: tuple[Answer, ...] = ()
    metrics: dict[str, float | None] = {}  # the user's, each as its mean over the samples
    original_cost: Cost | None = None  # with --against: that of the original on this target
    generation: Generation | None = None
    known: Known | None = None
    builds: int | None = None  # the sessions or engines made for it, explanation included
    blame: Culpable = ""  # this and `source` are those of its first fault
    source: SourceLine | None = None
    agreement: Agreement | None = None  # of a classifier
    accuracy: Accuracy | None = None  # with labels

    @property
    def decision(self) -> str:
        """The outcome of its labels, if they decide on it."""
        return self.accuracy.outcome if self.accuracy and self.accuracy.decides else ""

    @property
    def findings(self) -> tuple[Fault, ...]:
        """Its `faults`; or else one with the cause of harmless noise, or with what 0.1.0 saved."""
        only = Fault(
            inputs="given", trigger="", cause=self.cause, culprit=self.culprit, remedy=None
        )
        return self.faults or (only,)

    @property
    def accepted(self) -> bool:
        """Whether all that is wrong with it is known, and leaves the exit code alone."""
        return bool(self.known and self.known.state == "present")

    @property
    def passes(self) -> bool:
        """Whether it alone would leave the exit code at 0."""
        history = self.history
        if history and (history.too_slow or history.change == "lost"):
            return False
        is_excused = self.accepted or (self.verdict is Verdict.SKIPPED and not self.required)
        return (self.decision == "within" if self.decision else self.verdict.clean) or is_excused

    @property
    def worst(self) -> OutputResult | None:
        """The output that is furthest off."""
        return max(self.outputs, key=badness, default=None)


def badness(output: OutputResult) -> tuple[int, bool, float]:
    """A key that sorts outputs from best to worst."""
    return output.verdict.severity, output.relative_error is None, output.relative_error or 0.0


class Distance(Record, frozen=True, kw_only=True):
    """How far two targets are from each other."""

    first: str
    second: str
    relative_error: Error | None


class Difference(Record, frozen=True, kw_only=True):
    """One fact that two environments do not share."""

    field: str
    before: str | None
    after: str | None


class Upgrade(Record, frozen=True, kw_only=True):
    """What `verify` says of the baseline as a whole."""

    recorded: str
    safe: bool
    changes: tuple[Difference, ...]
    reference: Verdict  # today's reference against the recorded one


class Coverage(Record, frozen=True, kw_only=True):
    """What was run beside the samples, and what an audit says nothing of."""

    variations: tuple[str, ...]
    not_checked: tuple[str, ...]


class Suspect(Record, frozen=True, kw_only=True):
    """An application's input that looks wrong; or, with the kind `none`, only its picture."""

    input: str
    kind: str
    summary: str
    pictures: tuple[bytes, ...] = ()  # PNG files: as the model sees it, and unscrambled


class InputDifference(Record, frozen=True, kw_only=True):
    """How one input of a program differs from that of another program."""

    input: str
    kind: str
    detail: str
    effect: str = ""  # on the answer
    pictures: tuple[bytes, ...] = ()  # PNG files: here, and there


class Application(Record, frozen=True, kw_only=True):
    """How a program used one session."""

    blame: Blame
    process: int
    asked: tuple[str, ...]  # providers
    ran: tuple[str, ...]
    calls: int
    kept: int
    ways: tuple[str, ...]  # the methods that it called
    threads: int  # the most calls at once
    status: int | None = None  # the program's. A signal is negative
    suspects: tuple[Suspect, ...] = ()


class Audit(Record, frozen=True, kw_only=True):
    """The result of `compare`, `record` or `verify`."""

    schema: int
    created: str
    model: ModelInfo
    reference: str
    fingerprint: Fingerprint
    inputs: tuple[InputInfo, ...]
    samples: int
    results: Annotated[tuple[TargetResult, ...], msgspec.Meta(min_length=1)]
    exit_code: int
    conclusion: str
    command: str = ""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    distances: tuple[Distance, ...] = ()
    upgrade: Upgrade | None = None
    bundle: str = ""  # what of the user's is in the bundle that was written
    reference_runtime: Runtime | None = None
    reference_varies: tuple[str, ...] = ()  # outputs in which it did not repeat itself
    coverage: Coverage | None = None  # None in 0.1.0
    application: Application | None = None
    original: ModelInfo | None = None  # with --against
    continuations: tuple[Continuation, ...] = ()  # of a generation
    name: str = ""  # that tells it from the others of a folder or a suite
    machine: str = ""  # the kind that it ran on, in a cluster
    unusable: dict[str, str] = {}  # in the first of a list: why others of it have no audit
    inputs_differ: tuple[InputDifference, ...] | None = None  # with `run --against`
    next_command: str = ""  # that looks for a repair
    batches: int | None = None  # the calls, where those hold several of the `samples` each


class Audits(Record, frozen=True, kw_only=True):
    """The result for a folder, a suite or a cluster."""

    audits: tuple[Audit, ...]  # one for each model and kind of machine
    errors: dict[str, str]  # why a model has none
    exit_code: int
    conclusion: str

    def __iter__(self) -> Iterator[Audit]:
        return iter(self.audits)

    def __len__(self) -> int:
        return len(self.audits)

    def __getitem__(self, number: int) -> Audit:
        return self.audits[number]

    @property
    def results(self) -> tuple[TargetResult, ...]:
        """Of all its audits."""
        return tuple(result for audit in self.audits for result in audit.results)


class ProgramAudit(Record, frozen=True, kw_only=True):
    """The result of `run`."""

    audits: tuple[Audit, ...]  # one for each session
    errors: dict[str, str]  # why a session has none
    status: int | None
    exit_code: int
    conclusion: str


class Figures(Record, frozen=True, kw_only=True):
    """One file on one target."""

    verdict: Verdict
    relative_error: Error | None  # of the worst output of the worst sample
    size: int
    latency_ms: float | None
    accuracy: Accuracy | None = None


class Edit(Record, frozen=True, kw_only=True):
    """One step of a repair."""

    kind: str
    summary: str
    nodes: tuple[str, ...] = ()


class Repair(Record, frozen=True, kw_only=True):
    """The result of `fix`."""

    schema: int
    model: ModelInfo
    original: ModelInfo | None
    target: str
    provider: str
    output: str | None  # None where nothing was written
    max_error: float | None
    before: Figures
    after: Figures | None
    edits: tuple[Edit, ...]
    session: dict[str, str]  # what the application must set, as -S takes it
    options: dict[str, str]  # and its provider's options
    samples: int
    unseen: int  # of those, the ones that the search never saw
    left: tuple[str, ...]  # what could not be repaired
    exit_code: int
    conclusion: str
    notes: tuple[str, ...] = ()
    max_drop: float | None = None  # where it has aimed at that
    steps: tuple[Figures, ...] = ()  # on the way from a copy to its original
    flags: str | None = None  # of trtexec, for tensorrt-native


class Step(Record, frozen=True, kw_only=True):
    """One release that a bisection tried."""

    version: str
    outcome: Literal["good", "bad", "skipped"]
    reason: str


class Bisection(Record, frozen=True, kw_only=True):
    """The result of `bisect`."""

    schema: int
    model: ModelInfo
    package: str
    last_good: str
    first_bad: str
    untested: tuple[str, ...]  # releases between the two that had to be stepped over
    steps: tuple[Step, ...]
    bundle: str = ""  # what of the user's is in the bundle that was written


class Trial(Record, frozen=True, kw_only=True):
    """One thing that `selftest` tried."""

    claim: str
    holds: bool
    error: str = ""
    audits: tuple[Audit, ...] = ()


class SelfTest(Record, frozen=True, kw_only=True):
    """The result of `selftest`."""

    provider: str
    fingerprint: Fingerprint
    trials: tuple[Trial, ...]  # none if the provider does not start
