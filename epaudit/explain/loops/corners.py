"""Finds where a cached step first computes a value that the whole sequence does not.

The two runs share no shapes, and often no names. But what a step computes for the last row of its
batch is a corner of some tensor in the run of that row's whole sequence.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from onnx import NodeProto

from epaudit.backends import Call, Network, Runner, read_values
from epaudit.backends.values import shapes_in
from epaudit.base import replace
from epaudit.judge import Case
from epaudit.judge.branches import along_branches
from epaudit.model import graph
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.values import Array

_MASKED = 1e4  # from here on a value is a mask's, whatever its size
_TRIED = 24  # of the tensors whose corner fits, the nearest
_TELLING = 4  # values, from which a match is no accident

Ends = tuple[int, ...]  # for each axis: 0 where two tensors begin together, -1 where they end so


def first_strays(
    runner: Runner,
    step: Case,
    whole: Network,
    call: Call,
    tolerance: float,
    masks: Collection[str],
    padded: bool,
) -> tuple[NodeProto, ...]:
    """The first node whose value has no counterpart, after those that lead to it and have none.

    With `padded`, also the nodes that bring it the `masks`. Raises RunFailed.
    """
    flat = along_branches(runner, step).model
    cutter, main = Cutter(flat.graph), flat.graph.graph
    ours, theirs = _Tensors(runner, flat, step.workload.calls[0]), _Tensors(runner, whole, call)
    found = {name: theirs.match(ours.read(name), tolerance) for name in ours.shapes}
    matched = [name for name, count in found.items() if count >= _TELLING]
    varying = graph.input_dependents(main, through_shapes=False)
    cleared = cutter.upstream(matched, varying.__contains__)  # something right was made of them
    strays = [n for n, count in found.items() if not count and cutter.made_by[n] not in cleared]
    tokens = graph.dependents(main, set(graph.fed_names(main)) - set(masks), through_shapes=False)
    if not (first := next((name for name in strays if name in tokens), None)):
        return ()
    chosen = cutter.upstream([first], set(strays).__contains__)
    if padded:
        of_masks = graph.dependents(main, masks, through_shapes=False)
        chosen |= cutter.upstream(cutter.reads[cutter.made_by[first]], of_masks.__contains__)
    return tuple(cutter.nodes[index] for index in sorted(chosen))


class _Tensors:
    """Those of one call that have a batch axis and another, with the values at their corners."""

    def __init__(self, runner: Runner, network: Network, call: Call) -> None:
        cutter = Cutter(network.graph)
        names = [n for n in cutter.made_by if n in cutter.variable and n in runner.dtypes(network)]
        tapped = network.rewrite(with_outputs(cutter.model, names))
        self._file = runner.values(tapped, replace(call, link=None))
        self.shapes = {n: s for n, s in shapes_in([self._file]).items() if s[1:] and all(s)}
        self._ranks: dict[int, list[str]] = defaultdict(list)
        for name, shape in self.shapes.items():
            self._ranks[len(shape)].append(name)
        self._corners: dict[int, Array] = {}

    def read(self, name: str) -> Array:
        values = np.asarray(read_values(self._file, {name})[name]).astype(np.float32)
        return np.clip(np.nan_to_num(values, nan=_MASKED), -_MASKED, _MASKED)

    def match(self, tensor: Array, tolerance: float) -> int:
        """In how many values it agrees with one of these, if in all that they share.

        Values that are all the same count as one.
        """
        if not (names := self._ranks[tensor.ndim]):
            return 0
        if tensor.ndim not in self._corners:
            self._corners[tensor.ndim] = np.array([_corners(self.read(name)) for name in names])
        gaps, ends = np.abs(self._corners[tensor.ndim] - _corners(tensor)), list(_ends(tensor.ndim))
        size = np.abs(tensor[np.abs(tensor) < _MASKED]).max(initial=0)
        near = np.flatnonzero(gaps <= _TELLING * tolerance * size)
        best = 0
        for place in near[np.argsort(gaps.flat[near], kind="stable")][: _TRIED * len(ends)]:
            name, end = names[place // len(ends)], ends[place % len(ends)]
            if _covers(self.shapes[name], tensor.shape):
                best = max(best, _agreeing(tensor, self.read(name), end, tolerance))
            if best >= min(_TELLING, tensor[-1].size):
                break
        return best


def _ends(rank: int) -> Iterator[Ends]:
    return ((-1, *rest) for rest in itertools.product((-1, 0), repeat=rank - 1))


def _corners(tensor: Array) -> list[float]:
    return [float(tensor[end]) for end in _ends(tensor.ndim)]


def _covers(theirs: tuple[int, ...], ours: tuple[int, ...]) -> bool:
    """Only the batch and the two lengths of attention can differ."""
    return sum(a != b for a, b in zip(theirs[1:], ours[1:], strict=True)) <= 2


def _agreeing(ours: Array, theirs: Array, ends: Ends, tolerance: float) -> int:
    sizes = map(min, ours.shape, theirs.shape)
    corner = tuple(slice(-n, None) if end else slice(n) for n, end in zip(sizes, ends, strict=True))
    first, second = ours[corner], theirs[corner]
    size = np.linalg.norm(np.where(np.abs(first) < _MASKED, first, 0))
    if np.linalg.norm(first - second) > tolerance * size:
        return 0
    return first.size if first.min() < first.max() else 1
