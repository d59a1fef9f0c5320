"""Finds the first tensor of a source that has no twin in the graph, and the nodes in its place."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from epaudit.backends import Call, Network, Runner, Target, Workload
from epaudit.backends.source.traces import traced
from epaudit.backends.values import read_value, shapes_in
from epaudit.backends.worker.source_trace import probe
from epaudit.model import graph
from epaudit.model.cutting import Cutter, with_outputs
from epaudit.model.values import Array, is_float, name_of

_RELATED = 1.0  # the distance of two unrelated tensors is about 1.4


class Twins:
    """Of one call. `found` has the graph's value for each event of the trace that has one.

    It may raise RunFailed.
    """

    def __init__(
        self, runner: Runner, network: Network, source: Target, call: Call, tolerance: float
    ) -> None:
        self.trace, self.cutter = traced(runner, source, call), Cutter(network.graph)
        self.failing: NodeProto | None = None
        self.shapes, self._probes = self._values(runner, network, call)
        self._by_shape = defaultdict(list)
        for name in self._probes:
            self._by_shape[self.shapes[name]].append(name)
        self.found: dict[int, str] = {}
        for number in range(len(self.trace.events)):
            distances = self._distances(number)
            if near := [name for name, far in distances.items() if far <= tolerance]:
                self.found[number] = min(near, key=distances.__getitem__)

    def first_stray(self, control: "Twins | None") -> int | None:
        """One that went into results which all have twins has only been folded away, or moved.

        With a `control` on which the two agree, only a module that has twins there counts.
        """
        events, accounted = self.trace.events, set(self.found)
        for given, used in reversed(self.trace.calls):
            accounted.update(used if given and accounted.issuperset(given) else ())
        strays = [number for number in range(len(events)) if number not in accounted]
        twinned = [n for n in strays if control and control.like(self, n) in control.found]
        return next(iter(twinned or strays), None)

    def module_of(self, number: int | None) -> str:
        """The outermost, where there is no event."""
        return (
            next(iter(self.trace.modules)) if number is None else self.trace.events[number].module
        )

    def like(self, other: "Twins", number: int) -> int | None:
        """Its event in the place of the other's: the same module's, as far along."""
        module = other.trace.events[number].module
        place = sum(event.module == module for event in other.trace.events[:number])
        own = [n for n, event in enumerate(self.trace.events) if event.module == module]
        return own[place] if place < len(own) else None

    def nodes_for(self, number: int | None, control: "Twins | None") -> list[NodeProto]:
        """Those that lead from values which have twins to the one that stands for the event."""
        if self.failing or number is None:
            return [self.failing] if self.failing else []
        cutter, known = self.cutter, {*self.found.values()}
        like = control.like(self, number) if control else None
        value = control.found.get(like) if control and like is not None else None
        if not (value := value or self._counterpart(number, known)):
            return []
        is_made = value in cutter.made_by and value not in known
        between = cutter.upstream([value], lambda name: name not in known) if is_made else ()
        computing = (n for n in sorted(between) if set(cutter.nodes[n].output) & cutter.variable)
        return [cutter.nodes[index] for index in (computing if is_made else cutter.users[value])]

    def _counterpart(self, number: int, known: Collection[str]) -> str | None:
        """The nearest in value; or else the first of its shape after what it was made from."""
        event = self.trace.events[number]
        distances = self._distances(number)
        if distances and min(distances.values()) < _RELATED:
            return min(distances, key=distances.__getitem__)
        places = {name: place for place, name in enumerate(self._probes)}
        start = max((places[self.found[n]] for n in event.follows if n in self.found), default=-1)
        return next(
            (name for name in distances if places[name] > start and name not in known), None
        )

    def _distances(self, number: int) -> dict[str, float]:
        own = np.asarray(self.trace.probes[str(number)])
        names = self._by_shape[self.trace.events[number].shape]
        size = float(np.linalg.norm(own)) or 1.0
        return {name: float(np.linalg.norm(self._probes[name] - own)) / size for name in names}

    def _values(
        self, runner: Runner, network: Network, call: Call
    ) -> tuple[dict[str, tuple[int, ...]], dict[str, Array]]:
        """All that the graph makes; or, if a node fails, all that come before that."""
        nodes, model = self.cutter.nodes, self.cutter.model
        while True:
            made = [name for node in nodes for name in node.output if name]
            run = runner.run(network.rewrite(with_outputs(model, made)), Workload((call,)))
            said = run.failure.message if run.failure else ""
            named = (n for n, node in enumerate(nodes) if node.name and f"'{node.name}'" in said)
            if (place := next(named, None)) is None:
                files = (*call.inputs, *run.succeeded().outputs)
                break
            self.failing, nodes = nodes[place], nodes[:place]
            if not nodes:
                files = call.inputs
                break
        fed, probes = set(graph.fed_names(model.graph)), {}
        for file in files:
            for name in (
                each for each in shapes_in([file]) if each in fed or file not in call.inputs
            ):
                if is_float(name_of(array := np.asarray(read_value(file, name)))):
                    probes[name] = probe(array)
        return shapes_in(files), probes
