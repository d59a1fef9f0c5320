"""The rounded runs of a generation: every graph is rounded, and each loop has its own cache."""

import threading
from pathlib import Path

from epaudit.backends import Call
from epaudit.base import replace
from epaudit.base.threads import Memo
from epaudit.generation.loop import Loop, Stage, Stages
from epaudit.generation.rerun import Logits, Rerun
from epaudit.generation.script import Script
from epaudit.judge.draws import UNROUNDED, rounding_graph
from epaudit.judge.envelope import Draw
from epaudit.judge.judgement import Judgement
from epaudit.model.rounding import Step
from epaudit.records import Rounding


class LoopDraws:
    """Unless `stepwise`, one call of the whole sequence makes many steps of a draw. Keys and
    values are rounded just the same there, and the weights once in place of once for each step.
    """

    def __init__(self, loop: Loop, script: Script, stepwise: bool) -> None:
        self.loop, self.script, self.stepwise = loop, script, stepwise
        self._memo, self._turn = Memo(), threading.Lock()  # a loop's worker serves one at a time

    def glance(self, call: Call, rounding: Rounding) -> None:
        """Its draws have no repeats to save."""

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw:
        with self._turn:
            base = self._memo(self._memo(self._looped, "fp32", UNROUNDED), call.sample)
            return Draw(base, self._memo(self._looped, rounding, step)(call.sample))

    def _looped(self, rounding: Rounding, step: Step) -> Logits:
        parts, stages = self.loop.network.parts, {}
        rerun = None if self.stepwise else Rerun.of(self.loop, self.script)
        if plain := rerun and rerun.plain:
            parts.pop("first", None)
            parts["decoder"] = plain[0]
        for role, part in parts.items():
            target, controls = rounding_graph(self.loop.runner, part, rounding, step)
            lane = "" if role == "decoder" else f"rounded {role}"
            stages[role] = Stage(replace(target, lane=lane), (controls,))
        return rerun.logits(stages) if rerun and plain else self._stepwise(stages)

    def _stepwise(self, stages: Stages) -> Logits:
        known: dict[int, Path] = {}

        def of(sample: int) -> Path:
            if sample not in known:  # twice as far as it is needed, since later steps may follow
                step, steps = self.script.place(sample)[1], self.script.steps
                calls = self.script.leading_to(sample + min(step, steps - 1 - step))
                known.update(self.loop.through(stages, calls).succeeded().by_sample)
            return known[sample]

        return of


def first_fault(script: Script, seen: Judgement) -> int:
    """The sample at which a loop first goes wrong; without a fault, its worst."""
    wrong = [n for n, score in seen.by_sample.items() if score.verdict.fault]
    return min(wrong, key=script.lateness) if wrong and not seen.failure else seen.sample
