"""Runs the graphs of an export in turn: the encoder, the first step, and the loop on its cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.frozen import replace
from epaudit.generation.export import Role
from epaudit.generation.script import Chain, Writer
from epaudit.generation.wiring import Wiring
from epaudit.model import graph
from epaudit.model.proto import ModelProto
from epaudit.model.values import Array
from epaudit.runtime.executor import Pending


class Stage(NamedTuple):
    """How one of the graphs is run."""

    configuration: Configuration
    more: tuple[Path, ...] = ()  # inputs that every call of it gets


class Start(NamedTuple):
    """What the graphs before the decoder have made for one chain."""

    files: tuple[Path, ...]  # the encoder's states, and the cache after a first step
    logits: Path | None = None  # of that step


Stages = Mapping[Role, Stage]


class Loop(Reference):
    """It stands for the decoder, and runs the other `parts` too. Its calls have links."""

    def __init__(self, parts: Mapping[Role, Reference], wiring: Wiring) -> None:
        decoder = parts["decoder"]
        super().__init__(decoder.executor, decoder.configuration, decoder.proto, decoder)
        self.parts, self.wiring = parts, wiring

    @property
    def graphs(self) -> list[ModelProto]:
        """Those of its parts."""
        return [part.graph for part in self.parts.values()]

    def prepared(self, configuration: Configuration) -> Configuration:
        """For the decoder."""
        return self.parts["decoder"].prepared(configuration)

    def stages(self, configuration: Configuration) -> Stages:
        """A reference gets a worker for each graph, where nothing else replaces its session."""
        stages = {}
        for role, part in self.parts.items():
            own = configuration if role == "decoder" else configuration.uncached
            lane = f"{configuration.lane} {role}" * configuration.is_reference
            stages[role] = Stage(replace(part.prepared(own), lane=lane))
        return stages

    def run(self, prepared: Configuration, workload: Pending, measure: bool = False) -> Run:
        """The outputs are the logits of each step's last token."""
        if len(self.parts) == 1 and not prepared.is_reference:  # it is built while it waits
            return super().run(prepared, workload, measure)
        calls = (workload if isinstance(workload, Workload) else workload()).calls
        try:
            run = self.through(self.stages(prepared), calls, measure)
        except RunFailed as error:
            return Run(prepared, Workload(calls), failure=error.failure)
        return replace(run, configuration=prepared)

    def through(self, stages: Stages, calls: Sequence[Call], measure: bool = False) -> Run:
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
        run = self.executor.execute(
            stages["decoder"].configuration, Workload(tuple(steps)), measure=measure
        )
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
        run = self.executor.execute(stages["first"].configuration, Workload(tuple(calls)))
        return [
            Start((file, *start.files), self.executor.save(read_values(file, {self.wiring.logits})))
            for start, file in zip(starts, run.succeeded().outputs, strict=True)
        ]

    def encoded(self, stages: Stages, inputs: Sequence[tuple[Path, ...]]) -> list[tuple[Path, ...]]:
        """The encoder's states for each, under the decoder's name for them. Raises RunFailed."""
        if "encoder" not in stages:
            return [()] * len(inputs)
        configuration, more = stages["encoder"]
        calls = tuple(Call((*files[1:], *more), n) for n, files in enumerate(inputs))
        outputs = self.executor.execute(configuration, Workload(calls)).succeeded().outputs
        name, wanted = self.wiring.outputs["encoder"][0], self.wiring.named("states")
        return [(self.executor.save({wanted: read_values(f, {name})[name]}),) for f in outputs]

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
            run = self.executor.execute(decoder.configuration, Workload(calls)).succeeded()
            run = replace(run, outputs=run.outputs or tuple(filter(None, [start.logits])))
            yield np.asarray(read_values(run.outputs)[self.wiring.logits]), run

    def stored(self, calls: Sequence[Call]) -> tuple[Role, Call]:
        """The last of a chain's calls as an ordinary one, on the cache that the reference makes.

        Raises RunFailed.
        """
        stages, (*before, last) = self.stages(self.configuration), calls
        role: Role = "first" if "first" in stages and not before else "decoder"
        (start,) = self.started(stages, calls[:1])
        files = [last.inputs[0], *(start.files if role == "decoder" else start.files[1:])]
        if steps := [_continued(c, start, stages[role]) for c in before[bool(start.logits) :]]:
            workload = Workload((*steps[:-1], spilling(steps[-1])))
            run = self.executor.execute(stages[role].configuration, workload).succeeded()
            files.insert(1, run.outputs[-1])
        values = read_values(files, graph.fed_names(self.parts[role].graph.graph))
        return role, Call((self.executor.save(values),), last.sample)

    def retire(self, stages: Stages) -> None:
        """Free the memory of their workers."""
        for stage in stages.values():
            self.executor.pool.retire(stage.configuration)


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
