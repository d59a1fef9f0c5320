"""Questions the reference, which shares every fault of its release's CPU kernels.

There are two other opinions: `onnx.reference` in float64, and the release in epaudit's own
environment. A node is convicted by both, or by the first alone where that can be trusted.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from epaudit.backends import Call, RunFailed, Runner, Workload, read_values
from epaudit.backends.target import OWN
from epaudit.base import EpauditError, replace
from epaudit.explain import arbiter
from epaudit.explain.calls import narrowed
from epaudit.explain.finding import Finding, Gaps, Ruling
from epaudit.explain.investigation import through, with_culprit
from epaudit.explain.triggers import shrunk, with_trigger
from epaudit.judge import Case, answered, check, judge
from epaudit.judge.branches import along_branches
from epaudit.judge.spread import flatten, measure
from epaudit.model import graph
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.signature import Slot
from epaudit.model.specification import is_specified
from epaudit.model.values import name_of
from epaudit.records import Verdict

# Against float64, an honest long sum in float32 may be this far off.
_CLEARLY = 1e-4
_LARGEST_WEIGHT = 1 << 21


def questioned(runner: Runner, case: Case, gaps: Gaps) -> Iterator[Finding]:
    """Each ruling has the right values of its culprit. What nothing settles goes into `gaps`."""
    if case.model.proto is None:
        gaps.missed.append("the reference's own nodes")
        return
    if found := _by_another_release(runner, case, gaps):
        yield found
    with suppress(RunFailed):
        yield from _Specification(
            runner, case, found.values if found else frozenset()
        ).convictions()


def _by_another_release(runner: Runner, case: Case, gaps: Gaps) -> Finding | None:
    reference = case.model.reference
    other = replace(reference, environment=OWN, is_reference=False)
    try:
        ours, theirs = (runner.runtime(each).version for each in (reference, other))
    except EpauditError:  # epaudit's own environment has no runtime
        return None
    if ours == theirs or not reference.traits.is_cpu:
        return None
    if (seen := check(runner, case, other)).verdict is not Verdict.DIVERGED:
        return None
    found = through(runner, Finding(case, seen), narrowed, shrunk, with_culprit)
    ruling = arbiter.rule(runner, found.smallest) if found.nodes else Ruling()
    if ruling.side == "reference":
        words = f"onnx.reference and ONNX Runtime {theirs} agree with each other"
        return replace(found, ruling=replace(ruling, words=words))
    if ruling.side == "unknown":
        where = ", ".join(found.culprit.nodes[:3]) if found.culprit else "the outputs"
        given = f", given {found.trigger}" if found.provoked_by else ""
        gaps.doubts.append(
            f"ONNX Runtime {ours} and {theirs} differ in {where}{given}, and nothing says which "
            "is right"
        )
    return None


class _Specification:
    """Holds one node of each kind to onnx.reference, on the reference's own values."""

    def __init__(self, runner: Runner, case: Case, known: frozenset[str]) -> None:
        self.runner, self.case = runner, case
        self.flat = along_branches(runner, case.on(case.workload.samples[:1])).model
        self.cutter = cutter = Cutter(self.flat.graph)
        opset, weights = graph.opset(cutter.model), cutter.model.graph.initializer
        large = {t.name for t in weights if math.prod(t.dims) > _LARGEST_WEIGHT}
        unknown = cutter.variable - known
        usable = [
            node
            for node in cutter.nodes
            if is_specified(node, opset)
            and node.output[0] in unknown
            and runner.dtypes(self.flat).get(node.output[0]) in ("float32", "float64")
            and large.isdisjoint(node.input)
        ]
        self.nodes = [usable[index] for index in graph.one_of_each_kind(usable)]
        names = (name for node in self.nodes for name in (*node.input, *node.output) if name)
        self._tapped = self.flat.rewrite(with_outputs(cutter.model, dict.fromkeys(names)))
        listed = ModelProto(
            opset_import=cutter.model.opset_import, graph=GraphProto(node=self.nodes)
        )
        self._listed = runner.store.save(listed)

    def convictions(self) -> Iterator[Finding]:
        pending = list(self.nodes)
        for call in self.case.workload.samples if pending else ():
            for node, found in self._disputed(call, pending):
                pending.remove(node)
                yield self._explained(node, found)

    def _explained(self, node: NodeProto, found: Finding) -> Finding:
        def shows(case: Case) -> bool:
            return any(self._disputed(case.workload.calls[0], [node]))

        usual = self.case.varier.first.variation if self.case.varier else None
        named = with_trigger(self.runner, found, usual, shows)
        _, found = next(self._disputed(named.case.workload.calls[0], [node]), (node, found))
        return replace(named, judgement=found.judgement, cut=found.cut, ruling=found.ruling)

    def _disputed(
        self, call: Call, nodes: Sequence[NodeProto]
    ) -> Iterator[tuple[NodeProto, Finding]]:
        runner = self.runner
        if (run := runner.run(self._tapped, Workload((call,)))).failure:
            return
        (ours,) = run.outputs
        theirs = arbiter.each_node(runner, self._listed, ours)
        for node in list(nodes) if theirs else ():
            assert theirs
            expected, got = (read_values(file, node.output[:1]) for file in (theirs, ours))
            for name, value in expected.items():
                error = measure(flatten(value), flatten(got[name])).relative
                if (error is None or error > _CLEARLY) and (
                    found := self._confirmed(call, node, ours, theirs)
                ):
                    yield node, found
        ours.unlink()

    def _confirmed(self, call: Call, node: NodeProto, ours: Path, theirs: Path) -> Finding | None:
        """Unless the node's own envelope explains the difference."""
        runner, cutter, name = self.runner, self.cutter, node.output[0]
        order = cutter.closed([cutter.made_by[name]])
        values = read_values(ours, set(cutter.needs(order)))
        arrays = {n: flatten(value).array for n, value in values.items()}
        slots = {n: Slot(n, name_of(a), (None,) * a.ndim) for n, a in arrays.items()}
        alone = self.flat.of(cutter.cut(order, slots, [name]), self.flat)
        once = Workload((Call((runner.save(values),), call.sample),))
        cut = answered(runner, alone, once, off_grid=True)
        right = runner.save(read_values(theirs, {name}))
        if not (fault := judge(runner, cut, cut.answers.given(once.calls, [right]))).verdict.fault:
            return None
        found = Finding(self.case.on([call]), fault).at([node], Finding(cut, fault), minimal=True)
        ruling = Ruling("reference", "onnx.reference gives other values, in float64", right)
        return replace(found, ruling=arbiter.with_detail(found.smallest, ruling))
