"""A setup is everything that decides how a model is run. An experiment changes one field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from epaudit.model.values import shape_text
from epaudit.records import Precision, Rounding
from epaudit.runtime import providers
from epaudit.runtime.environments import Environment
from epaudit.runtime.providers import Offer, Options, Provider, Request, Variables
from epaudit.runtime.transport import Shapes

Level = Literal["off", "basic", "extended", "all"]


@dataclass(frozen=True)
class Setup:
    environment: Environment
    provider: Provider
    precision: Precision = "fp32"
    options: Mapping[str, str] = field(default_factory=dict)  # the user's, or an experiment's
    behind_options: Mapping[str, str] = field(default_factory=dict)
    level: Level = "all"
    disabled: tuple[str, ...] = ()  # graph optimisers
    dims: Mapping[str, int] = field(default_factory=dict)  # dynamic dimensions to fix
    cache: Path | None = None

    @property
    def converts(self) -> bool:
        return self.precision == "fp16" and self.provider.converts

    @property
    def rounding(self) -> Rounding:
        return (
            "fp16 sums"
            if self.precision == "fp16" and self.provider.narrow_sums
            else self.precision
        )

    @property
    def variables(self) -> Variables:
        # The variable would silently beat a use_tf32 that the user asked for.
        asks_for_tf32 = self.options.get("use_tf32", "0").lower() not in ("0", "false")
        return self.provider.variables("tf32" if asks_for_tf32 else self.precision)

    def controlled(self, offer: Offer) -> Options:
        """The options that epaudit sets, before the user's."""
        as_plugin = bool(providers.plugin_module(self.provider, offer))
        cache = str(self.cache or "")
        request = Request(self.precision, offer.release, as_plugin, self.options, cache)
        return self.provider.options(request)

    def settings(self, offer: Offer, profiles: Sequence[Shapes] = ()) -> dict[str, Any]:
        """As the worker and the reproducer take them. `profiles` are the dynamic inputs' shapes."""
        provider = self.provider
        options = self.controlled(offer) | _profiles(provider, profiles) | dict(self.options)
        chain = [(provider.name, options)]
        if behind := providers.known_provider(provider.behind):
            shared = {key: value for key, value in options.items() if key == "device_id"}
            precision: Precision = "tf32" if self.precision == "tf32" else "fp32"
            controlled = Setup(self.environment, behind, precision).controlled(offer)
            chain.append((behind.name, controlled | shared | dict(self.behind_options)))
        if provider is not providers.CPU:
            chain.append((providers.CPU.name, {}))
        return {
            "providers": chain,
            "plugin": providers.plugin_module(provider, offer),
            "device": providers.openvino_device(options) if provider.key == "openvino" else "",
            "level": self.level,
            "disabled": self.disabled,
            "dims": dict(self.dims),
            "attributes": dict(provider.attributes),
        }


def profile_shapes(samples: Sequence[Shapes]) -> dict[str, Shapes]:
    """The smallest, the usual and the largest shape of each input."""
    seen = {name: [sample[name] for sample in samples] for name in samples[0]} if samples else {}
    return {
        bound: {name: tuple(map(pick, zip(*shapes, strict=False))) for name, shapes in seen.items()}
        for bound, pick in (("min", min), ("opt", max), ("max", max))
    }


def _profiles(provider: Provider, samples: Sequence[Shapes]) -> Options:
    # A comma in a name cannot be written in the option. TensorRT then builds on the first run.
    if not provider.profiles or not samples or any("," in name for name in samples[0]):
        return {}
    return {
        provider.profiles.format(bound): ",".join(f"{n}:{shape_text(s)}" for n, s in shapes.items())
        for bound, shapes in profile_shapes(samples).items()
        if shapes
    }
