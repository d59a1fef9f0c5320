"""A generation as a case: each step is a sample, held to the rounding that the loop gathers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epaudit.case.case import Case
from epaudit.case.copies import with_copy
from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.reference import Reference
from epaudit.case.rounded import UNROUNDED, RoundedGraph
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.core.stored import shapes_in
from epaudit.frozen import replace
from epaudit.generation.export import Role
from epaudit.generation.loop import Loop, Stage, Stages
from epaudit.generation.rerun import Logits, Rerun
from epaudit.generation.script import Script
from epaudit.model.rounding import Step
from epaudit.records import Rounding
from epaudit.verdict import margins
from epaudit.verdict.draws import Draw
from epaudit.verdict.judge import Judgement
from epaudit.verdict.limits import Limits


class LoopEnvelope(DrawnEnvelope):
    """Its draws go through the loop with every graph rounded, each on a cache of its own.

    With a `rerun`, one call makes many steps of a draw. Keys and values are rounded just the same
    there, and the weights once in place of once for each step.
    """

    def __init__(self, loop: Loop, script: Script, rerun: Rerun | None) -> None:
        super().__init__(loop)
        self.loop, self.script, self.rerun = loop, script, rerun
        self.lanes = 1  # one draw serves many steps
        self._logits: dict[object, Logits] = {}

    def of(self, reference: Reference) -> DrawnEnvelope:
        """That of a copy of the export."""
        assert isinstance(reference, Loop)
        return LoopEnvelope(reference, self.script, None)

    @cached_property
    def _parts(self) -> tuple[dict[Role, RoundedGraph], Callable[[Stages], Logits]]:
        """The graphs that are rounded, and the way to run them."""
        parts = dict(self.loop.parts)
        if not (self.rerun and self.rerun.plain):
            return {role: RoundedGraph(part) for role, part in parts.items()}, self._stepwise
        parts.pop("first", None)
        parts["decoder"] = self.rerun.plain[0]
        return {role: RoundedGraph(part) for role, part in parts.items()}, self.rerun.logits

    def prepare(self, roundings: Iterable[Rounding]) -> None:
        """Write those of all its parts."""
        with self._turn(None), suppress(RunFailed):
            for rounding in roundings:
                for part in self._parts[0].values():
                    part.written(rounding, Step(0))

    def glance(self, call: Call, rounding: Rounding) -> None:
        """Its draws have no repeats to save."""

    def _draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        if call not in self._bases:
            self._bases[call] = self._looped("fp32", UNROUNDED)(call.sample)
        return Draw(self._bases[call], self._looped(rounding, step)(call.sample))

    def _looped(self, rounding: Rounding, step: Step) -> Logits:
        if (rounding, step) not in self._logits:
            (parts, run), stages = self._parts, {}
            for role, part in parts.items():
                configuration, controls = part.controlled(rounding, step)
                lane = "" if role == "decoder" else f"rounded {role}"
                stages[role] = Stage(replace(configuration, lane=lane), (controls,))
            self._logits[rounding, step] = run(stages)
        return self._logits[rounding, step]

    def _stepwise(self, stages: Stages) -> Logits:
        known: dict[int, Path] = {}

        def of(sample: int) -> Path:
            if sample not in known:  # twice as far as it is needed, since later steps may follow
                step, steps = self.script.place(sample)[1], self.script.steps
                calls = self.script.leading_to(sample + min(step, steps - 1 - step))
                known.update(self.loop.through(stages, calls).succeeded().by_sample)
            return known[sample]

        return of


class LoopCase(Case, frozen=True, kw_only=True):
    """Its samples are numbered as its script has them."""

    script: Script
    rerun: Rerun
    stepwise: LoopEnvelope

    @classmethod
    def made(cls, loop: Loop, script: Script, expected: Run, limits: Limits) -> "LoopCase":
        """`expected` has the reference's logits for each of the script's calls."""
        vocabulary = shapes_in(expected.outputs[:1])[loop.wiring.logits][-1]
        rerun = Rerun(loop, script, vocabulary)
        return cls(
            loop,
            expected,
            Workload(script.calls),
            LoopEnvelope(loop, script, rerun),
            limits,
            labels=script.labels,
            generated=script.prompts.built_in,
            warnings=script.prompts.warnings,
            script=script,
            rerun=rerun,
            stepwise=LoopEnvelope(loop, script, None),
        )

    @property
    def loop(self) -> Loop:
        """The reference's."""
        assert isinstance(self.reference, Loop)
        return self.reference

    def of_graph(self, role: Role, calls: Sequence[Call]) -> Case:
        """A case of ordinary calls of one of its graphs. Raises RunFailed."""
        one = Case.of(self.loop.parts[role], Workload(tuple(calls)))
        one = with_copy(one, self.copy.parts[role]) if isinstance(self.copy, Loop) else one
        return replace(one, labels=self.labels, generated=self.generated)

    def timed(self) -> tuple[Case, Call]:
        """A step on the cache."""
        role, call = self.loop.stored(self.script.calls[: min(2, self.script.steps)])
        return self.of_graph(role, [call]), call

    def judge(self, run: Run, *, partial: bool = False) -> Judgement:
        """A fault that is not far beyond the quick envelope must be beyond the stepwise one too."""
        seen = super().judge(run, partial=partial)
        wrong = [score for score in seen.scores if score.verdict.fault]
        in_doubt = all(margins.THRESHOLD < s.excess <= margins.HOPELESS_EXCESS for s in wrong)
        if not (wrong and in_doubt) or self.envelope is self.stepwise:
            return seen
        stepwise, first = replace(self, envelope=self.stepwise), seen.scores.index(wrong[0])
        calls, outputs = run.workload.calls[first:][:1], run.outputs[first:][:1]
        alone = Run(run.configuration, Workload(calls), outputs)
        return seen if stepwise.judge(alone).verdict.fault else stepwise.judge(run)

    def lateness(self, sample: int) -> tuple[bool, bool, int]:
        """A key that sorts by step, with the batch and the long prompts after all others."""
        chain, step = self.script.place(sample)
        return len(chain.rows) > 1, chain.rows[0].long, step

    def first_fault(self, seen: Judgement) -> int:
        """The sample at which a loop first goes wrong; without a fault, its worst."""
        wrong = [n for n, score in seen.by_sample.items() if score.verdict.fault]
        return min(wrong, key=self.lateness) if wrong and not seen.failure else seen.sample

    def answered_again(self) -> Run:
        """The reference's loop, as it is today."""
        try:
            return self.loop.through(self.loop.stages(self.loop.configuration), self.script.calls)
        except RunFailed as error:
            return Run(self.loop.configuration, self.workload, failure=error.failure)
