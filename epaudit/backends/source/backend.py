"""Runs a source model on a graph's inputs, and says why where it cannot."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from epaudit.backends.backend import SCRIPTS, Backend
from epaudit.backends.environments import find_environment
from epaudit.backends.process import Process
from epaudit.backends.run import Call, Failure, Run, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.source.inside import Inside
from epaudit.backends.target import OWN, TF32, Environment, Target, Traits, Variables
from epaudit.backends.worker.source_main import MARK
from epaudit.backends.workers import Worker
from epaudit.backends.workspace import Workspace
from epaudit.base import EpauditError, replace
from epaudit.model import graph
from epaudit.model.signature import output_slots
from epaudit.options import Options, source_parts
from epaudit.records import Runtime

IN_EVAL = {"source.eval": "1"}  # the options of one whose modules are kept out of training mode
_PICKLES = (".pt", ".pth", ".ckpt")


class Source(Backend):
    """A target's `provider` is the path of its file. `model` is one that is in this process."""

    worker = SCRIPTS / "source_main.py"
    needs = "what the source imports"

    def __init__(self, model: object = None) -> None:
        self.model = model

    def name_of(self, text: str) -> str | None:
        return None

    def names(self, runner: Runner | None = None, where: Environment = OWN) -> list[str]:
        return []

    def traits(self, target: Target) -> Traits:
        return Traits("source", is_cpu=True, takes_edits=False)

    def variables(self, target: Target) -> Variables:
        return {TF32: "0"}

    def launch(self, workspace: Workspace, target: Target) -> Process:
        return super().launch(workspace, target) if self.model is None else Inside(self.model)

    def runtime(self, hello: Mapping[str, Any]) -> Runtime:
        return Runtime(python=hello["python"], package="", version="", numpy=hello["numpy"])

    def open(self, worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
        """Its `options` are the numbers and words of the model's configuration."""
        model, run = target.network.graph, Run(target, Workload())
        try:
            reply = worker.ask(
                "open",
                "open",
                file=target.provider,
                inputs=graph.fed_names(model.graph),
                outputs={slot.name: slot.dtype for slot in output_slots(model)},
                in_eval=target.options == IN_EVAL,
                timeout=worker.workspace.timeout,
            )
        except RunFailed as error:
            return replace(run, failure=error.failure)
        runtime = replace(worker.runtime, package=reply["framework"], version=reply["version"])
        config = {key: str(value) for key, value in reply["config"].items()}
        return replace(run, runtime=runtime, options=config, gives=tuple(output_slots(model)))

    def refusal(self, runner: Runner, run: Run) -> str:
        assert run.failure
        advice = "Fix it"
        if "ModuleNotFoundError" in run.failure.message:
            advice = f"Give the environment that it needs, as --against {run.target.label}@ENV"
        return complaint(run.target, run.failure, "while loading", advice)


def complaint(source: Target, failure: Failure, doing: str, advice: str) -> str:
    """With the source's own traceback."""
    if failure.kind == "Unusable":
        return f"{source.label} {failure.message}"
    _, is_there, lines = failure.log.rpartition(MARK)
    what = "raised an error" if failure.symptom == "error" else failure.message
    advice = "Fix it, or raise --timeout" if failure.symptom == "hang" else advice
    shown = (lines if is_there else failure.log).strip("\n")
    return f"{source.label} {what} {doing}. {advice}:\n{shown}"


def plan_source(options: Options) -> Target | None:
    """What --against names, if that is no ONNX model. Raises EpauditError."""
    if (given := options.source) is None:
        return None
    plain = Target(Source(), "", is_reference=True, lane="source")
    if not isinstance(given, str | os.PathLike):
        return replace(plain, backend=Source(given), label=type(given).__name__)
    path, env = source_parts(given)
    if path.suffix.lower() in _PICKLES:
        raise EpauditError(
            f"{path} is a pickle, which can run any code, so epaudit does not open it. Give "
            "--against source.py, with this in it:\n"
            "import torch\n"
            "def load_model():\n"
            f"    return torch.load({str(path)!r}, weights_only=False).eval()\n"
            "If it holds only weights, make the module there, and call its load_state_dict()"
        )
    if not path.is_file():
        raise EpauditError(f"--against: there is no file {path}; check the path")
    environment = find_environment(env or options.env)
    return replace(plain, provider=str(path.absolute()), environment=environment, label=path.name)


def switching_lengths(opened: Run) -> list[int]:
    """Those at which its configuration says that it changes its ways."""
    config = opened.options
    keys = [key for key in config if re.search("original_max_pos|window|chunk_size", key)]
    keys += ["max_position_embeddings"] * (
        "dynamic" in (config.get("rope_type"), config.get("type"))
    )
    return sorted({int(config[k]) for k in keys if config.get(k, "").isdecimal()} - {0, 1})
