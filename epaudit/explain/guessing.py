"""Guesses where a gross fault lies, by the size of the error alone. It needs no rounded run."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from epaudit.case.case import Case
from epaudit.case.cuts import FEW, Cuts
from epaudit.core.configuration import Configuration
from epaudit.core.run import Run, RunFailed
from epaudit.core.stored import read_values
from epaudit.model.operators import CONTRACTIONS
from epaudit.model.values import is_float
from epaudit.records import OutputResult
from epaudit.verdict.margins import HOPELESS_EXCESS
from epaudit.verdict.spread import flatten, measure

_STRETCHES = 8
_GUESSED_TO = 24  # nodes


def guesses(
    cuts: Cuts, configuration: Configuration, nodes: list[int], worst: OutputResult | None
) -> Iterator[list[int]]:
    """Ever fewer of the nodes. There are none unless the model's `worst` output is far off."""
    if not (worst and worst.relative_error and (worst.excess or 0) > HOPELESS_EXCESS):
        return
    halfway = worst.relative_error / math.sqrt(worst.excess or 1)  # from rounding to the fault

    def first_far(chosen: Sequence[int], outputs: list[str]) -> str | None:
        with suppress(RunFailed):
            case, run = cuts.tried(chosen, configuration, outputs)
            return next((name for name in outputs if _error(name, case, run) > halfway), None)
        return None

    # One run with a few taps does for several halvings, unless a tap breaks the fusion at fault.
    if len(nodes) > 4 * FEW:
        cutter, dtypes = cuts.cutter, cuts.whole.reference.dtypes
        stretches = _stretches(cuts, nodes)
        taps = [n for s in stretches for n in cutter.gives(s) if is_float(dtypes.get(n, ""))]
        if name := first_far(nodes, taps):
            yield (nodes := next(each for each in stretches if cutter.made_by[name] in each))
    while len(nodes) > _GUESSED_TO and (
        nodes := half(nodes, lambda some: bool(first_far(some, cuts.cutter.ends(some))))
    ):
        yield nodes


def half(nodes: list[int], holds: Callable[[list[int]], bool]) -> list[int]:
    """The first, the last or the middle half, whichever `holds` first; or else no nodes."""
    size, quarter = -(-len(nodes) // 2), len(nodes) // 4
    return next(filter(holds, (nodes[:size], nodes[-size:], nodes[quarter : quarter + size])), [])


def _error(name: str, case: Case, run: Run) -> float:
    """The largest relative error of one output, over the calls that were answered."""
    right, errors = case.expected.by_sample, [0.0]
    samples = (call.sample for call in run.workload.calls)
    for sample, got in set(zip(samples, run.outputs, strict=False)):
        pair = (flatten(read_values(file, {name}).get(name)) for file in (right[sample], got))
        errors.append(math.inf if (error := measure(*pair).relative) is None else error)
    return max(errors)


def _stretches(cuts: Cuts, nodes: list[int]) -> list[list[int]]:
    """Where it can, each begins with a sum of products, since few fusions reach into one."""
    length, starts = -(-len(nodes) // _STRETCHES), [0]
    for start in range(length, len(nodes), length):
        near = range(start, min(start + length // 2, len(nodes)))
        sums = (n for n in near if cuts.cutter.nodes[nodes[n]].op_type in CONTRACTIONS)
        starts.append(next(sums, start))
    return [nodes[start:end] for start, end in itertools.pairwise([*starts, len(nodes)])]
