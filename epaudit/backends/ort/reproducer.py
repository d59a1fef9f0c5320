"""Adds to a reproducer its script and, for TensorRT, what NVIDIA asks for."""

import json
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from epaudit.backends.backend import SCRIPTS
from epaudit.backends.ort.providers import provider_named
from epaudit.backends.ort.settings import installed, settings_of, variables_of
from epaudit.backends.ort.tensorrt import keep_the_build
from epaudit.backends.run import Run
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.base import shape_text
from epaudit.model.values import Array


def write_script(runner: Runner, folder: Path, run: Run, case: dict[str, Any]) -> Path:
    target, calls = run.target, run.workload.samples
    settings = settings_of(target, installed(runner, target), calls) | case
    if run.engines:
        settings["providers"][0][1].update(keep_the_build(runner, run, folder))
    settings["variables"] = variables_of(target)
    settings["libraries"] = provider_named(target.provider).libraries
    (folder / "case.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    for name in ("reproduce.py", "session.py", "libraries.py", "stack.py"):
        shutil.copyfile(SCRIPTS / name, folder / name)
    if target.traits.tunes:
        with np.load(folder / "inputs.npz") as inputs:
            _write_trtexec(
                folder, target, dict(inputs), installed(runner, target).release < (1, 18)
            )
    return folder / "reproduce.py"


def _write_trtexec(folder: Path, target: Target, inputs: Mapping[str, Array], is_8: bool) -> None:
    """Raw inputs, and the command that builds the network as ONNX Runtime does.

    TensorRT 8 has neither strong typing nor int64.
    """

    def specs(values: Mapping[str, str]) -> str:
        return ",".join(f"'{n}':{v}" if ":" in n else f"{n}:{v}" for n, v in values.items())

    precision, is_rtx = target.precision, target.traits.converts
    by_flag = precision in ("fp16", "bf16") and (is_8 or not target.converts)
    command = ["tensorrt_rtx" if is_rtx else "trtexec", "--onnx=model.onnx"]
    command += ["--exportOutput=outputs.json", *["--noTF32"] * (precision != "tf32")]
    command += [f"--{precision}"] if by_flag else ["--stronglyTyped"] * (not is_rtx and not is_8)
    if shapes := {n: shape_text(inputs[n].shape) for n in target.dynamic if n in inputs}:
        command.append(f"--shapes={specs(shapes)}")
    files = {name: f"input_{number}.bin" for number, name in enumerate(inputs)}
    for name, file in files.items():
        array, is_narrowed = inputs[name], is_8 and inputs[name].dtype == np.int64
        (folder / file).write_bytes((array.astype(np.int32) if is_narrowed else array).tobytes())
    older = f"# For TensorRT up to 10. Version 11 has no flag for {precision}.\n"
    text = f"{older * by_flag}{shlex.join([*command, f'--loadInputs={specs(files)}'])}\n"
    (folder / "trtexec.txt").write_text(text, encoding="utf-8")
