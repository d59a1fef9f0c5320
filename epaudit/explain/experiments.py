"""Changes one thing, runs again, and sees whether the fault is still there."""

from epaudit.backends import Cure, Run, Runner, Target
from epaudit.base import progress
from epaudit.explain.finding import Finding
from epaudit.judge import Judgement, check
from epaudit.records import Experiment, Outcome, Verdict

_OUTCOMES: dict[str, Outcome] = {"gone": "cured", "same": "same", "other": "inconclusive"}


class Experiments:
    """Those on one fault. `target` shows it, and `made` is the record of them."""

    def __init__(self, runner: Runner, found: Finding) -> None:
        self.runner, self.case, self.fault = runner, found.case, found.judgement
        self.target = found.target.on(found.case.tested)
        self.made: list[Experiment] = []
        self._ran_with: tuple[str, Verdict] | None = None

    def check(self, target: Target) -> Judgement:
        return check(self.runner, self.case, target)

    def tried(self, target: Target) -> tuple[bool, Run]:
        """Whether it is clean, and its run."""
        return (seen := self.check(target)).verdict.clean, seen.run

    def cures(self, change: str, target: Target) -> bool:
        """Whether the case is clean with this target. `change` puts it in words."""
        progress.say(f"  trying {change}")
        seen = self.check(target)
        self.note(change, _OUTCOMES[seen.against(self.fault)])
        if self.fault.failure and seen.verdict in (Verdict.UNSTABLE, Verdict.DIVERGED):
            self._ran_with = self._ran_with or (change, seen.verdict)
        return seen.verdict.clean

    def note(self, change: str, outcome: Outcome) -> None:
        """Record an experiment of several runs."""
        self.made.append(Experiment(change=change, outcome=outcome))

    def uncured(self) -> Cure:
        """A change that ends a failure is worth telling, even where its run is not clean."""
        if self.fault.verdict is Verdict.UNSTABLE:
            summary = f"the model itself magnifies {self.target.precision} rounding on these inputs"
            return Cure("sensitive", summary)
        if self._ran_with is None:
            return Cure("unknown", "none of the changes that were tried cures it")
        change, verdict = self._ran_with
        summary = f'after "{change}" it runs, but is {verdict}; no change gives a clean run'
        return Cure("unknown", summary)
