"""A fingerprint as named facts, and what differs between two."""

from collections.abc import Iterable, Mapping

from epaudit.base import replace
from epaudit.records import Audit, Difference, Fingerprint, Runtime, TargetResult

_LIBRARIES = {
    "cuda": "CUDA runtime",
    "cudnn": "cuDNN",
    "cublas": "cuBLAS",
    "tensorrt": "TensorRT",
    "tensorrt-rtx": "TensorRT RTX",
    "openvino": "OpenVINO",
}


def provider_versions(runtime: Runtime) -> dict[str, str]:
    """Of the plugins, and of the libraries that were loaded."""
    plugins = ("onnxruntime-ep-", "onnxruntime-qnn")
    return {
        **{
            n: v
            for n, v in runtime.packages.items()
            if n.startswith(plugins) and n != runtime.package
        },
        **{
            label: runtime.libraries[k] for k, label in _LIBRARIES.items() if k in runtime.libraries
        },
    }


def runtime_facts(runtime: Runtime) -> dict[str, str]:
    is_ort = not runtime.is_tensorrt
    return {
        **({"ONNX Runtime": f"{runtime.package} {runtime.version}"} if is_ort else {}),
        **provider_versions(runtime),
        "Python": runtime.python,
        "numpy": runtime.numpy,
    }


def facts_of(machine: Fingerprint) -> dict[str, str]:
    """What is known, in the order in which reports show it."""
    facts: dict[str, str | None] = {**(runtime_facts(machine.runtime) if machine.runtime else {})}
    for gpu in machine.gpus:
        suffix = f" {gpu.index}" if len(machine.gpus) > 1 else ""
        details = [f"{gpu.memory / 2**20:.0f} MiB"] if gpu.memory else []
        details += ["MIG"] if gpu.mig else []
        if gpu.cuda_device is None:
            details.append("hidden from CUDA")
        elif suffix:
            details.append(f"CUDA device {gpu.cuda_device}")
        facts[f"GPU{suffix}"] = ", ".join([gpu.name or "unnamed", *details])
        facts[f"compute capability{suffix}"] = gpu.compute_capability
    facts |= {
        "driver": machine.driver,
        "driver's CUDA": machine.driver_cuda,
        "CPU": machine.cpu,
        "OS": f"{machine.os}, {machine.architecture}",
        "container": "yes" if machine.container else "no",
        **machine.variables,
    }
    return {name: value for name, value in facts.items() if value is not None}


def audit_facts(audit: Audit) -> dict[str, str]:
    """The machine's facts, and those of targets in environments of their own."""
    facts = facts_of(audit.fingerprint)
    for result in audit.results:
        if result.runtime and "@" in result.target:
            own = runtime_facts(result.runtime).items()
            facts |= {f"{k} of {result.target}": v for k, v in own if facts.get(k) != v}
    return facts


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Difference, ...]:
    return tuple(
        Difference(field=name, before=before.get(name), after=after.get(name))
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    )


def audit_differences(
    before: Audit, after: Audit, earlier: Mapping[str, TargetResult | None]
) -> tuple[Difference, ...]:
    """In the machine, and in each target that has its own runtime; `earlier` says what that was."""
    found = shared = differences(facts_of(before.fingerprint), facts_of(after.fingerprint))
    for now in after.results:
        if not ((then := earlier.get(now.target)) and then.runtime and now.runtime):
            continue
        if "@" in then.target + now.target or now.runtime.is_tensorrt:
            name = now.target if now.target == then.target else now.target.partition("@")[0]
            own = differences(runtime_facts(then.runtime), runtime_facts(now.runtime))
            found += tuple(replace(d, field=f"{d.field} of {name}") for d in own if d not in shared)
    return tuple(dict.fromkeys(found))


def machine_differences(before: Fingerprint, after: Fingerprint) -> tuple[Difference, ...]:
    def facts(machine: Fingerprint) -> dict[str, str]:
        states = {p.name: "starts" if p.started else "does not start" for p in machine.providers}
        shown = states if before.providers and after.providers else {}
        return facts_of(machine) | {f"provider {name}": state for name, state in shown.items()}

    return differences(facts(before), facts(after))


def telling_facts(
    failing: Iterable[Mapping[str, str]], passing: Iterable[Mapping[str, str]]
) -> dict[str, str]:
    """What every failing environment has and no passing one does."""
    (first, *others), passing = failing, list(passing)
    return {
        name: value
        for name, value in first.items()
        if all(other.get(name) == value for other in others)
        and all(other.get(name) != value for other in passing)
    }
