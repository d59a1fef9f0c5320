"""Searches a package's releases for the one that changed a model's result."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from epaudit import progress
from epaudit.audit.checking import Check, start_checks
from epaudit.audit.pipeline import Audited
from epaudit.audit.results import reason_of
from epaudit.audit.targets import plan_reference, plan_targets
from epaudit.case.case import Case
from epaudit.case.sampling import sample_case
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.generation.dispatch import pipeline_for
from epaudit.model.load import Model, load_model
from epaudit.options import Options
from epaudit.privacy import shareable
from epaudit.records import SCHEMA, Bisection, Step
from epaudit.report.words import range_text
from epaudit.runtime.executor import Executor

_USUAL_TARGETS = {
    "gpu": "cuda:fp32",
    "openvino": "openvino:fp32",
    "webgpu": "webgpu:fp32",
    "tensorrt": "tensorrt:fp32",
    "directml": "dml:fp32",
}


def released_versions(package: str) -> list[Version]:
    """Those that pip lists for this Python, oldest first."""
    command = [sys.executable, "-m", "pip", "index", "versions", "--json", "--", package]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise EpauditError(
            f"cannot list the releases of {package}; check the name, and that pip reaches its index"
        )
    return sorted(map(Version, json.loads(done.stdout)["versions"]))


def bisect_releases(
    executor: Executor, path: Path, package: str, good: str, bad: str, options: Options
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
    on = partial(_on, options, package)
    model = load_model(path)
    reference = plan_reference(executor, model, on(versions[0]))
    plan_targets(reference, on(versions[0]))  # so that a mistake in them is no skipped release
    case = sample_case(reference, on(versions[0]), path.name)
    steps: list[Step] = []

    def check(version: Version, load_errors_are_bad: bool) -> tuple[Step, bool]:
        progress.say(f"trying {name} {version}")
        step, unloadable = _step(model, case, version, on(version), load_errors_are_bad)
        steps.append(step)
        progress.count(
            f"{version} is {step.outcome}", len(steps), 2 + (len(versions) - 2).bit_length()
        )
        return step, unloadable

    if (first := check(versions[0], True)[0]).outcome != "good":
        raise EpauditError(
            f"{name} {versions[0]} is not good ({first.reason}); give another --good"
        )
    last, fails_to_load = check(versions[-1], True)
    if last.outcome != "bad":
        raise EpauditError(
            f"{name} {versions[-1]} is not bad ({last.reason}); give another --bad, or the "
            "--inputs and -t that show the fault"
        )
    low, high, left = 0, len(versions) - 1, list(range(1, len(versions) - 1))
    while left := [position for position in left if low < position < high]:
        middle = left.pop(len(left) // 2)
        outcome = check(versions[middle], fails_to_load)[0].outcome
        low, high = (
            (middle, high) if outcome == "good" else (low, middle if outcome == "bad" else high)
        )
    found = Bisection(
        schema=SCHEMA,
        model=model.info,
        package=name,
        last_good=str(versions[low]),
        first_bad=str(versions[high]),
        untested=tuple(map(str, versions[low + 1 : high])),
        steps=tuple(steps),
    )
    return shareable(found)


def audit_first_bad(
    executor: Executor, path: Path, found: Bisection, package: str, options: Options
) -> Audited:
    """The first bad release against the last good one's reference. It opens with that range."""
    good = _on(options, package, found.last_good)
    reference = good.reference or "cpu"
    reference = reference if "@" in reference else f"{reference}@{good.env}"
    bad = replace(_on(options, package, found.first_bad), reference=reference)
    audited = pipeline_for(executor, load_model(path), bad).audit()
    conclusion = f"{range_text(found)} {audited.audit.conclusion}"
    return replace(audited, audit=replace(audited.audit, conclusion=conclusion))


def _on(options: Options, package: str, version: Version | str) -> Options:
    usual = next((target for word, target in _USUAL_TARGETS.items() if word in package), "cpu")
    env = f"{package}=={version} {options.env or ''}".strip()
    return replace(options, env=env, targets=options.targets or [usual], fresh=True)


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
    model: Model, case: Case, version: Version, options: Options, load_errors_are_bad: bool
) -> tuple[Step, bool]:
    """And whether it is bad by failing to load the model.

    A release that cannot be installed, start the provider or load the model says nothing.
    """
    try:
        targets = plan_targets(case.reference, options)
        case, running = start_checks(model, case.reference, targets, lambda _: case)
        checks = list(running)
    except EpauditError as error:
        return Step(version=str(version), outcome="skipped", reason=str(error)), False

    def reason(check: Check) -> str:
        return f"{check.target.label} {check.verdict}: {reason_of(case, check.judgement)}"

    for check in checks:
        failure = check.judgement.failure
        at_load = bool(failure and failure.stage == "open")
        refused = at_load and check.judgement.symptom == "error"
        if check.judgement.verdict.fault and (load_errors_are_bad or not refused):
            return Step(version=str(version), outcome="bad", reason=reason(check)), at_load
    if unclear := [check for check in checks if not check.judgement.verdict.clean]:
        return Step(version=str(version), outcome="skipped", reason=reason(unclear[-1])), False
    matches = "; ".join(["it matches the good release's reference", *case.warnings])
    return Step(version=str(version), outcome="good", reason=matches), False
