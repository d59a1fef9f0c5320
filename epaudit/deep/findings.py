"""What a check of the nodes has found."""

from typing import NamedTuple

from msgspec import Struct

from epaudit.case.case import Case
from epaudit.model.proto import NodeProto
from epaudit.records import NodeError
from epaudit.verdict.judge import Judgement

_MAGNIFIES = 4.0  # times the largest error of its inputs
_MAGNIFIERS = 4


class WrongNodes(Struct, frozen=True):
    """A node, or a fused group, that is wrong when the target runs it alone."""

    nodes: tuple[NodeProto, ...]
    case: Case
    fault: Judgement


class Growth(NamedTuple):
    """How the error of a tapped run changes across one node."""

    node: NodeProto
    before: float
    after: float


class NodeCheck(Struct, frozen=True):
    """Of one target."""

    share: float = 0.0  # of the nodes, at any depth
    wrong: tuple[WrongNodes, ...] = ()
    errors: tuple[NodeError, ...] = ()  # along the graph, for the first sample that was checked
    growth: tuple[Growth, ...] = ()
    notes: tuple[str, ...] = ()  # on what was not checked

    @property
    def magnifiers(self) -> list[Growth]:
        """The nodes that add most to the error, in the order of the graph."""
        steep = [each for each in self.growth if each.after >= _MAGNIFIES * each.before]
        least = sorted((each.after / each.before for each in steep), reverse=True)[:_MAGNIFIERS]
        return [each for each in steep if each.after / each.before >= least[-1]][:_MAGNIFIERS]
