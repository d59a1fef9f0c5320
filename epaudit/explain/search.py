"""What --deep adds to an audit: the nodes, a search for inputs, and opinions on the reference."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from epaudit.backends import OutOfTime, Runner
from epaudit.base import joined, progress, replace
from epaudit.explain.attempts import Attempt, edge_attempts, extreme_attempts, ordinary_attempts
from epaudit.explain.finding import Check, Finding, Gaps
from epaudit.explain.nodes import with_nodes
from epaudit.explain.opinions import questioned
from epaudit.judge import Case, check, judge
from epaudit.options import Options
from epaudit.records import Verdict

# Of the time that is left when each part begins.
_FOR_NODES, _FOR_ORDINARY, _FOR_OPINIONS = 0.75, 0.5, 0.7


def searched(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options
) -> tuple[list[Check], Gaps]:
    """The checks with what was found. Without --deep, as they are."""
    search = _Search(runner, case, checks)
    if options.deep:
        with runner.within(options.deep_budget):
            search.run()
    return search.checks, search.gaps


class _Search:
    def __init__(self, runner: Runner, case: Case, checks: Sequence[Check]) -> None:
        self.runner, self.case, self.checks, self.gaps = runner, case, list(checks), Gaps()
        self.ran = [position for position, each in enumerate(checks) if each.can_run]
        self.known, self.unfinished = case, list[str]()

    def run(self) -> None:
        runner, case, varier = self.runner, self.case, self.case.varier
        runner.evaluator()
        with runner.within(_FOR_NODES * runner.seconds_left):
            for before, position in enumerate(self.ran):
                with runner.within(runner.seconds_left / (len(self.ran) - before)):
                    self.checks[position] = with_nodes(runner, case, self.checks[position], True)
        if not varier:  # single steps of a loop
            return
        progress.say("searching for inputs that provoke a fault")
        with self._part("ordinary inputs", _FOR_ORDINARY):
            self._try(ordinary_attempts(runner, case, varier), "search")
        progress.say("questioning the reference")
        known = self.known.on(self.known.answers.workload.calls)
        with self._part("the reference", _FOR_OPINIONS):
            for found in questioned(runner, known, self.gaps):
                self._share(found)
        with self._part("extreme inputs", 1):
            self._try(extreme_attempts(runner, case, varier), "extreme")
        with self._part("edge values", 1):
            self._try(edge_attempts(runner, known, varier), "extreme")
        if self.unfinished:
            parts = joined(self.unfinished)
            self.gaps.missed.append(f"the rest of the search (raise --deep-budget for {parts})")
        if faulty := [
            self.checks[n].target.label for n in self.ran if self.checks[n].verdict.fault
        ]:
            self.gaps.missed.append(f"further inputs on {', '.join(faulty)} once it had a fault")

    @contextmanager
    def _part(self, words: str, share: float) -> Iterator[None]:
        try:
            with self.runner.within(share * self.runner.seconds_left):
                yield
        except OutOfTime:
            self.unfinished.append(words)

    def _try(self, attempts: Iterable[Attempt], source: Literal["search", "extreme"]) -> None:
        """A target is searched until it has an ordinary fault."""
        for number, (covers, case) in enumerate(attempts):
            if not (clean := [n for n in self.ran if not self.checks[n].verdict.fault]):
                return
            progress.count(covers[0], number, None)
            self.known = case if source == "search" else self.known
            for position in clean:
                target = self.checks[position].judgement.run.target.uncached
                if case.workload.concurrency > 1 and target.traits.replays:
                    continue
                seen = check(self.runner, case, target)
                if seen.verdict.fault and not (seen.failure and seen.failure.stage == "open"):
                    self.checks[position] = self.checks[position].plus(Finding(case, seen, source))
            self.gaps.covered += covers

    def _share(self, found: Finding) -> None:
        """A fault of the reference is one of every target that gives the same."""
        cut, fault, is_shared = found.smallest.case, found.smallest.judgement, False
        assert found.ruling.values and found.culprit
        right = fault.run.given([fault.run.workload.calls[fault.worst_call]], [found.ruling.values])
        by_the_book = replace(cut, answers=right, workload=right.workload)
        for position in self.ran:
            each = self.checks[position]
            seen = check(self.runner, by_the_book, each.judgement.run.target.uncached)
            if (
                seen.verdict is Verdict.DIVERGED
                and not judge(self.runner, cut, seen.run).verdict.fault
            ):
                shared = replace(found, source="reference", noticed=seen)
                self.checks[position], is_shared = each.plus(shared), True
        if not is_shared:
            nodes = ", ".join(found.culprit.nodes[:3])
            self.gaps.warnings.append(f"the reference is wrong in {nodes}: {found.ruling.words}")
