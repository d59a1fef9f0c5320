"""Turns -t, -O, -S and the precision flags into the reference and the targets to run."""

import os
import re
from collections.abc import Sequence
from typing import Literal, cast, get_args

from msgspec import Struct

from epaudit.case.reference import Reference
from epaudit.core import providers
from epaudit.core.configuration import UNOPTIMISED, Configuration, Environment
from epaudit.core.providers import TF32, Provider
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.model.load import Model
from epaudit.model.randomness import derandomized, random_nodes
from epaudit.options import Options
from epaudit.records import Precision
from epaudit.runtime import caches
from epaudit.runtime.environments import find_environment
from epaudit.runtime.executor import Executor
from epaudit.text import suggestion

CACHED = "+cache"


class Target(Struct, frozen=True):
    """One row of the table."""

    label: str
    configuration: Configuration
    required: bool  # named by the user or recorded, so that a skip is no pass
    cache: Literal["own", "user", "warm", "none"] = "none"
    env: str = ""  # as it stood after the @
    given: bool = False  # its outputs were made elsewhere, so it cannot be run again


class Spec(Struct, frozen=True):
    """The parts of PROVIDER[:PRECISION][@ENV]."""

    provider: str
    precision: Precision | None
    env: str


def parse_precision(text: str) -> Precision:
    """In any case."""
    if text.lower() not in get_args(Precision):
        raise EpauditError(f"there is no precision {text!r}; use {', '.join(get_args(Precision))}")
    return cast(Precision, text.lower())


def parse_target(text: str) -> Spec:
    """As -t takes it."""
    head, at, env = text.partition("@")
    provider, colon, precision = head.strip().partition(":")
    if not provider or (at and not env.strip()):
        raise EpauditError(f"cannot read the target {text!r}; write PROVIDER[:PRECISION][@ENV]")
    return Spec(provider, parse_precision(precision) if colon else None, env.strip())


def names_target(text: str, label: str) -> bool:
    """Whether -t with this text makes a row of that label. What it leaves out may be anything."""
    asked, row = parse_target(text), parse_target(label.replace(CACHED, ""))
    same = providers.key_of(asked.provider) == providers.key_of(row.provider)
    return same and asked.precision in (None, row.precision) and asked.env in ("", row.env)


def environment_of(executor: Executor, options: Options, env: str = "") -> Environment:
    """`env`, or else the default one. On a GPU, it comes with the targets' libraries."""
    env = env or options.env or ""
    if env in executor.environments:
        return executor.environments[env]
    known = [providers.known_provider(parse_target(text).provider) for text in options.targets]
    wanted = {library for provider in known if provider for library in provider.libraries}
    has_gpu = "gpu" in env and executor.graphics().gpus
    return find_environment(env, {"cuda", *wanted} if has_gpu else ())


def plan_reference(executor: Executor, model: Model, options: Options) -> Reference:
    """Random operators read fixed values on it, and so on every target."""
    spec = parse_target(options.reference or "cpu")
    if spec.precision not in (None, "fp32"):
        raise EpauditError(f"the reference runs at fp32; give --reference {spec.provider}")
    plain = Configuration(
        model.path,
        environment_of(executor, options, spec.env),
        session=UNOPTIMISED,
        custom_ops=options.custom_ops,
        is_reference=True,
        size=model.size,
    )
    provider = _provider(executor, spec, plain)
    given = _options_for(provider, options)
    reference = Reference(
        executor, replace(plain, provider=provider.name, options=given), model.proto
    )
    if model.proto and random_nodes(model.proto):
        return reference.of(derandomized(model.proto, options.seed))
    return reference


def plan_targets(reference: Reference, options: Options) -> list[Target]:
    """Without -t, every provider of the reference's environment."""
    executor, asked = reference.executor, reference.configuration
    specs = [parse_target(text) for text in options.targets]
    offered = () if specs else providers.offered_providers(executor.installed(asked))
    found: dict[str, Target] = {}
    for spec in specs or [Spec(provider.name, None, "") for provider in offered]:
        plain = Configuration(
            asked.model,
            environment_of(executor, options, spec.env),
            session=options.session,
            binding=bool(options.binding),
            custom_ops=asked.custom_ops,
            size=asked.size,
        )
        provider = _provider(executor, spec, plain)
        plain = replace(plain, provider=provider.name, options=_options_for(provider, options))
        if plain.replays and (options.concurrency or 1) > 1:
            raise EpauditError(
                "a CUDA graph serves one thread; leave out --concurrency, or the graph"
            )
        for precision in _precisions(executor, spec, plain, options):
            label = f"{provider.key}:{precision}{'@' if spec.env else ''}{spec.env}"
            own = provider.cache_suffix and not options.fresh
            configuration = replace(
                plain, precision=precision, binding=plain.binding or plain.replays
            )
            found[label] = Target(
                label, configuration, bool(specs), "own" if own else "none", spec.env
            )
    targets = list(found.values())
    _check_options_are_used(options, [asked, *(target.configuration for target in targets)])
    return _with_cache(executor, targets, options) if options.engine_cache else targets


