"""Adds to a reproducer what NVIDIA asks for: raw inputs, and a line for trtexec."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from epaudit.backends.target import Target
from epaudit.backends.tensorrt.flags import pairs_text
from epaudit.base import shape_text


def write_trtexec(folder: Path, target: Target, command: Sequence[str], has_int64: bool) -> None:
    """`command` is all that the line needs but the inputs, which are in the folder."""
    with np.load(folder / "inputs.npz") as file:
        inputs: Mapping[str, np.typing.NDArray[np.generic]] = dict(file)
    words = [*command, "--exportOutput=outputs.json"]
    if shapes := {n: shape_text(inputs[n].shape) for n in target.dynamic if n in inputs}:
        words.append(f"--shapes={pairs_text(shapes)}")
    files = {name: f"input_{number}.bin" for number, name in enumerate(inputs)}
    for name, raw in files.items():
        array, is_narrowed = inputs[name], inputs[name].dtype == np.int64 and not has_int64
        (folder / raw).write_bytes((array.astype(np.int32) if is_narrowed else array).tobytes())
    older = (
        f"# For TensorRT up to 10. Version 11 has no flag for {precision}.\n"
        for precision in ("fp16", "bf16")
        if f"--{precision}" in command
    )
    line = shlex.join([*words, f"--loadInputs={pairs_text(files)}"])
    (folder / "trtexec.txt").write_text(f"{''.join(older)}{line}\n", encoding="utf-8")
