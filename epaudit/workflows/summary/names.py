"""Puts every name in a result as the user's file has it. Edits add nodes, and rename others."""

import re
from collections.abc import Iterable

from onnx import GraphProto, ModelProto

from epaudit.base import replace
from epaudit.generation.export import Export
from epaudit.model import graph
from epaudit.model.load import Model
from epaudit.model.skeleton import read_skeleton
from epaudit.records import Culprit, CulpritNode, TargetResult
from epaudit.report.portable import with_texts

_ADDED = re.compile(r"\b(?:fp16|fp32|fixed|exposed|marked)~+\d+~|~real\b")
_ENDINGS = re.compile(r"(?:~\d+|__\d+|'|~apart~+\d+|~original~+\d+)$")


class Names:
    """Those of some model files."""

    def __init__(self, models: Iterable[Model]) -> None:
        self._operators: dict[str, str] = {}  # of the node that has each name, or that makes it
        for model in models:
            parts = (
                [*model.parts.values(), model.embedding] if isinstance(model, Export) else [model]
            )
            for part in filter(None, parts):
                proto = read_skeleton(part.path) if part.proto else ModelProto()
                for scope in (proto.graph, *(GraphProto(node=f.node) for f in proto.functions)):
                    for node in graph.all_nodes(scope):
                        self._operators |= dict.fromkeys([*node.output, node.name], node.op_type)

    def of(self, name: str) -> str | None:
        """None for a node that stands for none of the user's."""
        name = name if name in self._operators else _ADDED.sub("", name)
        while name not in self._operators and _ENDINGS.search(name):
            name = _ENDINGS.sub("", name)
        return name if name and name in self._operators else None

    def all_of(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.of, names))))

    def in_result(self, result: TargetResult) -> TargetResult:
        faults = tuple(
            replace(fault, culprit=fault.culprit and self._in_culprit(fault.culprit))
            for fault in result.faults or ()
        )
        errors = (
            replace(error, name=name, op=self._operators[name])
            for error in result.node_errors
            if (name := self.of(error.name))
        )
        culprit = result.culprit and self._in_culprit(result.culprit)
        result = replace(result, faults=faults, culprit=culprit, node_errors=tuple(errors))
        plain: TargetResult = with_texts(result, lambda text: _ADDED.sub("", text))
        return plain

    def _in_culprit(self, culprit: Culprit) -> Culprit | None:
        if not (nodes := self.all_of(culprit.nodes)):
            return None
        feeders: dict[str, list[str]] = {}
        for node in culprit.graph:
            if name := self.of(node.name):
                feeders.setdefault(name, []).extend(n for n in self.all_of(node.after) if n != name)
        factors = dict(zip(map(self.of, culprit.nodes), culprit.magnify, strict=False))
        costs = (
            replace(cost, name=name, op=self._operators[name], nodes=self.all_of(cost.nodes))
            for cost in culprit.costs
            for name in self.all_of([cost.name, *cost.nodes])[:1]
        )
        return replace(
            culprit,
            nodes=nodes,
            graph=tuple(
                CulpritNode(name=name, op=self._operators[name], after=tuple(dict.fromkeys(after)))
                for name, after in feeders.items()
            ),
            magnify=tuple(factors[name] for name in nodes if factors),
            original=self.all_of(culprit.original),
            costs=tuple(costs),
        )