def _provider(executor: Executor, spec: Spec, configuration: Configuration) -> Provider:
    if provider := providers.known_provider(spec.provider):
        return provider
    offered = providers.offered_providers(executor.installed(configuration))
    if provider := next((p for p in offered if p.key == providers.key_of(spec.provider)), None):
        return provider
    return provider_of(spec, [provider.key for provider in offered])


def provider_of(spec: Spec, offered: Sequence[str] = ()) -> Provider:
    """One that is known, or that is named in full, as one of another build must be."""
    name = spec.provider
    if providers.known_provider(name) or re.match("onnxruntime_ep_|.*ExecutionProvider$", name):
        return providers.provider_named(name)
    keys = dict.fromkeys([*providers.known_keys(), *offered])
    advice = suggestion(name, keys) or f"use {', '.join(keys)}"
    raise EpauditError(f"there is no provider {name!r}; {advice}")


def _precisions(
    executor: Executor, spec: Spec, configuration: Configuration, options: Options
) -> list[Precision]:
    tf32, key, has = options.tf32, configuration.traits.key, configuration.traits.precisions
    unwanted = {None: None, True: "fp32", False: "tf32"}[tf32] if "tf32" in has else None
    chosen: list[Precision]
    if spec.precision:
        if spec.precision not in has:
            raise EpauditError(f"{key} has no {spec.precision}; use {', '.join(has)}")
        if spec.precision == unwanted:
            flag = "--tf32" if tf32 else "--no-tf32"
            raise EpauditError(f"{flag} rules out {key}:{unwanted}; leave one out")
        chosen = [spec.precision]
    else:
        has_tf32 = "tf32" in has and (tf32 or (executor.capability(configuration) or 0) >= 80)
        chosen = [p for p in has[: 2 if has_tf32 else 1] if p != unwanted]
    return chosen + (["fp16"] if options.fp16 and "fp16" in has and "fp16" not in chosen else [])


def _spelt(name: str) -> str:
    """An option's name, with the one spelling of its provider."""
    owner, dot, key = name.partition(".")
    return f"{providers.key_of(owner)}{dot}{key}"


def _options_for(provider: Provider, options: Options) -> dict[str, str]:
    given = {_spelt(name): value for name, value in options.options.items()}
    owners = {provider.key, provider.behind} - {""}
    return {n: v for n, v in given.items() if n.partition(".")[0] in owners and n.partition(".")[2]}


def _check_options_are_used(options: Options, running: Sequence[Configuration]) -> None:
    for name in options.options:
        if not any(_spelt(name) in each.options for each in running):
            keys = dict.fromkeys(each.traits.key for each in running[1:])
            raise EpauditError(
                f"-O {name}: no target runs on that provider; write PROVIDER.KEY=VALUE with one "
                f"of {', '.join(keys)}"
            )


def _as_inherited(executor: Executor, configuration: Configuration) -> Configuration:
    """With TF32 as an application has it: on, unless a variable turns it off."""
    if TF32 not in configuration.variables:
        return configuration
    variables = {**os.environ, **dict(configuration.environment.variables)}
    precision, value = configuration.precision, variables.get(TF32)
    if precision in ("fp32", "tf32"):
        is_on = value != "0" and (executor.capability(configuration) or 80) >= 80
        precision = "tf32" if is_on else "fp32"
    return replace(configuration, precision=precision, environ={TF32: value})


def _with_cache(executor: Executor, targets: list[Target], options: Options) -> list[Target]:
    """Each target that has a cache builds afresh, and runs once more from a copy of it."""
    source, planned = options.engine_cache, []
    assert source
    is_empty = not any(path.is_file() for path in source.rglob("*"))
    for target in targets:
        if not target.configuration.traits.cache_suffix:
            planned.append(target)
            continue
        copy = caches.copy_of_cache(source, executor.store.new_path(".cache"))
        cached = replace(target.configuration, cache=copy)
        head, at, env = target.label.partition("@")
        cold = cached if is_empty else target.configuration
        cached = cached if is_empty else _as_inherited(executor, cached)
        planned.append(replace(target, configuration=cold, cache="none"))
        planned.append(
            Target(head + CACHED + at + env, cached, True, "warm" if is_empty else "user", env)
        )
    if len(planned) == len(targets):
        raise EpauditError(
            "--engine-cache needs a provider that has one; add -t tensorrt or -t openvino"
        )
    return planned
