"""Runs one experiment, and says whether it shows the fault that is being explained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from epaudit.records import OutputResult, Rounding, Symptom, Verdict, badness
from epaudit.runtime.bench import Bench
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup
from epaudit.runtime.subject import Inputs, Subject
from epaudit.verdict.judge import Judge, worst_verdict

Answer = Literal["same", "gone", "other"]
T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    """A graph, one sample, and what the reference makes of them."""

    subject: Subject
    judge: Judge
    inputs: Inputs
    expected: Path


@dataclass(frozen=True)
class Observation:
    verdict: Verdict
    symptom: Symptom | None = None
    outputs: tuple[OutputResult, ...] = ()
    got: Path | None = None
    failure: Failure | None = None
    log: str = field(default="", repr=False)

    @property
    def error(self) -> float:
        return max((output.relative_error or 0.0 for output in self.outputs), default=0.0)

    def against(self, fault: "Observation") -> Answer:
        if self.verdict.clean:
            return "gone"
        if fault.failure and self.failure:
            return "same" if _kind(self.failure) == _kind(fault.failure) else "other"
        # A wrong shape or value inside a graph can surface as any of these further down.
        wrong = (Verdict.DIVERGED, fault.verdict)
        return (
            "same" if not fault.failure and not self.failure and self.verdict in wrong else "other"
        )


def _kind(failure: Failure) -> tuple[object, ...]:
    if failure.symptom != "error":
        return failure.symptom, failure.message if failure.symptom == "crash" else ""
    # Node names, numbers and shapes change from cut to cut; the plain words do not.
    words = [word for word in failure.message.split() if word.isalpha()]
    return failure.stage, *words[:4], *words[-4:]


def judged(outputs: tuple[OutputResult, ...], got: Path, log: str = "") -> Observation:
    symptom = max(outputs, key=badness).symptom if outputs else None
    return Observation(worst_verdict(outputs), symptom, outputs, got, log=log)


def failed(failure: Failure) -> Observation:
    verdict = Verdict.SKIPPED if failure.stage == "start" else Verdict.FAILED
    return Observation(verdict, failure.symptom, failure=failure)


class Lab:
    """Keeps one worker alive for each environment and set of variables."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.probes = 0
        self._runners: dict[object, Runner] = {}

    def adopt(self, setup: Setup, runner: Runner) -> None:
        self._runners.setdefault(_key(setup), runner)

    def runner(self, setup: Setup) -> Runner:
        if _key(setup) not in self._runners:
            self.adopt(setup, Runner(self.bench, setup.environment, setup.variables))
        return self._runners[_key(setup)]

    def observe(
        self,
        trial: Trial,
        setup: Setup,
        *,
        model: Path | None = None,
        rounding: Rounding | None = None,
        explained: bool = False,
    ) -> Observation:
        """`model` runs in place of the trial's graph, and is judged at `rounding`."""
        self.probes += 1
        subject = trial.subject
        try:
            path, profiles = (
                model or subject.path_for(setup),
                [subject.dynamic_shapes(trial.inputs)],
            )
            with self.runner(setup).open(path, setup, profiles, explained=explained) as session:
                if not session.placement(subject.nodes).share:
                    return Observation(Verdict.SKIPPED)  # the CPU ran it, which says nothing
                got = session.run(trial.inputs)
        except Failure as failure:
            return failed(failure)
        outputs = trial.judge.judge(trial.inputs, trial.expected, got, rounding or setup.rounding)
        return judged(outputs, got, session.log)


def _key(setup: Setup) -> object:
    return setup.environment, tuple(setup.variables.items())


def minimise(items: Sequence[T], holds: Callable[[list[T]], bool], finest: int = 1) -> list[T]:
    """Drop ever smaller runs of `items`, down to runs of `finest`, while `holds` stays true."""
    kept, run = list(items), len(items)
    while run > finest and len(kept) > 1:
        run = max(finest, min(run, len(kept)) // 2)
        for start in reversed(range(0, len(kept), run)):
            rest = kept[:start] + kept[start + run :]
            if rest and holds(rest):
                kept = rest
    return kept
