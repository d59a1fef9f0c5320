"""What lies beyond the outputs: the nodes, the reference and, with --deep, further inputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

from epaudit.backends import Call, OutOfTime, Runner, Target
from epaudit.backends.spec.backend import MENDED
from epaudit.backends.values import elements
from epaudit.base import joined, mapped, progress
from epaudit.explain.attempts import Attempt, edge_attempts, extreme_attempts, ordinary_attempts
from epaudit.explain.finding import Check, Finding, Gaps
from epaudit.explain.mending import shared
from epaudit.explain.nodes import with_nodes, with_nodes_briefly
from epaudit.explain.opinions import questioned
from epaudit.explain.overflow import hidden_overflows
from epaudit.explain.randomness import lost_randomness
from epaudit.inputs.variations import ODD
from epaudit.judge import Case, check
from epaudit.judge.varier import is_light
from epaudit.model import graph, operators
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.quantisation import quantises
from epaudit.options import Options
from epaudit.records import Verdict

# Of the time that is left when each part begins.
_FOR_NODES, _FOR_ORDINARY, _FOR_OPINIONS = 0.75, 0.5, 0.7
_QUESTIONED_CALLS = 24  # of a model that costs next to nothing


def searched(
    runner: Runner, case: Case, checks: Sequence[Check], options: Options
) -> tuple[list[Check], Gaps]:
    """The checks with what was found. Only the search of --deep has a budget."""
    if options.quick:
        return list(checks), Gaps()
    search = _Search(runner, case, [with_hidden(runner, case, each) for each in checks])
    if options.deep:
        with runner.within(options.deep_budget):
            search.run()
    else:
        search.look_inside()
    if whole := [c.target.label for c in checks if not c.target.traits.takes_edits]:
        search.gaps.missed.append(f"single nodes of {joined(whole)}")
    return search.checks, search.gaps


def with_hidden(runner: Runner, case: Case, each: Check) -> Check:
    """With the faults that epaudit's own way of running it would hide."""
    if not each.can_run or each.verdict.fault:
        return each
    target = each.judgement.run.target
    return each.plus(
        *hidden_overflows(runner, case, target), *lost_randomness(runner, case, target)
    )


def is_loose(case: Case, target: Target) -> bool:
    """Whether the rounding of its outputs could hide a node that is wrong by a percent."""
    parts = [part.proto for part in case.tested.parts.values() if part.proto]
    is_narrow = any(holds_narrow_floats(p) or quantises(graph.all_nodes(p.graph)) for p in parts)
    used = {op for part in parts for op in graph.operators_in(part)}
    is_single = target.rounding == "fp32" or (
        target.rounding == "tf32" and used.isdisjoint(operators.CONTRACTIONS)
    )
    has_others = sum(1 for part in parts for _ in graph.all_nodes(part.graph)) != 1
    return has_others and (is_narrow or not is_single)


class _Search:
    def __init__(self, runner: Runner, case: Case, checks: Sequence[Check]) -> None:
        self.runner, self.case, self.checks, self.gaps = runner, case, list(checks), Gaps()
        self.ran = [position for position, each in enumerate(checks) if each.can_run]
        self.known, self.unfinished = case, list[str]()

    def look_inside(self) -> None:
        """A fixed amount of work: one call for the nodes, and a few for the reference."""
        runner, case = self.runner, self.case
        runs = {n: each.judgement.run for n, each in enumerate(self.checks) if each.can_run}
        loose = [
            n
            for n, run in runs.items()
            if self.checks[n].verdict is Verdict.NOISE and is_loose(case, run.target)
        ]
        checked = partial(with_nodes_briefly, runner, case)
        found = mapped(checked, [self.checks[n] for n in loose], runner.abreast(case.model))
        for position, each in zip(loose, found, strict=True):
            self.checks[position] = each
        if runs and case.model.answerer.backend is not MENDED:
            self._question(case.on(_few_calls(case)))

    def _question(self, case: Case) -> None:
        progress.say("questioning the reference")
        for found in questioned(self.runner, case, self.gaps):
            self.gaps.convicted += found.nodes
            self.checks = shared(self.runner, self.checks, found, self.gaps)

    def run(self) -> None:
        runner, case, varier = self.runner, self.case, self.case.varier
        runner.evaluator()
        with runner.within(_FOR_NODES * runner.seconds_left):
            for before, position in enumerate(self.ran):
                with runner.within(runner.seconds_left / (len(self.ran) - before)):
                    self.checks[position] = with_nodes(runner, case, self.checks[position], True)
        if not varier:  # single steps of a loop
            with self._part("the reference", 1):
                self._question(case.on(_few_calls(case)))
            return
        progress.say("searching for inputs that provoke a fault")
        with self._part("ordinary inputs", _FOR_ORDINARY):
            self._try(ordinary_attempts(runner, case, varier), "search")
        known = self.known.on(self.known.answers.workload.calls)
        with self._part("the reference", _FOR_OPINIONS):
            self._question(known)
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
                if case.workload.concurrency > 1 and (
                    target.traits.replays or not target.traits.takes_threads
                ):
                    continue
                seen = check(self.runner, case, target)
                if seen.verdict.fault and not (seen.failure and seen.failure.stage == "open"):
                    self.checks[position] = self.checks[position].plus(Finding(case, seen, source))
            self.gaps.covered += covers


def _few_calls(case: Case) -> Sequence[Call]:
    """Or else the smallest that has ordinary values, since onnx.reference is slow."""
    calls = case.workload.samples
    if is_light(case.model, calls[0]):
        return (*case.samples[: _QUESTIONED_CALLS // 4], *(c for c in calls if c.variation))[
            :_QUESTIONED_CALLS
        ]
    return [min((call for call in calls if call.variation in ("", ODD)), key=elements)]
