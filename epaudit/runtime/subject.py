"""A graph together with the reference that runs it: the whole model, or a cut of it."""

import threading
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from epaudit.model import graph
from epaudit.model.cutting import tapped
from epaudit.model.halving import halved
from epaudit.model.proto import ModelProto
from epaudit.model.signature import Slot, inferred_dtypes, input_slots
from epaudit.model.values import type_name
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Runner, Session
from epaudit.runtime.setups import Setup
from epaudit.runtime.transport import Shapes, shapes_in

Inputs = Sequence[Path]  # the values files that make up one sample


class Reference:
    def __init__(self, runner: Runner, setup: Setup) -> None:
        self.runner, self.setup, self.bench = runner, setup, runner.bench

    def open(self, model: Path | ModelProto, lean: bool = False) -> Session:
        path = model if isinstance(model, Path) else self.bench.store.save(model)
        return self.runner.open(path, self.setup, lean=lean)


class Subject:
    def __init__(
        self,
        reference: Reference,
        proto: ModelProto | None,
        path: Path | None = None,
        whole: "Subject | None" = None,
    ) -> None:
        """`path` is given if the graph is saved already, and `whole` if this is a cut of it."""
        self.reference, self.proto, self.whole = reference, proto, whole
        self.bench = reference.bench
        self._path = path
        self._halved: Path | None = None
        self._slots: dict[str, Slot] | None = None
        self._lock = threading.RLock()

    @property
    def path(self) -> Path:
        with self._lock:
            if self._path is None:
                assert self.proto
                self._path = self.bench.store.save(self.proto)
            return self._path

    @property
    def nodes(self) -> int | None:
        return sum(n.op_type != "Constant" for n in self.proto.graph.node) if self.proto else None

    @property
    def slots(self) -> Mapping[str, Slot]:
        """The type of every top-level value. ONNX Runtime infers them for its own operators too."""
        if self.whole:
            return self.whole.slots
        with self._lock:
            if self._slots is None:
                assert self.proto
                with self.reference.open(tapped(self.proto), lean=True) as session:
                    self._slots = {s.name: s for s in (*session.outputs, *input_slots(self.proto))}
            return self._slots

    @cached_property
    def dtypes(self) -> Mapping[str, str]:
        """The element type of every tensor, at any depth."""
        if self.whole:
            return self.whole.dtypes
        assert self.proto
        found = {name: s.dtype for name, s in self.slots.items() if s.kind == "tensor"}
        found = {name: dtype for name, dtype in found.items() if not self.slots[name].optional}
        scopes = list(graph.all_graphs(self.proto.graph))
        if len(scopes) > 1:
            found = inferred_dtypes(self.proto, self.slots) | found
        for scope in scopes:
            weights = (*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer))
            found |= {tensor.name: type_name(tensor.data_type) for tensor in weights}
            constants = (node for node in scope.node if node.op_type == "Constant")
            values = ((node.output[0], graph.attribute(node, "value")) for node in constants)
            found |= {name: type_name(value.t.data_type) for name, value in values if value}
        return found

    def in_fp16(self, keep: Container[str] = ()) -> ModelProto:
        if self.proto is None:
            raise Failure("error", "start", "it is in the .ort format")
        return halved(self.proto, self.dtypes, self.bench.store, keep)

    def path_for(self, setup: Setup) -> Path:
        if not setup.converts:
            return self.path
        with self._lock:
            self._halved = self._halved or self.bench.store.save(self.in_fp16())
            return self._halved

    def conversion_problem(self) -> str:
        """If the reference cannot load the fp16 graph either, that is no fault of a target's."""
        try:
            self.reference.open(self.in_fp16(), lean=True).close()
        except Failure as failure:
            return failure.message
        return ""

    def dynamic_shapes(self, inputs: Inputs) -> Shapes:
        slots = input_slots(self.proto) if self.proto else []
        dynamic = {slot.name for slot in slots if slot.dynamic}
        return {name: shape for name, shape in shapes_in(inputs).items() if name in dynamic}

    def open(self, runner: Runner, setup: Setup, samples: Sequence[Inputs] = ()) -> Session:
        profiles = [self.dynamic_shapes(s) for s in samples] if setup.provider.profiles else []
        return runner.open(self.path_for(setup), setup, profiles)

    def expect(self, inputs: Inputs) -> Path:
        with self.reference.open(self.path) as session:
            return session.run(inputs)
