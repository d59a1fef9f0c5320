"""Hold onnx.reference to third opinions, on every form that epaudit believes it for.

    python scripts/opinions.py    # needs PyTorch; run it for each new release of onnx

ONNX's node tests are run on the CPU provider too. Operators with windows or states, whose faults
lie in combinations of attributes, are swept against PyTorch. Exits 1 if a believed form differs.
"""

import itertools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
import torch
from node_suite import plain
from onnx import NodeProto, helper
from onnx.backend.test.case.node import collect_testcases

from epaudit.backends.spec.corrections import alone, by_the_book
from epaudit.model import graph
from epaudit.model.specification import CHECKED, is_checked

F = torch.nn.functional
RANDOM, OPSET = np.random.default_rng(0), 19
LIKE = helper.make_model(onnx.GraphProto(), opset_imports=[helper.make_opsetid("", OPSET)])
NEWEST = 11, 24  # the IR version and the opset that the CPU provider is asked for
Form = tuple[NodeProto, dict[str, Any], Callable[[], Any]]  # with the third opinion


def normal(*shape: int) -> Any:
    return torch.from_numpy(RANDOM.standard_normal(shape, np.float32))


def form(op: str, right: Callable[[], Any], *inputs: Any, **attributes: Any) -> Form:
    names = [f"x{n}" * (value is not None) for n, value in enumerate(inputs)]
    feed = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    return helper.make_node(op, names, ["y"], **attributes), feed, right


