"""Changes a candidate, one remedy at a time, until it meets its goal."""

import time
from contextlib import suppress

from epaudit.backends import OutOfTime, Run, RunFailed, Runner, Workload
from epaudit.base import progress, replace, some_of
from epaudit.explain.copies.converter import copy_run
from epaudit.explain.finding import Check, Finding
from epaudit.explain.investigation import investigate
from epaudit.explain.nodes import check_nodes
from epaudit.explain.search import with_hidden
from epaudit.judge import Judgement, check
from epaudit.model import graph
from epaudit.options import Options
from epaudit.workflows.repair.candidate import Candidate, Goal, Step
from epaudit.workflows.repair.precision import kept, restored, scaled
from epaudit.workflows.repair.tradeoff import too_large, with_step
from epaudit.workflows.repair.workarounds import edit_for, worked_around

_MOST_STEPS = 12


class Search:
    """Its budget is for all its repairs together."""

    def __init__(self, runner: Runner, options: Options, first: Check) -> None:
        self.runner = runner
        self.deep = options.deep or any(found.source == "nodes" for found in first.findings)
        self._deadline = time.monotonic() + options.budget
        # A part of a copy may be broken, and rounding hide that in the outputs.
        parts = (found for found in first.findings if found.source == "converter" and found.cut)
        self._broken_on = next((found.case.workload.calls[-1] for found in parts), None)
        self._stuck: Finding | None = None  # the fault for which there is no remedy

    def repaired(
        self, goal: Goal, candidate: Candidate, seen: Judgement | None
    ) -> tuple[Candidate, list[str]]:
        """The last candidate, and what is still wrong with it. `seen` is its run, if known."""
        seen, left = seen or goal.check(candidate), ["the search for remedies ends here"]
        try:
            with self.runner.within(self._deadline - time.monotonic()):
                for _ in range(_MOST_STEPS):
                    if goal.is_too_large(candidate.size):
                        last = with_step(goal, candidate, seen)
                        return last, [too_large(goal, candidate.size)]
                    if not goal.is_met(seen):
                        step = self._step(goal, candidate, seen)
                    elif whole := self._unbroken(goal, candidate, seen):
                        step = whole
                    elif masked := self._masked_fault(goal, candidate):
                        step = self._by_its_cure(goal, candidate, masked)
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
        except RunFailed as error:
            left = [f"the copy could not be set beside the original: {error}"]
        return candidate, [*goal.shortfall(seen), *left]

    def _step(self, goal: Goal, candidate: Candidate, seen: Judgement) -> Step | None:
        progress.say(f"repairing: {goal.shortfall(seen)[0]}")
        for remedy in (scaled, restored, kept) if goal.missed(seen) else ():
            with suppress(RunFailed):
                if step := remedy(goal, candidate, seen):
                    return step
        return self._around(goal, candidate, self._provider_fault(goal, candidate))

    def _unbroken(self, goal: Goal, candidate: Candidate, seen: Judgement) -> Step | None:
        return restored(goal, candidate, seen, self._broken_on) if self._broken_on else None

    def _around(self, goal: Goal, candidate: Candidate, fault: Finding | None) -> Step | None:
        self._stuck = fault
        if fault is None or fault.ruling.side == "reference":
            return None
        better = worked_around(self.runner, candidate, fault)
        return (better, goal.check(better)) if better else None

    def _provider_fault(self, goal: Goal, candidate: Candidate) -> Finding | None:
        """One that fp32 has too comes first, since no node kept in fp32 cures that."""
        runner, case, given = self.runner, goal.of(candidate), candidate.target
        if case.copy is not case.model:
            if (answers := copy_run(runner, case)).failure:
                return None
            case = case.of_the_copy(answers)
        case = replace(case, copy=None)
        if case.model.is_small and case.workload.concurrency == 1:  # a race shows in repeats
            case = case.on([*case.workload.calls, *case.workload.calls[:1] * 20])
        for target in [given.in_fp32, given][given.in_fp32 == given :]:
            if (seen := check(runner, case, target)).verdict.fault:
                return investigate(runner, Finding(case, seen))
        return None

    def _masked_fault(self, goal: Goal, candidate: Candidate) -> Finding | None:
        """An overflow that the provider hides, or randomness that it has lost."""
        case, target = goal.of(candidate), candidate.target
        clean = Check(target, Judgement(Run(target, Workload())))
        return next(iter(with_hidden(self.runner, case, clean).findings), None)

    def _by_its_cure(self, goal: Goal, candidate: Candidate, fault: Finding) -> Step | None:
        self._stuck, cure = fault, fault.cure
        if not (cure and cure.target):
            return None
        edit = edit_for(cure, candidate.target)
        better = candidate.after(edit, cure.target.on(candidate.target.network))
        return better, goal.check(better)

    def _hidden_fault(self, goal: Goal, candidate: Candidate) -> Finding | None:
        """A node that the target has wrong though the outputs are clean."""
        runner, target = self.runner, candidate.target
        if not self.deep or (answers := copy_run(runner, case := goal.of(candidate))).failure:
            return None
        case, clean = case.of_the_copy(answers), Check(target, Judgement(Run(target, Workload())))
        wrong = check_nodes(runner, case, clean, case.samples[:1]).findings
        faults = (investigate(runner, each) for each in wrong)
        return next((fault for fault in faults if fault.ruling.side != "reference"), None)

    def _what_is_left(self, goal: Goal) -> list[str]:
        """Nothing will be written, so a node that a remedy has added is not named."""
        if not (fault := self._stuck):
            return ["no remedy brings it nearer"]
        where = ""
        if fault.culprit:
            own = set(map(graph.label, graph.all_nodes(goal.case.tested.graph.graph)))
            nodes = [name for name in fault.culprit.nodes if name in own]
            where = f" in {some_of(nodes, 5)}" if nodes else ""
        return [f"no remedy cures the fault{where}", fault.cure.summary if fault.cure else ""]
