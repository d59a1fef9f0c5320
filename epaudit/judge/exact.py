"""Holds the floats that no rounding touches, such as ids, to an exact match."""

from contextlib import suppress

import numpy as np

from epaudit.backends import Call, RunFailed, read_values
from epaudit.judge import margins
from epaudit.judge.envelope import Envelope
from epaudit.model.exactness import marked, sources
from epaudit.model.values import FP16_TINY, SMALLEST_NORMAL, Array, is_float
from epaudit.records import THRESHOLD, Rounding

_NARROW = "fp16", "fp16 sums", "bf16", *margins.NARROWED.values()


def wrong_places(
    name: str, expected: Array, got: Array, envelope: Envelope, call: Call, rounding: Rounding
) -> Array:
    """Their positions in the flattened output.

    A target may store such a value in its own narrower type, unless all are whole numbers. One
    that a near-tie picks from elsewhere is excused, as an integer would be.
    """
    mask, nowhere = _untouched(envelope, name, call), np.empty(0, int)
    if mask is None or mask.size not in (1, expected.size):
        return nowhere
    right, theirs = expected.reshape(-1), got.reshape(-1)
    mask = np.broadcast_to(mask.reshape(-1), right.shape)
    wrong = mask & (right != theirs) & (right == right)
    if wrong.any() and rounding in _NARROW and (right[mask] % 1).any():
        unit = 2.0 ** (1 - margins.BITS[rounding].other)
        wrong &= np.abs(theirs - right) > np.maximum(unit * np.abs(right), 2 * FP16_TINY)
    wrong &= (theirs != 0) | (np.abs(right) >= SMALLEST_NORMAL)
    moved, most = np.zeros_like(wrong), 0
    steps = (*margins.JUMPING_DRAWS, *margins.MAPPING_DRAWS) if envelope.jumps else ()
    for step in steps if wrong.any() else ():
        pair = draw.of(name) if (draw := envelope.draw(call, rounding, step)) else None
        if not pair or pair[0].layout != pair[1].layout or pair[0].array.size != mask.size:
            return nowhere  # rounding changes its shape, so that no place is certain
        now = mask & (pair[0].array != pair[1].array).reshape(-1)
        moved, most = moved | now, max(most, int(now.sum()))
        if not (wrong & ~moved).any() or (
            not envelope.jumps_once and wrong.sum() <= THRESHOLD * most
        ):
            return nowhere
    return np.flatnonzero(wrong & ~moved)


def _untouched(envelope: Envelope, name: str, call: Call) -> Array | None:
    """A mask of the output, a single True for all of it, or None for none of it."""
    runner, network = envelope.runner, envelope.network
    if not (model := network.proto):
        return None
    leaves = network.once((sources, name), lambda: sources(model, name))
    exact = {leaf for leaf, kind in leaves.items() if kind in ("input", "table")}
    with suppress(RunFailed, KeyError):
        if casts := {leaf for leaf, kind in leaves.items() if kind == "cast"}:
            nodes = (node for node in model.graph.node if casts.intersection(node.output))
            dtypes = runner.dtypes(network)
            exact |= {node.output[0] for node in nodes if not is_float(dtypes[node.input[0]])}
        if exact == leaves.keys():
            return np.array(True)
        # Beside computed values, an input is a cache, whose every step would cost a run.
        if any(leaves[leaf] != "input" for leaf in exact):
            marking = network.once(
                (marked, name), lambda: network.rewrite(marked(model, name, exact))
            )
            (marks,) = read_values(runner.values(marking, call)).values()
            return np.asarray(marks, bool)
    return None
