"""Makes a case of some of a graph's nodes, which are fed the reference's own values."""

from collections.abc import Collection, Iterable
from pathlib import Path

from epaudit.case.case import Case
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.core.stored import shapes_in
from epaudit.frozen import replace
from epaudit.model.cutting import Cutter
from epaudit.model.signature import Slot, input_slots
from epaudit.records import Verdict
from epaudit.threads import alongside
from epaudit.verdict.judge import Judgement
from epaudit.worker import wire

FEW = 48  # nodes: few enough to keep all their values, and to drop them one at a time
_SIZED_BY_VALUES = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If", "Range"}

Files = dict[str, Path]  # the values file that holds each value


class Cuts:
    """Of one case. Nodes are positions in `cutter.nodes`. Every method may raise RunFailed."""

    def __init__(self, whole: Case) -> None:
        assert whole.reference.proto
        self.whole, self.cutter = whole, Cutter(whole.reference.proto)
        self._known = {
            call: {name: file for file in call.inputs for name in wire.manifest(file)}
            for call in whole.workload.samples
        }
        self._static = not any(slot.dynamic for slot in input_slots(self.cutter.model)) and all(
            node.op_type not in _SIZED_BY_VALUES for node in self.cutter.nodes
        )

    def case_of(self, chosen: Collection[int]) -> Case:
        """The same workload on these nodes alone."""
        return self._answered(*self._alone(chosen, self.cutter.gives(chosen)))

    def tried(
        self, chosen: Collection[int], configuration: Configuration, outputs: list[str]
    ) -> tuple[Case, Run]:
        """Their case with these outputs, and a run of it made meanwhile."""
        reference, workload = self._alone(chosen, outputs)
        job = reference.executor.start(reference.attempt, configuration, workload)
        with alongside(job):
            case = self._answered(reference, workload)
        return case, job.result()

    def cut(
        self, chosen: Collection[int], outputs: Iterable[str], fed: Path | None = None
    ) -> tuple[Reference, Call]:
        """For a case of one sample: these nodes, fed the model's inputs and the values in `fed`."""
        ((call, known),) = self._known.items()
        files = known | (dict.fromkeys(wire.manifest(fed), fed) if fed else {})
        reference, calls = self._cut(chosen, list(outputs), {call: files})
        return reference, calls[call]

    def spoils(self, chosen: Collection[int], seen: Judgement, verdict: Verdict) -> bool:
        """Whether the target's values from a cut make the model's outputs this bad, or worse."""
        cutter, whole = self.cutter, self.whole
        wrong = {output.name for output in seen.outputs if not output.verdict.clean}
        if seen.got is None or not wrong.isdisjoint(cutter.outputs):
            return True
        given = {output.name for output in seen.outputs}
        if not (
            outputs := sorted(name for name in cutter.outputs - given if name in cutter.made_by)
        ):
            return False
        call = next(call for call in self._known if call.sample == seen.sample)
        rest = cutter.upstream(outputs, lambda name: name not in given)
        files = {call: self._known[call] | dict.fromkeys(given, seen.got)}
        try:
            reference, calls = self._cut(rest, outputs, files)
            got = reference.answer(calls.values()).outputs
        except RunFailed:
            return True  # they even break it
        after = whole.judge(Run(seen.run.configuration, Workload((call,)), got), partial=True)
        return after.verdict in (Verdict.DIVERGED, verdict)

    def _alone(self, chosen: Collection[int], outputs: list[str]) -> tuple[Reference, Workload]:
        self._compute(self.cutter.needs(self.cutter.closed(chosen)))
        reference, calls = self._cut(chosen, outputs, self._known)
        workload = self.whole.workload
        return reference, replace(workload, calls=tuple(map(calls.__getitem__, workload.calls)))

    def _answered(self, reference: Reference, workload: Workload) -> Case:
        limits = self.whole.limits.for_cut(self.cutter.outputs)
        case = Case.of(reference, workload, limits, self.whole.envelope.off_grid)
        self._keep(case.expected)
        return case

    def _keep(self, answers: Run) -> None:
        """They feed later cuts."""
        files = answers.by_sample
        for call, known in self._known.items():
            file = files[call.sample]
            self._known[call] = dict.fromkeys(wire.manifest(file), file) | known

    def _compute(self, names: Iterable[str]) -> None:
        """Have the reference's values of `names` at hand, starting from those already known."""
        cutter, known = self.cutter, next(iter(self._known.values()))
        if not (missing := [name for name in names if name not in known]):
            return
        nodes = cutter.upstream(missing, lambda name: name not in known)
        if len(nodes) <= FEW:
            made = (name for index in sorted(nodes) for name in cutter.nodes[index].output)
            missing = [name for name in made if name in cutter.variable]
        reference, calls = self._cut(nodes, missing, self._known)
        self._keep(reference.answer(calls.values()))

    def _cut(
        self, chosen: Collection[int], outputs: list[str], files: dict[Call, Files]
    ) -> tuple[Reference, dict[Call, Call]]:
        """The graph, and the call that stands for each of the whole model's."""
        cutter, whole = self.cutter, self.whole.reference
        order = cutter.closed(chosen)
        needs = cutter.needs(order)
        calls = {
            call: Call(
                (*dict.fromkeys([*map(held.__getitem__, needs), *call.inputs]),), call.sample
            )
            for call, held in files.items()
        }
        shapes = [shapes_in(call.inputs) for call in calls.values()]
        slots = {n: self._slot(whole.slots[n], [each.get(n) for each in shapes]) for n in needs}
        for name in outputs:
            if whole.slots[name].kind == "tensor" and name in whole.dtypes:
                slots[name] = replace(whole.slots[name], dims=None)
        return whole.of(cutter.cut(order, slots, outputs), whole), calls

    def _slot(self, inferred: Slot, shapes: list[tuple[int, ...] | None]) -> Slot:
        """Dynamic dimensions stay dynamic: fixing them hides some faults."""
        if (shape := shapes[0]) is None:
            return inferred
        if self._static and len(set(shapes)) == 1:
            return replace(inferred, dims=shape)
        known = inferred.dims is not None and all(inferred.fits(each or ()) for each in shapes)
        return inferred if known else replace(inferred, dims=(None,) * len(shape))
