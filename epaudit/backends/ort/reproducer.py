"""Adds to a reproducer its script and, for TensorRT, what NVIDIA asks for."""

import json
import shutil
from pathlib import Path
from typing import Any

from epaudit.backends.backend import SCRIPTS
from epaudit.backends.ort.providers import provider_named
from epaudit.backends.ort.settings import installed, settings_of, variables_of
from epaudit.backends.ort.tensorrt import keep_the_build
from epaudit.backends.run import Run
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.backends.tensorrt.trtexec import write_trtexec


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
        _write_trtexec(folder, target, installed(runner, target).release < (1, 18))
    return folder / "reproduce.py"


def _write_trtexec(folder: Path, target: Target, is_8: bool) -> None:
    """It builds the network as ONNX Runtime does. TensorRT 8 has no strong typing, nor int64."""
    precision, is_rtx = target.precision, target.traits.converts
    by_flag = precision in ("fp16", "bf16") and (is_8 or not target.converts)
    command = ["tensorrt_rtx" if is_rtx else "trtexec", "--onnx=model.onnx"]
    command += ["--noTF32"] * (precision != "tf32")
    command += [f"--{precision}"] if by_flag else ["--stronglyTyped"] * (not is_rtx and not is_8)
    write_trtexec(folder, target, command, has_int64=not is_8)
