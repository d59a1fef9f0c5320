"""Finds the overflows of fp16 that a provider hides by computing in fp32.

The CPU's always does that. TensorRT does where fp32 is quicker, which another build may not find.
"""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from onnx import ModelProto, NodeProto

from epaudit.backends import Cure, RunFailed, Runner, Target
from epaudit.backends.networks import edited
from epaudit.base import replace
from epaudit.base.subsets import minimise
from epaudit.explain.finding import Finding
from epaudit.explain.ranges import Stray, around, keeping, scalable_strays, strays_of, weights_of
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.branches import along_branches, by_branches
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import Cutter
from epaudit.model.halving import (
    holds_narrow_floats,
    is_added_cast,
    narrowest_float,
    original_name,
    overflowing,
    widened,
)
from epaudit.model.scaling import scaled_down
from epaudit.model.values import FP16_MAX

_MOST = 4  # overflows that are named

Shown = tuple[Stray, Judgement]  # and what the outputs are with that alone


def hides_overflow(target: Target) -> bool:
    proto = target.network.proto
    if not proto or target.traits.gpu or target.widened:
        return bool(proto) and target.may_use_fp16
    return target.converts or target.precision == "fp16" or narrowest_float(proto) == "fp16"


def hidden_overflows(runner: Runner, case: Case, target: Target) -> list[Finding]:
    """Each that changes the outputs of a clean target by itself. A mask's does not."""
    target = target.on(case.tested).uncached
    found: list[Finding] = []
    with suppress(RunFailed):
        if not hides_overflow(target):
            return []
        if not (seen := (real := _Real(runner, case, target)).shows(real.narrow)):
            return []
        if not real.shows([]):  # so it is a fault, even if no value can be named
            unnamed = Cure("range", "a tensor passes 65504, where fp16 ends")
            found = [Finding(case, seen, "overflow", reproducible=False, cure=unnamed)]
        named: list[Finding] = []
        for part in by_branches(runner, replace(case, model=case.tested)):
            own = _Real(runner, some := case.on(part.workload.calls), target)
            named += _findings(own, some, [*own.clamped_weights(), *own.overflows()][:_MOST])
        found = _cured_together(case, target, named)[:_MOST] or found
    return found


def _cured_together(case: Case, target: Target, found: Sequence[Finding]) -> list[Finding]:
    """Each once, with one cure for the overflows of every branch."""
    cures = [(each, each.cure) for each in found if each.cure]
    cured = target
    for _, cure in cures:
        cured = cured.changed_as(target, cure.target or target)
    named = {c.tensor: replace(f, case=case, cure=replace(c, target=cured)) for f, c in cures}
    return list(named.values())


def _findings(real: "_Real", case: Case, shown: list[Shown]) -> list[Finding]:
    runner, target = real.runner, real.target
    cutter = Cutter(along_branches(runner, replace(case, model=case.tested)).model.graph)
    strays = [*(stray for stray, _ in shown), *real.strays.values()]

    def touching(stray: Stray) -> list[NodeProto]:
        """The node that makes it, if any, comes first."""
        if stray.peak < math.inf:
            return [cutter.nodes[index] for index in around(cutter, [stray])]
        nodes = graph.all_nodes(cutter.model.graph)
        return [node for node in nodes if stray.name in (*node.output, *node.input)]

    cure = replace(target, widened=True)
    if real.is_converted:
        cure = keeping(target, (graph.label(node) for s in strays for node in touching(s)))
    how = f"{target.traits.name} hides that by computing in fp32"
    if target.may_use_fp16:
        how = "this build chose fp32 there, and another may not"
        peaks = {each.name: each.peak for each in scalable_strays(runner, case, case.tested)}
        if not target.rewrites and all(stray.name in peaks for stray, _ in shown):
            cure = target.rewritten(scaled_down(peaks))
        elif holds_narrow_floats(case.tested.graph):
            cure = replace(target, widened=True, precision="fp32")

    def finding(stray: Stray, seen: Judgement) -> Finding:
        nodes = touching(stray)
        own = Cure("range", f"{stray}; {how}", cure, specific=True, tensor=stray.name)
        found = Finding(case, seen, "overflow", reproducible=False, cure=own)
        return found.at(
            [node for node in nodes if stray.name in node.output] or nodes, minimal=True
        )

    return [finding(*each) for each in shown]


