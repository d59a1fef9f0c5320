"""A workload with its right answers. Any configuration can be checked against it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.records import InputInfo
from epaudit.runtime.executor import Executor
from epaudit.verdict.judge import Judgement, judge
from epaudit.verdict.limits import NO_LIMITS, Limits


@dataclass(frozen=True)
class Case:
    """One graph, the calls that targets get, and what the reference made of each sample."""

    reference: Reference
    expected: Run
    workload: Workload
    envelope: DrawnEnvelope
    limits: Limits = NO_LIMITS
    # What reports say of the samples. A cut has none of it.
    inputs: tuple[InputInfo, ...] = ()  # of the first
    labels: tuple[str, ...] = ()  # the swept sizes of each
    generated: bool = False
    warnings: tuple[str, ...] = ()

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

    def on(self, calls: Iterable[Call], concurrency: int = 1) -> Self:
        """With other calls of the same samples."""
        return replace(self, workload=Workload(tuple(calls), concurrency))

    def onset(self, affected: Collection[int]) -> str | None:
        """The first size of a sweep with one of these samples, unless the sweep starts there."""
        first = self.labels[min(affected)] if affected and self.labels else None
        return first if first and first != self.labels[0] else None

    def check(self, configuration: Configuration) -> Judgement:
        """Run the workload on this graph with the configuration's settings, and judge it."""
        try:
            run = self.executor.execute(self.reference.prepared(configuration), self.workload)
        except RunFailed as error:
            run = Run(configuration, self.workload, failure=replace(error.failure, stage="start"))
        return self.judge(run)

    def judge(self, run: Run, *, partial: bool = False) -> Judgement:
        """Judge a run of these samples."""
        with self.executor.processors.among():
            return judge(self.expected, run, self.envelope, self.limits, partial=partial)
