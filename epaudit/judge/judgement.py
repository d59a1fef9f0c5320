"""Judges one run against the reference's: each call, and the worst of them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from epaudit.backends import Call, Failure, Run, read_values
from epaudit.backends.values import shapes_in
from epaudit.base import mapped, progress, replace
from epaudit.judge import margins
from epaudit.judge.envelope import Envelope
from epaudit.judge.limits import NO_LIMITS, Limits
from epaudit.judge.losses import negligible, usual_sizes
from epaudit.judge.output import judge_outputs
from epaudit.records import OutputResult, Symptom, Verdict, badness


class Score(NamedTuple):
    """How one call did."""

    verdict: Verdict
    error: float | None  # that of its worst output
    excess: float = 0.0  # the largest that is finite
    is_void: bool = False  # its errors are all negligible, however large beside the outputs


class Judgement(Struct, frozen=True):
    """A run with its verdict and the evidence. Its size does not grow with the outputs'."""

    run: Run
    scores: tuple[Score, ...] = ()  # of each call that was answered
    outputs: tuple[OutputResult, ...] = ()  # each at its worst
    calls: Mapping[str, int] = {}  # in which each output was so

    @property
    def failure(self) -> Failure | None:
        return self.run.failure

    @property
    def worst(self) -> OutputResult | None:
        return max(self.outputs, key=badness, default=None)

    @property
    def verdict(self) -> Verdict:
        """The worst over all calls and outputs."""
        if self.failure:
            return Verdict.SKIPPED if self.failure.stage == "start" else Verdict.FAILED
        return self.worst.verdict if self.worst else Verdict.IDENTICAL

    @property
    def symptom(self) -> Symptom | None:
        if self.failure:
            return self.failure.symptom if self.verdict.fault else None
        return self.worst.symptom if self.worst else None

    @property
    def worst_call(self) -> int:
        """The position of the call that failed, or else of the first that was worst."""
        return (
            len(self.run.outputs) if self.failure or not self.worst else self.calls[self.worst.name]
        )

    @property
    def sample(self) -> int:
        """That of the worst call."""
        calls = self.run.workload.calls
        return calls[self.worst_call].sample if self.worst_call < len(calls) else 0

    @property
    def variation(self) -> str:
        """That of the worst call, if it is one."""
        calls = self.run.workload.calls
        return calls[self.worst_call].variation if self.worst_call < len(calls) else ""

    @property
    def got(self) -> Path | None:
        """What the worst call returned."""
        return None if self.failure else self.run.outputs[self.worst_call]

    @property
    def by_sample(self) -> dict[int, Score]:
        """The worst score of each sample that was answered."""
        pairs = zip(self.run.workload.calls, self.scores, strict=False)
        ranked = sorted(pairs, key=lambda pair: (pair[1].verdict.severity, pair[1].error or 0))
        return dict(sorted({call.sample: score for call, score in ranked}.items()))

    @property
    def worst_outputs(self) -> dict[Call, Path]:
        """Of each sample that was answered: those of its worst call."""
        scored = zip(self.scores, self.run.workload.calls, self.run.outputs, strict=False)
        ranked = sorted(scored, key=lambda each: (each[0].verdict.severity, each[0].error or 0))
        return {call: file for _, call, file in ranked if not call.variation}

    def against(self, fault: Self) -> Literal["same", "gone", "other"]:
        """Whether this shows `fault` again. One that breaks in a new way is not the same fault."""
        if self.verdict.clean:
            return "gone"
        if fault.failure and self.failure:
            return "same" if _kind(self.failure) == _kind(fault.failure) else "other"
        # A wrong shape or value inside a graph can surface as any of these further down.
        wrong = self.verdict in (Verdict.DIVERGED, fault.verdict)
        return "same" if wrong and not fault.failure and not self.failure else "other"


def judge_calls(
    reference: Run,
    target: Run,
    envelope: Envelope,
    limits: Limits = NO_LIMITS,
    partial: bool = False,
    quick: bool = False,
    threads: int = 1,
) -> Judgement:
    """Each thread has one call's values in memory. With `partial`, outputs may be left out.

    `quick` is as `judge_outputs` takes it.
    """
    expected, rounding = reference.by_sample, limits.coarsest(target.target.rounding)
    limits = limits.on(target.target.traits)
    limits = replace(limits, any_kernels=partial or limits.any_kernels)
    limits = replace(limits, quantised=limits.quantised or target.target.is_int8)
    worst: dict[str, tuple[OutputResult, int]] = {}
    scores: dict[Path, Score] = {}
    calls, is_shown, least = target.workload.calls, False, negligible(envelope.approximates)
    has_sample, usual = bool(calls) and not calls[0].variation, usual_sizes(reference)
    firsts = sorted({file: n for n, file in reversed([*enumerate(target.outputs)])}.values())

    def is_light(position: int) -> bool:
        shapes = shapes_in([target.outputs[position]]).values()
        return sum(map(math.prod, shapes)) <= margins.SETTLED_VALUES

    def results_of(position: int, names: set[str] | None = None) -> list[OutputResult]:
        """Only figures that are shown need settle: those of a lone call, or of these `names`."""
        call, got = calls[position], read_values(target.outputs[position])
        right = read_values(expected[call.sample], set(got) if partial else None)
        if names and not envelope.ranks:  # rows are put in order across the outputs
            right = {name: right[name] for name in names}
        settles = (bool(names) or not firsts[1:]) and is_light(position)
        return judge_outputs(right, got, envelope, call, rounding, limits, quick, settles, usual)

    for position, results in zip(firsts, mapped(results_of, firsts, threads), strict=True):
        call, file = calls[position], target.outputs[position]
        furthest = max(results, key=badness)
        excess = max(result.excess or 0 for result in results)
        is_void = all(r.max_error is not None and r.max_error <= least for r in results)
        scores[file] = Score(furthest.verdict, furthest.relative_error, excess, is_void)
        for result in results:
            # Beside a sample, a variation only speaks up for a fault, and only the first that does.
            known, is_added = worst.get(result.name), call.variation and has_sample
            if is_added and (not result.verdict.fault or is_shown):
                continue
            if not known or badness(result) > badness(known[0]):
                worst[result.name] = replace(result, sample=call.sample), position
        is_shown |= furthest.verdict.fault
        if len(expected) > 1:
            progress.count("judging", position + 1, len(target.outputs))
    for name, (result, position) in worst.items() if firsts[1:] and not quick else ():
        is_unsettled = result.basis == "envelope" and (result.excess or 0) > margins.SETTLED
        if is_unsettled and not result.verdict.fault and is_light(position):
            settled = next(each for each in results_of(position, {name}) if each.name == name)
            if settled.verdict is result.verdict:
                worst[name] = replace(settled, sample=result.sample), position
    return Judgement(
        target,
        tuple(scores[file] for file in target.outputs),
        tuple(result for result, _ in worst.values()),
        {name: position for name, (_, position) in worst.items()},
    )


def _kind(failure: Failure) -> tuple[object, ...]:
    if failure.symptom == "error":
        return failure.keywords  # at any stage: for a new shape, a runtime builds during a call
    return failure.symptom, failure.message if failure.symptom == "crash" else ""
