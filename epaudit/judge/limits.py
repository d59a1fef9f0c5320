"""What a run is held to beside its target's rounding: the user's tolerances, a copy's precision."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import Struct

from epaudit.backends.target import Traits
from epaudit.base import EpauditError, listed, replace
from epaudit.base.parsing import EVERY_OUTPUT
from epaudit.judge import margins
from epaudit.model.values import Array
from epaudit.records import Rounding

_BLOCK = 1 << 18


class Limits(Struct, frozen=True):
    """By output name, or for EVERY_OUTPUT."""

    atol: Mapping[str, float] = {}
    rtol: Mapping[str, float] = {}
    stored_in: Rounding = "fp32"  # of a converted copy
    quantised: bool = False  # it is, and its original is not
    any_kernels: bool = False  # the target may add up in fp16, or approximate more coarsely
    lacks_float64: bool = False  # so an output of that type may be as coarse as any other
    logits: bool = False  # a shift of a whole row changes nothing, so it makes no error too large

    def on(self, traits: Traits) -> "Limits":
        """With what such a runtime may do."""
        return replace(self, any_kernels=traits.picks_kernels, lacks_float64=traits.lacks_float64)

    def coarsest(self, rounding: Rounding) -> Rounding:
        return min((rounding, self.stored_in), key=lambda each: sum(margins.BITS[each][:4]))

    def check(self, outputs: list[str]) -> None:
        for flag, limits in (("--atol", self.atol), ("--rtol", self.rtol)):
            for name, value in limits.items():
                if name not in (EVERY_OUTPUT, *outputs):
                    raise EpauditError(
                        f"{flag}: the model has no output {name!r}; it has {listed(outputs)}"
                    )
                if not 0 <= value < math.inf:
                    raise EpauditError(f"{flag} is {value}; give a finite number, 0 or more")

    def for_cut(self, outputs: Iterable[str]) -> "Limits":
        """A limit is in the units of the model's outputs, and says nothing of values inside it."""
        limits = {name: limit for name in outputs if (limit := self.of(name))}
        atol, rtol = ({name: limit[side] for name, limit in limits.items()} for side in (0, 1))
        return Limits(atol, rtol)

    def of(self, output: str) -> tuple[float, float] | None:
        atol, rtol = (d.get(output, d.get(EVERY_OUTPUT)) for d in (self.atol, self.rtol))
        return None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)


def over_limit(expected: Array, got: Array, atol: float, rtol: float) -> float:
    """The largest |got - expected| / (atol + rtol * |expected|), as numpy.allclose has it."""
    largest = 0.0
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    first, second = expected.reshape(-1), got.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, first.size, _BLOCK):
            a, b = first[start : start + _BLOCK], second[start : start + _BLOCK]
            if a.dtype.kind in "iu":  # float64 cannot tell large integers apart
                error = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}").astype(wide)
            else:
                error = np.abs(b.astype(wide) - a.astype(wide))
            ratios = error / (atol + rtol * np.abs(a.astype(wide)))
            largest = max(largest, float(ratios.max(initial=0, where=error > 0)))
    return largest


NO_LIMITS = Limits()
