"""Questions the reference, which shares every fault of its release's CPU kernels.

There are two other opinions: `onnx.reference` in float64, and the release in epaudit's own
environment. A node is convicted by both, or by the first alone where that can be trusted.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from epaudit.case.branches import along_branches
from epaudit.case.case import Case
from epaudit.core.configuration import OWN
from epaudit.core.providers import CPU
from epaudit.core.run import Call, Run, RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.explain import arbiter
from epaudit.explain.arbiter import Ruling
from epaudit.explain.culprit import Located
from epaudit.explain.experiments import Cure
from epaudit.explain.investigation import Explanation, traced, with_trigger
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.model import graph, operators
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.proto import GraphProto, ModelProto, NodeProto
from epaudit.model.signature import Slot
from epaudit.model.values import name_of
from epaudit.verdict.spread import flatten, measure

# Against float64, an honest long sum in float32 may be this far off.
_CLEARLY = 1e-4
_LARGEST_WEIGHT = 1 << 21


class Doubt(Struct, frozen=True):
    """The reference differs from another release, and nothing says which is right."""

    words: str


def questioned(case: Case) -> Iterator[Explanation | Doubt]:
    """Each explanation's ruling has the right values of its culprit."""
    if case.reference.proto is None:
        return
    known: frozenset[str] = frozenset()
    for found in _by_another_release(case):
        known = found.located.values if isinstance(found, Explanation) and found.located else known
        yield found
    with suppress(RunFailed):
        yield from _Specification(case, known).convictions()


def _by_another_release(case: Case) -> Iterator[Explanation | Doubt]:
    executor, reference = case.executor, case.reference.configuration
    other = replace(reference, environment=OWN, is_reference=False)
    try:
        ours, theirs = (executor.installed(each).runtime.version for each in (reference, other))
    except EpauditError:  # epaudit's own environment has no runtime
        return
    if ours == theirs or reference.traits is not CPU:
        return
    if not (seen := case.check(other)).verdict.fault or seen.failure:
        return
    found = traced(case, seen)
    ruling = arbiter.rule(found.smallest) if found.located else Ruling()
    if ruling.side == "reference":
        words = f"onnx.reference and ONNX Runtime {theirs} agree with each other"
        yield _convicted(found, ours, replace(ruling, words=words))
    elif ruling.side == "unknown":
        where = ", ".join(found.located.culprit.nodes[:3]) if found.located else "the outputs"
        given = f", given {found.trigger.words}" if found.trigger else ""
        yield Doubt(
            f"ONNX Runtime {ours} and {theirs} differ in {where}{given}, and nothing says which "
            "is right"
        )


def _convicted(found: Explanation, version: str, ruling: Ruling) -> Explanation:
    summary = f"the CPU kernel of ONNX Runtime {version}, which the reference runs too"
    return replace(found, cure=Cure("shared", summary), ruling=ruling)


class _Specification:
    """Holds one node of each kind to onnx.reference, on the reference's own values."""

    def __init__(self, case: Case, known: frozenset[str]) -> None:
        self.case = case
        self.flat = along_branches(case.on(case.workload.samples[:1])).reference
        assert self.flat.proto
        self.cutter = cutter = Cutter(self.flat.proto)
        opset, weights = graph.opset(cutter.model), cutter.model.graph.initializer
        large = {t.name for t in weights if math.prod(t.dims) > _LARGEST_WEIGHT}
        usable = [
            node
            for node in cutter.nodes
            if operators.is_specified(node, opset)
            and node.output[0] in cutter.variable - known
            and self.flat.dtypes.get(node.output[0]) in ("float32", "float64")
            and large.isdisjoint(node.input)
        ]
        self.nodes = [usable[index] for index in graph.one_of_each_kind(usable)]
        names = (name for node in self.nodes for name in (*node.input, *node.output) if name)
        self._tapped = self.flat.rewrite(with_outputs(cutter.model, dict.fromkeys(names)))
        listed = ModelProto(
            opset_import=cutter.model.opset_import, graph=GraphProto(node=self.nodes)
        )
        self._listed = case.executor.store.save(listed)

    def convictions(self) -> Iterator[Explanation]:
        pending = list(self.nodes)
        for call in self.case.workload.samples if pending else ():
            for node, found in self._disputed(call, pending):
                pending.remove(node)
                yield self._explained(node, found)

    def _explained(self, node: NodeProto, found: Explanation) -> Explanation:
        def shows(case: Case) -> bool:
            return any(self._disputed(case.workload.calls[0], [node]))

        named = with_trigger(
            found, self.case.varier.first.variation if self.case.varier else None, shows
        )
        smaller = named.shown.case.workload.calls[0]
        _, found = next(self._disputed(smaller, [node]), (node, found))
        return replace(found, shown=named.shown, trigger=named.trigger)

    def _disputed(
        self, call: Call, nodes: Sequence[NodeProto]
    ) -> Iterator[tuple[NodeProto, Explanation]]:
        executor = self.case.executor
        if (run := executor.execute(self._tapped, Workload((call,)))).failure:
            return
        (ours,) = run.outputs
        theirs = arbiter.by_the_book(executor, self._listed, ours)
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

    def _confirmed(
        self, call: Call, node: NodeProto, ours: Path, theirs: Path
    ) -> Explanation | None:
        """Unless the node's own envelope explains the difference."""
        executor, cutter, name = self.case.executor, self.cutter, node.output[0]
        order = cutter.closed([cutter.made_by[name]])
        values = read_values(ours, set(cutter.needs(order)))
        arrays = {n: flatten(value).array for n, value in values.items()}
        slots = {n: Slot(n, name_of(a), (None,) * a.ndim) for n, a in arrays.items()}
        alone = self.flat.of(cutter.cut(order, slots, [name]), self.flat)
        once = Workload((Call((executor.save(values),), call.sample),))
        cut, right = Case.of(alone, once, off_grid=True), executor.save(read_values(theirs, {name}))
        fault = cut.judge(Run(alone.configuration, once, (right,)))
        if not fault.verdict.fault:
            return None
        located = Located(Shown(cut, fault), (node,), minimal=True)
        ruling = Ruling("reference", "onnx.reference gives other values, in float64", right)
        found = Explanation(Shown(self.case.on([call]), fault), located=located)
        return _convicted(found, executor.installed(alone.configuration).runtime.version, ruling)
