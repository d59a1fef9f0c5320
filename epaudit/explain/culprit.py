"""Finds the smallest set of nodes that still shows a fault, by cutting the graph.

Tapping the tensors instead would block the very fusions that are often at fault.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence, Set
from contextlib import suppress

from msgspec import Struct

from epaudit import progress
from epaudit.case.branches import along_branches
from epaudit.case.cuts import FEW, Cuts
from epaudit.core.configuration import Configuration
from epaudit.core.run import RunFailed
from epaudit.explain.experiments import minimise
from epaudit.explain.guessing import guesses, half
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.proto import NodeProto
from epaudit.records import Culprit, CulpritNode, LayerCost
from epaudit.runtime.workspace import OutOfTime

_DRAWN_NODES = 40
_FUSED = 16  # so few nodes may well be one fusion, of which no half shows the fault
_TO_GUESS = 0.4  # of the time that is left


class Located(Struct, frozen=True):
    """A cut that shows a fault."""

    shown: Shown
    nodes: tuple[NodeProto, ...]
    minimal: bool = False
    probes: int = 0
    magnify: tuple[float, ...] = ()
    original: tuple[NodeProto, ...] = ()  # of a copy: the nodes that do the same job there
    costs: tuple[LayerCost, ...] = ()

    @property
    def values(self) -> frozenset[str]:
        """What its nodes make."""
        return graph.values_of(self.nodes)

    @property
    def culprit(self) -> Culprit:
        """Its record, with no side or optimiser named yet."""
        nodes = [node for node in self.nodes if node.op_type != "Constant"]
        made_by = {name: graph.label(n) for n in nodes[:_DRAWN_NODES] for name in n.output if name}
        drawn = (
            CulpritNode(
                name=graph.label(node),
                op=node.op_type,
                after=tuple(dict.fromkeys(made_by[n] for n in graph.reads(node) if n in made_by)),
            )
            for node in nodes[:_DRAWN_NODES]
        )
        return Culprit(
            nodes=tuple(map(graph.label, nodes)),
            optimizers=(),
            wrong_side="unknown",
            minimal=self.minimal,
            graph=tuple(drawn),
            probes=self.probes,
            magnify=self.magnify,
            original=tuple(map(graph.label, self.original)),
            costs=self.costs,
        )


def locate(
    shown: Shown, apart_from: Set[str] = frozenset(), suspects: Collection[str] = ()
) -> Located | None:
    """The culprit, or the best cut so far when time ends. None if no cut shows the fault.

    With `apart_from`, it is any fault outside the nodes that make those values. The nodes named
    in `suspects` are tried first.
    """
    configuration, executor = (
        shown.fault.run.configuration.uncached,
        shown.case.executor,
    )
    before = executor.executed
    if (flat := along_branches(shown.case)) is not shown.case:
        seen = flat.check(configuration)
        shown = (
            replace(shown, case=flat, fault=seen) if seen.against(shown.fault) == "same" else shown
        )
    search = _Search(shown, configuration)
    with suppress(OutOfTime):
        search.run(apart_from, suspects)
    return search.best and replace(search.best, probes=executor.executed - before)


class _Search:
    """`best` is always a cut that has shown the fault, so the search can stop at any moment."""

    def __init__(self, whole: Shown, configuration: Configuration) -> None:
        self.whole, self.configuration, self.fault = whole, configuration, whole.fault
        self.cuts = Cuts(whole.case)
        self.best: Located | None = None
        self._answers: dict[tuple[int, ...], bool] = {}
        self._must_matter = self._tapped = False

    def run(self, apart_from: Set[str], suspects: Collection[str]) -> None:
        cutter = self.cuts.cutter
        wrong = [o.name for o in self.fault.outputs if not o.verdict.clean] or cutter.outputs
        behind = sorted(cutter.upstream(wrong, lambda name: True))
        nodes = [i for i in behind if not cutter.variable.isdisjoint(cutter.nodes[i].output)]
        nodes = [i for i in nodes or behind if apart_from.isdisjoint(cutter.nodes[i].output)]
        if apart_from and not self._finds_another(nodes):
            return
        named = [index for index in nodes if graph.label(cutter.nodes[index]) in suspects]
        named = named or self._guess(nodes)
        chosen = self._shrink(named if named and self._fails(named) else nodes)
        # A value that is also an output can hide a fault, and so can the nodes that use it.
        if len(chosen) > FEW or not self.best:
            self._answers, self._tapped = {}, True
            chosen = self._shrink(chosen)
        if self.best and not self.cuts.spoils(chosen, self.best.shown.fault, self.fault.verdict):
            # A real difference, but one that never reaches the outputs. Ask that of every cut.
            self.best, self._answers, self._must_matter = None, {}, True
            chosen = self._shrink(nodes)
        if len(chosen) <= FEW and self._fails(chosen) and self.best:
            self.best = replace(self.best, minimal=True)
        elif len(cutter.nodes) == 1:
            self.best = Located(self.whole, tuple(cutter.nodes), minimal=True)

    def _finds_another(self, nodes: list[int]) -> bool:
        """Whether these nodes have a fault of their own, which is then the one to follow."""
        with suppress(RunFailed):
            seen = self.cuts.case_of(nodes).check(self.configuration) if nodes else None
            if seen and seen.verdict.fault and self.cuts.spoils(nodes, seen, seen.verdict):
                self.fault = seen
                return True
        return False

    def _guess(self, nodes: list[int]) -> list[int]:
        executor, guess = self.whole.case.executor, []
        with suppress(OutOfTime), executor.within(_TO_GUESS * executor.seconds_left):
            for guess in guesses(self.cuts, self.configuration, nodes, self.fault.worst):
                self._count(len(guess))
        return guess

    def _shrink(self, nodes: list[int]) -> list[int]:
        # Halves first: each success halves the cost of all later probes.
        while len(nodes) > _FUSED and (smaller := half(nodes, self._fails)):
            nodes = smaller
        lengths = range(1, len(nodes))
        nodes = nodes[: 1 + bisect_left(lengths, True, key=lambda n: self._fails(nodes[:n]))]
        lengths = range(1, len(nodes))
        nodes = nodes[-1 - bisect_left(lengths, True, key=lambda n: self._fails(nodes[-n:])) :]
        finest = 1 if len(nodes) <= FEW else len(nodes) // 8
        singly = len(nodes) <= _FUSED
        nodes = minimise(nodes, self._fails, finest, singly)
        return minimise(nodes, self._fails, 1, singly) if len(nodes) <= FEW else nodes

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
        outputs = cutter.gives(chosen) if self._tapped else cutter.ends(chosen)
        try:
            case, run = self.cuts.tried(chosen, self.configuration, outputs)
        except RunFailed:
            return False  # the reference cannot run this cut, so it says nothing
        seen = case.judge(run)
        if seen.against(self.fault) != "same" or (
            self._must_matter and not self.cuts.spoils(chosen, seen, self.fault.verdict)
        ):
            return False
        nodes = tuple(cutter.nodes[index] for index in cutter.closed(chosen))
        if self.best is None or len(nodes) <= len(self.best.nodes):
            self.best = Located(replace(self.whole, case=case, fault=seen), nodes)
        return True


def wrong_twins(shown: Shown, located: Located) -> list[NodeProto]:
    """The other nodes that have a lone culprit's operator, and are wrong by themselves too."""
    flat = along_branches(shown.case)
    cuts, (culprit, *more) = Cuts(flat), [n for n in located.nodes if n.op_type != "Constant"]
    cutter = cuts.cutter
    twins = [
        index
        for index, node in enumerate(cutter.nodes)
        if node.op_type == culprit.op_type and located.values.isdisjoint(node.output)
    ]
    if more or not twins:
        return []
    seen = cuts.case_of(twins).check(shown.fault.run.configuration.uncached)
    wrong = {cutter.made_by[output.name] for output in seen.outputs if output.verdict.fault}
    return [cutter.nodes[index] for index in sorted(wrong)]
