"""Tells a target that cannot be checked from one that fails, and says why."""

from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.releases import release_of
from epaudit.core.run import Failure, Run, RunFailed, Workload
from epaudit.frozen import replace
from epaudit.runtime.probe import probe, real_precision, start_failure
from epaudit.system import rules
from epaudit.system.machine import describe_machine


def skip(reason: str, fix: str) -> Failure:
    """For a target that is not checked, for a reason that needs no diagnosis."""
    return Failure("error", "start", reason, kind="Skip", fix=fix)


def prepare(reference: Reference, configuration: Configuration) -> Run:
    """A run of no calls yet, with the model that the target takes or the reason to skip it."""
    executor, provider, precision = (
        reference.executor,
        configuration.traits,
        configuration.precision,
    )
    run, fp32 = Run(configuration, Workload()), f"use {provider.key}:fp32"
    # A target that quietly ran at another precision would pass for the wrong reason.
    needs_ampere = provider.nvidia and precision in ("tf32", "bf16")
    if needs_ampere and (capability := executor.capability(configuration)) and capability < 80:
        why = f"{precision} needs compute capability 8.0, and this GPU has {capability / 10}"
        return replace(run, failure=skip(why, fp32))
    if (first := provider.since.get(precision)) and executor.installed(
        configuration
    ).release < first:
        why = (
            f"{provider.key} can be held to {precision} from ONNX Runtime {first[0]}.{first[1]} on"
        )
        return replace(run, failure=skip(why, "upgrade ONNX Runtime, or use another precision"))
    if precision in provider.hinted:
        if (tiny := probe(executor, configuration)).failure:
            return replace(run, failure=tiny.failure, runtime=tiny.runtime)
        if (real := real_precision(tiny)) != precision:
            why = f"asked for {precision}, this device computes in {real}"
            return replace(run, failure=skip(why, f"use {provider.key}:{real} here"))
    if provider.profiles:  # it will build alone, and nothing should wait for one that cannot start
        device = {key: v for key, v in configuration.options.items() if key.endswith(".device_id")}
        if (tiny := probe(executor, replace(configuration, options=device, session={}))).failure:
            return replace(run, failure=replace(tiny.failure, stage="start"), runtime=tiny.runtime)
        if precision in ("fp16", "bf16") and _is_strongly_typed(tiny):
            if precision == "bf16":
                why = "TensorRT 11 has no bf16 flag, and computes in the model's own types"
                return replace(run, failure=skip(why, "audit a bf16 copy, with --against"))
            configuration = replace(configuration, keep=configuration.keep or ())
    try:
        return replace(run, configuration=reference.prepared(configuration))
    except RunFailed as error:
        return replace(run, failure=_unconvertible(error.failure))


def _is_strongly_typed(run: Run) -> bool:
    """Whether the TensorRT that was loaded ignores the flags for fp16 and bf16."""
    libraries = run.runtime.libraries if run.runtime else {}
    return release_of(libraries.get("tensorrt", "")) >= (11,)


def diagnosed(reference: Reference, run: Run) -> Run:
    """A failure on this model is a fault only if the provider runs anything at all."""
    executor, configuration, failure = reference.executor, run.configuration, run.failure
    if failure is None or failure.kind == "Skip":
        return run
    blamed = replace(failure, stage="open") if failure.stage == "start" else failure
    if failure.kind == "Idle":
        if configuration.options:  # some providers refuse a value by taking nothing
            start_failure(executor, configuration)
        return run
    if broken := start_failure(executor, configuration):
        broken = replace(broken, stage="start", log=failure.log or broken.log)
        facts = rules.Facts(
            describe_machine(executor.graphics(), None),
            run.runtime or executor.installed(configuration).runtime,
            configuration.traits,
            broken,
            configuration.own_options.get("device_id", "0"),
        )
        reason, fix = rules.why_not_started(facts)
        return replace(run, failure=replace(broken, message=reason, fix=fix or rules.SEE_THE_LOG))
    if configuration.converts and failure.symptom == "error":
        # If the reference cannot load it either, the target is innocent.
        same = replace(reference.configuration, model=configuration.model)
        if problem := executor.execute(same, Workload()).failure:
            return replace(run, failure=_unconvertible(problem))
    return replace(run, failure=blamed)


def _unconvertible(failure: Failure) -> Failure:
    return skip(
        f"epaudit cannot convert this model to fp16: {failure.message}",
        "audit an fp16 .onnx file of your own",
    )
