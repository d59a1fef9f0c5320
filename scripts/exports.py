"""Sets `compare --against source.py` beside torch.onnx.verification, on healthy and broken exports.

    pip install ".[models]" onnxscript
    python scripts/exports.py FOLDER [NAME...]

The healthy ones are real models, from both of PyTorch's exporters. The broken ones are the tests'.
"""

import argparse
import runpy
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.onnx.verification
from tabulate import tabulate

import epaudit

BROKEN = Path(__file__).parents[1] / "tests/data/sources"
PICTURE = '{"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}'
TOKENS = (
    '{"input_ids": torch.randint(999, (2, 16)), "attention_mask": torch.ones(2, 16).long()}, '
    '{0: "batch", 1: "sequence"}'
)
SOUND = '{"input_features": torch.randn(2, 80, 3000)}, {0: "batch"}'
REAL = {  # its class, its repository, the part of it, and its example with the dynamic axes
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "", PICTURE),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "", TOKENS),
    "dinov2": ("AutoModel", "facebook/dinov2-small", "", PICTURE),
    "whisper-encoder": ("AutoModel", "openai/whisper-tiny", ".encoder", SOUND),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", "", TOKENS),
}
SOURCE = """import torch, transformers
EXAMPLE, AXES = {3}
def load_model():
    model = transformers.{0}.from_pretrained("{1}")
    model.config.use_cache = False
    return model{2}.eval()
"""


def export(case: dict[str, Any], path: Path, dynamo: bool) -> Any:
    """The newer exporter gives the program that torch.onnx.verification takes."""
    net, example, axes = (
        case.get("exported", case["load_model"])(),
        case["EXAMPLE"],
        case.get("AXES"),
    )
    how: dict[str, Any] = {"dynamic_axes": axes and dict.fromkeys(example, axes)}
    if dynamo:
        how = {"dynamic_shapes": axes and [axes] * len(example), "verbose": False}
    elif case.get("TRAINING"):
        how |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.net(input_ids=input_ids, attention_mask=attention_mask)

    model = Positional().eval() if "input_ids" in example else net
    return torch.onnx.export(
        model, (*example.values(),), path, input_names=[*example], dynamo=dynamo, **how
    )


def on_the_example(case: dict[str, Any], path: Path, program: Any) -> str:
    """What PyTorch's own check says: of the program, or else by its rule and on its input."""
    if program:
        found = torch.onnx.verification.verify_onnx_program(program)
        return f"off by up to {max(each.max_abs_diff for each in found):.0e}"
    return "cannot check this exporter"


def rows(folder: Path, names: list[str]) -> Iterator[list[object]]:
    for name, parts in REAL.items():
        (folder / f"{name}.py").write_text(SOURCE.format(*parts))
    for source in (*(folder / f"{name}.py" for name in REAL), *sorted(BROKEN.glob("*.py"))):
        if names and source.stem not in names:
            continue
        case = runpy.run_path(str(source))
        for dynamo in (False, True):
            exporter = "dynamo" if dynamo else "TorchScript"
            try:
                program = export(case, path := folder / f"{source.stem}-{exporter}.onnx", dynamo)
            except RuntimeError:
                yield [source.stem, exporter, "the exporter refuses it"]
                continue
            theirs = on_the_example(case, path, program)
            started = time.perf_counter()
            (result,) = epaudit.compare(path, against=source, targets="cpu").results
            middle = time.perf_counter()
            epaudit.compare(path, targets="cpu")
            added = 2 * middle - started - time.perf_counter()
            place = result.source and result.source.module
            yield [source.stem, exporter, result.verdict, place, theirs, added, alone(source)]


def alone(source: Path) -> float:
    """The seconds that a new process takes to load it, and to run its example."""
    code = "import runpy, sys; c = runpy.run_path(sys.argv[1]); c['torch'].set_grad_enabled(False)"
    code += (
        "; m, e = c['load_model'](), c['EXAMPLE']; m(**e) if 'input_ids' in e else m(*e.values())"
    )
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, source], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    headers = ["model", "exporter", "epaudit", "module", "PyTorch's check", "added s", "source's s"]
    found = []
    for row in rows(arguments.folder, arguments.names):
        print(row, file=sys.stderr)
        found.append(row)
    print(tabulate(found, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
