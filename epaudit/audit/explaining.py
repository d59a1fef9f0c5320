"""Adds causes and culprits to an audit's results, sharing one budget among them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec.structs import replace as changed

from epaudit.audit.case import Case
from epaudit.audit.running import TargetRun
from epaudit.explain import sweeps
from epaudit.explain.arbiter import Arbiter
from epaudit.explain.causes import tf32_fix
from epaudit.explain.investigation import Investigation
from epaudit.explain.lab import Lab, Trial
from epaudit.records import Cause, Experiment, TargetResult, Verdict
from epaudit.runtime.bench import OutOfTime
from epaudit.runtime.subject import Subject
from epaudit.verdict.judge import Judge


class Explainer:
    def __init__(self, subject: Subject, judge: Judge, case: Case, budget: float | None) -> None:
        self.subject, self.judge, self.case, self.budget = subject, judge, case, budget
        self.lab = Lab(subject.bench)
        self.found: dict[str, Investigation] = {}

    def explain(
        self, runs: Sequence[TargetRun], results: Sequence[TargetResult]
    ) -> list[TargetResult]:
        deadline = time.monotonic() + (self.budget or 0)
        pending = sum(map(_is_news, results))
        arbiter = Arbiter(self.lab.bench) if pending and self.budget is not None else None
        explained = []
        for run, result in zip(runs, results, strict=True):
            self.lab.adopt(run.setup, run.runner)
            left = deadline - time.monotonic()
            if _is_news(result):
                result = self._fault(run, result, left / pending, arbiter)
                pending -= 1
            elif (
                result.verdict is Verdict.NOISE
                and result.precision == "tf32"
                and self.budget is not None
            ):
                with suppress(OutOfTime), self.lab.bench.within(left):
                    result = self._tf32(run, result, results)
            explained.append(result)
        return explained

    def _trial(self, number: int) -> Trial:
        sample = self.case.samples[number]
        return Trial(self.subject, self.judge, sample.inputs, sample.expected)

    def _fault(
        self, run: TargetRun, result: TargetResult, seconds: float, arbiter: Arbiter | None
    ) -> TargetResult:
        found = Investigation(self.lab, self._trial(run.worst_sample), run.setup, run.observation)
        self.found[result.target] = found
        if arbiter is None:
            return result
        self.lab.bench.say(f"explaining {result.target}")
        found.run(
            seconds,
            arbiter,
            cached=run.target.cache in ("user", "warm"),
            settled=bool(result.repeatable) and run.worst_sample == 0,
        )
        affected = [not sample.verdict.clean for sample in result.samples]
        samples = self.case.samples
        onset = sweeps.onset([s.label for s in samples], [*affected, bool(run.failure)])
        cause = found.cause and changed(found.cause, onset=onset)
        return changed(
            result, cause=cause, culprit=found.culprit, notes=(*result.notes, *found.notes)
        )

    def _tf32(
        self, run: TargetRun, result: TargetResult, results: Sequence[TargetResult]
    ) -> TargetResult:
        """Harmless, but it is what most users came to ask about."""

        def errors(of: TargetResult) -> list[float | None]:
            return [s.relative_error for s in of.samples] or [
                of.worst.relative_error if of.worst else None
            ]

        if not any(sweeps.shows_tf32(error, None) for error in errors(result)):
            return result
        label, full = (
            result.target.replace(":tf32", ":fp32", 1),
            replace(run.setup, precision="fp32", cache=None),
        )
        if twin := next((other for other in results if other.target == label), None):
            without, is_clean = errors(twin), twin.verdict.clean
        else:
            seen = [self.lab.observe(self._trial(n), full) for n in range(len(self.case.samples))]
            without, is_clean = [s.error for s in seen], all(s.verdict.clean for s in seen)
        affected = [sweeps.shows_tf32(*pair) for pair in zip(errors(result), without, strict=False)]
        if not is_clean or not any(affected):
            return result
        largest = max(error or 0.0 for error in without)
        cause = Cause(
            kind="tf32",
            summary=(
                f"TF32, which is harmless rounding here; with it off the error is {largest:.1e}"
            ),
            fix=tf32_fix(run.setup, result.runtime),
            onset=sweeps.onset([sample.label for sample in self.case.samples], affected),
            experiments=(Experiment(change="TF32 off", outcome="cured"),),
        )
        return changed(result, cause=cause)


def _is_news(result: TargetResult) -> bool:
    """A fault that a baseline already holds was explained there."""
    return result.verdict.needs_explaining and not (
        result.history and result.history.change == "known"
    )
