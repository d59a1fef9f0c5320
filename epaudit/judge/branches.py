"""Which branch of each If a case takes; and the case with each If replaced by that branch."""

from collections import defaultdict
from collections.abc import Sequence, Set
from contextlib import suppress

import numpy as np
from onnx import GraphProto, ModelProto

from epaudit.backends import Call, Network, RunFailed, Runner, Workload, read_values
from epaudit.base import replace
from epaudit.judge.case import Case
from epaudit.model import graph
from epaudit.model.cutting import with_outputs
from epaudit.model.scopes import with_branches

Branch = tuple[str, bool]  # an If's first output, and its condition


def along_branches(runner: Runner, case: Case) -> Case:
    """An If stays where the samples take both its branches."""
    network, model = case.model, case.model.proto
    with suppress(RunFailed):
        while model and (seen := _conditions(runner, network, model, case.workload.samples)):
            if not (taken := dict(set.intersection(*map(set, seen)))):
                break
            model = with_branches(model, taken)
    return (
        case if model is None or model is network.proto else replace(case, model=network.of(model))
    )


def by_branches(runner: Runner, case: Case) -> list[Case]:
    """A case for each group of its samples that take the same branches."""
    ways = defaultdict(list)
    for call in (calls := case.workload.samples):
        ways[frozenset(branches_taken(runner, case.model, [call]))].append(call)
    return [case] if len(calls) < 2 or len(ways) < 2 else [case.on(s) for s in ways.values()]


def branches_taken(runner: Runner, network: Network, calls: Sequence[Call]) -> set[Branch]:
    """Those that any of the calls takes, apart from any inside a loop."""
    found: set[Branch] = set()
    pending = [(network.proto, calls)] if network.proto else []
    with suppress(RunFailed):
        while pending:
            model, some = pending.pop()
            ways = defaultdict(list)
            for call, way in zip(some, _conditions(runner, network, model, some), strict=False):
                ways[way].append(call)
            for way, same in ways.items():
                ifs = (node for node in model.graph.node if node.op_type == "If")
                found |= {(node.output[0], dict(way)[node.input[0]]) for node in ifs}
                pending.append((with_branches(model, dict(way)), same))
    return found


def untaken(network: Network, taken: Set[Branch], by_shapes: bool = False) -> list[str]:
    """In words: the outermost branches that are not among those, where an input's values decide.

    With `by_shapes`, also where only its shape does.
    """
    if (model := network.proto) is None or not taken:
        return []
    variable = graph.input_dependents(model.graph, through_shapes=by_shapes)

    def inside(scope: GraphProto) -> list[str]:
        found = []
        for node in (each for each in scope.node if each.op_type == "If"):
            for word, way in (("then", True), ("else", False)):
                if (node.output[0], way) in taken and (
                    a := graph.attribute(node, f"{word}_branch")
                ):
                    found += inside(a.g)
                elif node.input[0] in variable:
                    found.append(f"the {word} branch of {graph.label(node)}")
        return found

    return inside(model.graph)


def _conditions(
    runner: Runner, network: Network, model: ModelProto, calls: Sequence[Call]
) -> list[tuple[tuple[str, bool], ...]]:
    """For each call, those of the top-level Ifs; or nothing, if there is none."""
    if not (asked := sorted({node.input[0] for node in model.graph.node if node.op_type == "If"})):
        return []
    asking = network.rewrite(with_outputs(model, asked))
    run = runner.run(asking, Workload(tuple(calls))).succeeded()
    seen = map(read_values, run.outputs)
    return [tuple((name, bool(np.asarray(each[name]).all())) for name in asked) for each in seen]
