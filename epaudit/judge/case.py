"""A workload with its right answers. It is only data: `checks.py` holds a target to it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Self

from msgspec import Struct

from epaudit.backends import Call, Network, Run, Workload
from epaudit.base import replace
from epaudit.generation.script import Script
from epaudit.judge.dataset import Dataset
from epaudit.judge.judgement import Judgement
from epaudit.judge.limits import NO_LIMITS, Limits
from epaudit.judge.varier import Answered, Varier
from epaudit.model.halving import narrowest_float
from epaudit.model.quantisation import is_quantised_from
from epaudit.records import InputInfo, OutputResult, Verdict


class Case(Struct, frozen=True):
    """One graph, the calls that targets get, and what the reference made of each sample."""

    model: Network
    workload: Workload
    answers: Run
    limits: Limits = NO_LIMITS
    off_grid: bool = False  # a target has rounded its inputs already
    copy: Network | None = None  # the graph that targets run, if it is not the reference's
    script: Script | None = None  # of a generation, each of whose steps is a sample
    given: tuple[Run, ...] = ()  # outputs that were made elsewhere

    # What reports say of the samples. A cut has none of it.
    inputs: tuple[InputInfo, ...] = ()  # of the first
    labels: tuple[str, ...] = ()  # the swept sizes of each
    dataset: Dataset | None = None  # the user's own samples in each
    generated: bool = False
    warnings: tuple[str, ...] = ()
    varying: frozenset[str] = frozenset()  # outputs in which the reference did not repeat itself
    varier: Varier | None = None
    steering: frozenset[Call] = frozenset()  # the variations that take other branches

    @property
    def tested(self) -> Network:
        """The graph that targets run."""
        return self.copy or self.model

    @property
    def samples(self) -> tuple[Call, ...]:
        """One call for each, without the variations."""
        return tuple(call for call in self.workload.samples if not call.variation)

    @property
    def has_own_answers(self) -> bool:
        """Whether its reference has just given them, as against a baseline or an arbiter."""
        return self.answers.target.model is self.model and bool(self.answers.runtime)

    def count(self, calls: Iterable[Call]) -> int:
        """How many samples they are to the user, for whom a batch of rows is several."""
        dataset = self.dataset if self.dataset and self.dataset.counts_rows else None
        return sum((len(dataset.of(call.sample)) or 1) if dataset else 1 for call in calls)

    def on(self, calls: Iterable[Call], concurrency: int = 1) -> Self:
        """With other calls of the same samples."""
        return replace(self, workload=Workload(tuple(calls), concurrency))

    def plus(self, more: Iterable[Answered]) -> Self:
        """With a call of each of these too."""
        new = {each.call: each.outputs for each in more}
        known = dict(zip(self.answers.workload.calls, self.answers.outputs, strict=True)) | new
        answers = replace(self.answers, workload=Workload(tuple(known)), outputs=(*known.values(),))
        return replace(self, answers=answers, workload=Workload((*self.workload.calls, *new)))

    def only(self, some: Sequence[Answered]) -> Self:
        """With a call of each of these, and no others."""
        return self.plus(some).on(each.call for each in some)

    def with_copy(self, copy: Network) -> Self:
        """Held to the copy's own precision. Both graphs have the same inputs and outputs."""
        limits = self.limits
        for role, part in copy.parts.items() if self.script else [("decoder", copy)]:
            is_quantised = is_quantised_from(part.graph, self.model.parts[role].graph)
            stored_in = limits.coarsest(narrowest_float(part.graph))
            limits = replace(
                limits, quantised=limits.quantised or is_quantised, stored_in=stored_in
            )
        return replace(self, copy=copy, limits=limits)

    def of_the_copy(self, answers: Run) -> Self:
        """The copy as a model in its own right, with the reference's answers for it."""
        first = self.varier and answers.by_sample.get(self.varier.first.call.sample)
        varier = self.varier.of_graph(self.tested, first) if self.varier and first else None
        plain = replace(self, limits=NO_LIMITS, copy=None, varier=varier)
        return replace(plain, model=self.tested, answers=answers)

    def onset(self, affected: Collection[int]) -> str | None:
        """The first size of a sweep with one of these samples, unless the sweep starts there."""
        first = next((label for n, label in enumerate(self.labels) if n in affected), None)
        return first if first and first != self.labels[0] else None

    def reason(self, judgement: Judgement) -> str:
        """For a verdict on it, in one line."""
        failure, worst, where = judgement.failure, judgement.worst, judgement.variation
        if failure and failure.stage == "start":
            return failure.message
        if failure:
            doing = f"while {'running' if failure.stage == 'run' else 'loading'} the model"
            doing += f" on {where}" * (failure.stage == "run" and bool(where))
            raised = failure.symptom == "error"
            return f"raised {doing}: {failure.message}" if raised else f"{failure.message} {doing}"
        if worst is None or worst.verdict is Verdict.IDENTICAL:
            return "bit for bit the reference"
        if worst.verdict.clean:
            return worst.reason
        where = where or self._place_of(worst)
        name = "output " * worst.name.isdigit() + worst.name
        return f"{name}: {worst.reason}{f' ({where})' if where else ''}"

    def _place_of(self, worst: OutputResult) -> str:
        """In a batch, it is the user's sample that has the worst value."""
        label = dict(enumerate(self.labels)).get(worst.sample, "a new sample")
        if not label and self.dataset and self.dataset.is_batched:
            rows, index = self.dataset.of(worst.sample), worst.worst_index
            if index and worst.shape[0] >= len(rows):
                return f"sample {rows[min(index[0], len(rows) - 1)].number}"
            return f"the batch with sample {rows[0].number}"
        return (label or f"sample {worst.sample}") if self.labels[1:] else ""
