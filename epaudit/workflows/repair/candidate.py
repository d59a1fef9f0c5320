"""A model on its way to being repaired, and what it must meet."""

from msgspec import Struct

from epaudit.backends import Call, Runner, Target
from epaudit.base import replace
from epaudit.judge import Case, Judgement, check
from epaudit.records import Edit, Figures, Verdict


class Candidate(Struct, frozen=True):
    """A target with the repaired model, its settings, and the nodes that stay wide."""

    target: Target
    edits: tuple[Edit, ...] = ()

    def after(self, edit: Edit, target: Target) -> "Candidate":
        return Candidate(target, (*self.edits, edit))


class Goal(Struct, frozen=True):
    """A clean run of the case, with no sample further off than the limit."""

    runner: Runner
    case: Case
    limit: float | None

    def of(self, candidate: Candidate) -> Case:
        """The case whose targets run it."""
        return replace(self.case, copy=candidate.target.network)

    def check(self, candidate: Candidate) -> Judgement:
        return check(self.runner, self.of(candidate), candidate.target)

    def is_met(self, seen: Judgement) -> bool:
        return seen.verdict.clean and not self.missed(seen)

    def missed(self, seen: Judgement) -> list[Call]:
        """The calls that fall short, from the worst on. A variation only does with a fault."""
        calls, missed = {call.sample: call for call in seen.run.workload.calls}, {}
        for sample, (verdict, error, _, is_void) in seen.by_sample.items():
            is_over = self._is_over(error) and not is_void
            if verdict.fault or (not calls[sample].variation and (is_over or not verdict.clean)):
                missed[calls[sample]] = verdict.severity, error is None, error or 0
        if seen.verdict is Verdict.FAILED and seen.sample in calls:
            missed[calls[seen.sample]] = seen.verdict.severity, True, 0
        return sorted(missed, key=missed.__getitem__, reverse=True)

    def excused(self, seen: Judgement) -> list[int]:
        """The samples that are over the limit only because their outputs are all but zero."""
        return [n for n, s in seen.by_sample.items() if s.is_void and self._is_over(s.error)]

    def worst_error(self, seen: Judgement) -> float | None:
        """Over the samples, and the variations that show a fault. None where there is no figure."""
        aside = {call.sample for call in seen.run.workload.calls if call.variation}
        aside.update(self.excused(seen))
        errors = [s.error for n, s in seen.by_sample.items() if n not in aside or s.verdict.fault]
        return None if seen.failure or None in errors else max(filter(None, errors), default=0.0)

    def figures(self, seen: Judgement, size: int) -> Figures:
        latency, error = seen.run.cost.latency_ms if seen.run.cost else None, self.worst_error(seen)
        return Figures(verdict=seen.verdict, relative_error=error, size=size, latency_ms=latency)

    def _is_over(self, error: float | None) -> bool:
        return self.limit is not None and (error or 0) > self.limit

    def shortfall(self, seen: Judgement) -> list[str]:
        """In words: why a run does not meet it."""
        if not seen.verdict.clean:
            return [self.case.reason(seen)]
        return (
            [f"the error, {self.worst_error(seen):.1e}, is over the limit"]
            if self.missed(seen)
            else []
        )
