"""Runs a baseline's case again, and judges it against what was recorded."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from epaudit.audit.checking import Check
from epaudit.audit.pipeline import Audited, Pipeline
from epaudit.audit.results import result_of
from epaudit.audit.targets import CACHED, Target, parse_target
from epaudit.case.case import Case
from epaudit.case.stored import stored_case
from epaudit.core.providers import key_of
from epaudit.core.run import Call, Run, Workload
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.generation.dispatch import pipeline_for
from epaudit.generation.pipeline import LoopPipeline
from epaudit.generation.prompts import Prompt, Prompts
from epaudit.options import Options
from epaudit.records import APPLICATION, Audit, Difference, History, TargetResult, Upgrade, Verdict
from epaudit.report.facts import audit_facts, differences
from epaudit.runtime.executor import Executor
from epaudit.text import listed
from epaudit.upgrade.baseline import Baseline, of_machine, read_baseline
from epaudit.upgrade.gate import admitted
from epaudit.upgrade.history import REFERENCE, history_of, safety
from epaudit.upgrade.locating import locate
from epaudit.upgrade.releases import environment_with
from epaudit.upgrade.slowdown import slowdown_of


def verify_baseline(
    executor: Executor,
    path: Path,
    model_path: Path | None,
    given: Options,
    other_model: bool,
    machine: str = "",
) -> Audited:
    """`other_model`: the user has said that a model with another hash is intended.

    `machine` is the kind that this one is, in a cluster.
    """
    baseline, files = read_baseline(of_machine(path, machine, executor.store), executor.store)
    options = admitted(baseline, given)
    model, against = locate(path, baseline, model_path, options.against, other_model)
    pipeline = pipeline_for(executor, model, replace(options, against=against))
    return _Verification(pipeline, baseline, files, given).audit()


class _Verification:
    """With -t, the targets have `moved`: each is set beside the recorded one of any environment."""

    def __init__(
        self, pipeline: Pipeline, baseline: Baseline, files: Mapping[str, Path], given: Options
    ) -> None:
        self.pipeline, self.baseline, self.files, self.given = pipeline, baseline, files, given
        self.subject, self.options, self.moved = (
            pipeline.subject,
            pipeline.options,
            bool(given.targets),
        )
        self.notes: list[str] = []
        self._drifts: dict[str, Verdict | None] = {}

    def audit(self) -> Audited:
        case, checks, reference = self._checked()
        self._drifts = {check.target.label: self._drift(case, check) for check in checks}
        cuts = case if reference.clean or not self.options.explain else self._as_recorded(case)
        if cuts is None:
            self.pipeline.options = replace(self.options, explain=False)

        def is_news(check: Check) -> bool:
            result = result_of(self.subject.model, case, check, self.options)
            return self._history(check, result).change != "known"

        checks, search = self.pipeline.looked_into(case, checks, is_news, cuts)
        recorded = (result.target for result in self.baseline.audit.results)
        if left := [each for each in recorded if each not in (*self.baseline.targets, APPLICATION)]:
            self.notes.append(f"not run again: {', '.join(left)}")
        if unset := [key for key in self.baseline.session if key not in self.options.session]:
            self.notes.append(f"not set again, as the runtime knows no such key: {listed(unset)}")
        pinned = [check.target.label for check in checks if check.target.env]
        if self.given.env and not self.moved and pinned:
            warning = f"--env does not move {', '.join(pinned)}; give -t PROVIDER@ENV for that"
            search.warnings.append(warning)
        audited = self.pipeline.finished(case, checks, search, partial(self._with_history, case))
        audit = replace(audited.audit, notes=(*audited.audit.notes, *self.notes))
        return replace(audited, audit=_with_upgrade(audit, self.baseline.audit, reference))

    def _checked(self) -> tuple[Case, list[Check], Verdict]:
        """Also how today's reference does. It gets a row of its own where it has changed."""
        subject = self.subject
        targets = [
            replace(t, required=False) if not self.moved and _never_ran(self._earlier(t)) else t
            for t in self.pipeline.targets()
        ]
        as_target = replace(subject.reference.configuration, is_reference=False)
        today = Target(REFERENCE, as_target, required=True)
        case, running = self.pipeline.started(
            [*targets, *[today] * (not subject.original)], lambda _: self._case()
        )
        checks = list(running)
        if subject.original:
            plain = replace(
                case, copy=None, limits=replace(case.limits, stored_in="fp32", quantised=False)
            )
            return case, checks, plain.check(as_target).verdict
        verdict = checks[-1].judgement.verdict
        return case, checks[:-1] if verdict.clean else checks, verdict

    def _case(self) -> Case:
        """Its right answers are the recorded ones."""
        baseline, files, reference = self.baseline, self.files, self.subject.reference
        answers = tuple(files[sample.reference] for sample in baseline.samples)
        if isinstance(self.pipeline, LoopPipeline):
            return self.pipeline.recorded(_prompts(baseline, files), answers)
        calls = (Call((files[s.inputs],), n, s.variation) for n, s in enumerate(baseline.samples))
        expected = Run(reference.configuration, Workload(tuple(calls)), answers)
        return replace(
            stored_case(reference, expected, self.options),
            inputs=baseline.audit.inputs,
            labels=tuple(sample.label for sample in baseline.samples if not sample.variation),
            generated=baseline.generated,
            warnings=() if baseline.audit.application else baseline.audit.warnings,
        )

    def _earlier(self, target: Target) -> TargetResult | None:
        labels = (
            label
            for any_env in (False, self.moved)
            for label, spec in self.baseline.targets.items()
            if _name(spec, any_env) == _name(target.label, any_env)
        )
        label = next(labels, None)
        return next((r for r in self.baseline.audit.results if r.target == label), None)

    def _history(self, check: Check, result: TargetResult) -> History:
        return history_of(result, self._earlier(check.target), self._drifts[check.target.label])

    def _drift(self, case: Case, check: Check) -> Verdict | None:
        """The target's outputs against its own recorded ones, where there are both."""
        run, now, before = (
            check.judgement.run,
            check.judgement.run.by_sample,
            self._earlier(check.target),
        )
        names = (s.targets.get(before.target) if before else None for s in self.baseline.samples)
        pairs = zip(case.workload.samples, names, strict=True)
        if not (both := {c: self.files[name] for c, name in pairs if name and c.sample in now}):
            return None
        calls = Workload(tuple(both))
        then = replace(
            case,
            limits=replace(case.limits, quantised=False),  # the same file has the same roundings
            envelope=case.envelope.of(case.copy) if case.copy else case.envelope,
            expected=Run(run.configuration, calls, tuple(both.values())),
        )
        return then.judge(Run(run.configuration, calls, tuple(now[c.sample] for c in both))).verdict

    def _as_recorded(self, case: Case) -> Case | None:
        """Cuts need inner values, and only the reference that made the baseline has those."""
        recorded, now = self.baseline.audit, case.reference.configuration
        source = self.subject.original or self.subject.model
        if source.info.sha256 != (recorded.original or recorded.model).sha256:
            self.notes.append(
                "nothing is explained without the recorded model; give it with --against"
            )
            return None
        runtime = recorded.reference_runtime
        version = runtime.version if runtime else recorded.reference.rpartition(" ")[2]  # format 1
        pin = f"{'onnxruntime-gpu' if now.traits.nvidia else 'onnxruntime'}=={version}"
        candidates = filter(None, (self.baseline.env, pin))
        if not (found := environment_with(case.executor, self.options, candidates, {"": version})):
            self.notes.append(
                "nothing is explained: the reference that made the baseline cannot be run here; "
                "give a folder that has it as --recorded-env"
            )
            return None
        then = replace(self.options, reference=f"{now.provider}@{found.label}", against=None)
        return case.answered_by(pipeline_for(case.executor, source, then).subject.reference)

    def _with_history(self, case: Case, check: Check, result: TargetResult) -> TargetResult:
        """A fault that the baseline holds was explained there."""
        history, before = self._history(check, result), self._earlier(check.target)
        if before and history.change == "known":
            faults = before.faults or tuple(
                replace(each, cause=before.cause, culprit=before.culprit)
                for each in result.faults or ()
            )
            result = replace(result, cause=before.cause, culprit=before.culprit, faults=faults)
        if (limit := self.options.max_slowdown) and before and before.cost and result.cost:
            history = replace(history, max_slowdown=limit)
            try:
                slowdown = slowdown_of(case, check, before, self.baseline, self.options)
                history = replace(history, slowdown=slowdown)
            except EpauditError as error:
                result = replace(result, notes=(*result.notes, f"latency was not checked: {error}"))
        return replace(result, history=history)


