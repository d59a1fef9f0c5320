"""What is run, and how. An experiment or a remedy is a target with one field changed."""

import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

import msgspec
from msgspec import Struct
from onnx import ModelProto

from epaudit.base import replace
from epaudit.model.load import Model
from epaudit.model.rewrites import Rewrite
from epaudit.model.signature import input_slots
from epaudit.records import Precision, Rounding

if TYPE_CHECKING:
    from epaudit.backends.backend import Backend

T = TypeVar("T")
Variables = dict[str, str | None]  # None removes an inherited variable
Profile = Mapping[str, tuple[tuple[int, ...], ...]]  # each input's least, usual and largest shape

TF32 = "NVIDIA_TF32_OVERRIDE"  # every library of NVIDIA's reads it
_SMALL_BYTES, _HEAVY_BYTES = 1 << 20, 64 << 20
_CHANGEABLE = ("environment", "precision", "environ", "retimes", "keep", "widened", "shapes")


class Environment(Struct, frozen=True):
    """An interpreter with a runtime in it."""

    label: str  # as the user wrote it; empty for epaudit's own
    python: Path  # never resolved: a virtual environment's is a link
    built: bool = False
    variables: tuple[tuple[str, str | None], ...] = ()  # in which an application differs from us


OWN = Environment("", Path(sys.executable))


class Traits(Struct, frozen=True):
    """What the rest of epaudit may know of a target's runtime."""

    name: str  # in a label
    spelling: str = ""  # for -t, where that name will not do on another machine
    precisions: tuple[Precision, ...] = ("fp32",)  # the first is its default
    gpu: Literal["", "nvidia", "any"] = ""
    is_cpu: bool = False  # it has the kernels of the usual reference
    converts: bool = False  # it has no fp16 switch, so the model is converted
    narrow_sums: bool = False  # in fp16 it also accumulates in fp16
    picks_kernels: bool = False  # the quickest, which may do that, or approximate more coarsely
    lacks_float64: bool = False  # it computes that type as it does float32
    compiles: bool = False  # it makes one kernel of many nodes, in ways that cannot be seen
    tunes: bool = False  # it picks its kernels by timing them, on shapes that it is told
    cache_suffix: str = ""  # of the files in its engine cache
    replays: bool = False  # it captures a CUDA graph, which only works on bound buffers
    takes_threads: bool = True  # several may call one of its sessions at once
    takes_edits: bool = True  # it runs any graph, and so the cuts of one


class Target(Struct, frozen=True):
    """A model, and the session that a backend opens on it."""

    backend: "Backend"
    provider: str
    model: "Network | None" = None
    environment: Environment = OWN
    precision: Precision = "fp32"

    # Only the backend reads these. Others may take some away, or hand them on.
    options: Mapping[str, str] = {}  # as -O takes them
    session: Mapping[str, str] = {}  # as -S takes them
    environ: Mapping[str, str | None] = {}  # an application's variables
    as_given: bool = False  # with `options` alone, and none that hold it to its precision

    binding: bool = False
    custom_ops: tuple[Path, ...] = ()
    caching: Literal["own", "user", "warm", "none"] = "none"
    cache: Path | None = None  # the folder of its engines

    engine: Path | None = None  # one that the user has built, which it runs in the model's place
    is_guessed: bool = False  # nothing says that this is that engine's precision
    is_int8: bool = False  # it was quantised elsewhere, in ways that the model does not hold

    # One that `tunes` builds for the same shapes, and with the same timings, all through an audit.
    profile: Profile = {}
    retimes: bool = False  # it times its kernels afresh

    # How the runner edits the model for it.
    rewrites: tuple[Rewrite, ...] = ()
    keep: tuple[str, ...] | None = None  # converted to fp16, but for these nodes
    widened: bool = False  # with its 16-bit floats in fp32
    shapes: Mapping[str, tuple[int, ...]] = {}  # inputs that are fixed

    is_reference: bool = False  # it has a worker to itself, and its session is used again
    unoptimised: bool = False  # it runs each node as it stands
    lane: str = ""  # references in different lanes have different workers
    lean: bool = False  # a reference that spares memory, for a few calls of a large rewrite
    serial: bool = False  # a reference in which no operator can race

    label: str = ""  # its row of the table, which its experiments share
    required: bool = False  # named by the user or recorded, so that a skip is no pass

    @property
    def traits(self) -> Traits:
        return self.backend.traits(self)

    @property
    def network(self) -> "Network":
        assert self.model
        return self.model

    @property
    def engine_file(self) -> Path:
        assert self.engine
        return self.engine

    @property
    def spec(self) -> str:
        """What to give -t for it."""
        name, env = self.traits.spelling or self.traits.name, self.environment.label
        return f"{name}:{self.precision}{'@' * bool(env)}{env}"

    @property
    def converts(self) -> bool:
        """Whether the model itself is converted to fp16."""
        return self.keep is not None or (self.precision == "fp16" and self.traits.converts)

    @property
    def may_use_fp16(self) -> bool:
        """Whether fp16 is only a permission, which each build uses where it is quicker."""
        return self.precision == "fp16" and self.traits.tunes and not self.converts

    @property
    def rounding(self) -> Rounding:
        """What its outputs are judged at."""
        if self.precision != "fp16" and not self.converts:
            return self.precision
        return "fp16 sums" if self.traits.narrow_sums else "fp16"

    @property
    def dynamic(self) -> list[str]:
        """The inputs whose shapes neither the model nor the target fixes."""
        slots = input_slots(self.model.proto) if self.model and self.model.proto else []
        return [slot.name for slot in slots if slot.dynamic and slot.name not in self.shapes]

    @property
    def is_tied(self) -> bool:
        """Whether its settings only let it take inputs of certain shapes."""
        is_fixed = bool(self.shapes or self.engine) or self.traits.replays
        return is_fixed or self.backend.untied(self) != self

    @property
    def uncached(self) -> Self:
        """Building its engine afresh, as any run of another graph or workload must."""
        return replace(self, cache=None, caching="none")

    @property
    def without_tf32(self) -> Self:
        """At fp32, whatever an application's variables say."""
        environ = {name: value for name, value in self.environ.items() if name != TF32}
        return replace(self, precision="fp32", environ=environ)

    @property
    def in_fp32(self) -> Self:
        """With no conversion, and no fp16 mode of the provider's."""
        is_narrow = self.precision == "fp16"
        return replace(self, keep=None, precision="fp32" if is_narrow else self.precision)

    def on(self, model: "Network") -> Self:
        """With the same settings, on another graph."""
        return replace(self, model=model)

    def is_like(self, other: Self) -> bool:
        """Whether the two have the same settings, whatever they are run on and for."""
        apart = replace(other.uncached, model=self.model, label=self.label, required=self.required)
        return replace(apart, is_reference=self.is_reference, profile=self.profile) == self.uncached

    def rewritten(self, *more: Rewrite) -> Self:
        return replace(self, rewrites=tuple(dict.fromkeys([*self.rewrites, *more])))

    def with_session(self, settings: Mapping[str, str]) -> Self:
        return replace(self, session={**self.session, **settings})

    def changed_as(self, before: Self, after: Self) -> Self:
        """With the changes that turned the one target into the other."""
        new = {n: getattr(after, n) for n in _CHANGEABLE if getattr(after, n) != getattr(before, n)}
        if self.keep and after.keep:
            new["keep"] = tuple(dict.fromkeys([*self.keep, *after.keep]))
        for table in ("options", "session"):
            own, had, has = (getattr(each, table) for each in (self, before, after))
            joined = self.backend.joined(own, dict(has.items() - had.items()))
            new[table] = {key: v for key, v in joined.items() if key in has or key not in had}
        return replace(self, **new).rewritten(*after.rewrites)


