"""Finds the outputs in which two runs of one graph, on the same inputs, really differ."""

import math
from pathlib import Path

from epaudit.core.stored import read_values
from epaudit.verdict import margins
from epaudit.verdict.spread import flatten, identical, measure
from epaudit.worker import wire

_LAST_BITS = margins.THRESHOLD * 2.0 ** -margins.BITS["fp32"].other


def unsteady(first: Path, second: Path) -> set[str]:
    """Threads that sum in another order change only the last bits, which does not count."""
    found = set()
    for name in wire.manifest(first) if first != second else ():
        one, other = (flatten(read_values(file, {name}).get(name)) for file in (first, second))
        if not identical(one.array, other.array):
            spread = measure(one, other)
            is_close = spread.continuous and spread.peak <= _LAST_BITS * spread.reference_peak
            if not is_close or spread.relative is None:
                found.add(name)
    return found


def movements(first: Path, second: Path) -> dict[str, float]:
    """For each output, the relative error; infinite if it has none."""
    found = {}
    for name in wire.manifest(first):
        spread = measure(*(flatten(read_values(f, {name}).get(name)) for f in (first, second)))
        found[name] = math.inf if spread.relative is None else spread.relative
    return found
