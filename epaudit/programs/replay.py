"""Turns how an application opened a session into the options of an audit."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from epaudit.backends import Runner, Target, allowed
from epaudit.backends.ort.backend import ORT
from epaudit.backends.ort.providers import CPU, provider_named
from epaudit.backends.ort.settings import DEVICE, is_on
from epaudit.backends.probe import probe, real_precision
from epaudit.backends.target import TF32, Environment
from epaudit.base import replace
from epaudit.model.load import Model
from epaudit.model.signature import slot_of
from epaudit.options import Options
from epaudit.programs.captured import CapturedSession, Opening
from epaudit.records import Precision

_MOST_THREADS = 8
_OF_THE_PRECISION = re.compile(r"use_tf32|(trt|migraphx)_(fp|bf)16_enable")
_OF_THE_CALLER = ("gpu_graph_id", "disable_synchronize_execution_providers")
_OF_ADOPTED = re.compile(r"device_(id|type)|cuda_graph|trt_(fp|bf)16_enable")
_IS_A_SWITCH = re.compile(r"_(enable|fallback|compatible)$|^trt_(force|dump|detailed|int8_use)_")
_KIND_FOR = {"MAX_PERFORMANCE": "GPU", "MAX_EFFICIENCY": "NPU", "MIN_OVERALL_POWER": "NPU"}
_CACHED = (".engine", ".profile", ".blob")


def options_given(opening: Opening, provider: str) -> dict[str, str]:
    """Those of one provider, with what its device and its variables add or replace."""
    given, key = dict(opening.asked).get(provider, {}), provider_named(provider).key
    if opening.adopted:  # they are all its defaults, and not in a form that it takes
        given = {name: value for name, value in given.items() if _OF_ADOPTED.search(name)}
        given = {k: str(is_on(v)) if k.startswith("trt_") else v for k, v in given.items()}
    elif key == "tensorrt" and not given:
        given = _from_variables(opening, "ORT_TENSORRT_", "trt_")
        given = {k.replace("trt_cache_path", "trt_engine_cache_path"): v for k, v in given.items()}
    if key == "tensorrt" and not opening.python:  # the C API has numbers where Python's has words
        given = {k: str(is_on(v)) if _IS_A_SWITCH.search(k) else v for k, v in given.items()}
    if key == "migraphx":
        switches = _from_variables(opening, "ORT_MIGRAPHX_", "migraphx_").items()
        given = given | {name: value for name, value in switches if name.endswith("_enable")}
    if key == "coreml" and given.get("MLComputeUnits") == "CPUOnly":
        given = {"ModelFormat": "NeuralNetwork"} | given  # or the replay would choose the other
    return _of_the_device(opening, provider) | given


def _from_variables(opening: Opening, prefix: str, as_option: str) -> dict[str, str]:
    variables = (item for item in opening.variables.items() if item[0].startswith(prefix))
    found = {name.replace(prefix, as_option).lower(): value for name, value in variables}
    return {k: str(is_on(v)) if _IS_A_SWITCH.search(k) else v for k, v in found.items()}


def _of_the_device(opening: Opening, provider: str) -> dict[str, str]:
    """The options that choose the hardware which the program, or its policy, picked."""
    own = {n: each for n, each in enumerate(opening.devices) if each.provider == provider}
    kind = opening.preferred or _KIND_FOR.get(opening.policy)
    picked = opening.chosen or [n for n, each in own.items() if each.kind == kind]
    if (number := next((n for n in picked if n in own), None)) is None:
        return {}
    options = dict(own[number].options)
    if name := own[number].metadata.get("ov_device"):
        return options | {"device_type": name}
    return options | ({DEVICE: str(place)} if (place := list(own).index(number)) else {})


def replayed_options(opening: Opening, provider: str) -> dict[str, str]:
    """As -O takes them."""
    key, given = provider_named(provider).key, allowed.replayed(options_given(opening, provider))
    return {f"{key}.{n}": text for n, text in given.items() if not _OF_THE_PRECISION.search(n)}


def replay_of(
    runner: Runner,
    session: CapturedSession,
    model: Model,
    environment: Environment,
    options: Options,
) -> Options:
    """The options of an audit whose one target is set up, and called, as the application's was."""
    opening = session.opening
    runner.environments[environment.label] = environment
    provider = provider_named(next(iter(opening.ran or dict(opening.asked)), CPU.name))
    chain = [provider.name, *(n for n in opening.ran if provider_named(n).key == provider.behind)]
    given = {k: v for name in chain for k, v in replayed_options(opening, name).items()}
    entries = session.calls[0].options if session.calls else {}
    settings = allowed.replayed(opening.session)
    settings |= {f"run.{k}": v for k, v in entries.items() if k not in _OF_THE_CALLER}
    plain = Target(ORT, provider.name, None, environment, options=given)
    return replace(
        options,
        env=environment.label or None,
        targets=[f"{provider.name}:{_precision(opening, plain, runner)}"],
        fp16=False,
        against=None,
        options=given,
        session=settings,
        binding=_is_bindable(model) and any(call.binding for call in session.calls),
        concurrency=1 if plain.traits.replays else min(max(session.threads, 1), _MOST_THREADS),
        custom_ops=tuple(map(Path, opening.custom_ops)),
        engine_cache=_engines(opening, provider.name, runner),
    )


def _precision(opening: Opening, plain: Target, runner: Runner) -> Precision:
    provider, given = provider_named(plain.provider), options_given(opening, plain.provider)
    narrow: Precision
    for narrow in ("bf16", "fp16"):
        if any(key.endswith(f"_{narrow}_enable") and is_on(text) for key, text in given.items()):
            return narrow
    if provider.nvidia:
        is_off = opening.variables.get(TF32) == "0" or (runner.capability(plain) or 0) < 80
        wanted = given.get("use_tf32", "1") if opening.use_tf32 is None else opening.use_tf32
        return "fp32" if is_off or (provider.key == "cuda" and not is_on(wanted)) else "tf32"
    if provider.key == "coreml":
        is_wide = (
            given.get("ModelFormat") == "MLProgram" or given.get("MLComputeUnits") == "CPUOnly"
        )
        return "fp32" if is_wide else "fp16"
    if provider.hinted and not (tiny := probe(runner, replace(plain, as_given=True))).failure:
        return real_precision(tiny)
    return provider.precisions[0]


def _engines(opening: Opening, provider: str, runner: Runner) -> Path | None:
    """A folder with the application's cached engines alone: its own may be the working folder."""
    given: Mapping[str, str] = options_given(opening, provider)
    is_cached = is_on(given.get("trt_engine_cache_enable", "0"))
    if (
        path := given.get("trt_engine_cache_path", "") if is_cached else given.get("cache_dir")
    ) is None:
        return None
    if not (files := [f for f in Path(opening.directory, path).glob("*") if f.suffix in _CACHED]):
        return None
    (folder := runner.store.new_path(".engines")).mkdir()
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return folder


def _is_bindable(model: Model) -> bool:
    values = (*model.proto.graph.input, *model.proto.graph.output) if model.proto else ()
    return all(slot_of(value.name, value.type).is_bindable for value in values)
