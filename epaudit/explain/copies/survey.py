"""Divides a copy and its original into pieces that do the same job, and judges each."""

import math
from pathlib import Path

import numpy as np
from onnx import ModelProto

from epaudit.backends import Call, Network, Runner, Workload, read_values
from epaudit.backends.values import read_value
from epaudit.base import progress, replace
from epaudit.explain.copies.twins import Probes, anchors_of, guessed
from epaudit.explain.pieces import Pieces, Results
from epaudit.judge import Case, answered, margins
from epaudit.judge.branches import along_branches
from epaudit.judge.excess import Floor
from epaudit.judge.parts import Parts, distance
from epaudit.judge.spread import flatten, is_continuous, measure
from epaudit.model import graph
from epaudit.model.builder import make_node
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.opsets import at_opset
from epaudit.model.quantisation import exposed, jittered, quantises, saturates
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.model.values import Array, is_float, type_code
from epaudit.records import LocalError, OutputResult, Rounding, Verdict

_ROUNDINGS: dict[str, Rounding] = {"bfloat16": "bf16", "float16": "fp16"}


class Survey:
    """Of a copy's case, on one call. Making one may raise RunFailed.

    `results` has each segment that could be checked, under the name of its value in the copy.
    """

    def __init__(self, runner: Runner, case: Case, call: Call) -> None:
        self.runner, self.case, self.call = runner, case.on([call]), call
        progress.say("matching the two graphs")
        copy = along_branches(runner, replace(self.case, model=case.tested)).model
        original = along_branches(runner, self.case).model
        self.copy = copy.of(exposed(copy.graph, runner.dtypes(copy)))
        self.original = original.of(at_opset(original.graph, graph.opset(copy.graph)))
        sides = [
            Side(Cutter(each.graph), runner.dtypes(each)) for each in (self.copy, self.original)
        ]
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
            model, (output,) = self._pieces(self.pairing).apart([segment], of_copy)
            wide = self.pairing.original.dtypes.get(segment.twin)
            models.append(_with_result(model, output, wide if of_copy else None))
        original, copy = (self.original.of(model) for model in models)
        fed = {name for model in models for name in graph.fed_names(model.graph)}
        call = Call(
            (self.runner.save(read_values((self.file, *self.call.inputs), fed)),), self.call.sample
        )
        return replace(answered(self.runner, original, Workload((call,)), off_grid=True), copy=copy)

    def _pieces(self, pairing: Pairing) -> Pieces:
        values = Call((self.file, *self.call.inputs), self.call.sample)
        return Pieces(self.runner, self.original, pairing, values)

    def _tapped(self, network: Network, side: Side) -> tuple[Path, Probes]:
        cutter = side.cutter
        made = (*graph.fed_names(cutter.model.graph), *cutter.made_by)
        floats = dict.fromkeys(
            n
            for n in made
            if n in side.varying and is_float(side.dtypes.get(n, "")) and "8" not in side.dtypes[n]
        )
        tapped = network.rewrite(with_outputs(cutter.model, floats | dict.fromkeys(cutter.outputs)))
        file = self.runner.values(tapped, self.call)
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
        pieces, new = self._pieces(pairing), [s for s in pairing.segments if s not in self._known]
        quantised = {segment for segment in new if self.is_quantised(segment)}
        results = pieces.judged([s for s in new if s not in quantised], self.rounding)
        results |= pieces.judged([s for s in new if s in quantised], self.rounding, draws=False)
        if off := [s for s, result in results.items() if s in quantised and result.verdict.fault]:
            results |= self._by_their_grids(pieces, off, results)
        self._known |= dict.fromkeys(new) | results
        return {s: result for s in pairing.segments if (result := self._known[s])}

    def _by_their_grids(self, pieces: Pieces, segments: list[Segment], known: Results) -> Results:
        """What a fixed range cuts off is rounding too."""
        runner, pairing, results = self.runner, pieces.pairing, {}
        (theirs, names), (ours, outputs) = (pieces.apart(segments, side) for side in (False, True))
        jitter = self.copy.of(jittered(ours, pairing.copy.dtypes, runner.store))
        right = runner.values(self.original.of(theirs).reference, pieces.values)
        file = runner.values(jitter.reference, pieces.values)
        for segment, name, output in zip(segments, names, outputs, strict=True):
            expected = flatten(read_value(right, name)).array
            got = flatten(pieces.got(segment, expected))
            if known[segment].symptom != "values":
                continue
            if saturates(pairing.copy.nodes(segment.nodes)) and is_continuous(expected):
                expected = np.asarray(np.clip(expected, got.array.min(), got.array.max()))
            moved = flatten(read_value(file, output)).array.astype(got.array.dtype)
            error, allowed = (measure(got, flatten(other)).l2 for other in (expected, moved))
            excess = error / allowed if allowed else math.inf if error else 0.0
            is_wrong = excess > margins.QUANTISED_THRESHOLD and is_continuous(expected)
            local = (
                _worst_part(expected, got.array, moved)
                if is_continuous(expected) and allowed
                else None
            )
            where = ""
            if local and not is_wrong:
                is_wrong, excess = True, margins.THRESHOLD * local.error / local.allowed
                where = f" at {list(local.index)}"
            results[segment] = replace(
                known[segment],
                verdict=Verdict.DIVERGED if is_wrong else Verdict.NOISE,
                excess=excess if math.isfinite(excess) else None,
                reason=f"the error{where} is {excess:,.0f}x what its quantisation explains",
                basis="envelope",
                local=local,
                allowed_l2=margins.QUANTISED_THRESHOLD * allowed,
                allowed_max=known[segment].max_error,
            )
        file.unlink()
        right.unlink()
        return results


def _worst_part(expected: Array, got: Array, moved: Array) -> LocalError | None:
    """The value that is wrong for its own row and column, if any is.

    No part counts as moving less than the whole does on average: one draw is all that there is.
    """
    steps = distance(got, moved)
    usual = float(np.sqrt(np.mean(np.square(steps, dtype=float))))
    (parts := Parts(expected, Floor(0, usual), 0)).add(got, moved, 1)
    worst = parts.worst(distance(expected, got))
    is_beyond_all = worst.error > margins.THRESHOLD * steps.max()
    if worst.ratio <= (margins.THRESHOLD if is_beyond_all else margins.QUANTISED_PART):
        return None
    index = tuple(map(int, np.unravel_index(worst.position, expected.shape)))
    return LocalError(index=index, error=worst.error, allowed=worst.allowed)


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
