"""Checks every node on the target's own inputs, where no earlier rounding can hide it.

Each node is a piece. One that stands out is then run alone on the target, and only counts as
wrong if it is wrong there too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from textwrap import shorten
from typing import Literal

import numpy as np
from onnx import NodeProto

from epaudit.backends import Call, OutOfTime, RunFailed, Runner, Target, read_values
from epaudit.backends.values import read_value
from epaudit.backends.worker import wire
from epaudit.base import mapped, progress, replace, some_of
from epaudit.explain.bodies import body_cases
from epaudit.explain.cuts import Cuts, can_cut
from epaudit.explain.finding import Check, Finding
from epaudit.explain.pieces import Pieces, Results, borders, floats_among
from epaudit.inputs.variations import Variation
from epaudit.judge import Case, check, margins
from epaudit.judge.branches import along_branches
from epaudit.judge.limits import NO_LIMITS
from epaudit.judge.spread import flatten, is_continuous, measure
from epaudit.model import graph
from epaudit.model.halving import clamped
from epaudit.model.operators import CONTRACTIONS
from epaudit.model.splicing import Segment
from epaudit.model.values import FP16_MAX
from epaudit.records import NodeError, OutputResult, Verdict

_BATCH = 1 << 26  # elements that are tapped in one run
_WINDOW = 16  # nodes. In two staggered sets, any nine in a row stay together once
_LARGEST_FUSION = 64
_OF_ONE_KIND = 3  # wrong nodes, after which others with the same operators are only counted
_MAGNIFIES, _MAGNIFIERS = 4.0, 4  # times the largest error of its inputs; how many are named

Growth = list[tuple[NodeProto, float, float]]  # the error before and after each node


def with_nodes(runner: Runner, case: Case, each: Check, every: bool) -> Check:
    """On the worst sample; or on `every` one, with the variations that are cheap or steer."""
    seen, is_light = each.judgement, case.varier and case.varier.variations.light
    worst, *others = sorted(case.workload.samples, key=lambda call: call.sample != seen.sample)
    others = [c for c in others if every and (is_light or not c.variation or c in case.steering)]
    with progress.task(each.target.label):
        progress.say(f"checking the nodes of {each.target.label}")
        each = check_nodes(runner, case, each, [worst, *others])
        progress.end(each.verdict)
    return each


def with_nodes_briefly(runner: Runner, case: Case, each: Check) -> Check:
    """On the worst sample, or one item of a generated batch, and without the fused kernels."""
    call = next(c for c in case.workload.samples if c.sample == each.judgement.sample)
    varier, is_timed = case.varier, each.target.traits.tunes  # its kernels are, for this shape
    if varier and call == varier.first.call and not (varier.variations.light or is_timed):
        items = {n: 1 for n, knob in varier.variations.knobs.items() if knob.meaning == "batch"}
        if one := varier.answer(runner, Variation("a batch of 1", items)):
            case, call = case.plus([one]), one.call
    with progress.task(each.target.label):
        progress.say(f"checking the nodes of {each.target.label}")
        each = check_nodes(runner, case, each, [call], is_brief=True)
        progress.end(each.verdict)
    return each


def check_nodes(
    runner: Runner, case: Case, each: Check, calls: Sequence[Call], is_brief: bool = False
) -> Check:
    """On each of these calls, for as long as the budget lasts."""
    target = each.judgement.run.target.uncached
    if not can_cut(case, target):
        why = "a .ort model cannot be edited" if not case.model.proto else "it takes no other graph"
        return replace(each, nodes_checked=0, notes=(*each.notes, f"no node was checked: {why}"))
    is_unstable = each.judgement.verdict is Verdict.UNSTABLE
    target, done = replace(target, binding=target.traits.replays), 0
    survey = _Survey(runner, target, is_unstable, is_brief)
    with suppress(OutOfTime):
        for call in calls:
            survey.check(replace(case.on([call]), limits=NO_LIMITS))
            survey.is_first, done = False, done + 1
    nodes = [node for node in graph.all_nodes(case.model.graph.graph) if node.op_type != "Constant"]
    unchecked = [node for node in nodes if survey.checked.isdisjoint(node.output)]
    reasons = Counter(survey.reason_for(node, ended=bool(done)) for node in unchecked)
    notes = [f"{count:,} of the nodes were not checked: {why}" for why, count in reasons.items()]
    if done < len(calls) and (done or not unchecked):
        left = f"after {done} of {len(calls)} samples" if done else "before the fused kernels"
        notes.append(f"the check of the nodes ran out of time {left}; raise its budget")
    if survey.alike:
        notes.append(f"also wrong, and not explained one by one: {some_of(list(survey.alike), 4)}")
    return replace(
        each.plus(*survey.wrong),
        nodes_checked=1 - len(unchecked) / len(nodes) if nodes else 1.0,
        node_errors=tuple(survey.errors),
        magnifiers=_magnifiers(max(survey.growth, key=lambda g: max(e[2] for e in g), default=[])),
        notes=(*each.notes, *notes),
    )


def _magnifiers(growth: Growth) -> tuple[tuple[NodeProto, float], ...]:
    """The nodes that add most to the error, in the order of the graph."""
    steep = [
        (node, after / before) for node, before, after in growth if after >= _MAGNIFIES * before
    ]
    least = sorted((factor for _, factor in steep), reverse=True)[:_MAGNIFIERS]
    return tuple(each for each in steep if each[1] >= least[-1])[:_MAGNIFIERS]


class _Survey:
    """Nodes go by the values that they make, which are never absent or shared.

    For an unstable target, the error's growth is followed between fused kernels too.
    """

    def __init__(self, runner: Runner, target: Target, is_unstable: bool, is_brief: bool) -> None:
        self.runner = runner
        self.target = target
        self.is_unstable = is_unstable
        self.is_first = True
        self.is_brief = is_brief
        # TF32 has fp16's bits, whose floor settles nearly every node without a rounded run.
        self.rounding = "fp16" if is_brief and target.rounding == "tf32" else target.rounding
        self.checked: set[str] = set()
        self.wrong: list[Finding] = []
        self.alike: dict[str, None] = {}
        self.errors: list[NodeError] = []
        self.growth: list[Growth] = []  # of each set of taps
        self._reached: set[str] = set()
        self._spoilt: set[str] = set()
        self._why_not: dict[str, str] = {}

    def reason_for(self, node: NodeProto, ended: bool) -> str:
        name = next(filter(None, node.output), "")
        if name in self._why_not or not ended:
            return self._why_not.get(name, "time ran out; raise the budget")
        if name in self._reached:
            return "they lead to no value that the provider hands out"
        return "they lie in a branch or a loop that these inputs do not enter"

    def check(self, case: Case) -> None:
        runner, flat = self.runner, along_branches(self.runner, case)
        self._reached.update(graph.producers(flat.model.graph.graph.node))
        for body in body_cases(runner, flat):
            self.check(body)
        if self.target.converts:  # the conversion's own clamp is no fault of a kernel
            held = flat.model.of(clamped(flat.model.graph, runner.store), flat.model)
            flat = replace(flat, model=held)
        cuts = Cuts(runner, flat)
        try:
            sizes = cuts.sizes()
        except RunFailed:
            self._skip(cuts.cutter.nodes, "the reference cannot run the tapped graph")
            return
        names = list(sizes)
        if self.target.traits.compiles or not self._pass(cuts, names, sizes, fused=False):
            names = floats_among(cuts, names, self.target)
            self._pass(cuts, names, sizes, fused=False)
        for taps in () if self.is_brief else self._between_fusions(cuts, names):
            if taps != names:
                self._pass(cuts, taps, sizes, fused=True)

    def _between_fusions(self, cuts: Cuts, names: list[str]) -> Iterable[list[str]]:
        """Sets of taps that leave the target's fused kernels whole."""
        left = self.target.backend.unfused(self.runner, self.target.on(cuts.whole.model))
        taps = [name for name in names if name in left or name in cuts.cutter.outputs]
        if left and all(len(each.nodes) <= _LARGEST_FUSION for each in cuts.between(taps)):
            return [taps]
        return borders(cuts.cutter, names, _WINDOW)

    def _pass(self, cuts: Cuts, taps: list[str], sizes: dict[str, int], fused: bool) -> bool:
        """Whether the target ran with all these taps."""
        ran, done, growth = True, 0, Growth()
        for batch in _batches(cuts.between(taps), sizes):
            progress.count("fused kernels" if fused else "nodes", done, len(taps))
            done, own = done + len(batch), {each.value for each in batch}
            names = (name for each in batch for name in (*each.reads, each.value) if name in sizes)
            if not (pieces := self._tapped(cuts, batch, list(dict.fromkeys(names)))):
                ran = False
                continue
            batch = [each for each in pieces.pairing.segments if each.value in own]
            wanted = [each for each in batch if not fused or each.nodes[1:]]
            pieces.spares_undefined = True
            results = pieces.judged(wanted, lambda _: self.rounding)
            wrong = {p for p in wanted if self._is_wrong(cuts, pieces, p, results.get(p))}
            if self.is_first and (self.is_unstable or not fused):
                growth += self._trace(cuts, pieces, batch, {} if fused else results, wrong)
            pieces.file.unlink()
        self.growth += [growth] if growth else []
        return ran

    def _tapped(self, cuts: Cuts, batch: list[Segment], taps: list[str]) -> Pieces | None:
        """TensorRT may refuse a graph with so many outputs, and build it with those that matter."""
        cutter, choices = cuts.cutter, [taps]
        if self.target.traits.tunes:
            inner = {name for each in batch for name in each.reads} & {e.value for e in batch}
            sums = (cutter.nodes[index] for each in batch for index in each.nodes)
            kept = {n for node in sums if node.op_type in CONTRACTIONS for n in node.output}
            choices.append([name for name in taps if name in kept or name not in inner])
        for some in choices[: 1 + (choices[-1] != taps)]:
            try:
                return Pieces.tapped(cuts, self.target, some)
            except RunFailed as error:
                why = f"it does not run with more outputs ({shorten(str(error), 90)})"
        self._skip((cutter.nodes[index] for each in batch for index in each.nodes), why)
        return None

    def _is_wrong(
        self, cuts: Cuts, pieces: Pieces, piece: Segment, result: OutputResult | None
    ) -> bool:
        nodes = [cuts.cutter.nodes[index] for index in piece.nodes]
        if result is None:
            return self._skip(nodes, "the reference cannot run them on the target's values")
        if result.verdict.fault and self._spoilt.isdisjoint(graph.values_of(nodes)):
            if self._is_out_of_range(cuts, pieces, piece):
                return self._skip(nodes, "their values are not finite at this precision")
            kinds = [{node.op_type for node in each.nodes} for each in self.wrong]
            if kinds.count({node.op_type for node in nodes}) >= _OF_ONE_KIND:
                self.alike[graph.label(nodes[-1])] = None
            elif found := self._alone(cuts, pieces, piece):
                self.wrong.append(found)
            else:
                why = "they stand out in the tapped graph, and are right when run alone"
                return self._skip(nodes, why)
            self._spoilt |= graph.values_of(nodes)
        closed = (cuts.cutter.nodes[index] for index in cuts.cutter.closed(piece.nodes))
        self.checked.update(name for node in closed for name in node.output if name)
        return result.verdict.fault

    def _is_out_of_range(self, cuts: Cuts, pieces: Pieces, piece: Segment) -> bool:
        """Whether it was handed, or ought to give, what the target's floats cannot hold.

        Where that matters, it shows in the outputs.
        """
        values = [*read_values(pieces.file, piece.reads).values()]
        is_narrow = "fp16" in self.target.rounding
        with suppress(RunFailed):
            right = cuts.fed_by(pieces.file, piece.nodes, piece.value).answers.outputs * is_narrow
            values += read_values(right).values()
        floats = (a for value in values if is_continuous(a := flatten(value).array))
        peaks = [float(np.abs(array).max(initial=0)) for array in floats]
        return not all(peak < FP16_MAX if is_narrow else peak == peak for peak in peaks)

    def _alone(self, cuts: Cuts, pieces: Pieces, piece: Segment) -> Finding | None:
        """The piece, alone or with those that feed it, if the target gets that cut wrong."""
        feeding = (each for each in pieces.pairing.segments if each.value in piece.reads)
        wider = {i for each in feeding for i in each.nodes if len(each.nodes) <= _LARGEST_FUSION}
        for chosen in dict.fromkeys([piece.nodes, tuple(sorted({*wider, *piece.nodes}))]):
            with suppress(RunFailed):
                case = cuts.fed_by(pieces.file, chosen, piece.value)
                if (seen := check(self.runner, case, self.target)).verdict is Verdict.DIVERGED:
                    nodes = [cuts.cutter.nodes[index] for index in chosen]
                    return Finding(case, seen, "nodes").at(nodes, minimal=not nodes[1:])
        return None

    def _trace(
        self,
        cuts: Cuts,
        pieces: Pieces,
        batch: list[Segment],
        results: Results,
        wrong: Set[Segment],
    ) -> Growth:
        """Notes the error that has built up at each piece, beside its own."""
        built_up = {} if self.is_brief and not wrong else _accumulated(cuts, pieces.file)
        growth = Growth()
        least = 2.0 ** -margins.BITS[self.target.rounding].contraction / 4
        for piece in batch:
            node, after = cuts.cutter.nodes[piece.nodes[-1]], built_up.get(piece.value)
            if after is not None:
                growth.append(
                    (node, max([least, *(built_up.get(n, 0) for n in piece.reads)]), after)
                )
            result = results.get(piece) if piece.value in self.checked else None
            if result and (after or result.relative_error or piece in wrong):
                self.errors.append(
                    NodeError(
                        name=graph.label(node),
                        op=node.op_type,
                        own=result.relative_error,
                        accumulated=after,
                        excess=result.excess,
                        wrong=piece in wrong,
                    )
                )
        return growth

    def _skip(self, nodes: Iterable[NodeProto], why: str) -> Literal[False]:
        self._why_not |= dict.fromkeys(graph.values_of(nodes), why)
        return False


