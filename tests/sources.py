"""Exports the small PyTorch models in data/sources. Each says there what is wrong with it."""

import runpy
import warnings
from pathlib import Path

FOLDER = Path(__file__).parent / "data/sources"


def exported(name, folder, dynamo=False):
    """The ONNX file, and what the source's file defines."""
    import torch

    case, path = runpy.run_path(str(FOLDER / f"{name}.py")), folder / f"{name}.onnx"
    net, example, axes = (
        case.get("exported", case["load_model"])(),
        case["EXAMPLE"],
        case.get("AXES"),
    )
    how = {"dynamic_axes": axes and dict.fromkeys(example, axes)}
    if dynamo:
        how = {"dynamic_shapes": axes and [axes] * len(example), "verbose": False}
    elif case.get("TRAINING"):
        how |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, (*example.values(),), path, input_names=[*example], dynamo=dynamo, **how
        )
    return path, case
