"""Searches a package's releases for the one that changed a model's result."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from epaudit.audit.case import Case
from epaudit.audit.options import Options
from epaudit.audit.pipeline import Auditor
from epaudit.audit.running import TargetRun
from epaudit.audit.targets import Target
from epaudit.errors import EpauditError
from epaudit.privacy import shareable
from epaudit.records import SCHEMA, Bisection, Step
from epaudit.runtime.bench import Bench

_USUAL_TARGETS = {
    "gpu": "cuda:fp32",
    "openvino": "openvino:fp32",
    "webgpu": "webgpu:fp32",
    "tensorrt": "tensorrt:fp32",
    "directml": "dml:fp32",
}


def released_versions(package: str) -> list[Version]:
    command = [sys.executable, "-m", "pip", "index", "versions", "--json", "--", package]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise EpauditError(
            f"cannot list the releases of {package}; check the name, and that pip reaches its index"
        )
    return sorted(map(Version, json.loads(done.stdout)["versions"]))


def bisect_releases(
    bench: Bench, model: Path, package: str, good: str, bad: str, options: Options
) -> Bisection:
    """`options.env` holds further requirements, which every release is installed with."""
    if any("@" in target for target in options.targets):
        raise EpauditError("bisect chooses the environments itself; give -t without @ENV")
    try:
        name = canonicalize_name(Requirement(package).name)
    except InvalidRequirement as error:
        raise EpauditError(
            f"--package {package!r} is no package name; give one, such as onnxruntime-gpu"
        ) from error
    versions = _between(released_versions(name), name, good, bad)
    usual = next((target for word, target in _USUAL_TARGETS.items() if word in name), "cpu")

    def env(version: Version) -> str:
        return f"{package}=={version} {options.env or ''}".strip()

    auditor = Auditor(
        bench, model, replace(options, env=env(versions[0]), targets=options.targets or [usual])
    )
    targets, case = auditor.plan(), auditor.sample()
    steps: list[Step] = []

    def check(version: Version, load_errors_are_bad: bool) -> Step:
        bench.say(f"trying {name} {version}")
        steps.append(_step(auditor, case, targets, version, env(version), load_errors_are_bad))
        return steps[-1]

    if (first := check(versions[0], True)).outcome != "good":
        raise EpauditError(
            f"{name} {versions[0]} is not good ({first.reason}); give another --good"
        )
    if (last := check(versions[-1], True)).outcome != "bad":
        raise EpauditError(
            f"{name} {versions[-1]} is not bad ({last.reason}); give another --bad, or the "
            "--inputs and -t that show the fault"
        )
    low, high, left = 0, len(versions) - 1, list(range(1, len(versions) - 1))
    while left := [position for position in left if low < position < high]:
        middle = left.pop(len(left) // 2)
        outcome = check(versions[middle], "loading the model" in last.reason).outcome
        low, high = (
            (middle, high) if outcome == "good" else (low, middle if outcome == "bad" else high)
        )
    found = Bisection(
        schema=SCHEMA,
        model=auditor.info.result(),
        package=name,
        last_good=str(versions[low]),
        first_bad=str(versions[high]),
        untested=tuple(map(str, versions[low + 1 : high])),
        steps=tuple(steps),
    )
    return shareable(found)


def _between(released: list[Version], package: str, good: str, bad: str) -> list[Version]:
    """From `good` to `bad`, in either direction. 1.20 stands for the newest 1.20.x."""

    def end(text: str) -> Version:
        try:
            wanted = Version(text)
        except InvalidVersion as error:
            raise EpauditError(f"{text!r} is no version; write it as 1.20.1") from error
        matching = [v for v in released if v.release[: len(wanted.release)] == wanted.release]
        return max(matching) if matching and wanted.release[2:] == () else wanted

    first, last = end(good), end(bad)
    if first == last:
        raise EpauditError(f"--good and --bad are both {package} {first}; give two releases")
    inner = [version for version in released if min(first, last) < version < max(first, last)]
    return [first, *sorted(inner, reverse=first > last), last]


def _step(
    auditor: Auditor,
    case: Case,
    targets: list[Target],
    version: Version,
    env: str,
    load_errors_are_bad: bool,
) -> Step:
    """A release that cannot be installed, start the provider or load the model says nothing."""
    skipped = ""
    for target in targets:
        try:
            setup = replace(target.setup, environment=auditor.planner.environment(env))
            run = TargetRun(auditor.context, replace(target, setup=setup, cache="none"))
            run.open(case)
        except EpauditError as error:
            return Step(version=str(version), outcome="skipped", reason=str(error))
        run.run(case)
        result = run.finish()
        run.runner.stop()
        reason = f"{result.target} {result.verdict}: {result.reason}"
        unloadable = run.failure and run.failure.stage == "open" and run.failure.symptom == "error"
        if result.verdict.fault and (load_errors_are_bad or not unloadable):
            return Step(version=str(version), outcome="bad", reason=reason)
        if not result.verdict.clean:
            skipped = reason
    if skipped:
        return Step(version=str(version), outcome="skipped", reason=skipped)
    return Step(
        version=str(version), outcome="good", reason="it matches the good release's reference"
    )