class _Real:
    """The target's graph, run by the reference in float16's range. It may raise RunFailed."""

    def __init__(
        self, runner: Runner, case: Case, target: Target, kept: Iterable[str] = ()
    ) -> None:
        self.runner, self.case, self.target = runner, case.on(case.workload.samples), target
        self.is_converted = target.converts or target.precision == "fp16"
        as_run = replace(target, keep=target.keep or ()) if self.is_converted else target
        if target.may_use_fp16:  # its builder folds these statistics before it narrows any weight
            nodes = graph.all_nodes(case.tested.graph.graph)
            folded = (graph.label(node) for node in nodes if node.op_type == "BatchNormalization")
            as_run = replace(target, keep=(*folded, *kept))
        self.network = case.tested.of(edited(runner, replace(as_run, shapes={})))
        self.wide = widened(self.network.graph, runner.store)
        dtypes = runner.dtypes(self.network)
        self.names = dict(zip(_made(self.wide), _made(self.network.graph), strict=False))
        self.narrow = [name for name, own in self.names.items() if dtypes.get(own) == "float16"]

    @cached_property
    def flat(self) -> Case:
        return along_branches(self.runner, replace(self.case, model=self.network.of(self.wide)))

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.flat.model.graph)

    def shows(self, names: Sequence[str]) -> Judgement | None:
        """The fault, if there is one when these values overflow."""
        graph_run = self.network.rewrite(overflowing(self.wide, set(names)))
        run = self.runner.run(graph_run, self.case.workload).succeeded()
        limits = replace(self.case.limits, stored_in="fp16")
        seen = judge(
            self.runner, replace(self.case, limits=limits), replace(run, target=self.target)
        )
        return seen if seen.verdict.fault else None

    def clamped_weights(self) -> list[Shown]:
        """Where the model is converted, the target's own run has them. A build may not."""
        if not (self.target.may_use_fp16 and self.shows([])):
            return []
        cutter = Cutter(self.case.tested.graph)
        large = [each for each in weights_of(cutter.model) if each.peak > FP16_MAX]

        def alone(weight: Stray) -> Judgement | None:
            others = around(cutter, [each for each in large if each is not weight])
            kept = (graph.label(cutter.nodes[index]) for index in others)
            return _Real(self.runner, self.case, self.target, kept).shows([])

        return [(weight, seen) for weight in large[: 2 * _MOST] if (seen := alone(weight))]

    def overflows(self) -> list[Shown]:
        """Of tensors, each by the one in which it starts."""
        if plain := self.shows([]):  # the weights are to blame for that much
            self.case = replace(self.case, answers=plain.run)
        found, left = list[Shown](), list(self.strays)
        while len(found) < _MOST and left and self.shows(left):
            some = minimise(left, lambda names: bool(self.shows(names)))
            start, chain = self.chain(some[0], self.strays)
            left = [name for name in left if name not in chain]
            found += [(self.strays[start], seen) for seen in [self.shows(some)] if seen]
        return found or self._in_loops()

    def _in_loops(self) -> list[Shown]:
        """Their values cannot be read, so only the outputs show which of them overflow."""
        bodies = (body for node in self.cutter.nodes for body in graph.subgraphs(node))
        inner = graph.values_of(node for body in bodies for node in graph.all_nodes(body))
        left, found = [name for name in self.narrow if name in inner], list[Shown]()
        while len(found) < _MOST and left and self.shows(left):
            some = minimise(left, lambda names: bool(self.shows(names)))
            left = [name for name in left if name not in some]
            stray = Stray(original_name(self.names[some[0]]), "tensor", math.inf)
            found += [(stray, seen) for seen in [self.shows(some)] if seen]
        return found

    @cached_property
    def strays(self) -> dict[str, Stray]:
        """By their names here, each under that in the user's graph."""
        flat, narrow = self.flat, set(self.narrow)
        found = (
            each for each in strays_of(self.runner, flat, flat.model.graph) if each.name in narrow
        )
        return {
            each.name: replace(each, name=self._own(each.name))
            for each in found
            if each.peak > FP16_MAX
        }

    def chain(self, name: str, among: Container[str]) -> tuple[str, set[str]]:
        """Where its overflow starts, and all the values that it travels through from there."""
        cutter = self.cutter
        start = cutter.nodes[min(cutter.upstream([name], among.__contains__))]
        reached = pending = [each for each in start.output if each in among]
        while pending:
            users = (cutter.nodes[index] for each in pending for index in cutter.users[each])
            pending = list(
                {n: None for node in users for n in node.output if n in among and n not in reached}
            )
            reached = reached + pending
        return reached[0], {name, *reached}

    def _own(self, name: str) -> str:
        node = self.cutter.nodes[self.cutter.made_by[name]]
        if (own := self.names[name]) in graph.all_names(self.case.tested.graph.graph):
            return own
        own = original_name(own)
        return self.names.get(node.input[0], node.input[0]) if is_added_cast(own) else own


def _made(model: ModelProto) -> list[str]:
    """The values of its nodes, without the casts that widening puts at both ends."""
    nodes = graph.all_nodes(editable(model).graph)
    return [name for node in nodes if not node.name.startswith("fp32~") for name in node.output]
