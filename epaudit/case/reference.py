"""A graph as the reference runs it: the audited model, or a cut of it."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epaudit.core.configuration import ONE_THREAD, Configuration
from epaudit.core.run import Call, Failure, Run, RunFailed, Workload
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import tapped, with_fixed_inputs
from epaudit.model.halving import halved, widened
from epaudit.model.proto import ModelProto
from epaudit.model.scopes import lifted
from epaudit.model.signature import Slot, input_slots
from epaudit.model.values import type_name
from epaudit.runtime.executor import Executor, Pending

# For epaudit's own rewrites. Their weights are not prepacked, and their nodes run in the given
# order, or every weight would be rounded and held before the first is used. Planning for reuse
# takes a minute on 15,000 nodes in 1.24, and buffers are freed without it.
_LEAN = {
    "execution_order": "PRIORITY_BASED",
    "enable_mem_pattern": "0",
    "enable_mem_reuse": "0",
    "session.disable_prepacking": "1",
}
_SMALL_BYTES = 1 << 20


class Reference:
    """Answers for one graph, and makes the files that targets run in its place.

    `proto` is None for a .ort model. `whole` is the graph that this one is a cut of.
    """

    def __init__(
        self,
        executor: Executor,
        configuration: Configuration,
        proto: ModelProto | None,
        whole: "Reference | None" = None,
    ) -> None:
        self.executor, self.configuration = executor, configuration
        self.proto, self.whole = proto, whole
        self._edited: dict[object, Path] = {}
        self._lock = threading.RLock()

    @property
    def graph(self) -> ModelProto:
        """`proto`, where the caller has made sure that there is one."""
        assert self.proto
        return self.proto

    @property
    def graphs(self) -> list[ModelProto]:
        """All that a run goes through."""
        return [self.graph]

    def of(self, proto: ModelProto, whole: "Reference | None" = None) -> "Reference":
        """The same reference on another graph."""
        saved = replace(self.configuration, model=self.executor.store.save(proto))
        return Reference(self.executor, saved, proto, whole)

    def unless_same(self, proto: ModelProto) -> "Reference":
        """As `of`, but itself where an edit has returned its own graph."""
        return self if proto is self.proto else self.of(proto)

    def on_one_thread(self) -> "Reference":
        """The same, where no operator can race."""
        return Reference(self.executor, self.configuration.with_session(ONE_THREAD), self.proto)

    def run(self, prepared: Configuration, workload: Pending, measure: bool = False) -> Run:
        """As `Executor.execute`. A model of several graphs runs the others first."""
        return self.executor.execute(prepared, workload, measure=measure)

    def attempt(self, configuration: Configuration, workload: Workload) -> Run:
        """On this graph, with the configuration's settings. It raises no RunFailed."""
        try:
            return self.run(self.prepared(configuration), workload)
        except RunFailed as error:
            return Run(configuration, workload, failure=replace(error.failure, stage="start"))

    def answer(self, calls: Iterable[Call]) -> Run:
        """Its run of the calls. Raises RunFailed."""
        return self.executor.execute(self.configuration, Workload(tuple(calls))).succeeded()

    def rewrite(self, proto: ModelProto) -> Configuration:
        """How to run a graph that epaudit has added many nodes or outputs to."""
        return self.of(proto).lean(self.configuration.lane)

    def lane(self, number: int) -> str:
        """The name of one of its workers. The first is the one that answers."""
        return f"spare {number}" if number else self.configuration.lane

    def lean(self, lane: str) -> Configuration:
        """How to run its graph with little memory, for a few calls."""
        return replace(self.configuration, lane=lane).with_session(_LEAN)

    def prepared(self, configuration: Configuration) -> Configuration:
        """The configuration on this graph, edited as it asks. Raises RunFailed if it cannot be."""
        slots = input_slots(self.proto) if self.proto else []
        dynamic = (s.name for s in slots if s.dynamic and s.name not in configuration.shapes)
        model = self.configuration.model
        if configuration.converts or configuration.widened or configuration.shapes:
            edits = configuration.converts, configuration.keep, configuration.widened
            key = (*edits, *configuration.shapes.items())
            with self._lock:
                if key not in self._edited:
                    self._edited[key] = self.executor.store.save(self.edited(configuration))
            model = self._edited[key]
        return replace(configuration, model=model, dynamic=tuple(dynamic))

    def edited(self, configuration: Configuration) -> ModelProto:
        """The graph that the configuration runs."""
        if (proto := self.proto) is None:
            raise RunFailed(Failure("error", "start", "it is in the .ort format"))
        if configuration.widened:
            proto = widened(proto, self.executor.store)
        elif configuration.converts:
            proto = halved(proto, self.dtypes, self.executor.store, set(configuration.keep or ()))
        return with_fixed_inputs(proto, configuration.shapes) if configuration.shapes else proto

    @property
    def is_small(self) -> bool:
        """Whether its weights cost a call next to nothing, however busy the machine is."""
        return self.configuration.size < _SMALL_BYTES

    @property
    def nodes(self) -> int | None:
        """How many of its top-level nodes compute something."""
        return sum(n.op_type != "Constant" for n in self.proto.graph.node) if self.proto else None

    @property
    def slots(self) -> Mapping[str, Slot]:
        """The type of every value, at any depth. ONNX Runtime knows its own operators too."""
        with self._lock:
            return self.whole.slots if self.whole else self._own_slots

    @property
    def dtypes(self) -> Mapping[str, str]:
        """The element type of every tensor, weights included."""
        with self._lock:
            return self.whole.dtypes if self.whole else self._own_dtypes

    @cached_property
    def _own_slots(self) -> dict[str, Slot]:
        assert self.proto
        return self._slots_in(editable(self.proto))

    def _slots_in(self, model: ModelProto) -> dict[str, Slot]:
        # Where there is room, the worker that answers keeps its session.
        spare = self.configuration.is_heavy and self.executor.abreast(self.configuration.size) > 1
        every = replace(self.rewrite(tapped(model)), lane=self.lane(int(spare)))
        opened = self.executor.execute(every, Workload()).succeeded()
        found = {slot.name: slot for slot in (*opened.gives, *input_slots(model))}
        for node in model.graph.node:
            for inner in graph.subgraphs(node):
                with suppress(RunFailed, KeyError):  # then nothing in it is rounded or converted
                    found = self._slots_in(lifted(model, node, inner, found)) | found
        return found

    @cached_property
    def _own_dtypes(self) -> dict[str, str]:
        assert self.proto
        found = {n: s.dtype for n, s in self.slots.items() if s.kind == "tensor" and not s.optional}
        for scope in graph.all_graphs(editable(self.proto).graph):
            weights = (*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer))
            found |= {tensor.name: type_name(tensor.data_type) for tensor in weights}
        return found
