"""epaudit on TensorRT, beside Polygraphy on TensorRT. Each command is run once."""

import itertools
import shlex
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from benchmarks.bench import Bench, Row
from benchmarks.polygraphy import polygraphy, write_inputs
from epaudit.backends.environments import find_environment

WAYS = ("tensorrt", "tensorrt-native")
_RUNS = (("--quick", False), ("--quick", True), ("", False))  # flags, and a warm cache
BEHIND = "/encoder/layer.3/attention/output/LayerNorm/Add_1"


def tensorrt(bench: Bench) -> Iterator[Row]:
    """At fp16, on one given sample of batch 1."""
    python = find_environment(bench.env).python
    for name in ("minilm", "resnet50"):
        write_inputs(bench, model := bench.models / f"{name}.onnx")
        audit = bench.compare(model, "--env", python, "--inputs", "inputs.npz")
        run = f"run {shlex.quote(str(model))} --trt --onnxrt --fp16 --load-inputs inputs.json"
        for flag in ("", "--tf32"):  # which trtexec leaves on at fp16, as tensorrt-native does
            usage = bench.once(polygraphy(python, f"{run} {flag} --input-shapes {_shapes(bench)}"))
            yield {"work": name, "tool": f"Polygraphy {flag}".strip(), **usage.cells()}
        for target, (flags, warm) in itertools.product(WAYS, _RUNS):
            usage = bench.once([*audit, "-t", f"{target}:fp16", *flags.split()], warm=warm)
            tool = f"{target} {flags}".strip() + ", warm" * warm
            yield {"work": name, "tool": tool, **usage.cells(), **bench.found()}


def tensorrt_culprit(bench: Bench) -> Iterator[Row]:
    """From nothing to a node that adds zeros, and that TensorRT 8 takes to write them."""
    python = find_environment(bench.env).python
    onnx.save(
        _planted(onnx.load(bench.models / "minilm.onnx")), path := bench.folder / "planted.onnx"
    )
    write_inputs(bench, path)
    for target in WAYS:
        audit = bench.compare(path, "--env", python, "--inputs", "inputs.npz")
        usage = bench.once([*audit, "-t", f"{target}:tf32"])
        yield {"tool": target, **usage.cells(), **bench.found()}
    check = "run polygraphy_debug.onnx --trt --onnxrt --tf32 --atol 0.02 --rtol 0.02"
    recipe = (
        "surgeon sanitize planted.onnx -o folded.onnx --fold-constants "
        f"--override-input-shapes {_shapes(bench)}",
        "run folded.onnx --onnxrt --load-inputs inputs.json --onnx-outputs mark all "
        "--save-outputs layerwise.json",
        "data merge inputs.json layerwise.json -o layerwise_inputs.json",
        "debug reduce folded.onnx -o reduced.onnx --mode=bisect "
        "--load-inputs layerwise_inputs.json "
        f"--check {shlex.quote(str(python.with_name('polygraphy')))} {check} "
        "--load-inputs layerwise_inputs.json",
    )
    usage = bench.once(*(polygraphy(python, line) for line in recipe))
    nodes = len(onnx.load(bench.folder / "reduced.onnx").graph.node)
    yield {"tool": "Polygraphy", **usage.cells(), "found": f"{nodes} nodes"}


def _shapes(bench: Bench) -> str:
    arrays = np.load(bench.folder / "inputs.npz").items()
    return " ".join(f"{name}:{list(array.shape)}".replace(" ", "") for name, array in arrays)


def _planted(model: onnx.ModelProto) -> onnx.ModelProto:
    model = version_converter.convert_version(model, 16)
    nodes = model.graph.node
    place = next(number for number, node in enumerate(nodes) if node.name == BEHIND)
    value, nodes[place].output[0] = nodes[place].output[0], "before"
    inputs = ["before", "first_token", "zeros"]
    nodes.insert(
        place + 1, helper.make_node("ScatterND", inputs, [value], "planted", reduction="add")
    )
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((1, 2), "i8"), inputs[1]))
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((1, 384), "f4"), inputs[2]))
    return model
