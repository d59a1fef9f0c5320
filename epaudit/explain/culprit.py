"""Finds the smallest set of nodes that still shows a fault, by cutting the graph.

Tapping the tensors instead would block the very fusions that are often at fault.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from epaudit.explain.lab import Lab, Observation, Trial, minimise
from epaudit.model import graph
from epaudit.model.cutting import Cutter
from epaudit.model.proto import NodeProto
from epaudit.model.signature import Slot, input_slots
from epaudit.records import Verdict
from epaudit.runtime import wire
from epaudit.runtime.process import Failure
from epaudit.runtime.setups import Setup
from epaudit.runtime.subject import Subject
from epaudit.runtime.transport import shapes_in
from epaudit.verdict.judge import Judge

_SIZED_BY_VALUES = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If", "Range"}
_FEW = 48  # nodes: few enough to keep all their values, and to drop them one at a time


@dataclass(frozen=True)
class Cut:
    nodes: tuple[NodeProto, ...]
    trial: Trial
    observation: Observation


class Search:
    """`best` is always a cut that has shown the fault, so the search can stop at any moment."""

    def __init__(self, lab: Lab, trial: Trial, setup: Setup, fault: Observation) -> None:
        assert trial.subject.proto
        self.lab, self.whole, self.setup, self.fault = lab, trial, setup, fault
        self.cutter = cutter = Cutter(trial.subject.proto)
        self.best = Cut(tuple(cutter.nodes), trial, fault)
        self.minimal = False
        self._files = {name: file for file in trial.inputs for name in wire.manifest(file)}
        self._answers: dict[tuple[int, ...], bool] = {}
        self._must_matter = False
        self._static = not any(slot.dynamic for slot in input_slots(cutter.model)) and all(
            node.op_type not in _SIZED_BY_VALUES for node in cutter.nodes
        )

    def run(self) -> None:
        cutter, start = self.cutter, self.best
        wrong = [o.name for o in self.fault.outputs if not o.verdict.clean] or cutter.outputs
        behind = sorted(cutter.upstream(wrong, lambda name: True))
        varying = [i for i in behind if not cutter.variable.isdisjoint(cutter.nodes[i].output)]
        chosen = self._shrink(varying or behind)
        if self.best is not start and not self._matters(chosen, self.best.observation):
            # A real difference, but one that never reaches the outputs. Ask that of every cut.
            self.best, self._answers, self._must_matter = start, {}, True
            chosen = self._shrink(varying or behind)
        self.minimal = len(chosen) <= _FEW and (self._fails(chosen) or len(cutter.nodes) == 1)

    def spoils(self, chosen: Sequence[int]) -> bool:
        """Whether these nodes are wrong on their own, in a way that reaches the outputs."""
        cut = self._faulty_cut(chosen) if chosen else None
        return cut is not None and self._matters(chosen, cut.observation)

    def _shrink(self, nodes: list[int]) -> list[int]:
        # Halves first: each success halves the cost of all later probes.
        while len(nodes) > 4:
            half, quarter = -(-len(nodes) // 2), len(nodes) // 4
            windows = (nodes[:half], nodes[-half:], nodes[quarter : quarter + half])
            if not (smaller := next((w for w in windows if self._fails(w)), None)):
                break
            nodes = smaller
        lengths = range(1, len(nodes))
        nodes = nodes[: 1 + bisect_left(lengths, True, key=lambda n: self._fails(nodes[:n]))]
        lengths = range(1, len(nodes))
        nodes = nodes[-1 - bisect_left(lengths, True, key=lambda n: self._fails(nodes[-n:])) :]
        nodes = minimise(nodes, self._fails, finest=1 if len(nodes) <= _FEW else len(nodes) // 8)
        return minimise(nodes, self._fails) if len(nodes) <= _FEW else nodes

    def _fails(self, chosen: Sequence[int]) -> bool:
        key = tuple(chosen)
        if key not in self._answers:
            self._answers[key] = self._probe(chosen)
        return self._answers[key]

    def _probe(self, chosen: Sequence[int]) -> bool:
        cut = self._faulty_cut(chosen)
        if cut is None or (self._must_matter and not self._matters(chosen, cut.observation)):
            return False
        if len(cut.nodes) <= len(self.best.nodes):
            self.best = cut
        return True

    def _faulty_cut(self, chosen: Sequence[int]) -> Cut | None:
        cutter = self.cutter
        try:
            self._compute(cutter.needs(cutter.closed(chosen)))
            subject, inputs = self._cut(chosen, cutter.gives(chosen), self._files)
            limits = self.whole.judge.limits.for_cut(cutter.outputs)
            trial = Trial(subject, Judge(subject, limits), inputs, subject.expect(inputs))
        except Failure:
            return None  # the reference cannot run this cut, so it says nothing
        observation = self.lab.observe(trial, self.setup)
        trial.judge.envelope.close()
        if observation.against(self.fault) != "same":
            return None
        nodes = tuple(cutter.nodes[index] for index in cutter.closed(chosen))
        return Cut(nodes, trial, observation)

    def _compute(self, names: Iterable[str]) -> None:
        """Have the reference's values of `names` at hand, starting from those already known."""
        missing = [name for name in names if name not in self._files]
        if not missing:
            return
        cutter = self.cutter
        nodes = cutter.upstream(missing, lambda name: name not in self._files)
        if len(nodes) <= _FEW:
            made = (name for index in sorted(nodes) for name in cutter.nodes[index].output)
            missing = [name for name in made if name in cutter.variable]
        subject, inputs = self._cut(nodes, missing, self._files)
        self._files = dict.fromkeys(missing, subject.expect(inputs)) | self._files

    def _cut(
        self, chosen: Iterable[int], outputs: list[str], files: dict[str, Path]
    ) -> tuple[Subject, list[Path]]:
        cutter, whole = self.cutter, self.whole.subject
        order = cutter.closed(list(chosen))
        needs = cutter.needs(order)
        inputs = list(dict.fromkeys([*(files[name] for name in needs), *self.whole.inputs]))
        shapes = shapes_in(inputs)
        slots = {name: self._slot(whole.slots[name], shapes.get(name)) for name in needs}
        for name in outputs:
            if whole.slots[name].kind == "tensor" and name in whole.dtypes:
                slots[name] = replace(whole.slots[name], dims=None)
        return Subject(whole.reference, cutter.cut(order, slots, outputs), whole=whole), inputs

    def _slot(self, inferred: Slot, shape: tuple[int, ...] | None) -> Slot:
        """Dynamic dimensions stay dynamic: fixing them hides some faults."""
        if shape is None:
            return inferred
        if self._static:
            return replace(inferred, dims=shape)
        known = inferred.dims is not None and inferred.fits(shape)
        return inferred if known else replace(inferred, dims=(None,) * len(shape))

    def _matters(self, chosen: Sequence[int], observation: Observation) -> bool:
        """Whether the target's values from this cut spoil the outputs on the reference too."""
        cutter, whole = self.cutter, self.whole
        wrong = {output.name for output in observation.outputs if not output.verdict.clean}
        if observation.got is None or not wrong.isdisjoint(cutter.outputs):
            return True
        given = set(cutter.gives(chosen))
        outputs = sorted(name for name in cutter.outputs - given if name in cutter.made_by)
        rest = cutter.upstream(outputs, lambda name: name not in given)
        try:
            subject, inputs = self._cut(
                rest, outputs, self._files | dict.fromkeys(given, observation.got)
            )
            got = subject.expect(inputs)
        except Failure:
            return True  # they even break it
        results = whole.judge.judge(whole.inputs, whole.expected, got, self.setup.rounding)
        spoiled = (Verdict.DIVERGED, self.fault.verdict)
        return any(result.name in outputs and result.verdict in spoiled for result in results)


def node_labels(cut: Cut) -> list[str]:
    return [graph.label(node) for node in cut.nodes if node.op_type != "Constant"]
