"""Checks several cuts in one build: they stand side by side in one graph, and share nothing."""

from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from epaudit.backends import Call, Runner, Target, read_values
from epaudit.base import replace
from epaudit.judge import Case, Judgement, judge
from epaudit.model import graph


def checked_together(runner: Runner, cases: Sequence[Case], target: Target) -> list[Judgement]:
    """They are cuts of one case. Raises RunFailed, if the target fails on any of them."""
    first, graphs = cases[0], [case.tested.graph for case in cases]
    calls = {}
    for own in zip(*(case.workload.samples for case in cases), strict=True):
        fed = {
            _marked(number, name): value
            for number, call in enumerate(own)
            for name, value in read_values(
                call.inputs, graph.fed_names(graphs[number].graph)
            ).items()
        }
        calls[own[0]] = Call((runner.save(fed),), own[0].sample)
    workload = replace(first.workload, calls=tuple(calls[call] for call in first.workload.calls))
    network = first.model.of(_side_by_side(graphs))
    run = runner.run(target.on(network), workload).succeeded()

    def part_of(file: Path, number: int) -> Path:
        names = {_marked(number, value.name): value.name for value in graphs[number].graph.output}
        return runner.save({names[name]: v for name, v in read_values(file, names).items()})

    def judged(number: int, case: Case) -> Judgement:
        parts = {file: part_of(file, number) for file in set(run.outputs)}
        own = replace(run, target=target.on(case.tested), workload=case.workload)
        return judge(runner, case, replace(own, outputs=tuple(parts[f] for f in run.outputs)))

    return [judged(number, case) for number, case in enumerate(cases)]


def _marked(number: int, name: str) -> str:
    return f"cut{number}~{name}"


def _side_by_side(models: Sequence[ModelProto]) -> ModelProto:
    merged = graph.copy_of(models[0])
    merged.ClearField("graph")
    for number, model in enumerate(map(graph.copy_of, models)):
        names = graph.all_names(model.graph)
        graph.rename(model.graph, {name: _marked(number, name) for name in names})
        for node in graph.all_nodes(model.graph):
            node.name = node.name and _marked(number, node.name)
        merged.graph.MergeFrom(model.graph)
    return merged