def windows(
    size: int, side: int, stride: int, dilation: int, pad: int, ceil: int
) -> Iterator[Form]:
    x, w = normal(1, 2, size, size + 1), normal(2, 2, side, side)
    plain = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "dilations": [dilation] * 2}
    padded = plain | {"pads": [pad] * 4}
    pool = x, side, stride, pad
    yield form(
        "MaxPool", lambda: F.max_pool2d(*pool, dilation, bool(ceil)), x, ceil_mode=ceil, **padded
    )
    for counts in (0, 1) if dilation == 1 else ():
        mean = lambda counts=counts: F.avg_pool2d(*pool, bool(ceil), bool(counts))  # noqa: E731
        yield form("AveragePool", mean, x, ceil_mode=ceil, count_include_pad=counts, **padded)
    yield form("Conv", lambda: F.conv2d(x, w, None, stride, pad, dilation), x, w, **padded)
    up = lambda: F.conv_transpose2d(x, w, None, stride, pad, dilation=dilation)  # noqa: E731
    yield form("ConvTranspose", up, x, w, **padded)
    reach = dilation * (side - 1) + 1
    totals = [max(0, (-(-n // stride) - 1) * stride + reach - n) for n in (size + 1, size)]
    ends = [(total // 2, total - total // 2)[:: 1 - 2 * ceil] for total in totals]
    edges, same = [*ends[0], *ends[1]], plain | {"auto_pad": ("SAME_UPPER", "SAME_LOWER")[ceil]}
    slid = stride, 0, dilation
    yield form("Conv", lambda: F.conv2d(F.pad(x, edges), w, None, *slid), x, w, **same)
    low = F.pad(x, edges, value=-torch.inf)
    yield form("MaxPool", lambda: F.max_pool2d(low, side, *slid), x, **same)

    def sums(values: Any, edge: int) -> Any:
        ones = torch.ones(2, 1, side, side)
        return F.conv2d(F.pad(values, edges, value=edge), ones, None, *slid, groups=2)

    average = lambda: sums(x, 0) / sums(torch.ones_like(x), pad)  # noqa: E731
    yield form("AveragePool", average, x, count_include_pad=pad, **same)


def resized(length: int, size: int) -> Iterator[Form]:
    x, sizes = normal(1, 1, length, 3), np.array([1, 1, size, 3])
    for theirs, mode, places in (
        ({"mode": "nearest"}, "nearest", "asymmetric"),
        ({"mode": "bilinear"}, "linear", "half_pixel"),
        ({"mode": "bilinear", "align_corners": True}, "linear", "align_corners"),
    ):
        right = lambda theirs=theirs: F.interpolate(x, (size, 3), **theirs)  # noqa: E731
        how = {"mode": mode, "coordinate_transformation_mode": places, "nearest_mode": "floor"}
        yield form("Resize", right, x, None, None, sizes, **how)


def recurrent(op: str, gates: list[int], layout: int, both: bool) -> Form:
    """`gates` is ONNX's order of them."""
    net, x = (
        getattr(torch.nn, op)(3, 4, batch_first=bool(layout), bidirectional=both),
        normal(2, 5, 3),
    )

    def stacked(*names: str) -> Any:
        ends = ("l0", "l0_reverse")[: 1 + both]
        parts = (
            [getattr(net, f"{n}_{end}").chunk(len(gates))[g] for n in names for g in gates]
            for end in ends
        )
        return torch.stack(list(map(torch.cat, parts))).detach()

    def right() -> Any:
        y = net(x)[0].detach().reshape(2, 5, 1 + both, 4)
        return y if layout else y.transpose(1, 2)

    weights = stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh")
    more = {"linear_before_reset": 1} if op == "GRU" else {}
    way = "bidirectional" if both else "forward"
    return form(op, right, x, *weights, hidden_size=4, layout=layout, direction=way, **more)


def swept() -> Iterator[Form]:
    for each in itertools.product((6, 7), (2, 3), (1, 2, 3), (1, 2), (0, 1), (0, 1)):
        yield from windows(*each)
    for length, size in itertools.product((4, 7, 30), (2, 9, 14)):
        yield from resized(length, size)
    for layout, both in itertools.product((0, 1), (False, True)):
        yield recurrent("LSTM", [0, 3, 1, 2], layout, both)
        yield recurrent("GRU", [1, 0, 2], layout, both)


def outcomes() -> Iterator[tuple[NodeProto, int, bool]]:
    """Each form that both sides can run, with its opset, and whether they agree."""
    for node, feed, right in swept():
        with suppress(Exception):
            yield node, OPSET, _agree([right().numpy()], by_the_book(alone(node, feed, LIKE), feed))
    ort.set_default_logger_severity(4)
    for case in collect_testcases(None):
        if case.model and case.data_sets and len(case.model.graph.node) == 1:
            feed = dict(
                zip(
                    graph.fed_names(case.model.graph),
                    map(plain, case.data_sets[0][0]),
                    strict=False,
                )
            )
            case.model.ir_version = min(case.model.ir_version, NEWEST[0])
            for each in case.model.opset_import:
                each.version = min(each.version, NEWEST[1])
            with suppress(Exception):
                session = ort.InferenceSession(
                    case.model.SerializeToString(), None, ["CPUExecutionProvider"]
                )
                got, expected = session.run(None, feed), case.data_sets[0][1]
                # A result that does not even have the test's shape is no opinion.
                if np.shape(got[0]) == np.shape(plain(expected[0])):
                    agree = _agree(got, by_the_book(case.model, feed))
                    yield case.model.graph.node[0], graph.opset(case.model), agree


def _agree(first: list[Any], second: list[Any]) -> bool:
    pairs = (
        (np.asarray(a, float), np.asarray(b, float)) for a, b in zip(first, second, strict=True)
    )
    return all(
        a.shape == b.shape and np.allclose(a, b, 2e-3, 1e-4 * _size(a), equal_nan=True)
        for a, b in pairs
    )


def _size(array: Any) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=1))


def main() -> int:
    with warnings.catch_warnings(action="ignore"):
        found = [(node, is_checked(node, opset), agree) for node, opset, agree in outcomes()]
    for believed, agree in itertools.product((True, False), repeat=2):
        counts = Counter(node.op_type for node, *both in found if both == [believed, agree])
        title = (
            f"{'believed' if believed else 'not believed'}, and {'agree' if agree else 'differ'}"
        )
        print(f"{title}: {counts.total()}\n  {' '.join(sorted(counts))}")
    print("never tried:", *sorted(CHECKED - {node.op_type for node, _, _ in found}))
    wrong = [node for node, believed, agree in found if believed and not agree]
    print(*map(helper.printable_node, wrong), sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
