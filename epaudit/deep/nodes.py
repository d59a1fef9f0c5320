"""Checks every node on the target's own inputs, where no earlier rounding can hide it.

The target's tensors are tapped, and the reference runs each node on them. A node that stands out
is then run alone on the target, and only counts as wrong if it is wrong there too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from textwrap import shorten

from epaudit import progress
from epaudit.case.branches import along_branches
from epaudit.case.case import Case
from epaudit.case.cuts import Cuts
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, RunFailed
from epaudit.deep import taps
from epaudit.deep.bodies import body_cases
from epaudit.deep.cones import Cone, cones_of, pieces
from epaudit.deep.findings import Growth, NodeCheck, WrongNodes
from epaudit.deep.tapped import Tapped
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.halving import clamped
from epaudit.model.proto import NodeProto
from epaudit.records import NodeError, OutputResult
from epaudit.runtime.workspace import OutOfTime
from epaudit.text import some_of
from epaudit.verdict import margins
from epaudit.verdict.limits import NO_LIMITS

_PIECE = 1 << 26  # elements that are tapped in one run
_OF_ONE_KIND = 3  # wrong nodes, after which others with the same operators are only counted


def check_nodes(
    case: Case, configuration: Configuration, calls: Sequence[Call], unstable: bool = False
) -> NodeCheck:
    """On each of these calls, for as long as the executor's budget lasts.

    For an `unstable` target, the error's growth is followed between fused kernels too.
    """
    if (model := case.reference.proto) is None:
        return NodeCheck(notes=("no node was checked: a .ort model cannot be edited",))
    survey, done = (
        _Survey(replace(configuration, cache=None, binding=configuration.replays), unstable),
        0,
    )
    with suppress(OutOfTime):
        for call in calls:
            survey.check(replace(case.on([call]), limits=NO_LIMITS))
            survey.is_first, done = False, done + 1
    nodes = [node for node in graph.all_nodes(model.graph) if node.op_type != "Constant"]
    unchecked = [node for node in nodes if survey.checked.isdisjoint(node.output)]
    reasons = Counter(survey.reason_for(node, ended=bool(done)) for node in unchecked)
    notes = [f"{count:,} of the nodes were not checked: {why}" for why, count in reasons.items()]
    if done < len(calls) and (done or not unchecked):
        left = f"after {done} of {len(calls)} samples" if done else "before the fused kernels"
        notes.append(f"the check of the nodes ran out of time {left}; raise its budget")
    if survey.alike:
        notes.append(f"also wrong, and not explained one by one: {some_of(list(survey.alike), 4)}")
    steepest = max(survey.growth, key=lambda run: max(g.after for g in run), default=())
    return NodeCheck(
        1 - len(unchecked) / len(nodes) if nodes else 1.0,
        tuple(survey.wrong),
        tuple(survey.errors),
        tuple(steepest),
        tuple(notes),
    )


class _Survey:
    """Nodes go by the values that they make, which are never absent or shared."""

    def __init__(self, configuration: Configuration, unstable: bool) -> None:
        self.configuration, self.unstable, self.is_first = configuration, unstable, True
        self.checked: set[str] = set()
        self.wrong: list[WrongNodes] = []
        self.alike: dict[str, None] = {}
        self.errors: list[NodeError] = []
        self.growth: list[list[Growth]] = []  # of each set of taps
        self._reached: set[str] = set()
        self._spoilt: set[str] = set()
        self._why_not: dict[str, str] = {}

    def reason_for(self, node: NodeProto, ended: bool) -> str:
        name = next(filter(None, node.output), "")
        if name in self._why_not or not ended:
            return self._why_not.get(name, "time ran out; raise the budget")
        if name in self._reached:
            return "they lead to no value that the provider hands out"
        return "they lie in a branch or a loop that these inputs do not enter"

    def check(self, case: Case) -> None:
        flat = along_branches(case)
        reference = flat.reference
        assert reference.proto
        self._reached.update(graph.producers(reference.proto.graph.node))
        for body in body_cases(flat):
            self.check(body)
        if self.configuration.converts:  # the conversion's own clamp is no fault of a kernel
            held = reference.of(clamped(reference.proto, flat.executor.store), reference)
            flat = replace(flat, reference=held)
        cuts = Cuts(flat)
        try:
            sizes = taps.sizes_of(cuts)
        except RunFailed:
            self._skip(cuts.cutter.nodes, "the reference cannot run the tapped graph")
            return
        names, floats = list(sizes), taps.floats_among(cuts, list(sizes))
        if self.configuration.traits.compiles or not self._pass(cuts, names, sizes, fused=False):
            self._pass(cuts, names := floats, sizes, fused=False)
        for some in taps.between_fusions(cuts, self.configuration, names):
            if some != names:
                self._pass(cuts, some, sizes, fused=True)

    def _pass(self, cuts: Cuts, names: list[str], sizes: dict[str, int], fused: bool) -> bool:
        """Whether the target ran with all these taps."""
        cones, ran, growth = cones_of(cuts.cutter, names), True, list[Growth]()
        for piece in pieces(cones, sizes, _PIECE):
            progress.count("fused kernels" if fused else "nodes", cones.index(piece[0]), len(cones))
            try:
                tapped = Tapped(cuts, self.configuration, piece)
            except RunFailed as error:
                ran, why = False, f"the provider does not run with taps ({shorten(str(error), 90)})"
                self._skip((cuts.cutter.nodes[i] for cone in piece for i in cone.nodes), why)
                continue
            with tapped:
                results = tapped.judged([c for c in piece if not fused or c.nodes[1:]])
                wrong = {
                    cone for cone, result in results.items() if self._settle(tapped, cone, result)
                }
                if self.is_first and (self.unstable or not fused):
                    growth += self._trace(tapped, piece, {} if fused else results, wrong)
        self.growth += [growth] if growth else []
        return ran

    def _settle(self, tapped: Tapped, cone: Cone, result: OutputResult | None) -> bool:
        """Whether the cone is wrong."""
        cutter = tapped.cuts.cutter
        nodes = [cutter.nodes[index] for index in cone.nodes]
        made = graph.values_of(nodes)
        if result is None:
            self._skip(nodes, "the reference cannot run them on the target's values")
            return False
        is_wrong = result.verdict.fault
        if is_wrong and self._spoilt.isdisjoint(made):
            if tapped.is_out_of_range(cone):
                self._skip(nodes, "their values are not finite at this precision")
                return False
            kinds = [{node.op_type for node in each.nodes} for each in self.wrong]
            if kinds.count({node.op_type for node in nodes}) >= _OF_ONE_KIND:
                self.alike[graph.label(nodes[-1])] = None
            elif found := tapped.alone(cone):
                self.wrong.append(found)
            else:
                self._skip(
                    nodes, "they stand out in the tapped graph, and are right when run alone"
                )
                return False
            self._spoilt |= made
        self.checked.update(
            n for i in cutter.closed(cone.nodes) for n in cutter.nodes[i].output if n
        )
        return is_wrong

    def _trace(
        self,
        tapped: Tapped,
        cones: list[Cone],
        results: dict[Cone, OutputResult | None],
        wrong: set[Cone],
    ) -> list[Growth]:
        """Notes the error that has built up at each cone, beside its own."""
        built_up, growth = tapped.accumulated(), []
        least = 2.0 ** -margins.BITS[self.configuration.rounding].contraction / 4
        for cone in cones:
            node = tapped.cuts.cutter.nodes[cone.nodes[-1]]
            if after := [built_up[name] for name in cone.gives if name in built_up]:
                before = max([least, *(built_up.get(name, 0) for name in cone.reads)])
                growth.append(Growth(node, before, max(after)))
            if (result := results.get(cone)) and (any(after) or cone in wrong):
                self.errors.append(
                    NodeError(
                        name=graph.label(node),
                        op=node.op_type,
                        own=result.relative_error,
                        accumulated=max(after, default=None),
                        excess=result.excess,
                        wrong=cone in wrong,
                    )
                )
        return growth

    def _skip(self, nodes: Iterable[NodeProto], why: str) -> None:
        self._why_not |= dict.fromkeys(graph.values_of(nodes), why)
