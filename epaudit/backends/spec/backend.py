"""A mended reference: the CPU provider, with onnx.reference for what that lacks or has wrong.

It is slow, and runs in epaudit's own environment. No -t names it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import checker, shape_inference

from epaudit.backends import logs
from epaudit.backends.backend import Backend
from epaudit.backends.run import Call, Failure, Run, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import OWN, Environment, Network, Target, Traits
from epaudit.backends.workers import Worker
from epaudit.base import replace
from epaudit.model import graph
from epaudit.model.signature import input_slots, output_slots
from epaudit.model.skeleton import read_skeleton
from epaudit.records import Runtime

LACKS = re.compile(
    r"not (yet |currently )?(supported|implemented)|unsupported|only supports?"
    r"|Could not find an implementation|Failed to find kernel|Kernel not found",
    re.I,
)
# With another provider before the CPU's, ONNX Runtime has other words for it.
_NO_KERNEL = re.compile(r"(?:an implementation|find kernel|Provider type) for (\w+)")
_FRAME = r".*(Status Message|initialization): | node with name .*| If you need support.*"
_NO_KERNELS_FAULT = re.compile(
    "IR version|under development|official released|not currently registered|complex"
)


class Mended(Backend):
    """A target's `session` has the operators that always go by the book, as its keys."""

    worker = Path(__file__).with_name("worker.py")
    needs = "onnx and ONNX Runtime"

    def name_of(self, text: str) -> None:
        return None

    def names(self, runner: Runner | None = None, where: Environment = OWN) -> list[str]:
        return []

    def traits(self, target: Target) -> Traits:
        return Traits("cpu", precisions=("fp32", "fp16"), is_cpu=True, converts=True)

    def runtime(self, hello: Mapping[str, Any]) -> Runtime:
        return Runtime(**hello["runtime"])

    def open(self, worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
        run = Run(target, Workload(), runtime=worker.runtime)
        try:
            source, operators = str(target.network.source.file), list(target.session)
            worker.ask("open", "open", model=file, source=source, operators=operators)
        except RunFailed as error:
            return replace(run, failure=error.failure)
        typed = shape_inference.infer_shapes(read_skeleton(file))
        return replace(run, takes=(*input_slots(typed),), gives=(*output_slots(typed),))


MENDED = Mended()


def mended(network: Network, operators: Iterable[str] = ()) -> Network:
    """With this reference."""
    session = dict.fromkeys(sorted(operators), "")
    return network.answered_by(Target(MENDED, "cpu", session=session, is_reference=True))


def _says_it_lacks(failure: Failure) -> bool:
    """Whether the CPU provider has no kernel, or none for one form of an operator."""
    said = failure.message
    lacks = LACKS.search(said) or "during initialization" in said
    return failure.symptom == "error" and bool(lacks) and not _NO_KERNELS_FAULT.search(said)


def is_gap(network: Network, failure: Failure) -> bool:
    """Whether its reference has refused a model that is valid."""
    reference = network.answerer
    if not (network.proto and reference.traits.is_cpu and _says_it_lacks(failure)):
        return False
    with suppress(checker.ValidationError, shape_inference.InferenceError):
        checker.check_model(network.source.file, full_check=True)
        return graph.opset(network.proto) >= 7 and not reference.custom_ops
    return False


def is_same_gap(gap: str, said: str) -> bool:
    """Whether a target has failed on what the reference lacks."""
    operators = set(_NO_KERNEL.findall(gap))
    return gap[-40:] in said or not operators.isdisjoint(_NO_KERNEL.findall(said))


def gaps_of(runner: Runner, network: Network) -> dict[str, str]:
    """The nodes that its reference has had to leave to onnx.reference, each with the reason."""
    if network.answerer.backend is not MENDED:
        return {}
    own = set(map(graph.label, network.graph.graph.node))
    with runner.pool.lease(network.reference) as worker:
        request = {"do": "gaps", "source": str(network.source.file)}
        said = worker.process.ask(request, runner.timeout, "run")
    gists = ((name, logs.gist(words)) for name, words in said.items() if name in own)
    return {name: re.sub(_FRAME, "", gist) for name, gist in gists}
