"""What --deep adds to an audit: the nodes, a search for inputs, and opinions on the reference."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.audit.explaining import can_run, with_nodes
from epaudit.case.case import Case
from epaudit.core.run import Run, Workload
from epaudit.deep.edges import edge_attempts
from epaudit.deep.search import Attempt, extreme_attempts, ordinary_attempts
from epaudit.explain.faults import Faults, Lead
from epaudit.explain.investigation import Explanation
from epaudit.explain.opinions import Doubt, questioned
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.runtime.workspace import OutOfTime
from epaudit.text import joined

# Of the time that is left when each part begins.
_FOR_NODES, _FOR_ORDINARY, _FOR_OPINIONS = 0.75, 0.5, 0.7


@dataclass
class Search:
    """What was covered beyond the case's own workload, and what was not."""

    covered: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about the reference, which nothing settles
    warnings: list[str] = field(default_factory=list)


def searched(case: Case, checks: Sequence[Check], options: Options) -> tuple[list[Check], Search]:
    """The checks with what was found. Without --deep, as they are."""
    if not options.deep:
        return list(checks), Search()
    with case.executor.within(options.deep_budget):
        return _Searching(case, checks).run()


class _Searching:
    def __init__(self, case: Case, checks: Sequence[Check]) -> None:
        self.case, self.checks, self.search = case, list(checks), Search()
        self.ran = [position for position, check in enumerate(checks) if can_run(check)]
        self.executor, self.known = case.executor, case
        self.unfinished: list[str] = []

    def run(self) -> tuple[list[Check], Search]:
        case, executor, varier = self.case, self.executor, self.case.varier
        executor.evaluator()
        with executor.within(_FOR_NODES * executor.seconds_left):
            for before, position in enumerate(self.ran):
                with executor.within(executor.seconds_left / (len(self.ran) - before)):
                    self.checks[position] = with_nodes(case, self.checks[position], every=True)
        assert varier
        progress.say("searching for inputs that provoke a fault")
        with self._part("ordinary inputs", _FOR_ORDINARY):
            self._try(ordinary_attempts(case, varier), extreme=False)
        progress.say("questioning the reference")
        with self._part("the reference", _FOR_OPINIONS):
            for found in questioned(self.known.on(self.known.expected.workload.calls)):
                self._share(found)
        with self._part("extreme inputs", 1):
            self._try(extreme_attempts(case, varier), extreme=True)
        with self._part("edge values", 1):
            self._try(
                edge_attempts(self.known.on(self.known.expected.workload.calls), varier), True
            )
        if self.unfinished:
            parts = joined(self.unfinished)
            self.search.missed.append(f"the rest of the search (raise --deep-budget for {parts})")
        if faulty := [
            self.checks[n].target.label for n in self.ran if self.checks[n].verdict.fault
        ]:
            self.search.missed.append(f"further inputs on {', '.join(faulty)} once it had a fault")
        return self.checks, self.search

    @contextmanager
    def _part(self, words: str, share: float) -> Iterator[None]:
        try:
            with self.executor.within(share * self.executor.seconds_left):
                yield
        except OutOfTime:
            self.unfinished.append(words)

    def _try(self, attempts: Iterable[Attempt], extreme: bool) -> None:
        """A target is searched until it has an ordinary fault."""
        for number, (covers, case) in enumerate(attempts):
            if not (clean := [n for n in self.ran if not self.checks[n].verdict.fault]):
                return
            progress.count(covers[0], number, None)
            self.known = self.known if extreme else case
            for position in clean:
                check = self.checks[position]
                configuration = check.judgement.run.configuration.uncached
                if case.workload.concurrency > 1 and configuration.replays:
                    continue
                seen = case.check(configuration)
                if seen.verdict.fault and not (seen.failure and seen.failure.stage == "open"):
                    self.checks[position] = replace(
                        check, leads=(*check.leads, Lead(case, seen, extreme))
                    )
            self.search.covered += covers

    def _share(self, found: Explanation | Doubt) -> None:
        """A fault of the reference is one of every target that gives the same."""
        if isinstance(found, Doubt):
            self.search.doubts.append(found.words)
            return
        cut, fault, right = found.smallest.case, found.smallest.fault, found.ruling.values
        assert right and found.located
        once = Workload((fault.run.workload.calls[fault.worst_call],))
        by_the_book = replace(
            cut, expected=Run(fault.run.configuration, once, (right,)), workload=once
        )
        is_shared = False
        for position in self.ran:
            check = self.checks[position]
            seen = by_the_book.check(check.judgement.run.configuration.uncached)
            if seen.verdict.fault and not seen.failure and not cut.judge(seen.run).verdict.fault:
                lead = Lead(by_the_book, seen, faults=Faults((found,)))
                self.checks[position], is_shared = replace(check, leads=(*check.leads, lead)), True
        if not is_shared:
            nodes = ", ".join(found.located.culprit.nodes[:3])
            self.search.warnings.append(f"the reference is wrong in {nodes}: {found.ruling.words}")
