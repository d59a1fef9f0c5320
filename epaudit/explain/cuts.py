"""Makes a case of some of a graph's nodes, which are fed the reference's own values."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from epaudit.backends import Call, Network, Run, RunFailed, Runner, Target, Workload, read_values
from epaudit.backends.networks import types_of
from epaudit.backends.values import shapes_in
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.judge import Case, Judgement, answered, judge
from epaudit.model.builder import Builder
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.signature import Slot, input_slots
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.records import Verdict

FEW = 48  # nodes: few enough to keep all their values, and to drop them one at a time
_SIZED_BY_VALUES = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If", "Range"}

Files = dict[str, Path]  # the values file that holds each value


def can_cut(case: Case, target: Target) -> bool:
    return case.model.proto is not None and target.traits.takes_edits


class Cuts:
    """Of one case. Nodes are positions in `cutter.nodes`. Every method may raise RunFailed."""

    def __init__(self, runner: Runner, whole: Case) -> None:
        self.runner, self.whole, self.cutter = runner, whole, Cutter(whole.model.graph)
        self._known = {
            call: {name: file for file in call.inputs for name in wire.manifest(file)}
            for call in whole.workload.samples
        }
        self._static = not any(slot.dynamic for slot in input_slots(self.cutter.model)) and all(
            node.op_type not in _SIZED_BY_VALUES for node in self.cutter.nodes
        )

    def case_of(self, chosen: Collection[int], outputs: Sequence[str] | None = None) -> Case:
        """The same workload on these nodes alone. By default, with all that they give."""
        network, workload = self.alone(
            chosen, self.cutter.gives(chosen) if outputs is None else outputs
        )
        limits = self.whole.limits.for_cut(self.cutter.outputs)
        case = answered(self.runner, network, workload, limits, self.whole.off_grid)
        self._keep(case.answers)
        return case

    def alone(self, chosen: Collection[int], outputs: Sequence[str]) -> tuple[Network, Workload]:
        """As `case_of`, without the answers."""
        self._compute(self.cutter.needs(self.cutter.closed(chosen)))
        network, calls = self._cut(chosen, outputs, self._known)
        workload = self.whole.workload
        return network, replace(workload, calls=tuple(map(calls.__getitem__, workload.calls)))

    def fed_by(self, values: Path, chosen: Collection[int], output: str) -> Case:
        """For a case of one call: these nodes on a target's values, of which it keeps a copy."""
        ((call, known),) = self._known.items()
        kept = self.runner.save(read_values(values, self.cutter.needs(chosen)))
        files = known | dict.fromkeys(wire.manifest(kept), kept)
        network, calls = self._cut(chosen, [output], {call: files})
        return answered(self.runner, network, Workload((calls[call],)), off_grid=True)

    def between(self, taps: Iterable[str]) -> list[Segment]:
        """For each of the values: its node, and all that lies between that and the taps before."""
        side = Side(self.cutter, {})
        return Pairing(side, side, {name: name for name in taps}).segments

    def sizes(self) -> dict[str, int]:
        """The number of elements in each tensor that can be tapped, in the order of the graph."""
        cutter, network, build = self.cutter, self.whole.model, Builder(self.cutter.model, "size")
        made = (name for node in cutter.nodes for name in node.output if name in cutter.variable)
        counts = {n: build.op("Size", n) for n in made if n in self.runner.dtypes(network)}
        if not counts:
            return {}
        build.model.graph.node.extend(build.nodes)
        counting = network.rewrite(with_outputs(build.model, counts.values()))
        seen = read_values(self.runner.values(counting, self.whole.workload.calls[0]))
        return {name: int(str(seen[count])) for name, count in counts.items()}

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
            network, calls = self._cut(rest, outputs, files)
            got = self.runner.answer(network, calls.values()).outputs
        except RunFailed:
            return True  # they even break it
        after = judge(self.runner, whole, seen.run.given([call], got), partial=True)
        return after.verdict in (Verdict.DIVERGED, verdict)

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
        network, calls = self._cut(nodes, missing, self._known)
        self._keep(self.runner.answer(network, calls.values()))

    def _cut(
        self, chosen: Collection[int], outputs: Sequence[str], files: dict[Call, Files]
    ) -> tuple[Network, dict[Call, Call]]:
        """The graph, and the call that stands for each of the whole model's."""
        cutter, whole = self.cutter, self.whole.model
        known, dtypes = types_of(self.runner, whole)
        order = cutter.closed(chosen)
        needs = cutter.needs(order)
        calls = {
            call: Call(
                (*dict.fromkeys([*map(held.__getitem__, needs), *call.inputs]),), call.sample
            )
            for call, held in files.items()
        }
        shapes = [shapes_in(call.inputs) for call in calls.values()]
        slots = {n: self._slot(known[n], [each.get(n) for each in shapes]) for n in needs}
        for name in outputs:
            if known[name].kind == "tensor" and name in dtypes:
                slots[name] = replace(known[name], dims=None)
        return whole.of(cutter.cut(order, slots, outputs), whole), calls

    def _slot(self, inferred: Slot, shapes: list[tuple[int, ...] | None]) -> Slot:
        """Dynamic dimensions stay dynamic: fixing them hides some faults."""
        if (shape := shapes[0]) is None:
            return inferred
        if self._static and len(set(shapes)) == 1:
            return replace(inferred, dims=shape)
        known = inferred.dims is not None and all(inferred.fits(each or ()) for each in shapes)
        return inferred if known else replace(inferred, dims=(None,) * len(shape))
