"""Finds the smallest set of nodes that still shows a fault.

Pieces narrow it down, sixteen at a time. Cuts then prove it, and drop what is not needed: unlike a
tap, a cut leaves alone the fusions that are often at fault.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Collection, Sequence, Set
from contextlib import suppress
from functools import cached_property

from onnx import NodeProto

from epaudit.backends import OutOfTime, RunFailed, Runner
from epaudit.base import progress, replace
from epaudit.base.subsets import minimise
from epaudit.explain.cuts import FEW, Cuts
from epaudit.explain.finding import Finding
from epaudit.explain.pieces import Pieces, borders, floats_among
from epaudit.explain.ranges import strays_of
from epaudit.explain.together import checked_together
from epaudit.judge import Case, check
from epaudit.judge.branches import along_branches
from epaudit.model import graph
from epaudit.model.values import FP16_MAX
from epaudit.records import Verdict

_PIECES = 16
_FUSED = 16  # so few nodes may well be one fusion, of which no half shows the fault
# Where builds are slow: the parts of a cut, each of which one build tries without; the groups of
# so few nodes that one build tries; and how many of those may then be built alone.
_PARTS, _MOST_GROUPS, _PROOFS = 8, 48, 3
_TO_NARROW = 0.4  # of the time that is left


def locate(
    runner: Runner,
    shown: Finding,
    apart_from: Set[str] = frozenset(),
    suspects: Collection[str] = (),
) -> Finding | None:
    """With its culprit, or the best cut so far when time ends. None if no cut shows the fault.

    With `apart_from`, it is any fault outside the nodes that make those values. The nodes named
    in `suspects` are tried first.
    """
    whole, before = Finding(shown.case, shown.judgement), runner.builds[shown.target.label]
    if (flat := along_branches(runner, shown.case)) is not shown.case:
        seen = check(runner, flat, shown.target)
        whole = Finding(flat, seen) if seen.against(shown.judgement) == "same" else whole
    search = _Search(runner, whole)
    with suppress(OutOfTime):
        search.run(apart_from, suspects)
    if not search.best:
        return None
    cut = None if search.best.case is shown.case else search.best
    probes = runner.builds[shown.target.label] - before
    return shown.at(search.best.nodes, cut, minimal=search.is_minimal, probes=probes)


class _Search:
    """`best` is always a cut that has shown the fault, so the search can stop at any moment."""

    def __init__(self, runner: Runner, whole: Finding) -> None:
        self.runner, self.whole, self.fault = runner, whole, whole.judgement
        self.cuts, self.target = Cuts(runner, whole.case), whole.target
        self.best: Finding | None = None
        self._answers: dict[tuple[int, ...], bool] = {}
        self.is_minimal = self._must_matter = self._tapped = False

    def run(self, apart_from: Set[str], suspects: Collection[str]) -> None:
        cutter = self.cuts.cutter
        wrong = [o.name for o in self.fault.outputs if not o.verdict.clean] or cutter.outputs
        behind = sorted(cutter.upstream(wrong, lambda name: True))
        nodes = [i for i in behind if not cutter.variable.isdisjoint(cutter.nodes[i].output)]
        nodes = [i for i in nodes or behind if apart_from.isdisjoint(cutter.nodes[i].output)]
        if apart_from and not self._finds_another(nodes):
            return
        named = [index for index in nodes if graph.label(cutter.nodes[index]) in suspects]
        guesses = [named] if named else self._narrowed(nodes)
        chosen = self._shrink(next(filter(self._fails, reversed(guesses)), nodes))
        # A value that is also an output can hide a fault, and so can the nodes that use it.
        if len(chosen) > FEW or not self.best:
            self._answers, self._tapped = {}, True
            chosen = self._shrink(chosen)
        if self.best and not self.cuts.spoils(chosen, self.best.judgement, self.fault.verdict):
            # A real difference, but one that never reaches the outputs. Ask that of every cut.
            self.best, self._answers, self._must_matter = None, {}, True
            chosen = self._shrink(nodes)
        self.is_minimal = len(chosen) <= FEW and self._fails(chosen)
        if not self.is_minimal and len(cutter.nodes) == 1:
            self.best, self.is_minimal = replace(self.whole, nodes=tuple(cutter.nodes)), True

    def _finds_another(self, nodes: list[int]) -> bool:
        """Whether these nodes have a fault of their own, which is then the one to follow."""
        with suppress(RunFailed):
            seen = check(self.runner, self.cuts.case_of(nodes), self.target) if nodes else None
            if seen and seen.verdict.fault and self.cuts.spoils(nodes, seen, seen.verdict):
                self.fault = seen
                return True
        return False

    def _narrowed(self, nodes: list[int]) -> list[list[int]]:
        """Ever fewer of the nodes, each time those of the piece that is furthest off."""
        guesses: list[list[int]] = []
        if self.fault.verdict is Verdict.DIVERGED and len(self.whole.case.workload.calls) == 1:
            with (
                suppress(OutOfTime, RunFailed),
                self.runner.within(_TO_NARROW * self.runner.seconds_left),
            ):
                while len(nodes) > 2 * _FUSED and (nodes := self._worst_piece(nodes)):
                    guesses.append(nodes)
                    self._count(len(nodes))
        return guesses

    @cached_property
    def _too_large(self) -> set[str]:
        """A value that the target's floats cannot hold, such as a mask, is no place to cut."""
        if "fp16" not in self.target.rounding:
            return set()
        strays = strays_of(self.runner, self.whole.case, self.cuts.cutter.model)
        return {each.name for each in strays if each.peak > FP16_MAX} - self.cuts.cutter.outputs

    def _worst_piece(self, nodes: list[int]) -> list[int]:
        """Only a guess, so no rounded run is spent on it."""
        cutter, inside = self.cuts.cutter, set(nodes)
        names = floats_among(
            self.cuts, (n for i in nodes for n in cutter.nodes[i].output), self.target
        )
        names = [name for name in names if name not in self._too_large]
        for taps in borders(cutter, names, max(_FUSED, -(-len(names) // _PIECES))):
            pieces = Pieces.tapped(self.cuts, self.target, taps, set(cutter.needs(nodes)))
            tapped = set(taps)
            own = [each for each in pieces.pairing.segments if each.value in tapped]
            results = pieces.judged(own, lambda _: self.target.rounding, draws=False)
            pieces.file.unlink()
            if wrong := [each for each, result in results.items() if result.verdict.fault]:
                worst = max(wrong, key=lambda each: results[each].excess or math.inf)
                return sorted(inside & {*worst.nodes}) if not inside <= {*worst.nodes} else []
        return []

    def _shrink(self, nodes: list[int]) -> list[int]:
        # Halves first: each success halves the cost of all later probes.
        at_once = self.target.traits.tunes and self.fault.verdict is Verdict.DIVERGED
        while len(nodes) > _FUSED * (1 + at_once):
            size, quarter = -(-len(nodes) // 2), len(nodes) // 4
            halves = nodes[:size], nodes[-size:], nodes[quarter : quarter + size]
            if not (smaller := next(filter(self._fails, halves), None)):
                break
            nodes = smaller
        if at_once and len(nodes) <= FEW:
            with suppress(RunFailed):
                if fewest := self._in_few_builds(nodes):
                    return fewest
        lengths = range(1, len(nodes))
        nodes = nodes[: 1 + bisect_left(lengths, True, key=lambda n: self._fails(nodes[:n]))]
        lengths = range(1, len(nodes))
        nodes = nodes[-1 - bisect_left(lengths, True, key=lambda n: self._fails(nodes[-n:])) :]
        if len(nodes) > FEW:
            nodes = minimise(nodes, self._fails, finest=len(nodes) // 8)
        return minimise(nodes, self._fails, len(nodes) <= _FUSED) if len(nodes) <= FEW else nodes

    def _in_few_builds(self, nodes: list[int]) -> list[int]:
        """Many cuts share each build. Empty if none of those that it points to is wrong alone."""
        alone = self._wrong_among([[index] for index in nodes], True) if nodes[1:] else [nodes]
        if alone and self._fails(alone[0]):
            return alone[0]
        while len(nodes) > _PARTS:
            size = -(-len(nodes) // _PARTS)
            rests = [nodes[:start] + nodes[start + size :] for start in range(0, len(nodes), size)]
            if not (wrong := self._wrong_among(rests, self._must_matter)):
                return []
            needed = [index for index in nodes if all(index in rest for rest in wrong)]
            nodes = needed if needed and self._fails(needed) else wrong[-1]
        groups = (group for group in self.cuts.cutter.groups(nodes) if group[1:])
        wrong = self._wrong_among(list(itertools.islice(groups, _MOST_GROUPS)), True)
        for _ in range(_PROOFS):
            if not wrong or self._fails(wrong[0]):
                return wrong[0] if wrong else []
            # What else was in that build has changed how these were compiled.
            wrong = [each for each in wrong if set(each) > set(wrong[0])]
        return []

    def _wrong_among(self, choices: list[list[int]], must_matter: bool) -> list[list[int]]:
        """Those that show the fault when all are built side by side."""
        cases = {tuple(chosen): case for chosen in choices if (case := self._case_of(chosen))}
        seen = checked_together(self.runner, list(cases.values()), self.target) if cases else []
        return [
            list(chosen)
            for chosen, each in zip(cases, seen, strict=True)
            if each.against(self.fault) == "same"
            and (not must_matter or self.cuts.spoils(chosen, each, self.fault.verdict))
        ]

    def _case_of(self, chosen: Sequence[int]) -> Case | None:
        """None where the reference cannot run the cut, so that it says nothing."""
        with suppress(RunFailed):
            return self.cuts.case_of(
                chosen, None if self._tapped else self.cuts.cutter.ends(chosen)
            )
        return None

    def _fails(self, chosen: Sequence[int]) -> bool:
        key = tuple(chosen)
        if key not in self._answers:
            self._answers[key] = self._probe(chosen)
            self._count(len(self.best.nodes if self.best else self.cuts.cutter.nodes))
        return self._answers[key]

    def _count(self, left: int) -> None:
        halvings = len(self.cuts.cutter.nodes).bit_length()
        progress.count(f"{left:,} nodes left", halvings - left.bit_length() + 1, halvings)

    def _probe(self, chosen: Sequence[int]) -> bool:
        cutter = self.cuts.cutter
        if not (case := self._case_of(chosen)):
            return False
        seen = check(self.runner, case, self.target)
        if seen.against(self.fault) != "same" or (
            self._must_matter and not self.cuts.spoils(chosen, seen, self.fault.verdict)
        ):
            return False
        nodes = tuple(cutter.nodes[index] for index in cutter.closed(chosen))
        if self.best is None or len(nodes) <= len(self.best.nodes):
            self.best = Finding(case, seen, nodes=nodes)
        return True


def wrong_twins(runner: Runner, found: Finding) -> list[NodeProto]:
    """The other nodes that have a lone culprit's operator, and are wrong by themselves too."""
    cuts = Cuts(runner, along_branches(runner, found.case))
    (culprit, *more), cutter = [n for n in found.nodes if n.op_type != "Constant"], cuts.cutter
    twins = [
        index
        for index, node in enumerate(cutter.nodes)
        if node.op_type == culprit.op_type and found.values.isdisjoint(node.output)
    ]
    if more or not twins:
        return []
    seen = check(runner, cuts.case_of(twins), found.target)
    wrong = {cutter.made_by[output.name] for output in seen.outputs if output.verdict.fault}
    return [cutter.nodes[index] for index in sorted(wrong)]
