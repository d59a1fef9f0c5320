"""The fp16 conversion outside an audit, for the fix that an audit gives."""

from collections.abc import Set
from pathlib import Path

from epaudit.audit.refusals import unloadable
from epaudit.errors import EpauditError
from epaudit.model import graph
from epaudit.model.inputs.request import listed
from epaudit.model.load import load_model
from epaudit.model.proto import ModelProto
from epaudit.runtime.bench import Bench
from epaudit.runtime.environments import OWN
from epaudit.runtime.process import Failure
from epaudit.runtime.providers import CPU
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup
from epaudit.runtime.subject import Reference, Subject


def fp16_model(bench: Bench, path: Path, keep: Set[str]) -> ModelProto:
    proto = load_model(path).editable_graph()
    if unknown := keep - {graph.label(node) for node in graph.all_nodes(proto.graph)}:
        raise EpauditError(
            f"{path.name} has no node {listed(sorted(unknown))}; check the names to keep"
        )
    reference = Reference(Runner(bench, OWN, {}), Setup(OWN, CPU, level="off"))
    try:
        return Subject(reference, proto).in_fp16(keep)
    except Failure as failure:
        raise unloadable(path.name, graph.opset(proto), failure) from failure
