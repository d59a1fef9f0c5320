"""Runs a baseline's case again, and judges it against what was recorded."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as changed

from epaudit.audit.case import Answered, Case
from epaudit.audit.options import Options
from epaudit.audit.pipeline import Auditor
from epaudit.audit.running import TargetRun
from epaudit.audit.targets import CACHED, Target, parse_target
from epaudit.errors import EpauditError
from epaudit.model.load import load_model
from epaudit.privacy import shareable
from epaudit.records import Audit, Difference, TargetResult, Upgrade, Verdict
from epaudit.runtime.bench import Bench
from epaudit.runtime.providers import key_of
from epaudit.runtime.runner import Runner
from epaudit.runtime.subject import Reference, Subject
from epaudit.system.differences import audit_facts, differences
from epaudit.upgrade.baseline import Baseline, read_baseline
from epaudit.upgrade.history import REFERENCE, history_of, safety
from epaudit.verdict.judge import worst_verdict
from epaudit.verdict.limits import Limits

_PIN = re.compile(
    r"(onnxruntime(-gpu|-openvino|-directml|-qnn|-ep-(webgpu|openvino|nv-tensorrt-rtx-cu\d+))?"
    r"|numpy|openvino|tensorrt(-cu\d+)?(-libs)?)(\[[\w,]+\])?([<>=!~][<>=!~\w.,*]+)?"
)


def verify_baseline(
    bench: Bench, path: Path, model: Path | None, options: Options, other_model: bool
) -> tuple[Audit, Auditor]:
    """`other_model`: the user has said that a model with another hash is intended."""
    baseline, files = read_baseline(path, bench.store)
    recorded = baseline.audit
    model = _find_model(path, baseline, model, other_model)
    auditor = Auditor(bench, model, _options(baseline, options), keep_outputs=True)
    same_model = auditor.info.result().sha256 == recorded.model.sha256
    if not same_model and not other_model:
        raise _another_model(model, path)
    samples = [Answered((files[s.inputs],), files[s.reference], s.label) for s in baseline.samples]
    case = Case(samples, recorded.inputs, warnings=list(recorded.warnings))
    for sample, saved in zip(samples, baseline.samples if same_model else (), strict=False):
        auditor.judge.envelope.drawn |= {
            (sample.inputs, p): draws for p, draws in saved.envelopes.items()
        }

    before = {_name(spec, bool(options.targets)): label for label, spec in baseline.targets.items()}
    results_before = {result.target: result for result in recorded.results}

    def earlier(label: str) -> TargetResult | None:
        return results_before.get(before.get(_name(label, bool(options.targets)), ""))

    targets = [
        replace(t, required=False)
        if not options.targets
        and (was := earlier(t.label))
        and was.verdict is Verdict.SKIPPED
        and not was.required
        else t
        for t in auditor.plan()
    ]
    auditor.begin([*targets, Target(REFERENCE, auditor.subject.reference.setup, required=True)])
    results = auditor.run(case)
    reference = next(result for result in results if result.target == REFERENCE)
    if reference.verdict.clean:
        auditor.runs.pop(results.index(reference))
        results.remove(reference)
    drifts = [
        _drift(auditor, run, earlier(run.target.label), baseline, files) for run in auditor.runs
    ]

    def with_history(some: list[TargetResult]) -> list[TargetResult]:
        pairs = zip(some, drifts, strict=True)
        return [changed(r, history=history_of(r, earlier(r.target), drift)) for r, drift in pairs]

    results = with_history(results)
    if reference.verdict.clean or not options.explain:
        results = auditor.explain(case, results)
    elif same_model and (subject := _recorded_reference(auditor, baseline)):
        results = auditor.explain(case, results, subject)
    else:
        auditor.notes.append(
            "nothing is explained, since the reference that made the baseline cannot be run here"
        )
    results = [
        _with_known_cause(result, earlier(result.target)) for result in with_history(results)
    ]
    if options.env and (
        pinned := [t.label for t in targets if "@" in t.label and not options.targets]
    ):
        case.warnings.append(
            f"--env does not move {', '.join(pinned)}; give -t PROVIDER@ENV for that"
        )
    if left := [label for label in results_before if label not in baseline.targets]:
        auditor.notes.append(f"not run again: {', '.join(left)}")
    audit = auditor.audit(case, results, named=True)
    return shareable(_with_upgrade(audit, recorded, reference.verdict)), auditor


def _name(label: str, any_env: bool) -> str:
    """What identifies a target with its recorded self."""
    spec = parse_target(label.replace(CACHED, ""))
    return f"{key_of(spec.provider)}:{spec.precision}@{'' if any_env else spec.env}"


def _options(baseline: Baseline, given: Options) -> Options:
    specs = [*(() if given.targets else baseline.targets.values()), baseline.reference]
    for spec in specs:
        if not _is_plain(spec.partition("@")[2]):
            raise EpauditError(
                f"the baseline asks to run {spec!r}, which epaudit will not install on a file's "
                "word; if you trust it, name the targets yourself with -t"
            )
    targets = given.targets or list(baseline.targets.values())
    running = {key_of(parse_target(spec).provider) for spec in (*targets, baseline.reference)}
    running |= {"cuda"} if "tensorrt" in running else set()
    kept = {
        k: v for k, v in baseline.provider_options.items() if key_of(k.split(".")[0]) in running
    }
    return replace(
        given,
        targets=targets,
        reference=baseline.reference,
        provider_options={**kept, **given.provider_options},
        limits=Limits(
            {**baseline.atol, **given.limits.atol}, {**baseline.rtol, **given.limits.rtol}
        ),
        inputs=replace(given.inputs, seed=baseline.seed),
    )


def _is_plain(env: str) -> bool:
    """An interpreter that is here already, or pins of the runtime's own packages."""
    path = Path(env).expanduser()
    is_path = "/" in env or "\\" in env or path.is_dir()
    if is_path and "@" not in env and ".whl" not in env:
        return not path.is_file() or path.name.startswith("python")
    return all(_PIN.fullmatch(item) for item in env.split())


