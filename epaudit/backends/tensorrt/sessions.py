"""Has a worker build a target's engine, or load the one in its cache."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from epaudit.backends.profiles import profile_of
from epaudit.backends.run import Call, Run, RunFailed, Workload
from epaudit.backends.target import Profile, Target
from epaudit.backends.tensorrt import flags as flag
from epaudit.backends.tensorrt.evidence import KEPT_ENGINE
from epaudit.backends.tensorrt.refusals import refusal
from epaudit.backends.values import read_values
from epaudit.backends.workers import Worker
from epaudit.base import replace
from epaudit.model import graph
from epaudit.model.signature import input_slots, output_slots
from epaudit.model.weights import weight_bytes
from epaudit.records import Cost, Placement

ENGINE, TIMINGS = "native.engine", "native.timing"
_MOST_AXES = 64  # values, in an input that may be a shape
_APART = "no one engine could be built for all the sizes, so each had its own"


def version_of(hello: Mapping[str, Any]) -> flag.Version:
    """TensorRT RTX has the API of TensorRT 11, whatever its own number."""
    if hello["package"] == "tensorrt-rtx":
        return flag.TYPED_ONLY
    return tuple(map(int, re.findall(r"\d+", hello["version"])[:3]))


def settings_of(
    target: Target, model: ModelProto, version: flag.Version, calls: Sequence[Call]
) -> dict[str, Any]:
    """As `worker/trt_session.py` takes them, without any file. The profile covers the `calls`."""
    flags = flag.flags_of(target, model, version)
    asked = flag.asked_profile(flags)
    shapes = profile_of(target, calls) if calls else target.profile
    return {
        "flags": {key: value for key, value in flags.items() if key not in flag.SHAPES},
        "inputs": graph.fed_names(model.graph),
        "types": {slot.name: slot.dtype for slot in output_slots(model)},
        "shapes": {**shapes, **asked},
        "values": _values(model, calls, asked),
        "fixed": bool(asked) and not target.network.whole,
        "binding": None,
        **{"engine": "", "start": 0, "timings": "", "save": ""},
    }


def shown_flags(settings: Mapping[str, Any], target: Target) -> flag.Flags:
    """All that trtexec needs for the same build."""
    shapes = {name: each for name, each in settings["shapes"].items() if name in target.dynamic}
    return {**settings["flags"], **flag.shape_flags(shapes)}


def open_session(worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
    run, network = Run(target, Workload(), runtime=worker.runtime), target.network
    model, file = _declared(target, file)
    settings = settings_of(target, model, version_of(worker.hello), calls)
    if not (target.retimes or "noBuilderCache" in settings["flags"]):
        settings["timings"] = worker.workspace.timings(target) / TIMINGS
    folder = target.cache
    if not folder and network.whole and weight_bytes(network.graph) < KEPT_ENGINE:
        (folder := worker.workspace.store.new_path(".engines")).mkdir()
    if folder and target.caching != "user":
        settings["engine" if (folder / ENGINE).exists() else "save"] = folder / ENGINE
    run = replace(run, options=shown_flags(settings, target))
    try:
        reply = worker.ask("open", "open", model=file, settings=settings)
    except RunFailed as error:
        is_refused = error.failure.kind == "Refused"
        failure = refusal(error.failure, model) if is_refused else error.failure
        return replace(run, failure=failure, log=worker.process.log())
    run = replace(run, engines=None if target.cache else folder)
    return opened(worker, replace(run, notes=(_APART,) * (not reply["whole"])), reply)


def opened(worker: Worker, run: Run, reply: Mapping[str, Any]) -> Run:
    return replace(
        run,
        runtime=worker.usage()[0],
        placement=Placement(share=1.0, nodes={}),
        cost=Cost(build_seconds=reply["seconds"]),
        log=worker.process.log(),
    )


def _declared(target: Target, file: Path) -> tuple[ModelProto, Path]:
    """The parser needs the type of each output, which epaudit's own graphs may leave open."""
    if file == target.network.source.file:
        return target.network.graph, file
    model = onnx.load(file, load_external_data=False)
    if untyped := [value for value in model.graph.output if not value.HasField("type")]:
        types = graph.element_types(model)
        for value in untyped:
            value.type.tensor_type.elem_type = types.get(value.name, TensorProto.FLOAT)
        (file := file.with_suffix(".typed.onnx")).write_bytes(model.SerializeToString())
    return model, file


def _values(model: ModelProto, calls: Sequence[Call], asked: Profile) -> dict[str, Any]:
    """The bounds of each input that TensorRT may take for a shape."""
    small = [
        slot.name
        for slot in input_slots(model)
        if slot.dtype in ("int32", "int64") and len(slot.dims or ()) <= 1 and not slot.dynamic
        if all(isinstance(size, int) and size <= _MOST_AXES for size in slot.dims or ())
    ]
    seen = [read_values(call.inputs, small) for call in calls] if small else []
    found = {}
    for name in (each for each in small if seen and each in seen[0]):
        rows = np.array([np.ravel(np.asarray(values[name])) for values in seen])
        rows = rows.clip(-(2**31), 2**31 - 1)
        found[name] = [each.tolist() for each in (rows.min(0), rows[0], rows.max(0))]
    return found | {name: asked[name] for name in small if name in asked}
