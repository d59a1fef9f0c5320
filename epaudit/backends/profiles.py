"""The range of input shapes that an engine is built for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epaudit.backends.run import Call
from epaudit.backends.target import Profile, Target
from epaudit.backends.values import dynamic_shapes, read_values, shapes_in
from epaudit.base import shape_text


class Bounds(NamedTuple):
    """What one profile of an engine takes.

    `values` are those of the inputs that are shapes. TensorRT 8 only tells the first of each.
    """

    shapes: Profile
    values: Profile

    def outside(self, call: Call) -> str:
        """In words, the first input of the call that it does not take; or nothing."""
        shapes, values = shapes_in(reversed(call.inputs)), read_values(call.inputs, self.values)
        numbers = {
            name: (*np.ravel(np.asarray(each)).tolist()[: len(self.values[name][0])],)
            for name, each in values.items()
        }
        for verb, given, profile in (("is", shapes, self.shapes), ("holds", numbers, self.values)):
            for name, bounds in profile.items():
                if name in given and not fits(given[name], bounds):
                    takes = " to ".join(dict.fromkeys(map(shape_text, (bounds[0], bounds[-1]))))
                    return f"{name!r} {verb} {shape_text(given[name])}, and it takes {takes}"
        return ""


def profile_of(target: Target, calls: Sequence[Call]) -> Profile:
    """The target's own, where the calls fit it: another profile would have other kernels."""
    seen: dict[str, list[tuple[int, ...]]] = {}
    for call in calls:
        for name, shape in dynamic_shapes(target, call).items():
            seen.setdefault(name, []).append(shape)
    if all(fits(shape, target.profile.get(n)) for n, shapes in seen.items() for shape in shapes):
        return {name: target.profile[name] for name in seen}
    usual = max(1, sum(not call.variation for call in calls))
    return {
        name: tuple(
            tuple(map(pick, zip(*some, strict=False)))
            for pick, some in ((min, shapes), (max, shapes[:usual]), (max, shapes))
        )
        for name, shapes in seen.items()
    }


def fits(shape: tuple[int, ...], bounds: Sequence[tuple[int, ...]] | None) -> bool:
    if not bounds or len(bounds[0]) != len(shape):
        return False
    return all(
        low <= size <= high for low, size, high in zip(bounds[0], shape, bounds[-1], strict=True)
    )
