"""Makes the record of an audit: a result for each target, and what holds for them all."""

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from onnx import TensorProto

from epaudit.backends import Network, Runner
from epaudit.backends.spec.backend import MENDED
from epaudit.backends.survey import fingerprint_of
from epaudit.base import joined, listed, mapped, replace
from epaudit.explain.finding import Check
from epaudit.judge import Case
from epaudit.judge.answers.tokens import generation_of
from epaudit.judge.branches import branches_taken, untaken
from epaudit.judge.checks import threads_for, varying_outputs
from epaudit.judge.dataset import check_max_drop
from epaudit.model import graph
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.load import Model
from epaudit.model.quantisation import quantises
from epaudit.options import Options, source_parts
from epaudit.records import SCHEMA, Audit, Coverage, Fingerprint, Runtime, TargetResult, Verdict
from epaudit.workflows.audit import Audited, measured
from epaudit.workflows.summary.commands import from_here, repair_command
from epaudit.workflows.summary.conclusion import conclude
from epaudit.workflows.summary.known import unused, with_known
from epaudit.workflows.summary.meanings import distances, metrics_of, with_answers, with_samples
from epaudit.workflows.summary.names import Names
from epaudit.workflows.summary.prompts import with_generation, with_prompts
from epaudit.workflows.summary.results import result_of

_NOT_IF_QUICK = ("single nodes", "the reference itself", "hidden overflow", "randomness")
Amend = Callable[[Check, TargetResult], TargetResult]


def summarised(
    runner: Runner, audited: Audited, options: Options, amend: Amend = lambda each, result: result
) -> Audit:
    """Before it is redacted. `amend` has the last word on each result."""
    case, checks, gaps = audited.case, audited.checks, audited.gaps
    check_max_drop(case.dataset, options)
    reference, model = case.answers.target, case.tested.source
    threads = 1 if options.metric or case.copy else threads_for(runner, case)
    own = mapped(partial(_result, runner, case, options), checks, threads)
    if any(each.findings or each.node_errors or each.culprit for each in checks):
        own = map(Names([case.model.source, model]).in_result, own)
    results = [
        with_known(amend(*pair), options.known or ()) for pair in zip(checks, own, strict=True)
    ]
    # A user's cache is for one precision. Once one target has used it, it has been checked.
    if any(r.cache and r.cache.kind == "user" and r.cache.used for r in results):
        spare = (r.cache and r.verdict is Verdict.SKIPPED for r in results)
        results = [
            replace(r, required=False) if s else r for r, s in zip(results, spare, strict=True)
        ]
    varying = tuple(sorted(varying_outputs(runner, case)))
    warnings = (*case.warnings, *_about_the_reference(case, varying), *gaps.doubts, *gaps.warnings)
    warnings += tuple(unused(options.known or (), results))
    doubt = f"The {'copy' if case.copy else 'reference'} is in doubt." * bool(gaps.doubts)
    doubt = "The reference does not repeat itself." if varying else doubt
    runtime = runner.runtime(reference)
    release = f"{runtime.package} {runtime.version}"
    helped = ", mended with onnx.reference" * (reference.backend is MENDED)
    machine = _machine(runner, checks, runtime)
    on_gpu = any(each.target.traits.gpu and each.verdict is not Verdict.SKIPPED for each in checks)
    gpu_idle = bool(machine.gpus) and not (options.targets or on_gpu)
    right = "original" if case.copy else "reference"
    code, words = conclude(results, gpu_idle, bool(warnings), doubt, right)
    source = _source_name(options)
    words += f" The export matches {source}." * (bool(source) and code == 0)
    if options.quick and code != 1:
        words += f" With --quick, {joined(_NOT_IF_QUICK)} were not checked."
    audit = Audit(
        schema=SCHEMA,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=replace(model.info, precision=_held_in(case.tested)),
        original=case.model.source.info if case.copy else None,
        reference=f"{reference.traits.name} without graph optimisation, {release}{helped}"
        + f"; the export itself against {source}" * bool(source),
        reference_runtime=case.answers.runtime or runtime,
        fingerprint=machine,
        inputs=case.inputs,
        samples=case.count(case.samples),
        batches=len(case.samples) if case.dataset and case.dataset.is_batched else None,
        results=tuple(results),
        exit_code=code,
        conclusion=words,
        command=options.command,
        next_command=repair_command(runner, case, checks, results, options),
        notes=tuple(_model_notes(model)),
        warnings=warnings,
        coverage=_coverage(runner, audited, results, options),
        reference_varies=varying,
        distances=distances(runner, case, checks),
    )
    return with_prompts(audit, case.script) if case.script else audit


def with_conversion(runner: Runner, audit: Audit, case: Case, options: Options) -> Audit:
    """A converted file that has no original beside it was only judged against itself."""
    is_quantised = audit.model.precision == "int8"
    if case.copy or not audit.model.precision:
        return audit
    path = case.model.source.path
    is_withheld = options.anonymize or path.is_relative_to(runner.store.folder)
    model = "MODEL" if is_withheld else shlex.quote(from_here(path))
    words = (
        f"The conversion to {'integers' if is_quantised else '16 bits'} was not checked; for that, "
        f"run `epaudit compare {model} --against ORIGINAL`."
    )
    return replace(audit, conclusion=f"{audit.conclusion} {words}")


