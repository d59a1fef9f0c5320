"""Proposes sizes from the graph's own numbers, for a model that refuses every usual one."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping

from onnx import ModelProto, TensorProto

from epaudit.inputs.sizes import Knob
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.signature import Slot
from epaudit.model.weights import to_array

# Strides hide a picture's side from the graph.
_SIDES = (28, 32, 48, 96, 112, 128, 160, 192, 227, 240, 299, 320, 416, 448, 512)
_LARGEST, _LARGEST_SIDE, _COMBINED = 1 << 17, 1280, 12


def proposals(
    model: ModelProto | None, slots: list[Slot], knobs: Mapping[str, Knob], refusal: str
) -> Iterator[dict[str, int]]:
    """The likeliest first. `refusal` is the reference's message, which often has the size."""
    said = [int(number) for number in re.findall(r"(?<![\w.:])\d+", refusal)]
    fixed = {math.prod(d for d in slot.dims or () if isinstance(d, int)) for slot in slots}
    known = [*_numbers(model), *said] if model else said
    shares = (n // part for n in known for part in fixed if part > 1 and n % part == 0)
    roots = (math.isqrt(n) for n in known if math.isqrt(n) ** 2 == n)
    numbers = [n for n in dict.fromkeys([*known, *shares, *roots, *_SIDES]) if 1 < n <= _LARGEST]
    single = {name: 1 for name, knob in knobs.items() if knob.meaning == "batch"}
    groups = [
        [name for name, k in knobs.items() if k.meaning == knob.meaning] for knob in knobs.values()
    ]
    groups = list(map(list, dict.fromkeys(map(tuple, [*groups, *([name] for name in knobs)]))))

    def is_modest(sizes: Mapping[str, int]) -> bool:
        sides = (n for name, n in sizes.items() if knobs[name].meaning in ("side", "depth"))
        return max(sides, default=0) <= _LARGEST_SIDE and math.prod(sizes.values()) <= 32 * _LARGEST

    alone = (single | dict.fromkeys(group, number) for number in numbers for group in groups)
    several = [name for name in knobs if name not in single] if len(knobs) > 2 else list(knobs)
    each = itertools.product(numbers[:_COMBINED], repeat=len(several))
    combined = (single | dict(zip(several, sizes, strict=True)) for sizes in each)
    ones = (
        single | dict.fromkeys(group, 1) for group in groups
    )  # which broadcast, and so fit often
    return filter(is_modest, itertools.chain(alone, combined if several[1:] else (), ones))


def _numbers(model: ModelProto) -> Iterator[int]:
    """The shapes that nodes ask for, and the sizes of their weights, in the order of the graph."""
    main = editable(model).graph
    weights = {t.name: t for scope in graph.all_graphs(main) for t in scope.initializer}
    for node in graph.all_nodes(main):
        for tensor in (weights[name] for name in node.input if name in weights):
            if tensor.data_type == TensorProto.INT64 and math.prod(tensor.dims) <= 8:
                sizes = [int(size) for size in to_array(tensor).ravel() if 0 < size <= _LARGEST]
                yield from (math.prod(sizes), *sizes, sum(sizes))
            else:
                yield from tensor.dims