class Network(Struct, frozen=True, eq=False):
    """A graph that can be run: the user's own, an edit of that, or a cut."""

    source: Model  # the user's
    proto: ModelProto | None  # None for a .ort model
    answerer: Target  # what gives its right answers, and knows its types
    whole: "Network | None" = None  # the one that it is a cut of
    before: Mapping[str, "Network"] = {}  # of an export's decoder: the graphs that run first
    origin: Target | None = None  # what it was exported from, if that answers for the whole graph
    _known: dict[object, Any] = {}
    _lock: threading.RLock = msgspec.field(default_factory=threading.RLock)

    @property
    def graph(self) -> ModelProto:
        """`proto`, where the caller has made sure that there is one."""
        assert self.proto
        return self.proto

    @property
    def reference(self) -> Target:
        return (self.origin or self.answerer).on(self)

    @property
    def parts(self) -> dict[str, "Network"]:
        """All that a loop goes through, by their roles."""
        return {**self.before, "decoder": self}

    @property
    def nodes(self) -> int | None:
        """How many of its top-level nodes compute something."""
        return sum(n.op_type != "Constant" for n in self.proto.graph.node) if self.proto else None

    @property
    def is_small(self) -> bool:
        """Whether its weights cost a call next to nothing."""
        return self.source.size < _SMALL_BYTES

    @property
    def is_heavy(self) -> bool:
        """Whether a session takes longer to open than a worker to start."""
        return self.source.size > _HEAVY_BYTES

    def of(self, proto: ModelProto, whole: "Network | None" = None) -> "Network":
        """An edit of it; or itself, where the edit has returned its own graph."""
        return self if proto is self.proto else Network(self.source, proto, self.answerer, whole)

    def rewrite(self, proto: ModelProto) -> Target:
        """How to run an edit that has many more nodes or outputs."""
        return replace(self.of(proto).reference, lean=True)

    def answered_by(self, answerer: Target) -> "Network":
        """The same graphs, with another reference."""
        before = {role: part.answered_by(answerer) for role, part in self.before.items()}
        answerer = replace(answerer, model=None)
        return Network(self.source, self.proto, answerer, self.whole, before, self.origin)

    def with_origin(self, source: Target) -> "Network":
        """Its edits are still run by the reference."""
        return Network(self.source, self.proto, self.answerer, self.whole, self.before, source)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Something that follows from the graph, and that is worked out when it is first needed."""
        with self._lock:
            if key not in self._known:
                self._known[key] = make()
            return cast(T, self._known[key])
