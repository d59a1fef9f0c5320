"""Checks many pieces of a graph at once. The nodes, a culprit and a copy are all found this way.

    tested side   x --A--> a --B--> b --C--> y     one session, with a and b as further outputs
    reference     x --A--> ?   a --B--> ?   b --C--> ?     one session, on the tested side's values

Each piece then has only its own rounding, and keeps the fusions inside it. A tap blocks every
fusion across it, so a second, staggered set of taps covers the borders of the first.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from onnx import ModelProto

from epaudit.backends import Call, Network, RunFailed, Runner, Target, read_values
from epaudit.backends.values import read_value, shapes_in
from epaudit.base import mapped, replace
from epaudit.base.subsets import salvaged
from epaudit.explain.cuts import Cuts
from epaudit.judge.draws import GraphDraws
from epaudit.judge.envelope import Envelope
from epaudit.judge.limits import NO_LIMITS
from epaudit.judge.output import judge_outputs
from epaudit.judge.spread import is_continuous
from epaudit.model import graph
from epaudit.model.cutting import Cutter
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.model.values import Value, is_float
from epaudit.records import OutputResult, Rounding

Results = dict[Segment, OutputResult]


class Pieces:
    """One run of the tested side, whose `values` are those of the pairing's anchors."""

    def __init__(self, runner: Runner, original: Network, pairing: Pairing, values: Call) -> None:
        self.runner, self.original, self.pairing, self.values = runner, original, pairing, values
        self.limits = NO_LIMITS
        # Whether any value will do where the reference gives NaN, as for a Softmax of a row that
        # is all masked. If the graph uses that value, its outputs show it.
        self.spares_undefined = False

    @classmethod
    def tapped(
        cls, cuts: Cuts, target: Target, taps: Sequence[str], fed: Container[str] = ()
    ) -> Self:
        """Of a target's run of one call, up to the taps, from the reference's values in `fed`.

        Raises RunFailed.
        """
        runner, cutter, network = cuts.runner, cuts.cutter, cuts.whole.model
        nodes = cutter.upstream(taps, lambda name: name not in fed)
        cut, workload = cuts.alone(nodes, taps)
        (call,) = workload.calls
        values = replace(call, inputs=(runner.values(target.on(cut), call), *call.inputs))
        side = Side(cutter, runner.dtypes(network))
        pairing = Pairing(side, side, {name: name for name in (*taps, *cutter.needs(nodes))})
        pieces = cls(runner, network, pairing, values)
        pieces.limits = NO_LIMITS.on(target.traits)
        return pieces

    @property
    def file(self) -> Path:
        """That of the tested side's values."""
        return self.values.inputs[0]

    def apart(
        self, pieces: Iterable[Segment], of_copy: bool = False
    ) -> tuple[ModelProto, list[str]]:
        """One side of them, each standing alone on those values; and the names of their outputs."""
        return self.pairing.apart(pieces, of_copy, shapes_in(reversed(self.values.inputs)))

    def got(self, piece: Segment, like: Value) -> Value:
        """What the tested side made of it, in the type of the reference's floats."""
        value = read_value(self.file, piece.value)
        if not (isinstance(like, np.ndarray) and isinstance(value, np.ndarray)):
            return value
        if is_continuous(like):
            value = value.astype(like.dtype)
            if self.spares_undefined and value.shape == like.shape:
                return np.where(np.isnan(like), like, value)
        return value

    def judged(
        self, pieces: Sequence[Segment], rounding: Callable[[Segment], Rounding], draws: bool = True
    ) -> Results:
        """Those that the reference can run. Most are within the floor, and need no rounded run.

        Without `draws`, the others get the fallback tolerance.
        """
        results = salvaged(partial(self._judged, rounding, False), pieces)
        unsettled = [p for p, r in results.items() if r.basis == "fallback" or not r.verdict.clean]
        return results | salvaged(partial(self._judged, rounding, True), unsettled * draws)

    def _judged(
        self, rounding: Callable[[Segment], Rounding], draws: bool, pieces: Sequence[Segment]
    ) -> Results | None:
        runner, (model, names) = self.runner, self.apart(pieces)
        network = self.original.of(model)
        try:
            right = runner.values(replace(network.reference, lean=True), self.values)
        except RunFailed:
            return None
        drawn = GraphDraws(runner, network, off_grid=True)
        envelope = Envelope(runner, network, drawn if draws else None)

        def result(pair: tuple[Segment, str]) -> OutputResult:
            piece, name = pair
            expected = read_values(right, {name})
            got, at = {name: self.got(piece, expected[name])}, rounding(piece)
            (found,) = judge_outputs(expected, got, envelope, self.values, at, self.limits, True)
            return replace(found, name=piece.value)

        pairs = list(zip(pieces, names, strict=True))
        results = dict(zip(pieces, mapped(result, pairs, runner.lanes(0)), strict=True))
        for file in (right, *drawn.files):
            file.unlink(missing_ok=True)
        return results


def borders(cutter: Cutter, names: Sequence[str], length: int) -> Iterator[list[str]]:
    """Two staggered sets of the values, which leave `length` of their nodes in a row together.

    Any run of half as many is whole in one of the two.
    """
    rank = {index: rank for rank, index in enumerate(sorted({cutter.made_by[n] for n in names}))}
    for shift in (0, length // 2)[: 1 + (len(rank) > length)]:
        piece = {index: (place + shift) // length for index, place in rank.items()}
        yield [
            name
            for name in names
            if name in cutter.outputs
            or piece.keys().isdisjoint(cutter.users[name])
            or any(piece.get(user, -1) > piece[cutter.made_by[name]] for user in cutter.users[name])
        ]


def floats_among(cuts: Cuts, names: Iterable[str], target: Target) -> list[str]:
    """Those to tap. A provider that compiles will not hand out its arithmetic on shapes."""
    cutter, dtypes = cuts.cutter, cuts.runner.dtypes(cuts.whole.model)
    varying = graph.input_dependents(cutter.model.graph, through_shapes=False)

    def is_free(name: str) -> bool:
        is_tied = target.traits.tunes and _stays_with_reader(cutter, name)
        return name in varying and is_float(dtypes.get(name, "")) and not is_tied

    return [name for name in names if name in cutter.outputs or is_free(name)]


def _stays_with_reader(cutter: Cutter, name: str) -> bool:
    """At fp16, TensorRT 8.6 builds no graph that hands out a layer normalisation's input.

    And a convolution keeps its kernel, whose timings are known, if its activation stays with it.
    """
    readers = [cutter.nodes[index].op_type for index in cutter.users[name]]
    is_convolved = cutter.nodes[cutter.made_by[name]].op_type in ("Conv", "BatchNormalization")
    is_activated = readers in (["Relu"], ["BatchNormalization"])
    return "LayerNormalization" in readers or (is_convolved and is_activated)
