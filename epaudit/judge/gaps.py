"""Says which nodes of a valid model the CPU provider lacks, and how to write them otherwise."""

from collections.abc import Iterator

from onnx import NodeProto

from epaudit.backends import Failure, Network, Runner
from epaudit.backends.spec.backend import gaps_of
from epaudit.base import EpauditError
from epaudit.model import graph


class Refusal(EpauditError):
    """The reference has not loaded or run the model."""

    def __init__(self, words: str, failure: Failure) -> None:
        super().__init__(words)
        self.failure = failure


class Unanswered(EpauditError):
    """The model is valid, and nothing here can give its right answers."""


def gap_warnings(runner: Runner, network: Network) -> Iterator[str]:
    nodes = {graph.label(node): node for node in network.graph.graph.node}
    for name, said in gaps_of(runner, network).items():
        yield (
            f"the model is valid, but the CPU provider lacks {name} ({nodes[name].op_type}): "
            f"{said.rstrip('.')}{_way_round(nodes[name])}"
        )


def _way_round(node: NodeProto) -> str:
    if (layout := graph.attribute(node, "layout")) and layout.i:
        return ". Use layout=0, between two Transposes"
    if (padding := graph.attribute(node, "auto_pad")) and b"SAME" in padding.s:
        return ". Give it explicit pads"
    return ""
