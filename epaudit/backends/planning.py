"""Turns -t, -O, -S and the precision flags into the reference and the targets to run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast, get_args

from msgspec import Struct

from epaudit.backends.backend import Backend
from epaudit.backends.caches import copy_of_cache
from epaudit.backends.environments import find_environment
from epaudit.backends.ort.backend import ORT
from epaudit.backends.runner import Runner
from epaudit.backends.target import TF32, Environment, Network, Target
from epaudit.backends.tensorrt.backend import NATIVE
from epaudit.backends.tensorrt.files import ENGINE_FILE, stated_precision
from epaudit.backends.tensorrt.plans import read_plan
from epaudit.base import EpauditError, replace, suggestion
from epaudit.model import graph
from epaudit.model.load import Model
from epaudit.model.quantisation import quantises
from epaudit.model.randomness import derandomized
from epaudit.options import Options
from epaudit.records import Precision

BACKENDS: list[Backend] = [ORT, NATIVE]
CACHED = "+cache"


class Spec(Struct, frozen=True):
    """The parts of PROVIDER[:PRECISION][@ENV]."""

    provider: str
    precision: Precision | None
    env: str


def parse_precision(text: str) -> Precision:
    if text.lower() not in get_args(Precision):
        raise EpauditError(f"there is no precision {text!r}; use {', '.join(get_args(Precision))}")
    return cast(Precision, text.lower())


def parse_target(text: str) -> Spec:
    """As -t takes it, or as a label has it."""
    head, at, env = text.partition("@")
    provider, colon, precision = head.strip().removesuffix(CACHED).partition(":")
    if not provider or (at and not env.strip()):
        raise EpauditError(f"cannot read the target {text!r}; write PROVIDER[:PRECISION][@ENV]")
    return Spec(provider, parse_precision(precision) if colon else None, env.strip())


def name_of_provider(text: str) -> str:
    return next(filter(None, (backend.name_of(text) for backend in BACKENDS)), text.lower())


def names_target(text: str, label: str) -> bool:
    """Whether -t with this text makes a row of that label. What it leaves out may be anything."""
    asked, row = parse_target(text), parse_target(label)
    same = name_of_provider(asked.provider) == name_of_provider(row.provider)
    return same and asked.precision in (None, row.precision) and asked.env in ("", row.env)


def spelt(options: Mapping[str, str]) -> dict[str, str]:
    """-O options, each with the one spelling of its provider."""
    parts = ((*key.partition("."), value) for key, value in options.items())
    return {name_of_provider(owner) + dot + key: value for owner, dot, key, value in parts}


def target_named(name: str, options: Mapping[str, str], offered: Sequence[str] = ()) -> Target:
    """Of the backend that knows the name. One that is `offered` may go by a short name too."""
    name = next((each for each in offered if name_of_provider(each) == name.lower()), name)
    if backend := next((each for each in BACKENDS if each.name_of(name)), None):
        return backend.target(name, spelt(options))
    known = (name for backend in BACKENDS for name in backend.names())
    names = dict.fromkeys(map(name_of_provider, [*known, *offered]))
    advice = suggestion(name, names) or f"use {', '.join(names)}"
    raise EpauditError(f"there is no provider {name!r}; {advice}")


def environment_of(runner: Runner, options: Options, env: str = "") -> Environment:
    """`env`, or else the default one. On a GPU, it comes with the targets' libraries."""
    env = env or options.env or ""
    if env in runner.environments:
        return runner.environments[env]
    wanted = {name_of_provider(parse_target(text).provider) for text in options.targets}
    has_gpu = "gpu" in env and runner.graphics().gpus
    return find_environment(env, {"cuda", *wanted & {"tensorrt"}} if has_gpu else ())


def plan_network(runner: Runner, model: Model, options: Options) -> Network:
    """With its reference. Random operators read fixed values on it, and so on every target."""
    spec = parse_target(options.reference or "cpu")
    if spec.precision not in (None, "fp32"):
        raise EpauditError(f"the reference runs at fp32; give --reference {spec.provider}")
    reference = replace(_placed(runner, spec, options), is_reference=True, unoptimised=True)
    proto = model.proto
    if proto and model.random_nodes:
        proto = derandomized(proto, options.seed)
    return Network(model, proto, reference)


def plan_targets(runner: Runner, network: Network, options: Options) -> list[Target]:
    """Without -t or --engine, all that the reference's environment offers."""
    named = [parse_target(text) for text in options.targets]
    found: dict[str, Target] = {}
    offered = [] if named or options.engine else _offered(runner, network)
    for spec in named or [Spec(name, None, "") for name in offered]:
        plain = _placed(runner, spec, options)
        if plain.traits.replays and (options.concurrency or 1) > 1:
            raise EpauditError(
                "a CUDA graph serves one thread; leave out --concurrency, or the graph"
            )
        for precision in _precisions(runner, spec, plain, options):
            label = f"{plain.traits.name}:{precision}{'@' if spec.env else ''}{spec.env}"
            found[label] = replace(
                plain.on(network),
                precision=precision,
                session=options.session,
                binding=bool(options.binding) or plain.traits.replays,
                caching="own" if plain.traits.cache_suffix and not options.fresh else "none",
                label=label,
                required=bool(named),
            )
    targets = [*found.values(), *_engines(runner, network, options)]
    for key in spelt(options.options):
        if not any(key in each.options for each in (network.answerer, *targets)):
            raise EpauditError(
                f"-O {key}: no target runs on that provider; write PROVIDER.KEY=VALUE with one "
                f"of {', '.join(dict.fromkeys(each.traits.name for each in targets))}"
            )
    return _with_cache(runner, targets, options.engine_cache) if options.engine_cache else targets


