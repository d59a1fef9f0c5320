"""Changes to a sample's values that real data has too, and that one benign sample lacks."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from epaudit.inputs.roles import Role
from epaudit.model import graph, trees
from epaudit.model.builder import editable
from epaudit.model.signature import Slot
from epaudit.model.values import Array, Values
from epaudit.model.weights import to_array

Random: TypeAlias = np.random.Generator
Edit = Callable[[Array, Random], Array | float]

BLANK, TIES, BELOW = "a blank input", "many ties", "nothing over a threshold"
LEFT_PADDING, HOLES, UNEVEN = "left padding", "holes in the mask", "uneven lengths"
NEGATED, ABOVE = "negated values", "everything over a threshold"
THRESHOLDS = "the thresholds of trees"
_MOST_ROWS, _MOST_CALLS = 6000, 96
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Clip", "Max", "Min"}
_MOST_BOUNDS = 6
_SCALES = {"values 10 times smaller": 0.1, "values 10 times larger": 10.0}
_SCALES |= {"values 10,000 times smaller": 1e-4, "values 1,000 times larger": 1e3}


class Change(NamedTuple):
    """One edit, to each of some inputs."""

    inputs: tuple[str, ...]
    edit: Edit
    extreme: bool = False  # real data seldom has it
    steers: bool = False  # it is meant to take another branch
    scales: bool = False  # it is only meant to take a source model along another branch
    rows: int = 0  # that it would like its input to have

    def of(self, values: Values, seed: int) -> Values:
        random, changed = np.random.default_rng([seed, 1]), dict(values)
        for name in self.inputs:
            if isinstance(array := values.get(name), np.ndarray) and array.size:
                with np.errstate(all="ignore"):
                    edited = np.broadcast_to(self.edit(array.copy(), random), array.shape)
                    changed[name] = edited.astype(array.dtype)
        return changed


def changes_for(
    model: ModelProto | None, slots: list[Slot], roles: Mapping[str, Role]
) -> dict[str, Change]:
    """Those that suit these inputs, by the words that reports and --variation use."""

    def having(kinds: str, *types: str) -> tuple[str, ...]:
        fitting = (s for s in slots if roles[s.name].kind in kinds.split() and not _is_setting(s))
        free = (s for s in fitting if not roles[s.name].usage.positive)
        return tuple(s.name for s in free if not types or s.dtype in types)

    floats = having("plain image", "float16", "float32", "float64")
    small = having("plain image", "uint8", "int8")
    integers, masks = having("plain", "int32", "int64"), having("mask")
    bounds = _bounds(model) if model and floats else []
    low, high = min([0, *bounds]), max([0, *bounds])
    lengths = tuple(s.name for s in slots if roles[s.name].kind == "length" and s.dims)
    found = {
        LEFT_PADDING: Change(masks, _left_padded),
        HOLES: Change(masks, _with_holes),
        UNEVEN: Change(lengths, _uneven),
        BLANK: Change((*floats, *small), lambda *_: 0),
        TIES: Change((*floats, *small, *integers, *having("index")), _tied),
        BELOW: Change(floats, lambda a, _: max(low, -10) - np.abs(a)),
        ABOVE: Change(floats, lambda a, _: min(high, 10) + np.abs(a)),
        "a flat input": Change((*floats, *small, *integers), lambda *_: 1),
        NEGATED: Change(floats, lambda a, _: -a, steers=True),
        **{f"values of exactly {b:g}": Change(floats, _some(b, 2), abs(b) > 10) for b in bounds},
        **dict(_steering(slots, roles)),
        **dict(_thresholds(model, slots) if model else ()),
        **{name: Change(floats, _times(by), scales=True) for name, by in _SCALES.items()},
        "values 300 times larger": Change(floats, lambda a, _: a * 300, True),
        "integers beyond 2^24": Change(integers, _beyond(24), True),
        "integers beyond 2^32": Change(having("plain", "int64"), _beyond(32), True),
        "infinite values": Change(floats, _some(np.inf, 16), True),
        "NaN": Change(floats, _some(np.nan, 16), True),
        "a mask that hides everything": Change(masks, lambda *_: 0, True),
    }
    return {name: change for name, change in found.items() if change.inputs}


def scalars_of(node: NodeProto, weights: Mapping[str, TensorProto]) -> list[float]:
    """The single numbers that a node has as attributes or as weights."""
    tensors = (weights[name] for name in node.input if name in weights)
    single = (t for t in tensors if set(t.dims) <= {1} and t.data_type == TensorProto.FLOAT)
    numbers = [float(to_array(tensor).item()) for tensor in single]
    numbers += [each.f for each in node.attribute if each.name in ("min", "max", "alpha", "lambd")]
    return [number for number in numbers if abs(number) < 1e4]


def _is_setting(slot: Slot) -> bool:
    """A few numbers, such as scales, whose meaning a change would break."""
    is_few = slot.dims is not None and len(slot.dims) <= 1 and not slot.dynamic
    return slot.kind != "tensor" or (is_few and sum(map(int, filter(None, slot.dims or ()))) <= 4)


def _bounds(model: ModelProto) -> list[float]:
    """The thresholds and the bounds of clips."""
    main = editable(model).graph
    weights = {t.name: t for scope in graph.all_graphs(main) for t in scope.initializer}
    comparing = (node for node in graph.all_nodes(main) if node.op_type in _COMPARING)
    return list(dict.fromkeys(n for node in comparing for n in scalars_of(node, weights)))[
        :_MOST_BOUNDS
    ]


def _steering(slots: list[Slot], roles: Mapping[str, Role]) -> Iterator[tuple[str, Change]]:
    """Other values of the flags and settings, one of which may be what an If tests."""
    for slot in filter(_is_setting, slots):
        tested, others = roles[slot.name].usage.compared_with, [0.0]
        if roles[slot.name].kind == "setting" and tested:
            others = [tested // 2, 0, tested + 1]
        elif slot.dtype != "bool":
            others = [0, 1, 20] if "int" in slot.dtype else [0, -1, 20]
        for other in dict.fromkeys(others) if slot.kind == "tensor" else ():
            yield f"{slot.name}={other:g}", Change((slot.name,), _some(other, 1), steers=True)


def _thresholds(model: ModelProto, slots: list[Slot]) -> Iterator[tuple[str, Change]]:
    """An input that takes only a few rows at a time gets several changes."""
    sources, numbers = trees.untouched_inputs(model), itertools.count(1)
    for node in trees.ensembles(model):
        for slot in (each for each in slots if each.name == sources.get(node.input[0])):
            lead = slot.dims[:-1] if slot.dims else (None,)
            at_once = math.prod(n if isinstance(n, int) else _MOST_ROWS for n in lead)
            most = min(_MOST_ROWS, at_once * _MOST_CALLS)
            rows = list(trees.probes(trees.splits_of(node), slot.dtype, most))
            for some in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
                name = f"{THRESHOLDS} {number}" if (number := next(numbers)) > 1 else THRESHOLDS
                yield name, Change((slot.name,), partial(_with_rows, some), rows=len(some))


def _with_rows(rows: list[dict[int, float]], array: Array, _: Random) -> Array:
    table = array.reshape(-1, array.shape[-1])
    for row, features in zip(table, rows, strict=False):
        known = {feature: value for feature, value in features.items() if feature < len(row)}
        row[list(known)] = list(known.values())
    return table.reshape(array.shape)


def _some(value: float, one_in: int) -> Edit:
    def edit(array: Array, random: Random) -> Array:
        array.flat[random.permutation(array.size)[: -(-array.size // one_in)]] = value
        return array

    return edit


def _times(factor: float) -> Edit:
    return lambda array, _: array * factor


def _beyond(bits: int) -> Edit:
    return lambda array, random: random.integers(1 << bits, 1 << bits + 6, array.shape)


def _tied(array: Array, _: Random) -> Array:
    is_float = array.dtype.kind == "f"
    return np.asarray(np.round(2 * array) / 2 if is_float else array.min() + array % 2)


def _left_padded(mask: Array, _: Random) -> Array:
    mask[...] = 1
    mask[-1, ..., : mask.shape[-1] // 3] = 0
    return mask


def _with_holes(mask: Array, random: Random) -> Array:
    kept = random.random(mask.shape) < 0.7
    kept[..., 0] = kept[..., -1] = True
    return kept


def _uneven(lengths: Array, _: Random) -> Array:
    lengths.flat[-1] = max(1, lengths.flat[-1] // 3) if lengths.size > 1 else lengths.flat[-1]
    return lengths
