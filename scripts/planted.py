"""Plants faults of falling size in real models, and finds the smallest that is still caught."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from closeness import TOLERANCES, all_close
from onnx import NodeProto

from epaudit.backends import Network, Runner, Target, read_values
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.base import replace
from epaudit.judge import Case, judge
from epaudit.judge.samples import sample_case
from epaudit.judge.spread import flatten
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.load import load_model
from epaudit.model.signature import Slot
from epaudit.model.values import Array
from epaudit.model.weights import to_array
from epaudit.options import Options

SHARES = [1.0] + [step * 10.0**power for power in range(-1, -7, -1) for step in (5, 2, 1)]
Plant = Callable[[Builder, float, Array], None]  # the model, the fault's size, the right output


def _after(build: Builder, node: NodeProto, change: Callable[[str], str]) -> None:
    """Pass a node's output through `change`."""
    name, node.output[0] = node.output[0], build.fresh()
    build.op("Identity", change(node.output[0]), output=name)
    build.model.graph.node.extend(build.nodes)
    graph.sort(build.model.graph)


def _last(build: Builder) -> NodeProto:
    main = build.model.graph
    nodes: list[NodeProto] = list(main.node)
    return nodes[graph.producers(nodes)[main.output[0].name]]


def scaled_output(build: Builder, size: float, _: Array) -> None:
    _after(build, _last(build), lambda value: build.op("Mul", value, build.scalar(1 + size)))


