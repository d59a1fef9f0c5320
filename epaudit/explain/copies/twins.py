"""Finds the values of a copy that have a twin in the original: by name, and by what they hold."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from epaudit.backends.values import read_value, shapes_in
from epaudit.judge.spread import flatten
from epaudit.model.quantisation import unquantised_name
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.model.values import Array

_PROBED = 2048  # values of each tensor
_NEAR = 0.6  # the distance of two unrelated tensors is about 1.4
_CLEARLY = 2.0  # times nearer
_WINDOW = 256  # tensors of one shape, around the last match, that each is compared with
_PASSING = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity"}


class Probes:
    """The same few positions of each float tensor in a values file."""

    def __init__(self, file: Path, names: Container[str]) -> None:
        self.shapes = {name: shape for name, shape in shapes_in([file]).items() if name in names}
        self.values = {n: _probe(flatten(read_value(file, n)).array) for n in self.shapes}


def _probe(array: Array) -> Array:
    flat = array.reshape(-1)
    if flat.size > _PROBED:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_PROBED)]
    return np.clip(np.nan_to_num(flat.astype(np.float64)), -1e4, 1e4)  # converters clamp masks


def anchors_of(copy: Side, original: Side, ours: Probes, theirs: Probes) -> dict[str, str]:
    """A name counts unless another tensor is clearly nearer. Outputs always do."""
    by_shape = defaultdict(list)
    for name, shape in theirs.shapes.items():
        by_shape[shape].append(name)
    stacks = {s: np.stack([theirs.values[n] for n in names]) for s, names in by_shape.items()}
    places = {name: place for names in by_shape.values() for place, name in enumerate(names)}
    found, last = dict[str, tuple[str, float]](), dict.fromkeys(by_shape, 0)
    for name, shape in ours.shapes.items():
        if shape in stacks:
            source = _source(copy, name, found)
            likely = [unquantised_name(name), *([found[source][0]] if source else [])]
            first = max(0, min(last[shape] - _WINDOW // 2, len(stacks[shape]) - _WINDOW))
            near = [*range(len(stacks[shape]))[first : first + _WINDOW]]
            near += [places[n] for n in likely if theirs.shapes.get(n) == shape]
            gaps = _distances(ours.values[name], stacks[shape][near])
            distances = dict(zip((by_shape[shape][n] for n in near), gaps, strict=True))
            maker = (
                copy.cutter.nodes[copy.cutter.made_by[name]].op_type
                if name in copy.cutter.made_by
                else ""
            )
            if twin := _twin(distances, likely, maker, original):
                found[name] = twin, -1 if twin == name else distances[twin]
                last[shape] = places[twin]
    outputs = {name: name for name in original.cutter.outputs}
    return _one_each(copy, found) | outputs


def _distances(probe: Array, others: Array) -> list[float]:
    sizes = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(probe))
    gaps = np.linalg.norm(others - probe, axis=1)
    return cast(list[float], np.where(sizes > 0, gaps / np.maximum(sizes, 1e-300), 1.0).tolist())


def _twin(distances: Mapping[str, float], likely: list[str], op: str, original: Side) -> str | None:
    least = min(distances.values())
    near = [name for name, far in distances.items() if far <= _CLEARLY * least + 1e-6]
    if named := [n for n in likely if n in near or (n in distances and least > _NEAR)]:
        return min(named, key=distances.__getitem__)
    cutter = original.cutter
    if least > 1e-6:  # else they may only be equal here, as a Relu's two sides can be
        near = [name for name in near if distances[name] <= 1.05 * least]
    if near[1:]:
        near = [
            n for n in near if n in cutter.made_by and cutter.nodes[cutter.made_by[n]].op_type == op
        ]
    return near[0] if len(near) == 1 and least <= _NEAR else None


def _source(copy: Side, name: str, among: Mapping[str, object]) -> str | None:
    """The nearest earlier value that this one is only a rounding of."""
    cutter = copy.cutter
    while (
        name in cutter.made_by and (node := cutter.nodes[cutter.made_by[name]]).op_type in _PASSING
    ):
        if (name := node.input[0]) in among:
            return name
    return None


def _one_each(copy: Side, found: Mapping[str, tuple[str, float]]) -> dict[str, str]:
    """A value of the original keeps its nearest match, with the roundings of that."""

    def root(name: str) -> str:
        source = _source(copy, name, found)
        return root(source) if source and found[source][0] == found[name][0] else name

    nearest = {found[n][0]: root(n) for n in sorted(found, key=lambda n: found[n][1], reverse=True)}
    return {name: twin for name, (twin, _) in found.items() if root(name) == nearest[twin]}


def guessed(
    pairing: Pairing, wrong: Iterable[Segment], ours: Probes, theirs: Probes
) -> dict[str, str]:
    """Behind a fault, values no longer match. There, nodes that read the same values are paired."""
    anchors = dict(pairing.anchors)
    (copy, original) = (pairing.copy.cutter, pairing.original.cutter)
    for segment in wrong:
        free = {
            name: {n for n in original.reads[index] if n in theirs.shapes}
            for index in segment.originals
            for name in original.nodes[index].output
            if name in theirs.shapes and name != segment.twin
        }
        for index in segment.nodes[:-1]:
            node = copy.nodes[index]
            sources = {anchors.get(n) for n in copy.reads[index] if n in ours.shapes}
            for name in (each for each in node.output if each in ours.shapes):
                same = [
                    n
                    for n, read in free.items()
                    if read == sources and theirs.shapes[n] == ours.shapes[name]
                ]
                if same[1:]:
                    same = [
                        n
                        for n in same
                        if original.nodes[original.made_by[n]].op_type == node.op_type
                    ]
                if same:
                    gaps = _distances(ours.values[name], np.stack([theirs.values[n] for n in same]))
                    free.pop(anchors.setdefault(name, same[int(np.argmin(gaps))]), None)
    return anchors
