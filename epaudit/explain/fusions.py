"""Shows that a culprit's nodes are only wrong when they are fused, and names the fused layer."""

from epaudit.backends import Cure
from epaudit.base import joined, replace
from epaudit.explain.cuts import FEW
from epaudit.explain.experiments import Experiments
from epaudit.explain.together import checked_together
from epaudit.model import graph
from epaudit.model.rewrites import exposing
from epaudit.model.values import is_float
from epaudit.records import Verdict

_TRIED_ALONE = 8  # values, each in a copy of the culprit


def fused(tests: Experiments) -> Cure | None:
    """By making values between its nodes outputs: each one alone, and all of them."""
    runner, case, target = tests.runner, tests.case, tests.target
    network = case.model
    if not (network.whole and len(network.graph.graph.node) <= FEW and target.traits.compiles):
        return None
    main, dtypes = network.graph.graph, runner.dtypes(network)
    varying = graph.input_dependents(main, through_shapes=False) - {v.name for v in main.output}
    made = (name for node in reversed(main.node) for name in node.output if name in varying)
    inner = [name for name in made if is_float(dtypes.get(name, ""))]
    if not inner or tests.fault.verdict is not Verdict.DIVERGED:
        return None
    edits = [exposing([name]) for name in inner[:_TRIED_ALONE]] + [exposing(inner)] * bool(
        inner[1:]
    )
    copies = [replace(case, copy=network.of(edit.edit(network.graph, dtypes))) for edit in edits]
    seen = checked_together(runner, copies, target)
    cure = next((edit for edit, each in zip(edits, seen, strict=True) if each.verdict.clean), None)
    tests.note("the values between its nodes as outputs", "cured" if cure else "same")
    if not cure:
        return None
    layers = target.backend.fused_layers(tests.fault.run, list(map(graph.label, main.node)))
    named = f", which {target.traits.name} calls {joined(layers[:2])}" if layers else ""
    summary = f"a fusion of these nodes{named}: it goes away when they are kept apart"
    return Cure("fusion", summary, target.rewritten(cure), specific=True)
