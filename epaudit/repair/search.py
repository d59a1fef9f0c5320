"""Changes a candidate, one remedy at a time, until it meets its goal."""

import time
from contextlib import suppress

from epaudit import progress
from epaudit.audit.results import reason_of
from epaudit.case.copies import alone, copy_run
from epaudit.core.run import RunFailed
from epaudit.deep.nodes import check_nodes
from epaudit.explain.investigation import Explanation, investigate
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.options import Options
from epaudit.repair.candidate import Candidate, Goal
from epaudit.repair.precision import Step, in_fp32, kept, restored
from epaudit.repair.workarounds import worked_around
from epaudit.runtime.executor import Executor
from epaudit.runtime.workspace import OutOfTime
from epaudit.text import some_of
from epaudit.verdict.judge import Judgement

_MOST_STEPS = 12


class Search:
    """Its budget is for all its repairs together."""

    def __init__(self, executor: Executor, options: Options) -> None:
        self.executor, self.deep = executor, options.deep
        self._deadline = time.monotonic() + options.budget
        self._stuck: Explanation | None = None  # the fault for which there is no remedy

    def repaired(
        self, goal: Goal, candidate: Candidate, seen: Judgement | None
    ) -> tuple[Candidate, list[str]]:
        """The last candidate, and what is still wrong with it. `seen` is its run, if known."""
        seen, left = seen or goal.check(candidate), ["the search for remedies ends here"]
        try:
            with self.executor.within(self._deadline - time.monotonic()):
                for _ in range(_MOST_STEPS):
                    if not goal.is_met(seen):
                        step = self._step(goal, candidate, seen)
                    elif hidden := self._hidden_fault(goal, candidate):
                        step = self._around(goal, candidate, hidden)
                    else:
                        return candidate, []
                    if not step:
                        left = self._what_is_left(goal)
                        break
                    candidate, seen = step
        except OutOfTime:
            left = ["the search ran out of time; raise --budget"]
        return candidate, [*shortfall(goal, seen), *left]

    def _step(self, goal: Goal, candidate: Candidate, seen: Judgement) -> Step | None:
        progress.say(f"repairing: {shortfall(goal, seen)[0]}")
        for remedy in (restored, kept) if goal.missed(seen) else ():
            with suppress(RunFailed):
                if step := remedy(goal, candidate, seen):
                    return step
        return self._around(goal, candidate, self._provider_fault(goal, candidate))

    def _around(self, goal: Goal, candidate: Candidate, fault: Explanation | None) -> Step | None:
        self._stuck = fault
        if fault is None or fault.ruling.side == "reference":
            return None
        better = worked_around(candidate, fault, fault.shown.fault.run.configuration)
        return (better, goal.check(better)) if better else None

    def _provider_fault(self, goal: Goal, candidate: Candidate) -> Explanation | None:
        """One that fp32 has too comes first, since no node kept in fp32 cures that."""
        case = goal.of(candidate)
        if case.copy is not case.reference:
            if (answers := copy_run(case)).failure:
                return None
            case = alone(case, answers)
        case, given = replace(case, copy=None), candidate.configuration
        if case.reference.is_small and case.workload.concurrency == 1:  # a race shows in repeats
            case = case.on([*case.workload.calls, *case.workload.calls[:1] * 20])
        for configuration in [in_fp32(given), given][in_fp32(given) == given :]:
            if (seen := case.check(configuration)).verdict.fault:
                return investigate(case, seen)
        return None

    def _hidden_fault(self, goal: Goal, candidate: Candidate) -> Explanation | None:
        """With --deep, a node that the target has wrong though the outputs are clean."""
        if not self.deep or (answers := copy_run(case := goal.of(candidate))).failure:
            return None
        case = alone(case, answers)
        nodes = check_nodes(case, candidate.configuration, case.samples[:1])
        faults = (investigate(each.case, each.fault) for each in nodes.wrong)
        return next((fault for fault in faults if fault.ruling.side != "reference"), None)

    def _what_is_left(self, goal: Goal) -> list[str]:
        """Nothing will be written, so a node that a remedy has added is not named."""
        if not (fault := self._stuck):
            return ["no remedy brings it nearer"]
        where = ""
        if fault.located:
            own = set(map(graph.label, graph.all_nodes(goal.case.tested.graph.graph)))
            nodes = [name for name in fault.located.culprit.nodes if name in own]
            where = f" in {some_of(nodes, 5)}" if nodes else ""
        return [f"no remedy cures the fault{where}", fault.cure.summary if fault.cure else ""]


def shortfall(goal: Goal, seen: Judgement) -> list[str]:
    """In words: why a run does not meet the goal."""
    if not seen.verdict.clean:
        return [reason_of(goal.case, seen)]
    return (
        [f"the error, {goal.worst_error(seen):.1e}, is over the limit"] if goal.missed(seen) else []
    )
