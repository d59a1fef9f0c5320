"""Holds a target to a case: runs it, and judges the run against the case's envelope."""

from collections.abc import Sequence

from epaudit.backends import Call, Network, Run, Runner, Target, Workload
from epaudit.base import replace
from epaudit.generation.loop import Loop, Runs
from epaudit.judge import margins
from epaudit.judge.case import Case
from epaudit.judge.draws import GraphDraws, lanes_for
from epaudit.judge.envelope import Envelope
from epaudit.judge.judgement import Judgement, judge_calls
from epaudit.judge.limits import NO_LIMITS, Limits
from epaudit.judge.loops import LoopDraws

_COPIES = 12  # of an output, in the memory of several threads that judge it


def answered(
    runner: Runner,
    model: Network,
    workload: Workload,
    limits: Limits = NO_LIMITS,
    off_grid: bool = False,
) -> Case:
    """The case of a workload. Raises RunFailed."""
    return Case(model, workload, runner.answer(model, workload.samples), limits, off_grid)


def check(runner: Runner, case: Case, target: Target) -> Judgement:
    """Run the workload with the target's settings, and judge it."""
    return judge(runner, case, run_on(runner, case, target))


def run_on(runner: Runner, case: Case, target: Target, run: Runs | None = None) -> Run:
    """The target's run of the workload, through `run` where that is not `runner.run`."""
    target, run = target.on(case.tested), run or runner.run
    if case.script:
        return Loop(runner, case.tested, case.script.wiring).run(target, case.workload.calls, run)
    return run(target, case.workload)


def judge(runner: Runner, case: Case, run: Run, *, partial: bool = False) -> Judgement:
    """A run of the case's samples. With `partial`, it may lack some outputs."""

    def by(envelope: Envelope, run: Run) -> Judgement:
        with runner.processors.among():
            threads = threads_for(runner, case)
            return judge_calls(case.answers, run, envelope, case.limits, partial, threads=threads)

    seen = by(envelope_of(runner, case), run)
    wrong = [score for score in seen.scores if score.verdict.fault]
    in_doubt = all(margins.THRESHOLD < score.excess <= margins.HOPELESS_EXCESS for score in wrong)
    if not (case.script and wrong and in_doubt):
        return seen
    # A loop's fault that is not far beyond the quick envelope must be beyond the stepwise one too.
    stepwise, first = envelope_of(runner, case, stepwise=True), seen.scores.index(wrong[0])
    alone = run.given(run.workload.calls[first:][:1], run.outputs[first:][:1])
    return seen if by(stepwise, alone).verdict.fault else by(stepwise, run)


def envelope_of(runner: Runner, case: Case, stepwise: bool = False) -> Envelope:
    """It is kept with the graph, so that all the cases of one graph share its draws."""

    def made() -> Envelope:
        if case.script:
            loop = Loop(runner, case.model, case.script.wiring)
            return Envelope(runner, case.model, LoopDraws(loop, case.script, stepwise))
        answers = case.answers if case.has_own_answers and not case.varying else None
        return Envelope(runner, case.model, GraphDraws(runner, case.model, case.off_grid, answers))

    return case.model.once((Envelope, case.script, case.off_grid, stepwise), made)


def varying_outputs(runner: Runner, case: Case) -> set[str]:
    """Those in which the reference has not repeated itself so far."""
    envelope = envelope_of(runner, case)
    return {*case.varying, *envelope.varying} - {each.scores for each in envelope.choices.values()}


def threads_for(runner: Runner, case: Case) -> int:
    """How many of its calls' outputs may be looked at at once."""
    largest = max((file.stat().st_size for file in case.answers.outputs), default=0)
    lanes = 1 if case.script else lanes_for(runner, case.model, largest)
    return min(lanes, runner.lanes(_COPIES * largest))


def case_of_part(runner: Runner, case: Case, role: str, calls: Sequence[Call]) -> Case:
    """Of ordinary calls of one of a loop's graphs. Raises RunFailed."""
    one = answered(runner, case.model.parts[role], Workload(tuple(calls)))
    one = one.with_copy(case.copy.parts[role]) if case.copy else one
    return replace(one, labels=case.labels, generated=case.generated)
