"""Runs a baseline's case again, and judges it against what was recorded."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from epaudit.backends import Call, Run, Runner, Target, Workload
from epaudit.backends.planning import name_of_provider, parse_target
from epaudit.backends.spec.backend import mended
from epaudit.backends.values import read_value
from epaudit.base import EpauditError, listed, replace
from epaudit.explain.finding import Check
from epaudit.generation.export import Export
from epaudit.generation.prompts import Prompt, Prompts
from epaudit.generation.script import Script
from epaudit.judge import Case, check, judge
from epaudit.judge.samples import stored_case
from epaudit.options import Options
from epaudit.records import APPLICATION, Audit, Difference, History, TargetResult, Upgrade, Verdict
from epaudit.report.facts import audit_differences
from epaudit.report.outcome import coverage_text
from epaudit.workflows import gate
from epaudit.workflows.audit import Audited, audit
from epaudit.workflows.subject import (
    Subject,
    completed,
    open_original,
    plan_subject,
    scripted,
    writer_of,
)
from epaudit.workflows.summary.record import summarised
from epaudit.workflows.summary.results import result_of
from epaudit.workflows.upgrade.baseline import Baseline, of_machine, read_baseline
from epaudit.workflows.upgrade.history import REFERENCE, history_of, safety
from epaudit.workflows.upgrade.locating import locate_model
from epaudit.workflows.upgrade.slowdown import environment_with, slowdown_of


def verify_baseline(
    runner: Runner,
    path: Path,
    model_path: Path | None,
    given: Options,
    other_model: bool,
    machine: str,
) -> tuple[Audited, Audit]:
    """`other_model`: the user has said that a model with another hash is intended.

    `machine` is the kind that this one is, in a cluster.
    """
    baseline, files = read_baseline(of_machine(path, machine, runner.store), runner.store)
    options = gate.admitted(baseline, given)
    model, against = locate_model(path, baseline, model_path, options.against, other_model)
    options = replace(options, against=against)
    subject = plan_subject(runner, model, open_original(model, against), options)
    if baseline.mended is not None:
        subject = replace(subject, model=mended(subject.model, baseline.mended))
    case = _recorded_case(runner, subject, baseline, files, options)
    past = _Past(runner, case, baseline, files, options, moved=bool(given.targets))
    targets = [replace(t, required=False) if past.never_ran(t) else t for t in subject.targets]
    # Today's reference gets a row of its own where it has changed.
    today = replace(subject.model.reference, is_reference=False, label=REFERENCE, required=True)
    plain = replace(case, copy=None, limits=replace(case.limits, stored_in="fp32", quantised=False))
    reference = check(runner, plain, today).verdict
    if any(result.cause and result.cause.kind == "source" for result in baseline.audit.results):
        options = replace(options, explain=False)  # the graph has never given those answers
    elif not reference.clean:
        targets += [today] * (not case.copy)
        if options.explain:
            case, options = past.with_its_reference()
    audited = audit(runner, case, targets, options, past.is_news)
    pinned = [target.label for target in targets if "@" in target.label]
    if given.env and not given.targets and pinned:
        warning = f"--env does not move {', '.join(pinned)}; give -t PROVIDER@ENV for that"
        audited.gaps.warnings.append(warning)
    found = summarised(runner, audited, options, past.with_history)
    found = replace(found, notes=(*found.notes, *past.notes))
    earlier = {target.label: past.earlier(target) for target in targets}
    return audited, _with_upgrade(found, baseline.audit, earlier, reference)


def _recorded_case(
    runner: Runner,
    subject: Subject,
    baseline: Baseline,
    files: Mapping[str, Path],
    options: Options,
) -> Case:
    """Its right answers are the recorded ones."""
    answers = tuple(files[sample.reference] for sample in baseline.samples)
    run = Run(subject.model.reference, Workload())
    if isinstance(subject.model.source, Export):
        script = Script(writer_of(runner, subject), _prompts(baseline, files), answers[0])
        if len(answers) != len(script.calls):
            raise EpauditError("the baseline has other steps than this model takes; record again")
        return scripted(subject, script, run.given(script.calls, answers), options)
    calls = (Call((files[s.inputs],), n, s.variation) for n, s in enumerate(baseline.samples))
    case = replace(
        stored_case(subject.model, run.given(calls, answers), options),
        inputs=baseline.audit.inputs,
        labels=tuple(sample.label for sample in baseline.samples if not sample.variation),
        dataset=baseline.dataset,
        generated=baseline.generated,
        warnings=() if baseline.audit.application else baseline.audit.warnings,
    )
    return completed(subject, case)


def _prompts(baseline: Baseline, files: Mapping[str, Path]) -> Prompts:
    prompts = []
    for each in baseline.prompts:
        source = np.asarray(read_value(files[each.source], "source")) if each.source else None
        prompts.append(Prompt(each.label, each.text, each.given, source, each.tokens, each.long))
    return Prompts(tuple(prompts), len(prompts[0].tokens), baseline.generated)


class _Past:
    """What a baseline knows of today's targets. Where they have `moved`, any environment fits."""

    def __init__(
        self,
        runner: Runner,
        case: Case,
        baseline: Baseline,
        files: Mapping[str, Path],
        options: Options,
        moved: bool,
    ) -> None:
        self.runner, self.case, self.baseline, self.files = runner, case, baseline, files
        self.options, self.moved, self.notes = options, moved, list[str]()
        self._drifts: dict[str, Verdict | None] = {}
        recorded = (result.target for result in baseline.audit.results)
        if left := [each for each in recorded if each not in (*baseline.targets, APPLICATION)]:
            self.notes.append(f"not run again: {', '.join(left)}")
        if unset := [key for key in baseline.session if key not in options.session]:
            self.notes.append(f"not set again, as the runtime knows no such key: {listed(unset)}")

    def earlier(self, target: Target) -> TargetResult | None:
        def name(text: str, any_env: bool) -> object:
            spec = parse_target(text)
            return name_of_provider(spec.provider), spec.precision, any_env or spec.env

        results = {result.target: result for result in self.baseline.audit.results}
        if target.engine:  # one that was built again may have another name
            engines = [name for name, spec in self.baseline.targets.items() if gate.is_engine(spec)]
            return results[engines[0]] if len(engines) == 1 else results.get(target.label)
        for any_env, (label, spec) in itertools.product(
            (False, self.moved), self.baseline.targets.items()
        ):
            if name(spec, any_env) == name(target.label, any_env):
                return results.get(label)
        return None

    def never_ran(self, target: Target) -> bool:
        before = None if self.moved else self.earlier(target)
        return bool(before and before.verdict is Verdict.SKIPPED and not before.required)

    def is_news(self, each: Check) -> bool:
        return (
            self._history(each, result_of(self.runner, self.case, each, self.options)).change
            != "known"
        )

    def with_its_reference(self) -> tuple[Case, Options]:
        """Cuts need inner values, and only the reference that made the baseline has those."""
        case, recorded, now = self.case, self.baseline.audit, self.case.model.answerer
        runtime = recorded.reference_runtime
        version = runtime.version if runtime else recorded.reference.rpartition(" ")[2]  # format 1
        pin = f"{'onnxruntime-gpu' if now.traits.gpu else 'onnxruntime'}=={version}"
        candidates = filter(None, (self.baseline.env, pin))
        if not (recorded.original or recorded.model).is_same(case.model.source.info):
            self.notes.append(
                "nothing is explained without the recorded model; give it with --against"
            )
        elif found := environment_with(self.runner, self.options, candidates, {"": version}):
            then = case.model.answered_by(replace(now, environment=found))
            return replace(case, model=then), self.options
        else:
            self.notes.append(
                "nothing is explained: the reference that made the baseline cannot be run here; "
                "give a folder that has it as --recorded-env"
            )
        return case, replace(self.options, explain=False)

    def with_history(self, each: Check, result: TargetResult) -> TargetResult:
        """A fault that the baseline holds was explained there."""
        history, before = self._history(each, result), self.earlier(each.target)
        if before and history.change == "known" and not before.verdict.clean:
            faults = before.faults or tuple(
                replace(fault, cause=before.cause, culprit=before.culprit)
                for fault in result.faults or ()
            )
            result = replace(result, cause=before.cause, culprit=before.culprit, faults=faults)
        if (limit := self.options.max_slowdown) and before and before.cost and result.cost:
            history = replace(history, max_slowdown=limit)
            try:
                now = each.judgement.run.target
                ratio = slowdown_of(
                    self.runner, self.case, now, before, self.baseline, self.options
                )
                history = replace(history, slowdown=ratio)
            except EpauditError as error:
                result = replace(result, notes=(*result.notes, f"latency was not checked: {error}"))
        return replace(result, history=history)

    def _history(self, each: Check, result: TargetResult) -> History:
        before = self.earlier(each.target)
        if result.target not in self._drifts:
            drift = self._drift(each.judgement.run, before) if before else None
            self._drifts[result.target] = drift
        return history_of(result, before, self._drifts[result.target])

    def _drift(self, run: Run, before: TargetResult) -> Verdict | None:
        """The target's outputs against its own recorded ones, where there are both."""
        case, now = self.case, run.by_sample
        names = (sample.targets.get(before.target) for sample in self.baseline.samples)
        pairs = zip(case.workload.samples, names, strict=True)
        if not (both := {c: self.files[name] for c, name in pairs if name and c.sample in now}):
            return None
        limits = replace(case.limits, quantised=False)  # the same file has the same roundings
        then = replace(
            case, model=case.tested, limits=limits, answers=run.given(both, both.values())
        )
        return judge(self.runner, then, run.given(both, (now[c.sample] for c in both))).verdict


def _with_upgrade(
    now: Audit, recorded: Audit, earlier: Mapping[str, TargetResult | None], reference: Verdict
) -> Audit:
    code, words = safety(now.results, now.exit_code)
    words += " The reference does not repeat itself." * bool(now.reference_varies)
    words += f" That covers {coverage_text([now])}." * (code == 0)
    changes = audit_differences(recorded, now, earlier)
    if not recorded.model.is_same(now.model):
        before, after = recorded.model.sha256, now.model.sha256
        changes = (Difference(field="model", before=before[:12], after=after[:12]), *changes)
    upgrade = Upgrade(
        recorded=recorded.created, safe=code == 0, changes=changes, reference=reference
    )
    reference_text = f"the baseline's answers, from {recorded.reference}"
    return replace(now, exit_code=code, conclusion=words, upgrade=upgrade, reference=reference_text)