def _find_model(path: Path, baseline: Baseline, given: Path | None, other_model: bool) -> Path:
    if given:
        return given
    places = [path.parent / Path(place).expanduser() for place in baseline.model_paths]
    places.append(path.parent / Path(baseline.audit.model.name).name)
    present = list({place.resolve(): place for place in places if place.is_file()}.values())
    if not present:
        raise EpauditError(
            f"cannot find {baseline.audit.model.name}, the model of {path}, where it was or beside "
            "the baseline; give its path with --model"
        )
    if other_model or len(present) == 1:
        return present[0]
    same = (p for p in present if load_model(p).describe().sha256 == baseline.audit.model.sha256)
    return next(same, present[0])


def _another_model(model: Path, baseline: Path) -> EpauditError:
    return EpauditError(
        f"{model} is not the model that {baseline} recorded: its hash differs. Give the right one "
        "with --model, or add --allow-model-change if the change is intended"
    )


def _drift(
    auditor: Auditor,
    run: TargetRun,
    before: TargetResult | None,
    baseline: Baseline,
    files: Mapping[str, Path],
) -> Verdict | None:
    if not (before and run.tally):
        return None
    outputs = [
        output
        for number, got in run.tally.files.items()
        if (name := baseline.samples[number].targets.get(before.target))
        for output in auditor.judge.judge(
            run.tally.case.samples[number].inputs, files[name], got, run.setup.rounding
        )
    ]
    return worst_verdict(outputs) if outputs else None


def _recorded_reference(auditor: Auditor, baseline: Baseline) -> Subject | None:
    """Cuts need intermediate values, and only the reference that made the baseline has those."""
    version = baseline.audit.reference.rpartition(" ")[2]
    setup = auditor.subject.reference.setup
    package = "onnxruntime-gpu" if setup.provider.nvidia else "onnxruntime"
    for env in filter(None, (baseline.env, f"{package}=={version}")):
        try:
            if _is_plain(env):
                environment = auditor.planner.environment(env)
                runner = Runner(auditor.bench, environment, setup.variables)
                if runner.offer.runtime.version == version:
                    return auditor.subject_on(
                        Reference(runner, replace(setup, environment=environment))
                    )
        except EpauditError:
            continue
    return None


def _with_known_cause(result: TargetResult, before: TargetResult | None) -> TargetResult:
    if before and result.history and result.history.change == "known":
        return changed(result, cause=before.cause, culprit=before.culprit)
    return result


def _with_upgrade(audit: Audit, recorded: Audit, reference: Verdict) -> Audit:
    code, words = safety(audit.results, audit.exit_code)
    changes = differences(audit_facts(recorded), audit_facts(audit))
    if audit.model.sha256 != recorded.model.sha256:
        model = Difference(
            field="model", before=recorded.model.sha256[:12], after=audit.model.sha256[:12]
        )
        changes = (model, *changes)
    upgrade = Upgrade(
        recorded=recorded.created, safe=code == 0, changes=changes, reference=reference
    )
    return changed(audit, exit_code=code, conclusion=words, upgrade=upgrade)