def _held_in(network: Network) -> Literal["", "fp16", "bf16", "int8"]:
    protos = [part.source.proto for part in network.parts.values() if part.source.proto]
    if any(quantises(graph.all_nodes(proto.graph)) for proto in protos):
        return "int8"
    if not any(map(holds_narrow_floats, protos)):
        return ""
    weights = (tensor for proto in protos for tensor in proto.graph.initializer)
    return "bf16" if any(each.data_type == TensorProto.BFLOAT16 for each in weights) else "fp16"


def _source_name(options: Options) -> str:
    if options.source is None:
        return ""
    is_file = isinstance(options.source, str | Path) and not options.anonymize
    return source_parts(options.source)[0].name if is_file else "its source"


def _result(runner: Runner, case: Case, options: Options, each: Check) -> TargetResult:
    """A copy's has the original's cost beside its own."""
    seen, ran = each.judgement, each.judgement.run
    result = result_of(runner, case, each, options)
    if case.script:
        generation = generation_of(runner, case, case.script, seen)
        result = with_generation(result, case.script, each, each.faults(case), generation)
    elif not (
        each.is_given and each.verdict.clean and each.cause
    ):  # else the reference's are wrong
        result = with_samples(with_answers(result, case, seen), case, seen, options.max_drop)
    if options.metric:
        result = replace(result, metrics=metrics_of(case, seen, options.metric))
    is_built = each.target.engine or each.target.caching in ("user", "warm")  # from the copy alone
    if case.copy and ran.cost and not is_built:
        original = replace(case, copy=None).on(ran.workload.timed, ran.workload.concurrency)
        same = replace(ran.target.uncached, label="")
        result = replace(result, original_cost=measured(runner, original, same, alone=True).cost)
    return result


def _coverage(
    runner: Runner, audited: Audited, results: Sequence[TargetResult], options: Options
) -> Coverage:
    """A variation counts once a target has answered it, or has failed on it."""
    case, gaps = audited.case, audited.gaps
    runs = (each.judgement.run for each in audited.checks if each.judgement.run.outputs)
    made = {call for run in runs for call in run.workload.calls[: len(run.outputs) + 1]}
    added = (call.variation for call in case.workload.samples if call in made)
    covered = tuple(filter(None, dict.fromkeys([*added, *gaps.covered])))
    missed = [] if case.script else list(_missed(runner, case, covered))
    # The nodes of an unstable target are only checked as part of its explanation.
    let_through = (r for r in results if r.verdict is Verdict.UNSTABLE and r.decision == "within")
    shallow = [r.target for r in let_through if r.nodes_checked is None and not options.explain]
    missed += [
        *(f"the nodes of {target}" for target in shallow if not options.quick),
        *gaps.missed,
        *_NOT_IF_QUICK * options.quick,
        *["what --deep adds"] * (not options.deep),
    ]
    return Coverage(variations=covered, not_checked=tuple(missed))


def _missed(runner: Runner, case: Case, covered: Collection[str]) -> Iterator[str]:
    taken = branches_taken(runner, case.model, case.workload.samples)
    yield from (by_values := untaken(case.model, taken))
    if more := len(untaken(case.model, taken, by_shapes=True)) - len(by_values):
        yield f"{more} branch{'es' * (more > 1)} that other shapes would take"
    if case.generated:
        yield "real inputs"
    is_cached = any("past" in slot.name for slot in case.answers.takes)
    if case.generated and is_cached and any("logits" in s.name for s in case.answers.gives):
        yield "generation on a real cache (give --tokens)"
    if case.varier and case.varier.variations.knobs:
        wanted = (choices[0].name for choices in case.varier.variations.ordinary())
        yield from (name for name in dict.fromkeys(wanted) if name not in covered)
    elif not covered:
        yield "other values and sizes"
    elif any(slot.dynamic for slot in case.answers.takes):
        yield "other sizes"


def _about_the_reference(case: Case, varying: Sequence[str]) -> Iterator[str]:
    if varying:
        yield (
            f"the reference gave other values of {listed(varying)} for the same inputs: a race or "
            "stale memory in its kernels. None of that was taken for rounding"
        )
    for name, verb in case.varier.left_out.items() if case.varier else ():
        yield f"the reference {verb} on {name}, which was left out"


def _machine(runner: Runner, checks: Sequence[Check], reference: Runtime) -> Fingerprint:
    """With the runtime of the default environment, and all the libraries that were loaded there."""
    runtimes = (each.judgement.run.runtime for each in checks if "@" not in each.target.label)
    beside = list(filter(None, runtimes))
    libraries = {name: version for each in beside for name, version in each.libraries.items()}
    runtime = next((each for each in beside if not each.is_tensorrt), reference)
    return fingerprint_of(runner, replace(runtime, libraries=libraries))


def _model_notes(model: Model) -> Iterator[str]:
    if kinds := sorted({node.op_type for node in model.random_nodes}):
        yield (
            f"{', '.join(kinds)} read fixed, seeded values, so the providers' own random kernels "
            "were at most checked to vary"
        )
