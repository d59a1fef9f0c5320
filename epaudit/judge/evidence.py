"""Takes rounded runs for one output until they explain its error, or cannot."""

import math
from functools import cached_property
from typing import Literal

from epaudit.backends import Call, read_values
from epaudit.judge import margins
from epaudit.judge.envelope import Envelope
from epaudit.judge.excess import Excess, Floor, Moved, continuous_excess, discrete_excess
from epaudit.judge.integers import NearTies
from epaudit.judge.parts import Local, Parts, distance
from epaudit.judge.spread import Flat, Spread, flatten, measure
from epaudit.model.rounding import APPROXIMATION, DOUBLE_BITS, Step
from epaudit.model.values import FP16_TINY, SMALLEST_NORMAL, Array, name_of
from epaudit.records import Rounding


class Evidence:
    """After `gather`: the excess of the output as a `whole`, and the worst `local` one.

    `breaks` says that rounding too changes its shape, or where it is finite.
    """

    def __init__(
        self,
        name: str,
        expected: Flat,
        got: Flat,
        error: Spread,
        envelope: Envelope,
        rounding: Rounding,
    ) -> None:
        self.name, self.expected, self.got, self.error = name, expected, got, error
        self.envelope, self.rounding = envelope, rounding
        self.basis: Literal["floor", "envelope", "fallback"] = "floor"
        self.whole, self.local, self.breaks = Excess(0, "norm", 0, 0), Local(0), False
        self._moves: list[Moved] = []

    def gather(self, call: Call, quick: bool, settles: bool) -> None:
        """`quick` and `settles` are as `judge_outputs` takes them."""
        # No figure is shown of a clean variation, so none need settle.
        settled = margins.THRESHOLD if quick or call.variation else margins.SETTLED
        error = self.error
        if not error.comparable or error.nonfinite:
            self._see_if_it_breaks(call)
        elif error.differing and not (
            error.continuous and (self._within_floors(settled, quick) or self._is_gross(call))
        ):
            self._draw(call, settled if settles else margins.THRESHOLD)

    def settle(self, call: Call) -> None:
        """In place of `gather`, for an error that is finite: draw until its figure is settled."""
        self._draw(call, margins.SETTLED)

    def _schedule(self) -> list[Step]:
        return list(margins.JUMPING_DRAWS if self.envelope.jumps else margins.SMOOTH_DRAWS)

    def _see_if_it_breaks(self, call: Call) -> None:
        if self.expected.layout == self.got.layout and not self.error.comparable:
            return  # no rounding changes a type
        for step in self._schedule()[: None if self.envelope.jumps else 2]:
            draw = self.envelope.draw(call, self.rounding, step)
            if draw and (pair := draw.of(self.name)):
                spread, count = draw.spread(self.name, pair), self.error.nonfinite
                more = spread.nonfinite * margins.THRESHOLD >= count
                if more if count else not spread.comparable:
                    self.breaks = True
                    return

    def _within_floors(self, settled: float, quick: bool) -> bool:
        """A small value is only excused by its neighbours where a floor is far below any use."""
        floor = self._floor()
        self.whole = continuous_excess(self.error, [], floor)
        if self.whole.ratio > settled:
            return False
        parts = self._parts(floor)
        errors = self._distance
        self.local = parts.worst(errors)
        is_fine = floor.relative <= 2.0 ** -margins.BITS["fp32"].other
        trusted = quick or (is_fine and not parts.loses(errors))
        return self.local.ratio <= settled and (trusted or parts.keeps(errors, settled))

    def _is_gross(self, call: Call) -> bool:
        """Whether one rounded run is so much nearer than the target that no other could matter."""
        least = margins.HOPELESS_EXCESS * 2.0 ** -margins.BITS[self.rounding].contraction
        if (self.error.relative or 0) < least or self.envelope.jumps:
            return False
        moved = self.envelope.glance(call, self.rounding)
        if (value := read_values(moved, {self.name}).get(self.name) if moved else None) is None:
            return False
        spread = measure(self.expected, flatten(value))
        self.whole = continuous_excess(self.error, [Moved(spread, 1)], self._floor())
        if not spread.comparable or spread.nonfinite or not self._hopeless():
            return False
        self.basis, self.local = "envelope", Local(0)
        return True

    def _draw(self, call: Call, settled: float) -> None:
        error, expected, got, floor = self.error, self.expected.array, self.got.array, self._floor()
        plain, local = self._schedule(), list(margins.LOCAL_DRAWS)
        parts = self._parts(floor) if error.continuous else None
        ties = None if parts else NearTies(self.name, expected, got, self.envelope, floor)
        local += margins.MAPPING_DRAWS if ties else ()
        steps = plain
        while steps:
            step = steps.pop(0)
            draw = self.envelope.draw(call, self.rounding, step)
            pair = draw.of(self.name) if draw else None
            if not (draw and pair and pair[0].layout == pair[1].layout == self.expected.layout):
                steps = steps or plain
                continue
            self.basis, (before, after) = "envelope", pair
            if not step.local:
                self._moves.append(Moved(draw.spread(self.name, pair), step.gain))
            if parts:
                parts.add(before.array, after.array, step.gain)
                self.whole = continuous_excess(error, self._moves, floor)
            elif ties:
                ties.add(before.array, after.array, draw, step.gain)
                self.whole = discrete_excess(error, self._moves)
            if self.whole.ratio > margins.THRESHOLD:
                self.local, steps = Local(0), [] if self._hopeless() else plain
                continue
            if parts:
                self.local = parts.worst(self._distance)
            elif ties:
                left = ties.unexcused()
                self.local = Local(math.inf, int(left[0]), 1) if left.size else Local(0)
            steps = (local or plain) if self.local.ratio > settled else []
            steps = plain if plain and self.whole.ratio > settled else steps
        if self.basis != "envelope":
            self._fall_back()

    def _hopeless(self) -> bool:
        """Whether more draws of a smooth graph could not explain the error."""
        error, whole = self.error, self.whole
        norms = [(error.l2, error.peak), (whole.l2, whole.peak)]
        large = all(l2 >= peak * math.sqrt(margins.HOPELESS_VALUES) for l2, peak in norms)
        beyond = whole.ratio > margins.HOPELESS_EXCESS ** (1 if large else 2)
        return beyond and not self.envelope.jumps

    def _fall_back(self) -> None:
        self.basis = "fallback"
        if not self.error.continuous:
            self.whole = discrete_excess(self.error, [])
            return
        floor = self._floor()
        self.whole = continuous_excess(self.error, [], floor)
        coarse = floor.absolute + APPROXIMATION * self.envelope.approximates
        parts = self._parts(floor._replace(absolute=coarse))
        self.local = parts.worst(self._distance)

    @cached_property
    def _distance(self) -> Array:
        return distance(self.expected.array, self.got.array)

    def _parts(self, floor: Floor) -> Parts:
        return Parts(self.expected.array, floor, margins.PART_STILL * self.envelope.computes)

    def _floor(self) -> Floor:
        contraction, other, *_ = margins.BITS[self.rounding]
        dtype = name_of(self.expected.array)
        if dtype == "float64" and margins.BITS[self.rounding].narrows:
            dtype = "float32"
        own = margins.OUTPUT_BITS.get(dtype, other)
        relative = 2.0 ** -(DOUBLE_BITS if dtype == "float64" else min(own, other))
        if self.basis == "fallback":
            bits = min(own, contraction)
            count = margins.FALLBACK_ROUNDINGS_FP32 if bits == 20 else margins.FALLBACK_ROUNDINGS
            relative = 2.0**-bits * count
        if dtype == "float64":
            return Floor(relative)
        is_narrow = "fp16" in self.rounding or dtype == "float16"
        return Floor(relative, FP16_TINY if is_narrow else SMALLEST_NORMAL)
