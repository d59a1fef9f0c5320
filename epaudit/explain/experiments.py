"""Experiments: change one thing, run again, and see whether the fault is still there."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct

from epaudit import progress
from epaudit.case.case import Case
from epaudit.core.configuration import Configuration
from epaudit.records import Experiment, Outcome, Verdict
from epaudit.verdict.judge import Judgement

T = TypeVar("T")

_OUTCOMES: dict[str, Outcome] = {"gone": "cured", "same": "same", "other": "inconclusive"}


class Cure(Struct, frozen=True):
    """A cause, with the configuration in which a run showed the fault to be gone."""

    kind: str
    summary: str
    configuration: Configuration | None = None
    specific: bool = False  # it touches this fault alone, and so would leave another standing
    tensor: str | None = None
    optimizers: tuple[str, ...] = ()


class Experiments:
    """Those on one fault. `configuration` shows it, and `made` is the record of them."""

    def __init__(self, case: Case, fault: Judgement) -> None:
        self.case, self.fault = case, fault
        self.configuration = fault.run.configuration.uncached
        self.made: list[Experiment] = []
        self._ran_with: tuple[str, Verdict] | None = None

    def cures(self, change: str, configuration: Configuration) -> bool:
        """Whether the case is clean with this configuration. `change` puts it in words."""
        progress.say(f"  trying {change}")
        if self.case.is_answered_with(configuration):
            self.note(change, "cured")
            return True
        seen = self.case.check(configuration)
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
            precision = self.configuration.precision
            return Cure(
                "sensitive", f"the model itself magnifies {precision} rounding on these inputs"
            )
        if self._ran_with is None:
            return Cure("unknown", "none of the changes that were tried cures it")
        change, verdict = self._ran_with
        return Cure(
            "unknown", f'after "{change}" it runs, but is {verdict}; no change gives a clean run'
        )


def minimise(
    items: Sequence[T], holds: Callable[[list[T]], bool], finest: int = 1, singly: bool = False
) -> list[T]:
    """Drop ever smaller runs of `items`, down to runs of `finest`, while `holds` stays true.

    Dropping them `singly` is quicker where most are needed.
    """
    kept, run = list(items), 2 if singly else len(items)
    while run > finest and len(kept) > 1:
        run = max(finest, min(run, len(kept)) // 2)
        for start in reversed(range(0, len(kept), run)):
            rest = kept[:start] + kept[start + run :]
            if rest and holds(rest):
                kept = rest
    return kept
