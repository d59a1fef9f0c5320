"""Turns a target into the settings that `worker/session.py` opens a session with."""

from collections.abc import Mapping, Sequence
from typing import Any

from epaudit.backends.ort.providers import (
    CPU,
    Installation,
    Request,
    installation_of,
    known_provider,
    openvino_device,
    plugin_module,
    provider_named,
)
from epaudit.backends.profiles import profile_of
from epaudit.backends.run import Call
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target, Variables
from epaudit.base import replace, shape_text
from epaudit.records import Precision

# Keys of a target's `session`. The last two are no attributes of SessionOptions.
LEVEL, THREADS = "graph_optimization_level", "intra_op_num_threads"
DISABLED, DIMENSIONS = "disabled_optimizers", "free_dimension_overrides"
DEVICE = "ep_device"  # an option of ours: which of a plugin's devices, from 0
FROM_THE_MODEL = "ORT_LOAD_CONFIG_FROM_MODEL"  # with it, a model's own settings replace ours
UNOPTIMISED, ONE_THREAD = {LEVEL: "ORT_DISABLE_ALL"}, {THREADS: "1"}

# For epaudit's own rewrites. Their weights are not prepacked, and their nodes run in the given
# order, or every weight would be rounded and held before the first is used. Planning for reuse
# takes a minute on 15,000 nodes in 1.24, and buffers are freed without it.
_LEAN = {
    "execution_order": "PRIORITY_BASED",
    "enable_mem_pattern": "0",
    "enable_mem_reuse": "0",
    "session.disable_prepacking": "1",
}


def installed(runner: Runner, target: Target) -> Installation:
    return installation_of(runner.pool.hello(target))


def is_on(text: str | None) -> bool:
    return (text or "0").lower() not in ("0", "false")


def own_options(target: Target) -> dict[str, str]:
    """Those for its first provider, without the provider's name."""
    parts = ((*name.split(".", 1), value) for name, value in target.options.items())
    return {option: value for owner, option, value in parts if owner == target.traits.name}


def with_option(target: Target, key: str, value: str) -> Target:
    return replace(target, options={**target.options, f"{target.traits.name}.{key}": value})


def disabled_in(session: Mapping[str, str]) -> list[str]:
    """The graph optimisers that are turned off by name."""
    return session.get(DISABLED, "").replace(",", " ").split()


def variables_of(target: Target) -> Variables:
    # The variable would silently beat a use_tf32 that the user asked for.
    precision = "tf32" if is_on(own_options(target).get("use_tf32")) else target.precision
    ours = {FROM_THE_MODEL: None} if target.unoptimised else {}
    return {**provider_named(target.provider).variables(precision), **target.environ, **ours}


def untied(target: Target) -> Target:
    options = {key: value for key, value in target.options.items() if "shape" not in key}
    session = {key: value for key, value in target.session.items() if key != DIMENSIONS}
    return replace(target, options=options, session=session)


def tf32_off(runner: Runner, target: Target) -> dict[str, str]:
    ours = controlled_options(target.without_tf32, installed(runner, target))
    return {key: value for key, value in ours.items() if key == "use_tf32"}


def controlled_options(target: Target, installed: Installation) -> dict[str, str]:
    """The provider options that epaudit sets, before the user's."""
    provider = provider_named(target.provider)
    as_plugin = bool(plugin_module(provider, installed))
    asked = Request(target.precision, installed.release, as_plugin, own_options(target))
    return {} if target.as_given else provider.options(replace(asked, cache=_cache_path(target)))


def settings_of(
    target: Target, installed: Installation, calls: Sequence[Call] = ()
) -> dict[str, Any]:
    """As the worker and the reproducer take them. Shape profiles cover the `calls`."""
    provider, cache = provider_named(target.provider), target.cache
    options = controlled_options(target, installed) | _profiles(target, calls) | own_options(target)
    place = options.pop(DEVICE, "0")
    chain = [(provider.name, options)]
    if behind := known_provider(provider.behind):
        precision: Precision = "tf32" if target.precision == "tf32" else "fp32"
        second = replace(target, provider=behind.name, precision=precision)
        shared = {key: value for key, value in options.items() if key == "device_id"}
        chosen = controlled_options(second, installed) | shared | own_options(second)
        chain.append((behind.name, chosen))
    # ONNX Runtime refuses a session that both lists the CPU and forbids it.
    if provider is not CPU and target.session.get("session.disable_cpu_ep_fallback") != "1":
        chain.append((CPU.name, {}))
    is_captured = provider.key == "webgpu" and target.traits.replays
    binding = {
        "device": "cuda" if provider.nvidia else "webgpu" if is_captured else "cpu",
        "device_id": int(number) if (number := options.get("device_id", "")).isdecimal() else 0,
        "replays": target.traits.replays,
    }
    wanted = [(UNOPTIMISED, target.unoptimised), (_LEAN, target.lean), (ONE_THREAD, target.serial)]
    wanted.append(({"enable_mem_pattern": "0"}, is_captured))
    ours = {key: value for some, is_wanted in wanted if is_wanted for key, value in some.items()}
    return {
        "directory": str(cache.parent) if cache and _cache_path(target) != str(cache) else "",
        "providers": chain,
        "plugin": plugin_module(provider, installed),
        "device": openvino_device(options) if provider.key == "openvino" else "",
        "device_number": place,
        "session": {**provider.session, **ours, **target.session},
        "custom_ops": [str(library) for library in target.custom_ops],
        "keeps": not target.is_reference,
        "binding": binding if target.binding else None,
    }


def shown_options(target: Target, settings: Mapping[str, Any]) -> dict[str, str]:
    """Those of the first provider, without the path of its cache."""
    path = _cache_path(target) or "<cache>"
    return {key: text.replace(path, "<cache>") for key, text in settings["providers"][0][1].items()}


def _cache_path(target: Target) -> str:
    """What the provider is told. Where it is relative, the worker is in the folder above.

    On Windows, TensorRT reads the path's UTF-8 bytes in the system's code page.
    """
    if target.cache is None:
        return ""
    return str(target.cache) if str(target.cache).isascii() else target.cache.name


def _profiles(target: Target, calls: Sequence[Call]) -> dict[str, str]:
    """The smallest, the usual and the largest shape of each input, where a provider takes them.

    The user's engines have profiles of their own, and others would have them rebuilt.
    """
    option = provider_named(target.provider).profiles if target.caching != "user" else ""
    # The option is split at commas and colons. Without it, TensorRT builds on the first run.
    if not option or any(mark in name for name in target.dynamic for mark in ",:"):
        return {}
    profile = profile_of(target, calls)
    return {
        option.format(bound): ",".join(
            f"{n}:{shape_text(each[place])}" for n, each in profile.items()
        )
        for place, bound in enumerate(("min", "opt", "max"))
        if profile
    }
