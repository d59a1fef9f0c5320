"""Tells a provider that cannot be checked from one that fails on the model, and says why."""

import re

from epaudit.backends.machine import describe_machine
from epaudit.backends.ort import rules
from epaudit.backends.ort.providers import provider_named
from epaudit.backends.ort.releases import release_of
from epaudit.backends.ort.sessions import start_provider
from epaudit.backends.ort.settings import installed, own_options
from epaudit.backends.probe import probe, real_precision, start_failure
from epaudit.backends.run import Failure, Run, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import TF32, Target
from epaudit.base import replace
from epaudit.model import graph

_OTHER_TF32 = re.compile(rf"Inconsistent setting of {TF32}\D*?(-?\d+)\D*?(-?\d+)")
_NEWER = "export it for an older one, or give a newer runtime with --env"
_LOAD_ADVICE = (
    (r"Unsupported model IR version", f"Its IR version is too new; {_NEWER}"),
    (
        r"[Oo]pset \d+ is under development|official released onnx opset",
        f"Its opset, {{opset}}, is too new; {_NEWER}",
    ),
    (
        r"EPContext",
        "It holds a graph that was compiled for one provider; give the model that it was "
        "compiled from",
    ),
    (r"TRT\b.* is not a registered", "It is a TensorRT plugin; give --reference tensorrt"),
    (
        r"not a registered function|No Op registered",
        "Give the operator's library with --custom-ops",
    ),
    (r"Could not find an implementation|Failed to find kernel|Kernel not found", ""),
    (r"two nodes with same node name", "Give each node its own name, or none"),
    (r"complex|not currently registered", "ONNX Runtime has no such type; export it without"),
    (r"", "Fix the model, or try another release with --env"),
)


def ready(runner: Runner, target: Target) -> Run:
    """A target that quietly ran at another precision would pass for the wrong reason."""
    provider, precision = provider_named(target.provider), target.precision
    run, key = Run(target, Workload()), provider.key
    needs_ampere = provider.nvidia and precision in ("tf32", "bf16")
    if needs_ampere and (capability := runner.capability(target)) and capability < 80:
        why = f"{precision} needs compute capability 8.0, and this GPU has {capability / 10}"
        return run.skipped(why, f"use {key}:fp32")
    if (first := provider.since.get(precision)) and installed(runner, target).release < first:
        why = f"{key} can be held to {precision} from ONNX Runtime {first[0]}.{first[1]} on"
        return run.skipped(why, "upgrade ONNX Runtime, or use another precision")
    if precision in provider.hinted:
        if (tiny := probe(runner, target)).failure:
            return replace(run, failure=tiny.failure, runtime=tiny.runtime)
        if (real := real_precision(tiny)) != precision:
            why = f"asked for {precision}, this device computes in {real}"
            return run.skipped(why, f"use {key}:{real} here")
    if provider.profiles:  # it will build alone, and nothing should wait for one that cannot start
        with runner.pool.lease(target) as worker:
            started = start_provider(worker, target)
        if started.failure:
            return started
        loaded = started.runtime.libraries.get("tensorrt", "") if started.runtime else ""
        if precision == "bf16" and release_of(loaded) >= (11,):
            why = "TensorRT 11 has no bf16 flag, and computes in the model's own types"
            return run.skipped(why, "audit a bf16 copy, with --against")
        if precision == "fp16" and release_of(loaded) >= (11,):  # which ignores that flag too
            return replace(run, target=replace(target, keep=target.keep or ()))
    return run


def diagnosed(runner: Runner, run: Run) -> Run:
    """A failure on this model is a fault only if the provider runs anything at all."""
    target, failure = run.target, run.failure
    if failure is None or failure.kind == "Skip":
        return run
    if failure.kind == "Idle":
        if target.options:  # some providers refuse a value by taking nothing
            start_failure(runner, target)
        return run
    # An engine holds the variable that it was built with. That is no fault of the cache.
    if target.cache and (found := _OTHER_TF32.search(f"{failure.message}\n{failure.log}")):
        built, now = (f"{TF32} unset" if n == "-1" else f"{TF32}={n}" for n in found.groups())
        why = f"TensorRT refuses the engine: it was built with {built}, and this run has {now}"
        return run.skipped(why, f"run epaudit, and your application too, with {built}")
    if broken := start_failure(runner, target):
        broken = replace(broken, stage="start", log=failure.log or broken.log)
        reason, fix = why_not_started(runner, run, broken)
        return replace(run, failure=replace(broken, message=reason, fix=fix or rules.SEE_THE_LOG))
    return replace(run, failure=replace(failure, stage="open")) if failure.stage == "start" else run


def why_not_started(runner: Runner, run: Run, failure: Failure) -> tuple[str, str]:
    """A reason, and a fix where a rule knows one."""
    machine, target = describe_machine(runner.graphics(), None), run.target
    runtime = run.runtime or runner.runtime(target)
    device = own_options(target).get("device_id", "0")
    facts = rules.Facts(machine, runtime, provider_named(target.provider), failure, device)
    return rules.why_not_started(facts)


def refusal(runner: Runner, run: Run) -> str:
    target, failure, network = run.target, run.failure, run.target.network
    assert failure
    if broken := start_failure(runner, target):
        reason, fix = why_not_started(runner, run, broken)
        fix = "check the --custom-ops library" if target.custom_ops else fix
        return f"the reference does not start: {reason}; {fix or rules.SEE_THE_LOG}"
    if failure.kind == "Idle":
        return f"--reference {target.traits.name} takes no node of this model; pick another"
    opset = graph.opset(network.proto) if network.proto else None
    advice = next(words for sign, words in _LOAD_ADVICE if re.search(sign, failure.message))
    if not advice and opset and opset < 7:
        advice = "Opset {opset} is too old; convert it with onnx.version_converter"
    advice = (
        advice or "The reference has no kernel for it; pick one that has, as in --reference cuda"
    )
    said = re.sub(r"ONNX Runtime only \*guarantees.*(?=Current official)", "", failure.message)
    name = network.source.path.name
    return f"the reference cannot load {name}: {said.rstrip('.')}. {advice.format(opset=opset)}"
