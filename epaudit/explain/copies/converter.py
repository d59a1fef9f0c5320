"""Tells, for a copy, what its converter did from what its providers do.

The providers are examined on the copy alone, as on any model. The converter is examined on the
reference, which runs both graphs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from epaudit.backends import Call, Cure, OutOfTime, Run, RunFailed, Runner, Workload
from epaudit.backends.values import read_value
from epaudit.base import progress, replace
from epaudit.explain.attempts import ordinary_attempts
from epaudit.explain.calls import narrowed
from epaudit.explain.copies.batches import part_of, telling_case
from epaudit.explain.copies.segments import broken, costliest, finding_in
from epaudit.explain.copies.survey import Survey
from epaudit.explain.examination import explained
from epaudit.explain.finding import OUT_OF_TIME, Check, Finding, Gaps, IsNews
from epaudit.explain.investigation import through
from epaudit.explain.nodes import with_nodes
from epaudit.explain.search import searched
from epaudit.explain.triggers import shrunk
from epaudit.judge import Case, Judgement, check, judge, margins
from epaudit.judge.accuracy import accuracy_of, choices_of
from epaudit.judge.checks import run_on
from epaudit.judge.spread import flatten
from epaudit.options import Options
from epaudit.records import Verdict

_SHARED = 0.5  # of the converter's error, from which a target has its fault too
_FOR_THE_CONVERTER = 0.4  # of --deep-budget


def examine_copy(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options, is_news: IsNews
) -> tuple[list[Check], Gaps]:
    """The checks, with a finding for each fault of either."""
    whole, case = case, case if options.deep else telling_case(case, checks)
    converted = judge(runner, case, copy_run(runner, case))
    if converted.failure:
        checks, gaps = list(checks), Gaps(missed=["what --deep adds"] * bool(options.deep))
        why = "the reference cannot run the copy, so only the outputs were compared"
        gaps.warnings.append(f"{why}: {converted.failure.message}")
        cure = Cure("converter", "the reference cannot run the copy either")
        failed = (Finding(case, each.judgement, "converter", cure=cure) for each in checks)
        return [
            c.plus(f) if c.verdict is Verdict.FAILED else c
            for c, f in zip(checks, failed, strict=True)
        ], gaps
    checks, gaps = _of_providers(runner, case, converted, checks, options, is_news)
    if spared := whole.count(whole.samples) - case.count(case.samples):
        gaps.missed.append(f"the provider apart from the copy on {spared:,} of the samples")
    converter = _Converter(runner, case, converted, options, gaps)
    converter.look_into(case, converted)
    if options.deep:
        with suppress(OutOfTime), runner.within(_FOR_THE_CONVERTER * options.deep_budget):
            converter.search()
    with runner.within(options.explain_budget):
        return [converter.added_to(each, is_news(each)) for each in checks], gaps


def copy_run(runner: Runner, case: Case) -> Run:
    """The reference's run of the copy, once for each sample."""
    return runner.run(case.tested.reference, Workload(case.workload.samples))


def _of_providers(
    runner: Runner,
    case: Case,
    converted: Judgement,
    checks: Sequence[Check],
    options: Options,
    is_news: IsNews,
) -> tuple[list[Check], Gaps]:
    own, inner = case.of_the_copy(converted.run), []
    for each in checks:
        seen = judge(runner, own, part_of(each.judgement.run, case), partial=each.is_given)
        # One that is nearer to the original than the reference's run of the copy is no suspect.
        is_nearer = _error(each.judgement, seen.sample) < _SHARED * _error(converted, seen.sample)
        seen = Judgement(seen.run, converted.scores) if is_nearer and not seen.failure else seen
        inner.append(replace(each, judgement=seen))
    news = {each.target.label for each in checks if is_news(each)}
    inner, gaps = searched(runner, own, inner, options)
    with runner.within(options.explain_budget):
        for position, each in enumerate(inner if options.explain else ()):
            if each.verdict is Verdict.UNSTABLE and each.can_run and each.nodes_checked is None:
                inner[position] = with_nodes(runner, own, each, every=False)
        inner = explained(
            runner,
            own,
            inner,
            options,
            lambda c: c.target.label in news and (c.verdict.fault or bool(c.findings)),
        )
    faults = (tuple(f for f in each.faults(own) if f.first.verdict.fault) for each in inner)
    return [
        replace(each, judgement=outer.judgement, findings=found)
        for outer, each, found in zip(checks, inner, faults, strict=True)
    ], gaps


def _error(judgement: Judgement, sample: int) -> float:
    score = judgement.by_sample.get(sample)
    return math.inf if score is None or score.error is None else score.error