def scaled_middle_tensor(build: Builder, size: float, _: Array) -> None:
    heavy = [node for node in build.model.graph.node if node.op_type in ("Conv", "MatMul")]
    _after(build, heavy[len(heavy) // 2], lambda v: build.op("Mul", v, build.scalar(1 + size)))


def one_bad_element(build: Builder, size: float, right: Array) -> None:
    """Off by this share of the output's largest value."""
    error = np.zeros_like(right)
    error.flat[error.size // 3] = size * np.abs(right).max()
    _after(build, _last(build), lambda value: build.op("Add", value, build.constant(error)))


def wrong_epsilon(build: Builder, size: float, _: Array) -> None:
    """In every layer norm, where it was 1e-12."""
    main = build.model.graph
    scalars = (tensor for tensor in main.initializer if not tensor.dims)
    tiny = {tensor.name for tensor in scalars if 0 < to_array(tensor) < 1e-9}
    for node in main.node:
        node.input[:] = [build.scalar(size) if name in tiny else name for name in node.input]


def shifted_resize(build: Builder, size: float, _: Array) -> None:
    """The last Resize's output, by this share of one pixel."""

    def blended(value: str) -> str:
        padded = build.op(
            "Pad", value, build.constant([0, 0, 1, 1, 0, 0, 0, 0], "int64"), mode="edge"
        )
        moved = build.op(
            "Slice", padded, *(build.constant([n, n + (n == 2)], "int64") for n in (0, -1, 2))
        )
        return build.op(
            "Add", value, build.op("Mul", build.op("Sub", moved, value), build.scalar(size))
        )

    _after(
        build, [node for node in build.model.graph.node if node.op_type == "Resize"][-1], blended
    )


def _scale(build: Builder, right: Array, where: Any, size: float) -> None:
    factors = np.ones_like(right)
    factors[where] -= size
    _after(build, _last(build), lambda value: build.op("Mul", value, build.constant(factors)))


def scores_beside_boxes(build: Builder, size: float, right: Array) -> None:
    _scale(build, right, (..., 4), size)


def median_score_among_100(build: Builder, size: float, right: Array) -> None:
    _scale(build, right, (0, np.argsort(right[0, :, 4])[50], 4), size)


def best_score_among_100(build: Builder, size: float, right: Array) -> None:
    _scale(build, right, (0, right[0, :, 4].argmax(), 4), size)


def quiet_batch_row(build: Builder, size: float, right: Array) -> None:
    _scale(build, right, -1, size)


def impossible_index(build: Builder, _: float, right: Array) -> None:
    _replace_last_index(build, right, -5)


def index_that_is_no_tie(build: Builder, _: float, right: Array) -> None:
    """A class that no row has."""
    _replace_last_index(build, right, min(set(range(1000)) - set(right.flat)))


def _replace_last_index(build: Builder, right: Array, index: int) -> None:
    is_last = build.constant(np.arange(right.shape[-1]) == right.shape[-1] - 1, "bool")
    wrong = build.constant(index, "int64")
    _after(build, _last(build), lambda value: build.op("Where", is_last, wrong, value))


def as_rows(build: Builder) -> Slot:
    """DETR's outputs as a box in pixels and its best score."""
    scores = build.op("Softmax", "logits", axis=2)
    objects = build.op("Slice", scores, *(build.constant([n], "int64") for n in (0, -1, 2)))
    best = (
        build.op("ReduceMax", objects, axes=[2])
        if build.opset < 18
        else build.op("ReduceMax", objects, build.constant([2], "int64"))
    )
    pixels = build.op("Mul", "pred_boxes", build.scalar(640))
    return Slot(build.op("Concat", pixels, best, axis=2), "float32", None)


def with_quiet_item(build: Builder) -> Slot:
    """The second item at a thousandth of the first."""
    loudness = build.constant([[[1.0]], [[1e-3]]])
    return Slot(build.op("Mul", build.model.graph.output[0].name, loudness), "float32", None)


def as_top_300(build: Builder) -> Slot:
    """The positions alone."""
    build.op("TopK", build.model.graph.output[0].name, build.constant([300], "int64"))
    build.nodes[-1].output.append(positions := build.fresh())
    return Slot(build.op("Identity", positions), "int64", None)


SIZELESS = (impossible_index, index_that_is_no_tie)
FAULTS: list[tuple[str, Callable[[Builder], Slot] | None, list[Plant]]] = [
    ("minilm", None, [scaled_output, scaled_middle_tensor, one_bad_element, wrong_epsilon]),
    ("resnet50", None, [scaled_output, scaled_middle_tensor, one_bad_element]),
    ("ppocr-det", None, [shifted_resize]),
    ("detr", as_rows, [scores_beside_boxes, best_score_among_100, median_score_among_100]),
    ("minilm", with_quiet_item, [quiet_batch_row]),
    ("resnet50", as_top_300, [impossible_index, index_that_is_no_tie]),
]


def rows(folder: Path, options: Options, number: int) -> list[list[object]]:
    """For one entry of FAULTS."""
    name, head, plants = FAULTS[number]
    with Runner(options.timeout) as runner:
        network = plan_network(runner, load_model(folder / f"{name}.onnx"), options)
        if head and network.proto:
            output = head(build := Builder(network.proto, "head"))
            build.model.graph.node.extend(build.nodes)
            build.model.graph.ClearField("output")
            build.model.graph.output.append(output.value_info())
            network = network.of(build.model)
        case = sample_case(runner, network, replace(options, samples=1))
        return [
            [name, plant.__name__.replace("_", " "), t.label, *_smallest(runner, case, t, plant)]
            for plant, t in itertools.product(plants, plan_targets(runner, network, options))
        ]


def _smallest(runner: Runner, case: Case, target: Target, plant: Plant) -> list[str]:
    """For epaudit and for each allclose. One that rejects the healthy model has no such size."""
    expected = read_values(case.answers.outputs)

    def alarms(network: Network) -> list[bool]:
        seen = judge(runner, case, runner.run(target.on(network), case.workload))
        got = read_values(seen.got) if seen.got else {}
        alarm = seen.verdict.fault if plant in SIZELESS else not seen.verdict.clean
        return [alarm, *(not all_close(expected, got, t, t) for t in TOLERANCES)]

    healthy = alarms(case.model)
    found = ["rejects it unplanted" if alarm else "none" for alarm in healthy]
    catching, sizes = [not alarm for alarm in healthy], SHARES[: 1 if plant in SIZELESS else None]
    for size in itertools.takewhile(lambda _: any(catching), sizes):
        build = Builder(case.model.graph, "planted")
        plant(build, size, flatten(next(iter(expected.values()))).array)
        caught = alarms(case.model.of(build.model))
        catching[:] = [still and now for still, now in zip(catching, caught, strict=True)]
        caught_at = "caught" if plant in SIZELESS else f"{size:.0e}"
        found = [caught_at if now else text for now, text in zip(catching, found, strict=True)]
    return found
