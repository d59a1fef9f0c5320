"""Turns how an application opened a session into the model, environment and options of an audit."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto, numpy_helper

from epaudit.backends import Runner, Target, allowed, read_values
from epaudit.backends.ort.backend import ORT
from epaudit.backends.ort.probe import probe, real_precision
from epaudit.backends.ort.providers import CPU, provider_named
from epaudit.backends.ort.settings import is_on
from epaudit.backends.target import TF32, Environment
from epaudit.backends.worker.capture.models import stamp_of
from epaudit.backends.worker.capture.opening import VARIABLES
from epaudit.base import EpauditError, replace
from epaudit.judge.spread import flatten
from epaudit.model import graph
from epaudit.model.load import Model, load_model
from epaudit.model.signature import slot_of
from epaudit.options import Options
from epaudit.programs.captured import CapturedSession, Opening
from epaudit.records import Precision

_MOST_THREADS = 8
_OF_THE_PRECISION = re.compile(r"use_tf32|trt_(fp|bf)16_enable")
_OF_THE_CALLER = ("gpu_graph_id", "disable_synchronize_execution_providers")
_OF_ADOPTED = re.compile(r"device_(id|type)|cuda_graph|trt_(fp|bf)16_enable")
_CACHED = (".engine", ".profile", ".blob")


def model_of(session: CapturedSession, runner: Runner) -> Model:
    """The user's own file while that is unchanged, and otherwise the copy."""
    model = session.opening.model
    stamps = ((Path(file), stamp) for file, stamp in model.stamps.items())
    is_same = model.path and all(file.exists() and stamp_of(file) == was for file, was in stamps)
    path = Path(model.path if model.path and is_same else model.copy)
    if not path.exists():
        raise EpauditError(
            f"{model.path} changed after it was opened, and was too large to copy; leave it in "
            "place until the program ends"
        )
    if model.weights:
        proto, given = ModelProto.FromString(path.read_bytes()), read_values(Path(model.weights))
        for tensor in (each for each in graph.all_tensors(proto) if each.name in given):
            tensor.CopyFrom(numpy_helper.from_array(flatten(given[tensor.name]).array, tensor.name))
        shutil.copytree(Path(model.copy).parent, folder := runner.store.new_path(""))
        (path := folder / path.name).write_bytes(proto.SerializeToString())
    return load_model(path)


def _environment(opening: Opening) -> Environment:
    """With the variables in which the application's process differed from this one."""
    ours = (name for name in os.environ if VARIABLES.fullmatch(name))
    theirs: dict[str, str | None] = {**dict.fromkeys(ours), **opening.variables}
    if opening.paths:
        search = [*opening.paths, os.environ.get("PYTHONPATH", "")]
        theirs["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    differing = {name: value for name, value in theirs.items() if os.environ.get(name) != value}
    differing.pop("ORT_DISABLE_TELEMETRY", None)
    label = opening.python if differing or opening.python != sys.executable else ""
    return Environment(label, Path(opening.python), variables=tuple(differing.items()))


def options_given(opening: Opening, provider: str) -> dict[str, str]:
    """Those of one provider, with TensorRT's variables where it reads them in their place."""
    given = dict(opening.asked).get(provider, {})
    if opening.adopted:  # they are all its defaults, and not in a form that it takes
        given = {key: value for key, value in given.items() if _OF_ADOPTED.search(key)}
        return {k: str(is_on(v)) if k.startswith("trt_") else v for k, v in given.items()}
    if provider_named(provider).key != "tensorrt" or given:
        return given
    variables = (item for item in opening.variables.items() if item[0].startswith("ORT_TENSORRT_"))
    found = {name.replace("ORT_TENSORRT", "trt").lower(): value for name, value in variables}
    found = {k.replace("trt_cache_path", "trt_engine_cache_path"): v for k, v in found.items()}
    return {
        k: str(is_on(v)) if k.endswith(("_enable", "_fallback")) else v for k, v in found.items()
    }


def replayed_options(opening: Opening, provider: str) -> dict[str, str]:
    """As -O takes them."""
    key, given = provider_named(provider).key, allowed.replayed(options_given(opening, provider))
    return {f"{key}.{n}": text for n, text in given.items() if not _OF_THE_PRECISION.search(n)}


def replay_of(session: CapturedSession, model: Model, runner: Runner, options: Options) -> Options:
    """The options of an audit whose one target is set up, and called, as the application's was."""
    opening, environment = session.opening, _environment(session.opening)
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
        return "fp32" if given.get("ModelFormat") == "MLProgram" else "fp16"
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