class _Converter:
    """`judgement` is the reference's run of the copy, against that of the original."""

    def __init__(
        self, runner: Runner, case: Case, judgement: Judgement, options: Options, gaps: Gaps
    ) -> None:
        self.runner, self.case, self.judgement = runner, case, judgement
        self.options, self.gaps = options, gaps
        self.found: list[tuple[Finding, float]] = []  # each with its error in the outputs
        self._survey, self._is_stuck = cache(partial(Survey, runner, case)), False
        self._costs: Finding | None = None

    def search(self) -> None:
        """Tries further inputs, until one shows a fault."""
        runner, case = self.runner, self.case
        if not case.varier or self._is_stuck:
            return
        progress.say("searching for inputs on which the copy differs")
        for _, attempt in ordinary_attempts(runner, case, case.varier):
            if self.found or len(attempt.workload.samples) < len(attempt.workload.calls):
                return
            seen = judge(runner, attempt, copy_run(runner, attempt))
            if seen.verdict.fault or (case.limits.quantised and _stands_out(seen, self.judgement)):
                self.look_into(attempt, seen)

    def look_into(self, case: Case, seen: Judgement) -> None:
        """The pieces explain a fault that the outputs show, or else may show one themselves."""
        as_target = replace(seen.run.target, is_reference=False)
        known = Finding(case, replace(seen, run=replace(seen.run, target=as_target)), "converter")
        if not seen.verdict.fault:
            for call in () if self.options.quick else _suspect_calls(seen):
                self._add_broken(replace(known, case=case.on([call])), _error(seen, call.sample))
            return
        known = replace(known, case=case.on(seen.run.workload.calls[seen.worst_call :][:1]))
        try:
            with self.runner.within(self.options.explain_budget):
                if self.options.explain:
                    known = through(self.runner, replace(known, case=case), narrowed, shrunk)
                    call = known.judgement.run.workload.calls[known.judgement.worst_call]
                    known = replace(known, case=known.case.on([call]))
                    self._add_broken(known, _error(known.judgement, call.sample))
        except OutOfTime:
            known = replace(known, notes=(OUT_OF_TIME,))
        if not self.found:
            what = (
                "does not run where the original does"
                if seen.failure
                else "differs from the original"
            )
            cure = Cure("converter", f"on the reference too, the copy {what}")
            self.found.append((replace(known, cure=cure), _error(seen, seen.sample)))

    def _add_broken(self, known: Finding, error: float) -> None:
        if self.found or self._is_stuck:
            return
        (call,) = known.case.workload.calls
        try:
            is_own = call in self.case.workload.calls
            survey = self._survey(call) if is_own else Survey(self.runner, known.case, call)
            self.found += [(finding_in(survey, each, known), error) for each in broken(survey)]
        except RunFailed as failure:
            doubt = f"the copy could not be set beside the original node by node: {failure}"
            (self.gaps.doubts if self.case.limits.quantised else self.gaps.warnings).append(doubt)
            self._is_stuck = True

    def added_to(self, each: Check, is_news: bool) -> Check:
        """With the converter's faults that the target shares, or else the layers that cost most."""
        if each.judgement.verdict is Verdict.SKIPPED:
            return each
        try:
            each = replace(each, findings=(*self._shared(each), *each.findings))
            is_wanted = is_news and self.options.explain and not self._is_stuck
            if each.verdict is Verdict.UNSTABLE and is_wanted and not self._is_harmless(each):
                return each.plus(self._costliest(each.judgement))
        except (OutOfTime, RunFailed) as error:
            return replace(each, notes=(*each.notes, str(error) or OUT_OF_TIME))
        return each

    def _is_harmless(self, each: Check) -> bool:
        """Whether the labels have shown that."""
        choices = choices_of(self.case, each.judgement)
        found = accuracy_of(self.case, each.judgement, choices, self.options.max_drop)
        return bool(found and found.decides and found.outcome == "within")

    def _shared(self, each: Check) -> Iterator[Finding]:
        for found, error in self.found:
            seen, sample = each.judgement, found.case.workload.calls[-1].sample
            if sample not in seen.by_sample and not each.is_given:
                with suppress(OutOfTime):
                    seen = check(self.runner, found.case, seen.run.target.uncached)
            has_it = self._has_the_kernel(each, found) if found.kind == "kernel" else None
            if _error(seen, sample) >= _SHARED * error if has_it is None else has_it:
                is_shown = found.judgement.verdict.fault
                yield replace(
                    found, noticed=found.judgement if is_shown else found.smallest.judgement
                )

    def _has_the_kernel(self, each: Check, found: Finding) -> bool | None:
        """Its nodes alone tell, where an honest loss may be as large. None if they do not run."""
        cut, wrong = found.smallest.case, found.smallest.judgement
        if not (each.can_run and wrong.got and wrong.worst):
            return None
        if (run := run_on(self.runner, cut, each.judgement.run.target.uncached)).failure:
            return None
        files, local = (cut.answers.outputs[0], wrong.got, run.outputs[0]), wrong.worst.local
        right, *others = (flatten(read_value(file, wrong.worst.name)).array for file in files)
        errors = (np.abs(array.astype(float) - right) for array in others)
        ours, theirs = (e[local.index] if local else np.linalg.norm(e) for e in errors)
        return bool(theirs >= _SHARED * ours)

    def _costliest(self, seen: Judgement) -> Finding:
        """On the reference, and once for all, if it loses as much there."""
        survey = self._survey(seen.run.workload.calls[seen.worst_call])
        if self.judgement.verdict is not Verdict.UNSTABLE:
            return costliest(survey, seen, seen.run.target)
        self._costs = self._costs or costliest(survey, seen, self.case.model.reference)
        return replace(self._costs, case=survey.case, judgement=seen)


def _stands_out(seen: Judgement, usual: Judgement) -> bool:
    """Whether a call is far worse than the worst sample."""
    return any(_error(seen, sample) > 2 * _error(usual, usual.sample) for sample in seen.by_sample)


def _suspect_calls(seen: Judgement) -> list[Call]:
    """The worst sample, and a variation that is far worse. None where fp32 explains the error."""
    calls = {call.sample: call for call in seen.run.workload.calls}
    furthest = max(calls, key=lambda sample: _error(seen, sample))
    chosen = dict.fromkeys([seen.sample, *[furthest] * _stands_out(seen, seen)])
    return [calls[sample] for sample in chosen if _error(seen, sample) > margins.FP32_ERROR]
