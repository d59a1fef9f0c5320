"""Runs each prompt with its tokens as one sequence, with no cache and no mask to get wrong.

That gives the logits of many steps in one call. It is a second opinion on the export, and by far
the quickest way to see how far rounding moves them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from epaudit.backends import Call, Failure, Network, RunFailed, Workload
from epaudit.backends.values import read_row, shapes_in
from epaudit.base import replace
from epaudit.generation.loop import Loop, Stage, Stages
from epaudit.generation.prompts import Prompt
from epaudit.generation.script import ROWS, Script
from epaudit.model import graph
from epaudit.model.builder import make_node
from epaudit.model.cutting import with_outputs
from epaudit.model.scopes import with_branches
from epaudit.model.signature import Slot

_PLACES = "~places"
_LOGITS = 3 << 22  # in one call, so that memory does not grow with the steps

Logits = Callable[[int], Path]  # for a sample, as the loop stores them


class Rerun:
    def __init__(self, loop: Loop, script: Script) -> None:
        self.loop, self.script, self.runner = loop, script, loop.runner
        wiring, prompts = loop.wiring, script.prompts.each
        short = [prompt for prompt in prompts if not prompt.long]
        rows = ROWS if wiring.takes_batches and not wiring.has_encoder else 1
        groups = [tuple(short[start : start + rows]) for start in range(0, len(short), rows)]
        self._group = {p: (p,) for p in prompts} | {p: group for group in groups for p in group}
        self._span = max(1, _LOGITS // (len(groups[0]) * script.width))

    @classmethod
    def of(cls, loop: Loop, script: Script) -> "Rerun":
        """It is kept with the graph."""
        return loop.network.once((cls, script), lambda: cls(loop, script))

    @cached_property
    def flat(self) -> Network:
        """The graph of the first step. That of a merged decoder is one of its branches."""
        first = self.loop.network.before.get("first", self.loop.network)
        if not (branch := self.loop.wiring.named("branch")):
            return first
        return first.of(with_branches(first.graph, {branch: False}), first)

    @cached_property
    def plain(self) -> tuple[Network, Logits] | None:
        """The graph that picks the steps, and its logits. None where it gives only the last."""
        stages = self.loop.stages(self.loop.network.reference)
        for value in dict.fromkeys([self._before_the_head(), self.loop.wiring.logits]):
            picking = self._picking(value)
            lean = replace(picking.reference, lean=True, lane=stages["decoder"].target.lane)
            with suppress(RunFailed):
                (logits := self.logits({**stages, "decoder": Stage(lean)}))(0)
                return picking, logits
        return None

    def logits(self, stages: Stages) -> Logits:
        """Each call is made when it is first needed, and may then raise RunFailed."""
        tables: dict[object, Path] = {}
        name, script = self.loop.wiring.logits, self.script

        def row(prompt: Prompt, step: int) -> np.typing.NDArray[np.floating]:
            group, (part, column) = self._group[prompt], divmod(step, self._span)
            if (group, part) not in tables:
                steps = range(script.steps)[part * self._span :][: self._span]
                tables[group, part] = self._table(stages, group, steps)
            return read_row(tables[group, part], name, (group.index(prompt), column))

        def of(sample: int) -> Path:
            chain, step = script.place(sample)
            return self.runner.save({name: np.stack([row(each, step) for each in chain.rows])})

        return of

    def call(self, stages: Stages, prompts: Sequence[Prompt], steps: int) -> Call:
        """The one that holds their first steps. Raises RunFailed."""
        files = self.script.writer.whole(prompts, steps)
        return Call((files[0], *self.loop.encoded(stages, [files])[0], *stages["decoder"].more))

    def _table(self, stages: Stages, group: Sequence[Prompt], steps: range) -> Path:
        places = [[(n, len(p.given) - 1 + step) for step in steps] for n, p in enumerate(group)]
        inputs = self.call(stages, group, steps.stop).inputs
        call = Call((*inputs, self.runner.save({_PLACES: np.array(places, np.int64)})))
        run = self.runner.run(stages["decoder"].target, Workload((call,))).succeeded()
        if shapes_in(run.outputs)[self.loop.wiring.logits][:-1] != (len(group), len(steps)):
            raise RunFailed(Failure("shape", "run", "its logits are not by row and position"))
        return run.outputs[0]

    def _before_the_head(self) -> str:
        """The value that the last matrix turns into logits."""
        main, name = self.flat.graph.graph, self.loop.wiring.logits
        varying = graph.input_dependents(main, through_shapes=False)
        makers = {made: node for node in main.node for made in node.output}
        while node := makers.get(name):
            name = next((each for each in node.input if each in varying), "")
            if "MatMul" in node.op_type and name in makers:
                return name
        return self.loop.wiring.logits

    def _picking(self, value: str) -> Network:
        """From `value` on, it has only the positions that a further input names."""
        model = with_outputs(self.flat.graph, [self.loop.wiring.logits])
        for node in model.graph.node:
            node.output[:] = [f"{name}~all" if name == value else name for name in node.output]
        model.graph.node.append(make_node("GatherND", [f"{value}~all", _PLACES], value))
        model.graph.input.append(Slot(_PLACES, "int64", None).value_info())
        model.graph.ClearField("value_info")
        graph.sort(model.graph)
        return self.flat.of(model, self.flat)
