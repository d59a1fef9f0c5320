"""Everything that decides how a model is run. An experiment or a remedy changes one field."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from msgspec import Struct

from epaudit.core.providers import CPU, TF32, Provider, Variables, known_provider, provider_named
from epaudit.frozen import replace
from epaudit.records import Precision, Rounding

# Keys of `Configuration.session`. The last two are no attributes of SessionOptions.
LEVEL = "graph_optimization_level"
DISABLED = "disabled_optimizers"
DIMENSIONS = "free_dimension_overrides"
UNOPTIMISED = {LEVEL: "ORT_DISABLE_ALL"}
THREADS = "intra_op_num_threads"
ONE_THREAD = {THREADS: "1"}
_HEAVY_BYTES = 64 << 20


class Environment(Struct, frozen=True):
    """An interpreter with ONNX Runtime in it."""

    label: str  # as the user wrote it; empty for epaudit's own
    python: Path  # never resolved: a virtual environment's is a link
    built: bool = False
    variables: tuple[tuple[str, str | None], ...] = ()  # in which an application differs from us


OWN = Environment("", Path(sys.executable))


class Configuration(Struct, frozen=True):
    """A model file, and the session that is opened on it."""

    model: Path
    environment: Environment = OWN
    provider: str = CPU.name
    precision: Precision = "fp32"
    options: Mapping[str, str] = {}  # by PROVIDER.KEY, as -O takes them
    session: Mapping[str, str] = {}  # as -S takes them
    binding: bool = False
    environ: Mapping[str, str | None] = {}  # an application's variables
    as_given: bool = False  # with `options` alone, and none that hold it to its precision
    custom_ops: tuple[Path, ...] = ()
    cache: Path | None = None  # the provider's folder of engines
    is_reference: bool = False  # it has a worker to itself, and its session is used again
    lane: str = ""  # references in different lanes have different workers
    # How `model` is made from the audited graph. `Reference.prepared` does that.
    keep: tuple[str, ...] | None = None  # converted to fp16, but for these nodes
    widened: bool = False  # with its 16-bit floats in fp32
    shapes: Mapping[str, tuple[int, ...]] = {}  # inputs that are fixed
    # What the executor must know of `model`.
    dynamic: tuple[str, ...] = ()  # the inputs that need a shape profile
    size: int = 0  # bytes, with the weights

    @property
    def traits(self) -> Provider:
        """The provider's entry in the table."""
        return provider_named(self.provider)

    @property
    def spec(self) -> str:
        """What to give -t for it, even where the provider is unknown and has since gone."""
        name = self.traits.key if known_provider(self.provider) else self.provider
        return (
            f"{name}:{self.precision}{'@' * bool(self.environment.label)}{self.environment.label}"
        )

    @property
    def converts(self) -> bool:
        """Whether the model itself is converted to fp16."""
        return self.keep is not None or (self.precision == "fp16" and self.traits.converts)

    @property
    def rounding(self) -> Rounding:
        """What its outputs are judged at."""
        if self.precision != "fp16" and not self.converts:
            return self.precision
        return "fp16 sums" if self.traits.narrow_sums else "fp16"

    @property
    def own_options(self) -> dict[str, str]:
        """Those for its first provider, without the provider's name."""
        return self.options_of(self.traits.key)

    @property
    def variables(self) -> Variables:
        """What its process is launched with."""
        # The variable would silently beat a use_tf32 that the user asked for.
        asks_for_tf32 = is_on(self.own_options.get("use_tf32"))
        ours = self.traits.variables("tf32" if asks_for_tf32 else self.precision)
        return {**ours, **self.environ}

    @property
    def is_heavy(self) -> bool:
        """Whether a session takes longer to open than a worker to start."""
        return self.size > _HEAVY_BYTES

    @property
    def replays(self) -> bool:
        """Whether it captures a CUDA graph, which only works on bound buffers."""
        return any(key.endswith(_GRAPHS) and is_on(value) for key, value in self.options.items())

    @property
    def disabled(self) -> list[str]:
        """The graph optimisers that are turned off by name."""
        return self.session.get(DISABLED, "").replace(",", " ").split()

    @property
    def cache_path(self) -> str:
        """What the provider is told. Where it is relative, the worker is in the folder above.

        On Windows, TensorRT reads the path's UTF-8 bytes in the system's code page.
        """
        if self.cache is None:
            return ""
        return str(self.cache) if str(self.cache).isascii() else self.cache.name

    @property
    def uncached(self) -> Self:
        """Building its engine afresh, as any run of another graph or workload must."""
        return replace(self, cache=None)

    @property
    def without_tf32(self) -> Self:
        """At fp32, whatever an application's variables say."""
        environ = {name: value for name, value in self.environ.items() if name != TF32}
        return replace(self, precision="fp32", environ=environ)

    def options_of(self, key: str) -> dict[str, str]:
        """The options for one provider, without its name."""
        split = ((*name.split(".", 1), value) for name, value in self.options.items())
        return {option: value for owner, option, value in split if owner == key}

    def with_session(self, settings: Mapping[str, str]) -> Self:
        """With these laid over its session settings."""
        return replace(self, session={**self.session, **settings})


_GRAPHS = (".enable_cuda_graph", ".trt_cuda_graph_enable")


def is_on(text: str | None) -> bool:
    """Whether an option's value turns it on."""
    return (text or "0").lower() not in ("0", "false")
