"""Runs the graphs of an export in turn: the encoder, the first step, and the loop on its cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epaudit.backends import Call, Network, Run, RunFailed, Runner, Target, Workload, read_values
from epaudit.base import replace
from epaudit.generation.script import Chain, Writer
from epaudit.generation.wiring import Wiring
from epaudit.model import graph
from epaudit.model.values import Array


class Stage(NamedTuple):
    """How one of the graphs is run."""

    target: Target
    more: tuple[Path, ...] = ()  # inputs that every call of it gets


class Start(NamedTuple):
    """What the graphs before the decoder have made for one chain."""

    files: tuple[Path, ...]  # the encoder's states, and the cache after a first step
    logits: Path | None = None  # of that step


Stages = Mapping[str, Stage]  # by the graphs' roles
Runs = Callable[[Target, Workload], Run]


class Loop:
    """Of a decoder and the graphs `before` it. Its calls have links."""

    def __init__(self, runner: Runner, network: Network, wiring: Wiring) -> None:
        self.runner, self.network, self.wiring = runner, network, wiring

    def stages(self, target: Target) -> Stages:
        """A reference gets a worker for each graph, where nothing else replaces its session."""
        stages = {}
        for role, part in self.network.parts.items():
            own = target if role == "decoder" else target.uncached
            lane = f"{target.lane} {role}" * target.is_reference
            stages[role] = Stage(replace(own.on(part), lane=lane))
        return stages

    def run(self, target: Target, calls: Sequence[Call], run: Runs) -> Run:
        """The outputs are the logits of each step's last token."""
        try:
            return replace(self.through(self.stages(target), calls, run), target=target)
        except RunFailed as error:
            return Run(target, Workload(tuple(calls)), failure=error.failure)

    def through(self, stages: Stages, calls: Sequence[Call], runs: Runs | None = None) -> Run:
        """Of whole chains, or their first steps. Raises RunFailed if an earlier graph fails."""
        starts, steps = iter(self.started(stages, [c for c in calls if not _step(c)])), []
        done: dict[int, Path] = {}
        for call in calls:
            if not _step(call):
                start = next(starts)
            if start.logits and not _step(call):
                done[call.sample] = start.logits
            else:
                steps.append(_continued(call, start, stages["decoder"]))
        run = (runs or self.runner.run)(stages["decoder"].target, Workload(tuple(steps)))
        by_sample, answered = {call.sample: call for call in calls}, iter(run.outputs)
        every = (*calls, *(by_sample[call.sample] for call in run.workload.calls[len(steps) :]))
        outputs = [done.get(call.sample) or next(answered, None) for call in every]
        complete = outputs[: outputs.index(None)] if None in outputs else outputs
        return replace(run, workload=Workload(every), outputs=tuple(filter(None, complete)))

    def started(self, stages: Stages, firsts: Sequence[Call]) -> list[Start]:
        """From the calls of step 0. Raises RunFailed."""
        starts = [Start(files) for files in self.encoded(stages, [c.inputs for c in firsts])]
        if "first" not in stages:
            return starts
        calls = (
            spilling(_continued(c, s, stages["first"])) for c, s in zip(firsts, starts, strict=True)
        )
        run = self.runner.run(stages["first"].target, Workload(tuple(calls)))
        return [
            Start((file, *start.files), self.runner.save(read_values(file, {self.wiring.logits})))
            for start, file in zip(starts, run.succeeded().outputs, strict=True)
        ]

    def encoded(self, stages: Stages, inputs: Sequence[tuple[Path, ...]]) -> list[tuple[Path, ...]]:
        """The encoder's states for each, under the decoder's name for them. Raises RunFailed."""
        if "encoder" not in stages:
            return [()] * len(inputs)
        target, more = stages["encoder"]
        calls = tuple(Call((*files[1:], *more), n) for n, files in enumerate(inputs))
        outputs = self.runner.run(target, Workload(calls)).succeeded().outputs
        name, wanted = self.wiring.outputs["encoder"][0], self.wiring.named("states")
        return [(self.runner.save({wanted: read_values(f, {name})[name]}),) for f in outputs]

    def steps(
        self, stages: Stages, writer: Writer, chain: Callable[[], Chain], count: int
    ) -> Iterator[tuple[Array, Run]]:
        """The logits of one step at a time, so that the next token can be chosen from them.

        The stages must keep their sessions. Raises RunFailed.
        """
        decoder = stages["decoder"]
        for step in range(count):
            call = writer.call(chain(), step, step)
            if not step:
                (start,) = self.started(stages, [call])
            is_done = start.logits and not step
            calls = () if is_done else (_continued(call, start, decoder),)
            run = self.runner.run(decoder.target, Workload(calls)).succeeded()
            run = replace(run, outputs=run.outputs or tuple(filter(None, [start.logits])))
            yield np.asarray(read_values(run.outputs)[self.wiring.logits]), run

    def stored(self, calls: Sequence[Call]) -> tuple[str, Call]:
        """The last of a chain's calls as an ordinary one, on the cache that the reference makes.

        Raises RunFailed.
        """
        stages, (*before, last) = self.stages(self.network.reference), calls
        role = "first" if "first" in stages and not before else "decoder"
        (start,) = self.started(stages, calls[:1])
        files = [last.inputs[0], *(start.files if role == "decoder" else start.files[1:])]
        if steps := [_continued(c, start, stages[role]) for c in before[bool(start.logits) :]]:
            workload = Workload((*steps[:-1], spilling(steps[-1])))
            run = self.runner.run(stages[role].target, workload).succeeded()
            files.insert(1, run.outputs[-1])
        values = read_values(files, graph.fed_names(self.network.parts[role].graph.graph))
        return role, Call((self.runner.save(values),), last.sample)

    def retire(self, stages: Stages) -> None:
        for stage in stages.values():
            self.runner.pool.retire(stage.target)


def spilling(call: Call) -> Call:
    """With the cache that it leaves among its outputs."""
    assert call.link
    return replace(call, link=replace(call.link, spills=True))


def _step(call: Call) -> int:
    assert call.link
    return call.link.step


def _continued(call: Call, start: Start, stage: Stage) -> Call:
    """After a first step in another graph, the second takes its cache from a file."""
    assert call.link
    link = replace(call.link, fresh=True) if start.logits and call.link.step == 1 else call.link
    return replace(call, inputs=(call.inputs[0], *start.files, *stage.more), link=link)
