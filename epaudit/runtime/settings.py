"""Turns a configuration into the settings that `worker/session.py` opens a session with."""

from collections.abc import Sequence
from typing import Any

from epaudit.core import providers
from epaudit.core.configuration import Configuration
from epaudit.core.providers import Installation, Request
from epaudit.core.run import Call
from epaudit.core.stored import Shapes, shapes_in
from epaudit.frozen import replace
from epaudit.records import Precision
from epaudit.text import shape_text


def controlled_options(configuration: Configuration, installed: Installation) -> dict[str, str]:
    """The provider options that epaudit sets, before the user's."""
    provider = configuration.traits
    if configuration.as_given:
        return {}
    return provider.options(
        Request(
            configuration.precision,
            installed.release,
            bool(providers.plugin_module(provider, installed)),
            configuration.own_options,
            configuration.cache_path,
        )
    )


def settings_of(
    configuration: Configuration, installed: Installation, calls: Sequence[Call] = ()
) -> dict[str, Any]:
    """As the worker and the reproducer take them. Shape profiles cover the `calls`."""
    provider = configuration.traits
    controlled, given = controlled_options(configuration, installed), configuration.own_options
    options = controlled | profile_options(configuration, calls) | given
    chain = [(provider.name, options)]
    if behind := providers.known_provider(provider.behind):
        precision: Precision = "tf32" if configuration.precision == "tf32" else "fp32"
        second = replace(configuration, provider=behind.name, precision=precision)
        shared = {key: value for key, value in options.items() if key == "device_id"}
        chosen = controlled_options(second, installed) | shared | second.own_options
        chain.append((behind.name, chosen))
    # ONNX Runtime refuses a session that both lists the CPU and forbids it.
    forbidden = configuration.session.get("session.disable_cpu_ep_fallback") == "1"
    if provider is not providers.CPU and not forbidden:
        chain.append((providers.CPU.name, {}))
    binding = {
        "device": "cuda" if provider.nvidia else "cpu",
        "device_id": int(number) if (number := options.get("device_id", "")).isdecimal() else 0,
        "replays": configuration.replays,
    }
    cache = configuration.cache
    return {
        "directory": str(cache.parent) if cache and configuration.cache_path != str(cache) else "",
        "providers": chain,
        "overridden": [key for key, value in given.items() if controlled.get(key, value) != value],
        "plugin": providers.plugin_module(provider, installed),
        "device": providers.openvino_device(options) if provider.key == "openvino" else "",
        "session": {**provider.session, **configuration.session},
        "custom_ops": [str(library) for library in configuration.custom_ops],
        "keeps": not configuration.is_reference,
        "binding": binding if configuration.binding else None,
    }


def dynamic_shapes(configuration: Configuration, call: Call) -> Shapes:
    """Those of the inputs that the model does not fix."""
    shapes = shapes_in(reversed(call.inputs)) | dict(call.link.shapes if call.link else ())
    return {name: shape for name, shape in shapes.items() if name in configuration.dynamic}


def profile_options(configuration: Configuration, calls: Sequence[Call]) -> dict[str, str]:
    """The smallest, the usual and the largest shape of each input, where a provider takes them."""
    option = configuration.traits.profiles
    # The option is split at commas and colons. Without it, TensorRT builds on the first run.
    if not option or any(mark in name for name in configuration.dynamic for mark in ",:"):
        return {}
    seen: dict[str, list[tuple[int, ...]]] = {}
    for call in calls:
        for name, shape in dynamic_shapes(configuration, call).items():
            seen.setdefault(name, []).append(shape)
    samples = {
        name: shapes[: max(1, sum(not call.variation for call in calls))]
        for name, shapes in seen.items()
    }
    return {
        option.format(bound): ",".join(
            f"{name}:{shape_text(map(pick, zip(*shapes, strict=False)))}"
            for name, shapes in among.items()
        )
        for bound, pick, among in (("min", min, seen), ("opt", max, samples), ("max", max, seen))
        if seen
    }
