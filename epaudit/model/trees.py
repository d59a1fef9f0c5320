"""Reads the splits of tree ensembles, and makes rows of features that meet them exactly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper

from epaudit.model import graph
from epaudit.model.weights import to_array

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
# For each mode, where a feature goes against the threshold: to take the true way, and the false.
_SIDES = ((-1, 1), (-1, 1), (1, -1), (1, -1), (0, 1), (1, 0))


class Split(NamedTuple):
    feature: int
    threshold: float
    mode: int
    ways: tuple[int | None, ...]  # the splits after the true and the false way; None for a leaf


def untouched_inputs(model: ModelProto) -> dict[str, str]:
    """The values that hold an input's elements as they were given, each with that input."""
    found = {name: name for name in graph.fed_names(model.graph)}
    for node in model.graph.node:
        if node.op_type in ("Identity", "Cast", "Reshape", "Flatten") and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def ensembles(model: ModelProto) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type.startswith("TreeEnsemble")]


def splits_of(node: NodeProto) -> dict[int, Split]:
    """By their positions in the node's attributes."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    tensor = given.get("nodes_splits") or given.get("nodes_values_as_tensor")
    thresholds = to_array(tensor).tolist() if tensor else given["nodes_values"]
    children = zip(given["nodes_truenodeids"], given["nodes_falsenodeids"], strict=True)
    if node.op_type == "TreeEnsemble":
        modes = to_array(given["nodes_modes"]).tolist()
        leaves = zip(given["nodes_trueleafs"], given["nodes_falseleafs"], strict=True)
        pairs = (zip(*each, strict=True) for each in zip(children, leaves, strict=True))
        ways = [tuple(None if is_leaf else child for child, is_leaf in pair) for pair in pairs]
    else:
        modes = [(*_MODES, word).index(word) for word in map(bytes.decode, given["nodes_modes"])]
        trees = given["nodes_treeids"]
        places = {key: n for n, key in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}
        ways = [
            tuple(places.get((t, c)) for c in pair) for t, pair in zip(trees, children, strict=True)
        ]
    splits = map(Split, given["nodes_featureids"], thresholds, modes, ways)
    return {n: split for n, split in enumerate(splits) if split.mode < len(_MODES)}


def probes(splits: dict[int, Split], dtype: str, most: int) -> Iterator[dict[int, float]]:
    """Features that lead to a split, and lie on its threshold, just below it or just above it."""
    parents = {n: (m, way) for m, each in splits.items() for way, n in enumerate(each.ways)}

    def beside(split: Split, side: int) -> float:
        if "int" in dtype:
            return float(np.floor(split.threshold + 0.5) + side)
        value = np.array(split.threshold, dtype)
        return float(np.nextafter(value, np.array(side * np.inf, dtype)) if side else value)

    for number in list(splits)[:: -(-3 * len(splits) // most) or 1]:
        features, above = dict[int, float](), number
        for _ in range(len(splits)):  # the nearest split on a feature has the last word
            if above not in parents:
                break
            above, way = parents[above]
            split = splits[above]
            features.setdefault(split.feature, beside(split, _SIDES[split.mode][way]))
        for side in (0, -1, 1):
            yield features | {splits[number].feature: beside(splits[number], side)}
