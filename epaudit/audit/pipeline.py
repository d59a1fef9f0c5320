"""One audit, from start to end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from epaudit.audit.checking import Announce, Check, MakeCase, start_checks
from epaudit.audit.coverage import coverage_of
from epaudit.audit.explaining import explained
from epaudit.audit.external import check_external
from epaudit.audit.meanings import with_answers, with_metric
from epaudit.audit.results import result_of
from epaudit.audit.searching import Search, searched
from epaudit.audit.subject import Subject
from epaudit.audit.summary import summarise
from epaudit.audit.targets import Target, plan_targets
from epaudit.case.case import Case
from epaudit.case.sampling import sample_case
from epaudit.core.run import RunFailed
from epaudit.frozen import replace
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.records import Audit, Cost, Coverage, TargetResult
from epaudit.threads import mapped

IsNews = Callable[[Check], bool]  # it leaves out the faults that were explained before
Amend = Callable[[Check, TargetResult], TargetResult]


class Audited(Struct, frozen=True):
    """An audit with the runs behind it, which a baseline or a bundle is made from."""

    audit: Audit
    subject: Subject
    case: Case
    checks: tuple[Check, ...]  # one for each result

    @property
    def model(self) -> Model:
        """The one that was audited."""
        return self.subject.model


@dataclass
class Pipeline:
    """The steps of an audit of one graph. Those of a generation loop are in a subclass."""

    subject: Subject
    options: Options

    def audit(self) -> Audited:
        """Run every target on the same samples as the reference, judge it, and explain it."""
        case, running = self.started(self.targets(), self.sampled)
        external = check_external(case, self.options)
        checks, search = self.looked_into(case, [*running, *external])
        return self.finished(case, checks, search)

    def targets(self) -> list[Target]:
        """The rows of the table."""
        return plan_targets(self.subject.tested, self.options)

    def sampled(self, announce: Announce) -> Case:
        """The samples, with the reference's answers."""
        return sample_case(self.subject.reference, self.options, self.subject.name)

    def started(
        self, targets: Sequence[Target], make_case: MakeCase
    ) -> tuple[Case, Iterator[Check]]:
        """The targets build their sessions while the case is made."""
        subject = self.subject

        def completed(announce: Announce) -> Case:
            return subject.completed(make_case(announce))

        return start_checks(subject.model, subject.tested, targets, completed)

    def looked_into(
        self,
        case: Case,
        checks: Sequence[Check],
        is_news: IsNews = lambda check: True,
        cuts: Case | None = None,
    ) -> tuple[list[Check], Search]:
        """With what a search and the explanations add.

        `cuts` is the case to explain on, where its own reference no longer gives its answers.
        """
        if case.copy:
            from epaudit.audit.blaming import blamed

            return blamed(cuts or case, checks, self.options, is_news)
        checks, search = searched(case, checks, self.options)
        return explained(cuts or case, checks, self.options, is_news), search

    def finished(
        self,
        case: Case,
        checks: Sequence[Check],
        search: Search,
        amend: Amend = lambda check, result: result,
    ) -> Audited:
        """The record. `amend` has the last word on each result."""
        is_ours = not (self.options.metric or self.subject.original)  # which run one at a time
        own = mapped(partial(self.result, case), checks, case.threads if is_ours else 1)
        results = list(map(amend, checks, own))
        coverage = self.coverage(case, checks, search)
        audit = summarise(self.subject, case, checks, results, coverage, search, self.options)
        return Audited(audit, self.subject, case, tuple(checks))

    def result(self, case: Case, check: Check) -> TargetResult:
        """A copy's has the original's cost beside its own."""
        result = self.with_meaning(
            result_of(self.subject.model, case, check, self.options), case, check
        )
        result = with_metric(result, case, check.judgement, self.options.metric)
        return replace(result, original_cost=self._original_cost(case, check))

    def with_meaning(self, result: TargetResult, case: Case, check: Check) -> TargetResult:
        """With what its difference means for the model's task."""
        return with_answers(result, case, check.judgement)

    def coverage(self, case: Case, checks: Sequence[Check], search: Search) -> Coverage:
        """What was run, and what was not."""
        return coverage_of(case, checks, search, self.options)

    def _original_cost(self, case: Case, check: Check) -> Cost | None:
        ran, original = check.judgement.run, self.subject.original
        if not (original and ran.cost) or check.target.cache in ("user", "warm"):
            return None
        with suppress(RunFailed):
            same = case.reference.prepared(ran.configuration.uncached)
            same = replace(same, size=original.size)
            once = replace(ran.workload, calls=ran.workload.timed)
            return case.reference.run(same, once, measure=True).cost
        return None
