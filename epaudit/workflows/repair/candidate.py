"""A model on its way to being repaired, and what it must meet."""

from msgspec import Struct

from epaudit.backends import Call, Runner, Target
from epaudit.base import replace
from epaudit.judge import Case, Judgement, check
from epaudit.judge.accuracy import accuracy_of, choices_of, tally_of
from epaudit.model.weights import weight_bytes
from epaudit.records import Accuracy, Edit, Figures, Verdict
from epaudit.report.accuracy import decision_text


class Candidate(Struct, frozen=True):
    """A target with the repaired model, its settings, and the nodes that stay wide."""

    target: Target
    edits: tuple[Edit, ...] = ()
    steps: tuple[Figures, ...] = ()  # that were measured on the way from the copy to it

    def after(self, edit: Edit, target: Target) -> "Candidate":
        return Candidate(target, (*self.edits, edit), self.steps)

    @property
    def size(self) -> int:
        """About that of its file."""
        graph = self.target.network.graph
        return int(graph.ByteSize()) + weight_bytes(graph)


Step = tuple[Candidate, Judgement]


class Goal(Struct, frozen=True):
    """A clean run of the case, with no sample further off than the limit.

    With a `max_drop`, the labels say whether a loss to rounding is too large.
    """

    runner: Runner
    case: Case
    limit: float | None
    max_drop: float | None = None
    room: int | None = None  # the most bytes that the repaired copy may have

    def of(self, candidate: Candidate) -> Case:
        """The case whose targets run it."""
        return replace(self.case, copy=candidate.target.network)

    def check(self, candidate: Candidate) -> Judgement:
        return check(self.runner, self.of(candidate), candidate.target)

    def is_met(self, seen: Judgement) -> bool:
        return not self.shortfall(seen)

    def is_too_large(self, size: int) -> bool:
        return self.room is not None and size > self.room

    def accuracy(self, seen: Judgement) -> Accuracy | None:
        return accuracy_of(self.case, seen, choices_of(self.case, seen), None)

    def missed(self, seen: Judgement) -> list[Call]:
        """The calls that fall short, from the worst on. A variation only does with a fault."""
        calls, missed = {call.sample: call for call in seen.run.workload.calls}, {}
        costly, is_settled = self._costly(seen), self._is_settled(seen)
        for sample, (verdict, error, _, is_void) in seen.by_sample.items():
            is_over = (self._is_over(error) and not is_void) or not (verdict.clean or is_settled)
            if verdict.fault or sample in costly or (is_over and not calls[sample].variation):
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
        found = Figures(verdict=seen.verdict, relative_error=error, size=size, latency_ms=latency)
        return replace(found, accuracy=self.accuracy(seen))

    def _is_settled(self, seen: Judgement) -> bool:
        """Whether it is for the labels to say if the run is good enough."""
        return bool(self.max_drop and (accuracy := self.accuracy(seen)) and accuracy.decides)

    def _costly(self, seen: Judgement) -> set[int]:
        """The samples in which an answer has changed, if that costs too much accuracy.

        A search sees only some of the labels, and takes its rates to hold for them all. Where they
        are too few to aim at, the loss that they show must still be within the limit.
        """
        choices, dataset = choices_of(self.case, seen), self.case.dataset
        if not (dataset and (accuracy := accuracy_of(self.case, seen, choices, None))):
            return set()
        tally = tally_of(choices).scaled_to(dataset.labelled)
        if self.max_drop:
            is_costly = accuracy.decides and tally.beside(self.max_drop) != "within"
        else:
            drop = (tally.lost - tally.gained) / tally.samples
            is_costly = accuracy.outcome != "unfit" and drop > accuracy.max_drop
        return {each.sample for each in choices if is_costly and each.got != each.expected}

    def _is_over(self, error: float | None) -> bool:
        return self.limit is not None and (error or 0) > self.limit

    def shortfall(self, seen: Judgement) -> list[str]:
        """In words: why a run does not meet it."""
        if not (seen.verdict.clean or self._is_settled(seen)):
            return [self.case.reason(seen)]
        if self._costly(seen) and (accuracy := self.accuracy(seen)):
            return [f"it {decision_text(accuracy)}"]
        return (
            [f"the error, {self.worst_error(seen):.1e}, is over the limit"]
            if self.missed(seen)
            else []
        )
