"""Searches a package's releases for the one that changed a model's result."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from epaudit.backends import Runner
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.base import EpauditError, progress, replace
from epaudit.base.privacy import shareable
from epaudit.explain.finding import Check
from epaudit.judge import Case
from epaudit.judge.samples import sample_case
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.records import SCHEMA, Bisection, Step
from epaudit.report.overview import range_text
from epaudit.workflows.audit import audit
from epaudit.workflows.delivery import delivered, redacted
from epaudit.workflows.subject import compared
from epaudit.workflows.summary.record import summarised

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
    runner: Runner, path: Path, package: str, good: str, bad: str, options: Options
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
    first_options = on(versions[0])
    network = plan_network(runner, model, first_options)
    # Planned now, so that a mistake in them is no skipped release.
    is_tied = any(target.is_tied for target in plan_targets(runner, network, first_options))
    case = sample_case(runner, network, first_options, is_tied)
    steps: list[Step] = []

    def check(version: Version, load_errors_are_bad: bool) -> tuple[Step, bool]:
        progress.say(f"trying {name} {version}")
        step, unloadable = _step(runner, case, version, on(version), load_errors_are_bad)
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


def with_bundle(
    runner: Runner, path: Path, found: Bisection, package: str, options: Options
) -> Bisection:
    """Of the first bad release, against the last good one's reference. It opens with that range."""
    good = _on(options, package, found.last_good)
    reference = good.reference or "cpu"
    reference = reference if "@" in reference else f"{reference}@{good.env}"
    bad = replace(_on(options, package, found.first_bad), reference=reference)
    audited = compared(runner, load_model(path), bad)
    summary = redacted(runner, audited, summarised(runner, audited, bad))
    summary = replace(summary, conclusion=f"{range_text(found)} {summary.conclusion}")
    return replace(found, bundle=delivered(runner, audited, summary, options, found).bundle)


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
    runner: Runner, case: Case, version: Version, options: Options, load_errors_are_bad: bool
) -> tuple[Step, bool]:
    """And whether it is bad by failing to load the model.

    A release that cannot be installed, start the provider or load the model says nothing.
    """
    try:
        targets = plan_targets(runner, case.model, options)
        for target in targets:
            target.backend.vetted(runner, target)
        checks = audit(runner, case, targets, replace(options, explain=False, quick=True)).checks
    except EpauditError as error:
        return Step(version=str(version), outcome="skipped", reason=str(error)), False

    def reason(check: Check) -> str:
        return f"{check.target.label} {check.verdict}: {case.reason(check.judgement)}"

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
