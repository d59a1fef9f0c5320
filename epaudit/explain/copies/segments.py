"""What a converter has done to a copy: the segments that it broke, or those that cost most."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from epaudit.backends import Cure, RunFailed, Runner, Target, Workload, read_values
from epaudit.base import progress, replace, some_of
from epaudit.base.subsets import minimise
from epaudit.explain import arbiter
from epaudit.explain.copies.survey import Survey
from epaudit.explain.copies.switchboard import Switchboard
from epaudit.explain.finding import Finding
from epaudit.judge import Case, Judgement, check, margins
from epaudit.judge.losses import loss
from epaudit.judge.spread import flatten
from epaudit.model import graph, operators
from epaudit.model.quantisation import jittered, unquantised_name
from epaudit.model.specification import is_checked
from epaudit.model.splicing import Pairing, Segment
from epaudit.model.weights import to_array
from epaudit.records import LayerCost, LocalError, Verdict

_MATTERS = 1.25  # times the error that is left without it
_TRIED_ALONE, _RANKED, _DOUBTED = 3, 8, 12
_PRODUCTS = "Conv", "ConvTranspose", "MatMul", "Gemm"
_NEIGHBOUR = 0.1  # a relative error
_NEARER = 4  # times
_WORTH_NAMING = 0.1  # of the costliest layer's error


def broken(survey: Survey) -> list[Segment]:
    """The fewest wrong segments whose originals take the copy as near as all of them do.

    One that differs only where a mask hides it is not among them. Where the rounding of the others
    drowns them all, it is those that are wrong beyond doubt.
    """
    runner, doubted = survey.runner, {*survey.wrong, *survey.unchecked}
    suspects = [segment for segment in survey.pairing.segments if segment in doubted]
    if not suspects:
        return []
    expected = read_values(survey.case.answers.by_sample[survey.call.sample])

    def error(restored: Sequence[Segment]) -> float:
        return loss_with(tuple(restored))

    @cache
    def loss_with(restored: tuple[Segment, ...]) -> float:
        copy = survey.copy.of(survey.pairing.spliced(restored))
        run = runner.run(copy.reference, Workload((survey.call,)))
        return math.inf if run.failure else loss(expected, read_values(run.outputs), parts=True)

    progress.say("  putting the original's nodes back")
    if (best := error(suspects)) == math.inf:  # the original's nodes cannot stand in the copy
        return survey.wrong[: check(runner, survey.case, survey.copy.reference).verdict.fault]
    sure = [segment for segment in survey.wrong if not _may_be_mispaired(survey, segment)]
    if error([]) <= (enough := _MATTERS * best + 1e-6):
        felt = (each for each in sure[:_DOUBTED] if error([each]) != error([]))
        return [each for each in felt if _is_evident(survey, each)]
    alone = ([s] for s in suspects[:_TRIED_ALONE] if error([s]) <= enough)
    found = next(alone, None) or minimise(suspects, lambda some: error(some) <= enough)
    return [segment for segment in found if segment in sure]


def _may_be_mispaired(survey: Survey, segment: Segment) -> bool:
    """Quantisation can move a value as far as a small bias does, and so to its neighbour."""
    ends = (segment.twin, segment.value), *segment.fed
    is_named = all(unquantised_name(ours).startswith(theirs) for theirs, ours in ends)
    is_near = (survey.results[segment].relative_error or 1) < _NEIGHBOUR
    return survey.is_quantised(segment) and is_near and not is_named


def _is_evident(survey: Survey, segment: Segment) -> bool:
    """A sum of products that is wrong throughout, or in one part, is no matter of a mask.

    Any other segment must spoil the outputs when it alone is taken from the copy.
    """
    pairing, result, rounding = survey.pairing, survey.results[segment], survey.rounding(segment)
    kinds = {node.op_type for node in pairing.original.nodes(segment.originals)}
    least, is_quantised = (
        margins.THRESHOLD * 2.0 ** -margins.BITS[rounding].contraction,
        survey.is_quantised(segment),
    )
    if is_quantised and result.local:
        return True
    if not (is_quantised or rounding == "fp32" or kinds.isdisjoint(_PRODUCTS)):
        return "Softmax" not in kinds and least < (result.relative_error or 0) < 1 / least
    runner, case = survey.runner, survey.case
    alone = survey.copy.of(pairing.spliced([s for s in pairing.segments if s != segment]))
    if not is_quantised:
        limits = replace(case.limits, stored_in=rounding, quantised=False)
        seen = check(runner, replace(case, copy=alone, limits=limits), alone.reference)
        return seen.verdict is Verdict.DIVERGED
    jitter = alone.of(jittered(alone.graph, pairing.copy.dtypes, runner.store))
    got, moved = (
        read_values(runner.values(each.reference, survey.call)) for each in (alone, jitter)
    )
    error = loss(read_values(case.answers.by_sample[survey.call.sample]), got)
    return error > margins.QUANTISED_THRESHOLD * loss(got, moved) + margins.FP32_ERROR


def finding_in(survey: Survey, segment: Segment, known: Finding) -> Finding:
    """Of one broken segment. `known` has the whole model, on the input that shows it."""
    ours, theirs = differing(survey.pairing, segment)
    small = survey.alone(segment)
    seen = check(survey.runner, small, replace(small.model.reference, is_reference=False))
    result = survey.results[segment]
    if seen.outputs:
        seen = replace(
            seen, outputs=(replace(result, name=seen.outputs[0].name, sample=survey.call.sample),)
        )
    kinds = [some_of(list(dict.fromkeys(n.op_type for n in nodes)), 4) for nodes in (ours, theirs)]
    what = f"the copy's {kinds[0]} is not the original's {kinds[1]}"
    if kinds[0] == kinds[1]:
        what = f"the copy's {kinds[0]} is not the original's"
    if not theirs:
        what = f"the copy's {kinds[0]} changes a value that it should only round"
    summary = "; ".join(
        [f"{what}: on the same inputs, {result.reason}", *_clipped(small.tested.graph)]
    )
    known = replace(
        known,
        cure=_of_the_kernel(survey.runner, small, seen, result.local) or Cure("converter", summary),
    )
    original = tuple(map(graph.label, theirs))
    return known.at(ours, Finding(small, seen), minimal=len(ours) <= 12, original=original)


def _of_the_kernel(
    runner: Runner, small: Case, seen: Judgement, local: LocalError | None
) -> Cure | None:
    """If onnx.reference gets far nearer to the original with the very same nodes.

    Where only a few values are wrong, it must do so at the worst of those.
    """
    copy, (call,) = small.tested.graph, small.workload.calls
    nodes = list(graph.all_nodes(copy.graph))
    if not seen.got or not all(is_checked(node, graph.opset(copy)) for node in nodes):
        return None
    try:
        book = arbiter.values_of(runner, small.tested, call)
    except RunFailed:
        return None
    expected = read_values(small.answers.outputs)
    theirs, ours = (loss(expected, read_values(file)) for file in (book, seen.got))
    words = f"{ours:.1%} off, and onnx.reference only {theirs:.1%}"
    if local and not _NEARER * theirs < ours:
        files = small.answers.outputs[0], book, seen.got
        right, *others = (flatten(*read_values(f).values()).array[local.index] for f in files)
        theirs, ours = (abs(float(value) - float(right)) for value in others)
        words = f"{ours:.2g} off at {list(local.index)}, and onnx.reference only {theirs:.2g}"
    if not _NEARER * theirs < ours:
        return None
    summary = f"the CPU kernel on this processor: it is {words} with the same nodes"
    if any(tensor.data_type == TensorProto.INT8 for tensor in copy.graph.initializer):
        summary += (
            ". Without VNNI, products of uint8 and int8 saturate. Quantise with reduce_range or "
            "uint8 weights, or set session.x64quantprecision=1"
        )
    return Cure("kernel", summary)


def _clipped(model: ModelProto) -> Iterator[str]:
    """A bias that is large beside its scale does not fit its integers."""
    for tensor in (t for t in model.graph.initializer if t.data_type == TensorProto.INT32):
        values = to_array(tensor).astype(np.int64)
        if count := int((np.abs(values) >= 2**31 - 1).sum()):
            name = tensor.name.partition("~apart~")[0]
            yield f"{name!r} sits at the int32 limit in {count:,} of {values.size:,} channels"


def differing(pairing: Pairing, segment: Segment) -> tuple[tuple[NodeProto, ...], ...]:
    """Its nodes on both sides, back to where the two read the same values."""
    ours, theirs = _computing(pairing, [segment])
    read = {pairing.anchors.get(name) for node in ours for name in graph.reads(node)}
    one_sided = {name for node in theirs for name in graph.reads(node)} ^ read
    fed = {*segment.reads, *dict(segment.fed).values()}
    before = (s for s in pairing.segments if s.value in fed and one_sided & dict(s.fed).keys())
    return _computing(pairing, [segment, *before])


def _computing(pairing: Pairing, parts: list[Segment]) -> tuple[tuple[NodeProto, ...], ...]:
    """Without the arithmetic on shapes, and the nodes that another segment has checked."""
    cutter, own = pairing.copy.cutter, {part.value for part in parts}
    inside = {index for part in parts for index in part.nodes}

    def is_own(name: str) -> bool:
        index = cutter.made_by[name]
        return index in inside and (
            name in own
            or all(n in own or n not in pairing.anchors for n in cutter.nodes[index].output)
        )

    found = []
    for side, positions in (
        (pairing.copy, cutter.upstream([part.value for part in parts], is_own)),
        (pairing.original, {index for part in parts for index in part.originals}),
    ):
        nodes = tuple(side.cutter.nodes[index] for index in sorted(positions))
        found.append(tuple(n for n in nodes if not side.varying.isdisjoint(n.output)) or nodes)
    return tuple(found)


def costliest(survey: Survey, unstable: Judgement, target: Target) -> Finding:
    """Of a copy that is right, and too far off. The layers are weighed on the target."""
    shown = Finding(survey.case, unstable, "converter")
    pairing = survey.pairing
    lossy = survey.lossy
    kind = "quantisation" if survey.case.limits.quantised else "precision"
    if not lossy:
        return replace(shown, cure=Cure("sensitive", "the model itself magnifies rounding"))
    progress.say("  weighing the layers")
    ranked = Switchboard(survey.runner, survey.case, target, pairing, lossy).costliest(
        [survey.call], lossy
    )
    first = next(ranked)
    rest = itertools.takewhile(lambda each: each[1] >= _WORTH_NAMING * min(first[1], 1), ranked)
    top = sorted([first, *itertools.islice(rest, _RANKED - 1)], key=lambda each: -each[1])
    nodes = [node for segments, _, _ in top for s in segments for node in differing(pairing, s)[0]]
    what = "quantisation" if kind == "quantisation" else survey.case.limits.stored_in
    summary = f"{what}: the copy's nodes are right to their precision, and the loss adds up"
    costs = tuple(_layer_cost(pairing, segments, error) for segments, error, _ in top)
    unique = tuple({graph.label(node): node for node in nodes}.values())
    return replace(shown, cure=Cure(kind, summary)).at(unique, costs=costs)


def _layer_cost(pairing: Pairing, segments: Iterable[Segment], error: float) -> LayerCost:
    """It is named after its heaviest node in the original, or else after the quantiser."""
    ours, theirs = (
        [node for nodes in side for node in nodes]
        for side in zip(*(differing(pairing, segment) for segment in segments), strict=True)
    )
    heavy = [node for node in theirs if node.op_type in operators.CONTRACTIONS]
    main = (heavy or theirs[-1:] or ours)[0]
    ours.sort(key=lambda node: "Quantize" not in node.op_type)
    return LayerCost(
        name=graph.label(main),
        op=main.op_type,
        error=error if math.isfinite(error) else None,
        nodes=tuple(map(graph.label, ours)),
    )
