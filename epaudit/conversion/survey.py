"""Runs each segment of the original on the copy's values, where no earlier error can hide it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from epaudit import progress
from epaudit.case.branches import along_branches
from epaudit.case.case import Case
from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.reference import Reference
from epaudit.conversion.matching import Probes, anchors_of, guessed
from epaudit.core.run import Call, Workload, salvaged
from epaudit.core.stored import read_values
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.builder import make_node
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.opsets import at_opset
from epaudit.model.proto import ModelProto
from epaudit.model.quantisation import exposed, jittered, quantises, saturates
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.model.values import Value, is_float, type_code
from epaudit.records import OutputResult, Rounding, Verdict
from epaudit.verdict import margins
from epaudit.verdict.limits import NO_LIMITS
from epaudit.verdict.output import judge_outputs
from epaudit.verdict.spread import flatten, is_continuous, measure

_ROUNDINGS: dict[str, Rounding] = {"bfloat16": "bf16", "float16": "fp16"}
Results = dict[Segment, OutputResult]


class Survey:
    """Of a copy's case, on one call. Making one may raise RunFailed.

    `results` has each segment that could be checked, under the name of its value in the copy.
    """

    def __init__(self, case: Case, call: Call) -> None:
        assert case.copy and case.copy.proto
        self.case, self.call, self.executor = case.on([call]), call, case.executor
        progress.say("matching the two graphs")
        copy = along_branches(replace(self.case, reference=case.copy)).reference
        original = along_branches(self.case).reference
        self.copy = copy.unless_same(exposed(copy.graph, copy.dtypes))
        self.original = original.unless_same(at_opset(original.graph, graph.opset(copy.graph)))
        sides = [Side(Cutter(each.graph), each.dtypes) for each in (self.copy, self.original)]
        (self.file, ours), (other, theirs) = map(self._tapped, (self.copy, self.original), sides)
        other.unlink()
        self.pairing = Pairing(sides[0], sides[1], anchors_of(sides[0], sides[1], ours, theirs))
        self._known: dict[Segment, OutputResult | None] = {}
        self.results = self._checked(self.pairing)
        if self.wrong:
            self._merge()
        if self.wrong:
            self.pairing = self.pairing.with_anchors(
                guessed(self.pairing, self.wrong, ours, theirs)
            )
            self.results = self._checked(self.pairing)
            self._merge()

    @property
    def wrong(self) -> list[Segment]:
        """Those that differ by more than their own precision explains."""
        return [segment for segment, result in self.results.items() if result.verdict.fault]

    @property
    def unchecked(self) -> list[Segment]:
        """Those whose original does not run on the copy's values."""
        return [segment for segment in self.pairing.segments if segment not in self.results]

    @property
    def lossy(self) -> list[Segment]:
        """Those that are right, and less precise than fp32."""
        right = (
            s
            for s in self.pairing.segments
            if s not in self.results or not self.results[s].verdict.fault
        )
        return [s for s in right if self.is_quantised(s) or self.rounding(s) != "fp32"]

    def is_quantised(self, segment: Segment) -> bool:
        """Whether its nodes in the copy are."""
        return quantises(self.pairing.copy.nodes(segment.nodes))

    def rounding(self, segment: Segment) -> Rounding:
        """The narrowest float in its nodes in the copy."""
        side = self.pairing.copy
        dtypes = {
            side.dtypes.get(n)
            for node in side.nodes(segment.nodes)
            for n in (*node.input, *node.output)
        }
        return next((rounding for name, rounding in _ROUNDINGS.items() if name in dtypes), "fp32")

    def alone(self, segment: Segment) -> Case:
        """A case of one segment, with the original's side as the reference."""
        models = []
        for of_copy in (False, True):
            model, (output,) = self.pairing.apart([segment], of_copy)
            wide = self.pairing.original.dtypes.get(segment.twin)
            models.append(_with_result(model, output, wide if of_copy else None))
        reference, copy = (self.original.of(model) for model in models)
        fed = {name for model in models for name in graph.fed_names(model.graph)}
        call = Call((self.executor.save(read_values(self._fed.inputs, fed)),), self.call.sample)
        return replace(Case.of(reference, Workload((call,)), off_grid=True), copy=copy)

    @property
    def _fed(self) -> Call:
        return Call((self.file, *self.call.inputs), self.call.sample)

    def _tapped(self, reference: Reference, side: Side) -> tuple[Path, Probes]:
        cutter = side.cutter
        made = (*graph.fed_names(cutter.model.graph), *cutter.made_by)
        floats = dict.fromkeys(
            n
            for n in made
            if n in side.varying and is_float(side.dtypes.get(n, "")) and "8" not in side.dtypes[n]
        )
        tapped = reference.rewrite(
            with_outputs(cutter.model, floats | dict.fromkeys(cutter.outputs))
        )
        (file,) = self.executor.execute(tapped, Workload((self.call,))).succeeded().outputs
        return file, Probes(file, floats)

    def _merge(self) -> None:
        """A value that only shares a name makes the segments on both its sides look wrong."""
        wrong, anchors = self.wrong, self.pairing.anchors
        read = {name for segment in wrong for name in segment.reads}
        doubted = {s.value for s in wrong if s.value in read} - self.pairing.copy.cutter.outputs
        if not doubted:
            return
        merged = self.pairing.with_anchors(
            {n: twin for n, twin in anchors.items() if n not in doubted}
        )
        made_by, results = self.pairing.copy.cutter.made_by, self._checked(merged)
        bad = {
            i
            for s in merged.segments
            if s not in results or results[s].verdict.fault
            for i in s.nodes
        }
        kept = {n: twin for n, twin in anchors.items() if n not in doubted or made_by[n] in bad}
        self.pairing = self.pairing.with_anchors(kept)
        self.results = self._checked(self.pairing)

    def _checked(self, pairing: Pairing) -> Results:
        new = [segment for segment in pairing.segments if segment not in self._known]
        self._known |= dict.fromkeys(new) | salvaged(partial(self._judged, pairing), [new])
        return {s: result for s in pairing.segments if (result := self._known[s])}

    def _judged(self, pairing: Pairing, segments: Sequence[Segment]) -> Results:
        """Most are within the floor, and only the others go into the graph that is rounded."""
        results: Results = {}
        for may_draw in (False, True):
            model, names = pairing.apart(segments, of_copy=False)
            reference = self.original.of(model)
            (right,) = reference.answer([self._fed]).outputs
            envelope = DrawnEnvelope(reference, off_grid=True, draws=may_draw)
            for segment, name in zip(segments, names, strict=True):
                expected = read_values(right, {name})
                got = {name: self._got(segment, expected[name])}
                (result,) = judge_outputs(
                    expected, got, envelope, self._fed, self.rounding(segment), NO_LIMITS, True
                )
                results[segment] = replace(result, name=segment.value)
            off = {s: n for s, n in zip(segments, names, strict=True) if results[s].verdict.fault}
            if quantised := {s: n for s, n in off.items() if self.is_quantised(s)}:
                results |= self._by_their_grids(pairing, quantised, right, results)
            envelope.discard()
            right.unlink()
            if not (segments := [segment for segment in off if segment not in quantised]):
                break
        return results

    def _got(self, segment: Segment, like: Value) -> Value:
        value = read_values(self.file, {segment.value})[segment.value]
        if isinstance(value, np.ndarray) and isinstance(like, np.ndarray) and is_continuous(like):
            return value.astype(like.dtype)
        return value

    def _by_their_grids(
        self, pairing: Pairing, names: dict[Segment, str], right: Path, known: Results
    ) -> Results:
        """What a fixed range cuts off is rounding too."""
        model, outputs = pairing.apart(names, of_copy=True)
        jitter = self.copy.of(jittered(model, pairing.copy.dtypes, self.executor.store))
        (file,) = jitter.answer([self._fed]).outputs
        results = {}
        for (segment, name), output in zip(names.items(), outputs, strict=True):
            expected = flatten(read_values(right, {name})[name]).array
            got = flatten(self._got(segment, expected))
            if known[segment].symptom != "values":
                continue
            if saturates(pairing.copy.nodes(segment.nodes)) and is_continuous(expected):
                expected = np.asarray(np.clip(expected, got.array.min(), got.array.max()))
            moved = flatten(read_values(file, {output})[output]).array.astype(got.array.dtype)
            error, allowed = (measure(got, flatten(other)).l2 for other in (expected, moved))
            excess = error / allowed if allowed else math.inf if error else 0.0
            is_wrong = excess > margins.QUANTISED_THRESHOLD and is_continuous(expected)
            results[segment] = replace(
                known[segment],
                verdict=Verdict.DIVERGED if is_wrong else Verdict.NOISE,
                excess=excess if math.isfinite(excess) else None,
                reason=f"the error is {excess:,.0f}x what its quantisation explains",
                basis="envelope",
                local=None,
                allowed_l2=margins.QUANTISED_THRESHOLD * allowed,
                allowed_max=known[segment].max_error,
            )
        file.unlink()
        return results


def _with_result(model: ModelProto, output: str, dtype: str | None) -> ModelProto:
    """With one name for its output on both sides, and the type that the original gives it."""
    last = model.graph.node[-1]
    last.CopyFrom(
        make_node("Cast", last.input, output, to=type_code(dtype))
        if dtype
        else make_node("Identity", last.input, output)
    )
    graph.rename(model.graph, {output: "~result"})
    return model