def _batches(pieces: Iterable[Segment], sizes: Mapping[str, int]) -> Iterator[list[Segment]]:
    """Runs of pieces whose values are few enough to be tapped together."""
    batch, held, total = list[Segment](), set[str](), 0
    for piece in pieces:
        if batch and total + sizes[piece.value] > _BATCH:
            yield batch
            batch, held, total = [], set(), 0
        total += sum(sizes.get(name, 0) for name in {piece.value, *piece.reads} - held)
        held.update([piece.value], piece.reads)
        batch.append(piece)
    yield from filter(None, [batch])


def _accumulated(cuts: Cuts, values: Path) -> dict[str, float]:
    """Each tensor's relative error against a run of the reference alone."""
    names = list(wire.manifest(values))
    try:
        network, workload = cuts.alone(cuts.cutter.upstream(names, lambda name: True), names)
        right = cuts.runner.values(replace(network.reference, lean=True), workload.calls[0])
    except RunFailed:
        return {}

    def error(name: str) -> float | None:
        sides = (flatten(read_value(file, name)) for file in (right, values))
        floats = (
            s._replace(array=s.array.astype("f4")) if s.array.dtype.kind in "iu" else s
            for s in sides
        )
        return measure(*floats).relative

    errors = dict(zip(names, mapped(error, names, cuts.runner.lanes(0)), strict=True))
    right.unlink()
    return {name: each for name, each in errors.items() if each is not None}
