"""Turns -t, -O and the precision flags into the list of targets to run."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

from epaudit.audit.options import Options
from epaudit.errors import EpauditError
from epaudit.records import Precision
from epaudit.runtime import caches, providers
from epaudit.runtime.bench import Bench
from epaudit.runtime.environments import Environment, find_environment
from epaudit.runtime.providers import Offer, Provider
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup
from epaudit.system.gpus import Graphics

CACHED = "+cache"


@dataclass(frozen=True)
class Target:
    label: str
    setup: Setup
    required: bool
    cache: Literal["own", "user", "warm", "none"] = "none"

    @property
    def spec(self) -> str:
        """What to give -t, even where the provider is unknown and has since gone."""
        provider = self.setup.provider
        name = provider.key if providers.known_provider(provider.name) else provider.name
        return name + self.label.removeprefix(provider.key)


@dataclass(frozen=True)
class Spec:
    provider: str
    precision: Precision | None
    env: str


def parse_precision(text: str) -> Precision:
    if text.lower() not in get_args(Precision):
        raise EpauditError(f"there is no precision {text!r}; use {', '.join(get_args(Precision))}")
    return cast(Precision, text.lower())


def parse_target(text: str) -> Spec:
    head, at, env = text.partition("@")
    provider, colon, precision = head.strip().partition(":")
    if not provider or (at and not env.strip()):
        raise EpauditError(f"cannot read the target {text!r}; write PROVIDER[:PRECISION][@ENV]")
    return Spec(provider, parse_precision(precision) if colon else None, env.strip())


class Planner:
    def __init__(self, bench: Bench, options: Options, graphics: Callable[[], Graphics]) -> None:
        self.bench, self.options, self.graphics = bench, options, graphics
        self.specs = [parse_target(text) for text in options.targets]
        self._environments: dict[str, Environment] = {}
        self._used: set[str] = set()

    def environment(self, env: str = "") -> Environment:
        env = env or self.options.env or ""
        if env not in self._environments:
            known = [providers.known_provider(spec.provider) for spec in self.specs]
            wanted = {library for provider in known if provider for library in provider.libraries}
            libraries = {"cuda", *wanted} if "gpu" in env and self.graphics().gpus else set()
            self._environments[env] = find_environment(env, libraries, self.bench.say)
        return self._environments[env]

    def reference(self) -> Setup:
        spec = parse_target(self.options.reference)
        if spec.precision not in (None, "fp32"):
            raise EpauditError(f"the reference runs at fp32; give --reference {spec.provider}")
        provider = self._provider(
            spec, lambda: Runner(self.bench, self.environment(spec.env), {}).offer
        )
        return replace(self._setup(provider, "fp32", spec.env), level="off")

    def targets(self, offer: Callable[[], Offer]) -> list[Target]:
        """`offer` asks the default environment what it has, which named targets seldom need."""
        if self.specs:
            wanted = [(spec, self._provider(spec, offer)) for spec in self.specs]
        else:
            wanted = [(Spec(p.key, None, ""), p) for p in providers.offered_providers(offer())]
        found: dict[str, Target] = {}
        for spec, provider in wanted:
            for precision in self._precisions(spec, provider):
                label = f"{provider.key}:{precision}{'@' if spec.env else ''}{spec.env}"
                own = provider.cache_suffix and not self.options.fresh
                setup = self._setup(provider, precision, spec.env)
                found[label] = Target(label, setup, bool(self.specs), "own" if own else "none")
        for key in self.options.provider_options.keys() - self._used:
            raise EpauditError(
                f"-O {key}: no target runs on that provider; write PROVIDER.KEY=VALUE with one of "
                f"{', '.join(dict.fromkeys(provider.key for _, provider in wanted))}"
            )
        return (
            self._with_cache(list(found.values()))
            if self.options.engine_cache
            else list(found.values())
        )

    def _provider(self, spec: Spec, default: Callable[[], Offer]) -> Provider:
        if provider := providers.known_provider(spec.provider):
            return provider
        offer = Runner(self.bench, self.environment(spec.env), {}).offer if spec.env else default()
        if provider := providers.find_provider(spec.provider, offer):
            return provider
        if spec.provider.endswith("ExecutionProvider") or spec.provider.startswith(
            "onnxruntime_ep_"
        ):
            return Provider(providers.key_of(spec.provider), spec.provider)  # of another build
        keys = [*providers.known_keys(), *(p.key for p in providers.offered_providers(offer))]
        close = difflib.get_close_matches(spec.provider.lower(), keys, 1)
        advice = f"did you mean {close[0]}?" if close else f"use {', '.join(dict.fromkeys(keys))}"
        raise EpauditError(f"there is no provider {spec.provider!r}; {advice}")

    def _precisions(self, spec: Spec, provider: Provider) -> list[Precision]:
        tf32, has = self.options.tf32, provider.precisions
        unwanted = {None: None, True: "fp32", False: "tf32"}[tf32] if "tf32" in has else None
        chosen: list[Precision]
        if spec.precision:
            if spec.precision not in has:
                raise EpauditError(f"{provider.key} has no {spec.precision}; use {', '.join(has)}")
            if spec.precision == unwanted:
                flag = "--tf32" if tf32 else "--no-tf32"
                raise EpauditError(f"{flag} rules out {provider.key}:{unwanted}; leave one out")
            chosen = [spec.precision]
        else:
            device = self._options_of(provider.key).get("device_id", "0")
            has_tf32 = "tf32" in has and (tf32 or (self.graphics().capability(device) or 0) >= 80)
            chosen = [p for p in has[: 2 if has_tf32 else 1] if p != unwanted]
        return chosen + (["fp16"] if self.options.fp16 and "fp16" in has else [])

    def _setup(self, provider: Provider, precision: Precision, env: str) -> Setup:
        own, behind = self._options_of(provider.key), self._options_of(provider.behind)
        return Setup(self.environment(env), provider, precision, own, behind)

    def _options_of(self, key: str) -> Mapping[str, str]:
        found = {}
        for name, value in self.options.provider_options.items():
            owner, _, option = name.partition(".")
            if key and option and providers.key_of(owner) == key:
                found[option] = str(value)
                self._used.add(name)
        return found

    def _with_cache(self, targets: list[Target]) -> list[Target]:
        """Each target that has a cache builds afresh, and runs once more from a copy of it."""
        source, planned = self.options.engine_cache, []
        assert source
        is_empty = not any(path.is_file() for path in source.rglob("*"))
        for target in targets:
            if not target.setup.provider.cache_suffix:
                planned.append(target)
                continue
            copy = caches.copy_of_cache(source, self.bench.store.new_path(".cache"))
            cached = replace(target.setup, cache=copy)
            head, at, env = target.label.partition("@")
            planned.append(
                replace(target, setup=cached if is_empty else target.setup, cache="none")
            )
            planned.append(
                Target(head + CACHED + at + env, cached, True, "warm" if is_empty else "user")
            )
        if len(planned) == len(targets):
            raise EpauditError(
                "--engine-cache needs a provider that has one; add -t tensorrt or -t openvino"
            )
        return planned