def _prompts(baseline: Baseline, files: Mapping[str, Path]) -> Prompts:
    prompts = tuple(
        Prompt(
            each.label,
            each.text,
            each.given,
            np.asarray(read_values(files[each.source])["source"]) if each.source else None,
            each.tokens,
            each.long,
        )
        for each in baseline.prompts
    )
    return Prompts(prompts, len(prompts[0].tokens), baseline.generated)


def _never_ran(result: TargetResult | None) -> bool:
    return bool(result and result.verdict is Verdict.SKIPPED and not result.required)


def _name(label: str, any_env: bool) -> str:
    """What identifies a target with its recorded self."""
    spec = parse_target(label.replace(CACHED, ""))
    return f"{key_of(spec.provider)}:{spec.precision}@{'' if any_env else spec.env}"


def _with_upgrade(audit: Audit, recorded: Audit, reference: Verdict) -> Audit:
    code, words = safety(audit.results, audit.exit_code)
    words += " The reference does not repeat itself." * bool(audit.reference_varies)
    changes = differences(audit_facts(recorded), audit_facts(audit))
    if audit.model.sha256 != recorded.model.sha256:
        model = Difference(
            field="model", before=recorded.model.sha256[:12], after=audit.model.sha256[:12]
        )
        changes = (model, *changes)
    upgrade = Upgrade(
        recorded=recorded.created, safe=code == 0, changes=changes, reference=reference
    )
    return replace(audit, exit_code=code, conclusion=words, upgrade=upgrade)
