"""Tells, for a copy, what its converter did from what its providers do.

The providers are audited on the copy alone, as on any model. The converter is audited on the
reference, which runs both graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.audit.explaining import can_run, explained, with_nodes
from epaudit.audit.searching import Search, searched
from epaudit.case.case import Case
from epaudit.case.copies import alone, copy_run
from epaudit.conversion import findings
from epaudit.conversion.survey import Survey
from epaudit.core.run import Call, RunFailed
from epaudit.deep.search import ordinary_attempts
from epaudit.explain.experiments import Cure
from epaudit.explain.faults import Faults, Lead
from epaudit.explain.investigation import OUT_OF_TIME, Explanation, triggered
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement, Score
from epaudit.verdict.margins import FP32_ERROR

_SHARED = 0.5  # of the converter's error, from which a target has its fault too
_FOR_THE_CONVERTER = 0.4  # of --deep-budget


def blamed(
    case: Case, checks: Sequence[Check], options: Options, is_news: Callable[[Check], bool]
) -> tuple[list[Check], Search]:
    """The checks, with a lead for each fault of either."""
    converter = _Converter(case, options)
    checks, search = _of_providers(case, converter.judgement, checks, options, is_news)
    if options.deep:
        with suppress(OutOfTime), case.executor.within(_FOR_THE_CONVERTER * options.deep_budget):
            converter.search()
    search.warnings += converter.warnings
    search.doubts += converter.doubts
    with case.executor.within(options.explain_budget):
        return [converter.added_to(check, is_news(check)) for check in checks], search


def _of_providers(
    case: Case,
    converted: Judgement,
    checks: Sequence[Check],
    options: Options,
    is_news: Callable[[Check], bool],
) -> tuple[list[Check], Search]:
    if converted.failure:
        missed = ["what --deep adds"] * bool(options.deep)
        return list(checks), Search(missed=missed)
    own = alone(case, converted.run)
    news = {check.target.label for check in checks if is_news(check)}
    inner = [
        replace(check, judgement=own.judge(check.judgement.run, partial=check.target.given))
        for check in checks
    ]
    for position, (outer, check) in enumerate(zip(checks, inner, strict=True)):
        # One that is nearer to the original than the reference's run of the copy is no suspect.
        sample = check.judgement.sample
        if not check.judgement.failure and _error(outer.judgement, sample) < _SHARED * _error(
            converted, sample
        ):
            inner[position] = replace(
                check, judgement=Judgement(check.judgement.run, converted.scores)
            )
    inner, search = searched(own, inner, options)
    with case.executor.within(options.explain_budget):
        for position, check in enumerate(inner):
            if (
                options.explain
                and check.verdict is Verdict.UNSTABLE
                and can_run(check)
                and not check.nodes
            ):
                inner[position] = with_nodes(own, check, every=False)
        inner = explained(
            own,
            inner,
            options,
            lambda c: c.target.label in news and (c.verdict.fault or bool(c.leads)),
        )
    return [
        replace(
            check,
            judgement=outer.judgement,
            faults=check.faults if check.verdict.fault else None,
            leads=(
                *[Lead(own, check.judgement, faults=check.faults)] * check.judgement.verdict.fault,
                *check.leads,
            ),
        )
        for outer, check in zip(checks, inner, strict=True)
    ], search


def _error(judgement: Judgement, sample: int) -> float:
    score = judgement.by_sample.get(sample, Score(Verdict.FAILED, None))
    return float("inf") if score.error is None else score.error


class _Converter:
    """`judgement` is the reference's run of the copy, against that of the original."""

    def __init__(self, case: Case, options: Options) -> None:
        self.case, self.options, self.executor = case, options, case.executor
        self.judgement = case.judge(copy_run(case))
        self.found: list[tuple[Explanation, float]] = []  # each with its error in the outputs
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        self.survey = cache(partial(Survey, case))
        self._costs: Faults | None = None
        if self.judgement.failure:
            self.warnings.append(
                "the reference cannot run the copy, so only the outputs were compared: "
                + self.judgement.failure.message
            )
        else:
            self._look_into(case, self.judgement, self.survey)

    def search(self) -> None:
        """Tries further inputs, until one shows a fault."""
        case = self.case
        if not case.varier or self.warnings:
            return
        progress.say("searching for inputs on which the copy differs")
        for _, attempt in ordinary_attempts(case, case.varier):
            if self.found or len(attempt.workload.samples) < len(attempt.workload.calls):
                return
            seen = attempt.judge(copy_run(attempt))
            if seen.verdict.fault or (case.limits.quantised and _stands_out(seen, self.judgement)):
                self._look_into(attempt, seen, partial(Survey, attempt))

    def _look_into(self, case: Case, seen: Judgement, survey: Callable[[Call], Survey]) -> None:
        known = Explanation(Shown(case.on(seen.run.workload.calls[seen.worst_call :][:1]), seen))
        if seen.verdict.fault and self.options.explain:
            as_target = replace(seen.run.configuration, is_reference=False)
            with self.executor.within(self.options.explain_budget):
                known = triggered(
                    case, replace(seen, run=replace(seen.run, configuration=as_target))
                )
        calls = known.shown.case.workload.calls[-1:] if seen.verdict.fault else _suspect_calls(seen)
        try:
            for call in calls:
                surveyed = Survey(known.shown.case, call) if known.trigger else survey(call)
                shown = known if seen.verdict.fault else Explanation(Shown(surveyed.case, seen))
                error = _error(shown.shown.fault, call.sample)
                self.found += [
                    (findings.explanation(surveyed, s, shown), error)
                    for s in findings.broken(surveyed)
                ]
                if self.found:
                    return
        except RunFailed as error:
            doubt = f"the copy could not be set beside the original node by node: {error}"
            (self.doubts if case.limits.quantised else self.warnings).append(doubt)
        if seen.verdict.fault:
            what = "the copy does not run where" if seen.failure else "the copy differs from"
            summary = f"on the reference too, {what} the original{' does' * bool(seen.failure)}"
            self.found.append(
                (replace(known, cure=Cure("converter", summary)), _error(seen, seen.sample))
            )

    def added_to(self, check: Check, is_news: bool) -> Check:
        """With the converter's faults that the target shares, or else the layers that cost most."""
        judgement = check.judgement
        if judgement.verdict is Verdict.SKIPPED:
            return check
        if judgement.failure and self.judgement.failure:
            cure = Cure("converter", "the reference cannot run the copy either")
            return replace(check, faults=Faults((Explanation(Shown(self.case, judgement), cure),)))
        try:
            check = replace(check, leads=(*self._shared(check), *check.leads))
            if (
                check.verdict is Verdict.UNSTABLE
                and is_news
                and self.options.explain
                and not self.warnings
            ):
                return replace(check, faults=self._costliest(check))
        except (OutOfTime, RunFailed) as error:
            return replace(check, notes=(*check.notes, str(error) or OUT_OF_TIME))
        return check

    def _shared(self, check: Check) -> Iterator[Lead]:
        for found, error in self.found:
            shown, seen = found.shown.case, check.judgement
            sample = shown.workload.calls[-1].sample
            if sample not in seen.by_sample and not check.target.given:
                with suppress(OutOfTime):
                    seen = shown.check(seen.run.configuration.uncached)
            if _error(seen, sample) >= _SHARED * error:
                fault = (
                    found.shown.fault if found.shown.fault.verdict.fault else found.smallest.fault
                )
                yield Lead(shown, fault, faults=Faults((found,)))

    def _costliest(self, check: Check) -> Faults:
        """On the reference, and once for all, if it loses as much there."""
        judgement = check.judgement
        survey = self.survey(judgement.run.workload.calls[judgement.worst_call])
        if self.judgement.verdict is not Verdict.UNSTABLE:
            return Faults((findings.costliest(survey, judgement, judgement.run.configuration),))
        self._costs = self._costs or Faults(
            (findings.costliest(survey, judgement, self.case.reference.configuration),)
        )
        return Faults(
            tuple(
                replace(
                    each,
                    shown=Shown(survey.case, judgement),
                    located=each.located
                    and replace(each.located, shown=Shown(survey.case, judgement)),
                )
                for each in self._costs.found
            )
        )


def _stands_out(seen: Judgement, usual: Judgement) -> bool:
    """Whether a call is far worse than the worst sample."""
    return any(_error(seen, sample) > 2 * _error(usual, usual.sample) for sample in seen.by_sample)


def _suspect_calls(seen: Judgement) -> list[Call]:
    """The worst sample, and a variation that is far worse. None where fp32 explains the error."""
    calls = {call.sample: call for call in seen.run.workload.calls}
    furthest = max(calls, key=lambda sample: _error(seen, sample))
    chosen = dict.fromkeys([seen.sample, *[furthest] * _stands_out(seen, seen)])
    return [calls[sample] for sample in chosen if _error(seen, sample) > FP32_ERROR]
