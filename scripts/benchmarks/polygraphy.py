"""epaudit beside Polygraphy, and beside a bare ONNX Runtime script."""

import base64
import io
import itertools
import json
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from benchmarks.bench import Bench, Row
from benchmarks.measuring import Command
from epaudit.backends.environments import find_environment

# Both tools get one release of ml_dtypes, since the time of its import differs by seconds.
_TOOLS = f"polygraphy onnx onnx_graphsurgeon colored ml_dtypes=={version('ml_dtypes')}"
OPENVINO, NEWEST = f"onnxruntime-openvino==1.24.1 {_TOOLS}", f"onnxruntime {_TOOLS}"
SWAPPED = "/encoder/layer.3/attention/output/LayerNorm/Sub"

BARE = """
import sys, numpy, onnxruntime
feed = dict(numpy.load(sys.argv[2]))
for provider in ("CPUExecutionProvider", "OpenVINOExecutionProvider"):
    onnxruntime.InferenceSession(sys.argv[1], providers=[provider]).run(None, feed)
"""
# Polygraphy cannot turn ONNX Runtime's optimiser off, so its recipe needs a script for the check.
CHECK = """
import sys, numpy, onnxruntime as ort
from polygraphy.json import load_json
given, results = load_json("layerwise_inputs.json")[0], []
for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    session = ort.InferenceSession("polygraphy_debug.onnx", options)
    results.append(session.run(None, {i.name: given[i.name] for i in session.get_inputs()}))
sys.exit(not all(numpy.allclose(a, b, atol=1e-3, rtol=1e-3) for a, b in zip(*results)))
"""


def providers(bench: Bench) -> Iterator[Row]:
    """The CPU and OpenVINO, on one sample: given, of batch 1; or generated, which is of batch 2."""
    python = find_environment(OPENVINO).python
    for is_given, name in itertools.product((True, False), ("resnet50", "minilm")):
        write_inputs(bench, model := bench.models / f"{name}.onnx", 1 if is_given else 2)
        sample = ("--inputs", "inputs.npz") if is_given else ("--samples", "1")
        flags = (*sample, "-t", "cpu", "-t", "openvino:fp32")
        run = f"run {shlex.quote(str(model))} --onnxrt --load-inputs inputs.json --providers"
        tools: dict[str, list[Command]] = {
            "epaudit": [bench.compare(model, "--env", python, *flags)],
            "epaudit --quick": [bench.compare(model, "--env", python, *flags, "--quick")],
            "Polygraphy": [
                polygraphy(python, f"{run} cpu --save-outputs outputs.json"),
                polygraphy(python, f"{run} OpenVINO --load-outputs outputs.json"),
            ],
            "bare script": [[python, "-c", BARE, model, "inputs.npz"]],
        }
        yield from bench.rows(f"{name} {' '.join(sample)}", tools)


def culprit(bench: Bench) -> Iterator[Row]:
    """From nothing to the nodes of a wrong fusion."""
    model, python = onnx.load(bench.models / "minilm.onnx"), find_environment(NEWEST).python
    next(node for node in model.graph.node if node.name == SWAPPED).input.reverse()
    onnx.save(model, path := bench.folder / "swapped.onnx")
    write_inputs(bench, path)
    (bench.folder / "check.py").write_text(CHECK)
    shapes = " ".join(f"{value.name}:[1,128]" for value in model.graph.input)
    recipe = (
        f"surgeon sanitize swapped.onnx -o folded.onnx --fold-constants "
        f"--override-input-shapes {shapes}",
        "run folded.onnx --onnxrt --load-inputs inputs.json --onnx-outputs mark all "
        "--save-outputs layerwise.json",
        "data merge inputs.json layerwise.json -o layerwise_inputs.json",
        "debug reduce folded.onnx -o reduced.onnx --mode=bisect --load-inputs "
        f"layerwise_inputs.json --check {shlex.quote(str(python))} check.py",
    )
    flags = ("--inputs", "inputs.npz", "-t", "cpu", "--quick")
    tools = {
        "Polygraphy": [polygraphy(python, line) for line in recipe],
        "epaudit": [bench.compare(path, "--env", python, *flags)],
    }
    theirs, ours = bench.rows("swapped Sub", tools)
    yield ours | bench.found()
    yield theirs | {"found": f"{len(onnx.load(bench.folder / 'reduced.onnx').graph.node)} nodes"}


def polygraphy(python: Path, arguments: str) -> Command:
    return [python.with_name("polygraphy"), *shlex.split(arguments)]


def write_inputs(bench: Bench, model: Path, size: int = 1) -> None:
    """The same arrays as inputs.npz and, in Polygraphy's format, inputs.json."""
    batch = onnx.load(model).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    flags = ("-t", "cpu", "--no-explain", "--dim", f"{batch}={size}", "--save-inputs", "inputs.npz")
    bench.once(bench.compare(model, *flags))
    encoded = {}
    for name, array in np.load(bench.folder / "inputs.npz").items():
        np.save(buffer := io.BytesIO(), array)
        text = base64.b64encode(buffer.getvalue()).decode()
        encoded[name] = {"array": text, "polygraphy_class": "ndarray"}
    (bench.folder / "inputs.json").write_text(json.dumps([encoded]))