def _offered(runner: Runner, network: Network) -> list[str]:
    """TensorRT's own API stands in for its provider, where that does not start."""
    beside = network.answerer
    names = [name for backend in BACKENDS for name in backend.names(runner, beside.environment)]
    if not any(name.startswith("tensorrt") for name in runner.runtime(beside).packages):
        return names
    provider = replace(ORT.target("tensorrt", {}), environment=beside.environment, model=network)
    return names + NATIVE.names() * bool(ORT.ready(runner, provider).failure)


def engine_parts(text: str) -> tuple[Path, str, str]:
    """Of FILE[:PRECISION][@ENV]. A file's own name may have either sign in it."""
    splits = [(text, ""), *((text[:n], text[n + 1 :]) for n, c in enumerate(text) if c == "@")]
    found = []
    for head, env in splits:
        file, colon, precision = head.rpartition(":")
        found += [(head, "", env), *[(file, precision, env)] * bool(colon and precision.isalnum())]
    file, precision, env = next((p for p in found if os.path.isfile(p[0])), found[-1])  # noqa: PTH113
    return Path(file), precision, env


def _engines(runner: Runner, network: Network, options: Options) -> Iterator[Target]:
    """Each is named after its file. Raises EpauditError for one that cannot be used."""
    parts = [engine_parts(text) for text in dict.fromkeys(options.engine)]
    names = [file.name for file, _, _ in parts]
    for number, (text, (file, precision, env)) in enumerate(
        zip(options.engine, parts, strict=False)
    ):
        read_plan(file)
        if not network.proto or network.before or network.source.path.is_dir():
            raise EpauditError("--engine is for one graph; give its .onnx file as MODEL")
        label = file.name if names.count(file.name) == 1 else text.partition("@")[0]
        target = replace(
            NATIVE.target("", spelt(options.options)),
            backend=ENGINE_FILE,
            model=network,
            environment=environment_of(runner, options, env),
            engine=file,
            label=f"engine {number + 1}" if options.anonymize else label,
            required=True,
        )
        ENGINE_FILE.vetted(runner, target)
        ENGINE_FILE.bounds(runner, target)  # which loads it
        stated = precision.lower() or stated_precision(runner, target)
        has_its_scales = quantises(graph.all_nodes(network.graph.graph))
        known = parse_precision(stated) if stated and stated != "int8" else None
        usual: Precision = "tf32" if (runner.capability(target) or 80) >= 80 else "fp32"
        target = replace(target, is_int8=stated == "int8" and not has_its_scales)
        yield replace(target, precision=known or usual, is_guessed=not (known or target.is_int8))


def _placed(runner: Runner, spec: Spec, options: Options) -> Target:
    environment = environment_of(runner, options, spec.env)
    is_known = any(backend.name_of(spec.provider) for backend in BACKENDS)
    offered = () if is_known else ORT.names(runner, environment)
    target = target_named(spec.provider, options.options, offered)
    return replace(target, environment=environment, custom_ops=options.custom_ops)


def _precisions(runner: Runner, spec: Spec, target: Target, options: Options) -> list[Precision]:
    tf32, name, has = options.tf32, target.traits.name, target.traits.precisions
    unwanted = {None: None, True: "fp32", False: "tf32"}[tf32] if "tf32" in has else None
    chosen: list[Precision]
    if spec.precision:
        if spec.precision not in has:
            raise EpauditError(f"{name} has no {spec.precision}; use {', '.join(has)}")
        if spec.precision == unwanted:
            flag = "--tf32" if tf32 else "--no-tf32"
            raise EpauditError(f"{flag} rules out {name}:{unwanted}; leave one out")
        chosen = [spec.precision]
    else:
        has_tf32 = "tf32" in has and (tf32 or (runner.capability(target) or 0) >= 80)
        chosen = [p for p in has[: 2 if has_tf32 else 1] if p != unwanted]
    return chosen + (["fp16"] if options.fp16 and "fp16" in has and "fp16" not in chosen else [])


def _with_cache(runner: Runner, targets: list[Target], source: Path) -> list[Target]:
    """Each target that has a cache builds afresh, and runs once more from a copy of it."""
    is_empty, planned = not any(path.is_file() for path in source.rglob("*")), []
    for target in targets:
        if not target.traits.cache_suffix:
            planned.append(target)
            continue
        copy = copy_of_cache(source, runner.store.new_path(".cache"))
        head, at, env = target.label.partition("@")
        again = replace(target, cache=copy, label=head + CACHED + at + env, required=True)
        planned.append(replace(target, caching="none", cache=copy if is_empty else None))
        planned.append(replace(again, caching="warm") if is_empty else _as_theirs(runner, again))
    if len(planned) == len(targets):
        raise EpauditError(
            "--engine-cache needs a provider that has one; add -t tensorrt or -t openvino"
        )
    return planned


def _as_theirs(runner: Runner, target: Target) -> Target:
    """With TF32 as an application has it: on, unless a variable turns it off."""
    if target.traits.gpu != "nvidia":
        return replace(target, caching="user")
    precision = target.precision
    value = {**os.environ, **dict(target.environment.variables)}.get(TF32)
    if precision in ("fp32", "tf32"):
        precision = "tf32" if value != "0" and (runner.capability(target) or 80) >= 80 else "fp32"
    return replace(target, caching="user", precision=precision, environ={TF32: value})
