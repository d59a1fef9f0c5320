"""A workload with its right answers. Any configuration can be checked against it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Self

from msgspec import Struct

from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.reference import Reference
from epaudit.case.varying import Answered, Varier
from epaudit.core.configuration import Configuration
from epaudit.core.providers import CPU
from epaudit.core.run import Call, Run, Workload
from epaudit.frozen import replace
from epaudit.records import InputInfo
from epaudit.runtime.executor import Executor
from epaudit.threads import alongside
from epaudit.verdict.judge import Judgement, judge
from epaudit.verdict.limits import NO_LIMITS, Limits

_COPIES = 12  # of an output, in the memory of several threads that judge it


class Case(Struct, frozen=True):
    """One graph, the calls that targets get, and what the reference made of each sample."""

    reference: Reference
    expected: Run
    workload: Workload
    envelope: DrawnEnvelope
    limits: Limits = NO_LIMITS
    copy: Reference | None = None  # the graph that targets run, if it is not the reference's
    # What reports say of the samples. A cut has none of it.
    inputs: tuple[InputInfo, ...] = ()  # of the first
    labels: tuple[str, ...] = ()  # the swept sizes of each
    generated: bool = False
    warnings: tuple[str, ...] = ()
    varier: Varier | None = None
    steering: frozenset[Call] = frozenset()  # the variations that take other branches

    @classmethod
    def of(
        cls,
        reference: Reference,
        workload: Workload,
        limits: Limits = NO_LIMITS,
        off_grid: bool = False,
    ) -> Self:
        """Have the reference answer the workload. Raises RunFailed."""
        expected = reference.answer(workload.samples)
        return cls(reference, expected, workload, DrawnEnvelope(reference, off_grid), limits)

    @property
    def executor(self) -> Executor:
        """The one that its reference runs on."""
        return self.reference.executor

    @property
    def tested(self) -> Reference:
        """The graph that targets run."""
        return self.copy or self.reference

    @property
    def threads(self) -> int:
        """How many of its calls' outputs may be looked at at once."""
        if (lanes := self.envelope.lanes) == 1:
            return 1
        largest = max((file.stat().st_size for file in self.expected.outputs), default=0)
        return min(lanes, self.executor.abreast(_COPIES * largest))

    def answered_by(self, reference: Reference) -> Self:
        """With another reference of the same graph, such as that of an earlier release."""
        return replace(self, reference=reference, envelope=self.envelope.of(reference))

    def timed(self) -> tuple["Case", Call]:
        """An ordinary call that stands for its latency, with the case of that call's graph."""
        return self, self.workload.calls[0]

    def on(self, calls: Iterable[Call], concurrency: int = 1) -> Self:
        """With other calls of the same samples."""
        return replace(self, workload=Workload(tuple(calls), concurrency))

    @property
    def samples(self) -> tuple[Call, ...]:
        """One call for each, without the variations."""
        return tuple(call for call in self.workload.samples if not call.variation)

    def plus(self, answers: Iterable[Answered]) -> Self:
        """With a call of each of these too."""
        new = {each.call: each.outputs for each in answers}
        known = dict(zip(self.expected.workload.calls, self.expected.outputs, strict=True)) | new
        expected = replace(
            self.expected, workload=Workload(tuple(known)), outputs=tuple(known.values())
        )
        return replace(self, expected=expected, workload=Workload((*self.workload.calls, *new)))

    def only(self, answers: Sequence[Answered]) -> Self:
        """With a call of each of these, and no others."""
        return self.plus(answers).on(each.call for each in answers)

    def onset(self, affected: Collection[int]) -> str | None:
        """The first size of a sweep with one of these samples, unless the sweep starts there."""
        first = next((label for n, label in enumerate(self.labels) if n in affected), None)
        return first if first and first != self.labels[0] else None

    def is_answered_with(self, configuration: Configuration) -> bool:
        """Whether the reference's answer is all that a check of this configuration would run."""
        (call, *more), ours = self.workload.calls, self.reference.configuration
        theirs = replace(configuration, model=ours.model, dynamic=(), is_reference=True)
        is_own = self.envelope.answers.get(call) in self.expected.outputs
        return theirs == ours and is_own and not (more or self.copy)

    def check(self, configuration: Configuration) -> Judgement:
        """Run the workload on this graph with the configuration's settings, and judge it."""
        # A cure will need what a gross fault did not, and the reference is idle meanwhile. One with
        # the reference's own kernels, though, mostly stays within the floors and needs no draw.
        is_alike = configuration.traits is CPU and configuration.rounding == "fp32"
        calls, rounding = () if is_alike else self.workload.calls, configuration.rounding
        with alongside(self.executor.start(self.envelope.complete, calls, rounding)):
            run = self.tested.attempt(configuration, self.workload)
        return self.judge(run)

    def judge(self, run: Run, *, partial: bool = False) -> Judgement:
        """Judge a run of these samples."""
        expected, threads = self.expected, self.threads
        with self.executor.processors.among():
            return judge(
                expected, run, self.envelope, self.limits, partial=partial, threads=threads
            )
