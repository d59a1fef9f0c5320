"""Gives each output of a run its verdict, with the evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from epaudit.core.run import Call
from epaudit.model.rounding import APPROXIMATION
from epaudit.model.values import FP16_TINY, Value, Values, name_of
from epaudit.records import Histogram, OutputResult, Rounding, Symptom, Verdict
from epaudit.verdict import margins, scores
from epaudit.verdict.excess import Draw, Excess, Floor, Moved, continuous_excess, discrete_excess
from epaudit.verdict.limits import Limits, over_limit
from epaudit.verdict.spread import Spread, flatten, identical, is_continuous, measure
from epaudit.verdict.ties import tie_unit, untangle

_SMALLEST_NORMAL = 2.0**-126  # of float32. Many kernels flush what lies below it to zero.
_WHERE = {
    "lane": " in one column or channel",
    "count": " in how many values it moves",
    "outsized": " in its largest values",
}


class Envelope(Protocol):
    """How far rounding moves a graph's outputs, and what kind of graph it is."""

    ranks: bool  # it sorts rows by score
    approximates: bool  # it has functions with a fixed absolute error

    @property
    def jumps(self) -> bool:
        """Whether a rounding error can make an output move in steps."""

    @property
    def jumps_once(self) -> bool:
        """Whether near-ties keep their places: no jump feeds another, or shifts what follows."""

    def draws(self, call: Call, rounding: Rounding, count: int) -> list[Draw]:
        """The first `count` rounded runs of the call; fewer if there are no more."""


def judge_outputs(
    expected: Values,
    got: Values,
    envelope: Envelope,
    call: Call,
    rounding: Rounding,
    limits: Limits,
) -> list[OutputResult]:
    """Outputs are matched by name. The envelope is drawn only as far as it is needed."""
    ordered, _ = untangle(expected, got, tie_unit(rounding), envelope.ranks)
    results = []
    for name, value in expected.items():
        if name not in got:
            results.append(_missing(name))
            continue
        pair = _Pair(name, value, ordered[name], rounding, ordered[name] is not got[name])
        limit = limits.of(name)
        results.append(pair.by_limit(*limit) if limit else _by_envelope(pair, envelope, call))
    return results


def _by_envelope(pair: "_Pair", envelope: Envelope, call: Call) -> OutputResult:
    result = pair.by_draws([], "floor")
    if result.verdict.clean or result.symptom == "dtype":
        return result
    count = 0
    while len(draws := envelope.draws(call, pair.rounding, count + 1)) > count:
        count += 1
        result = pair.by_draws(draws, "envelope", envelope.approximates, envelope.jumps_once)
        if result.verdict is not Verdict.DIVERGED or (
            not envelope.jumps and pair.hopeless(result, count)
        ):
            break
    if result.symptom in (None, "values") and not pair.moves(draws):
        return pair.by_draws([], "fallback", envelope.approximates)
    return result


def _missing(name: str) -> OutputResult:
    return OutputResult(
        name=name,
        verdict=Verdict.DIVERGED,
        relative_error=None,
        excess=None,
        reason="the target does not return it",
        symptom="shape",
    )


@dataclass
class _Pair:
    name: str
    expected_value: Value = field(repr=False)
    got_value: Value = field(repr=False)
    rounding: Rounding
    reordered: bool

    def __post_init__(self) -> None:
        self.expected, self.got = flatten(self.expected_value), flatten(self.got_value)
        self.continuous = is_continuous(self.expected.array)
        same_layout = self.expected.layout == self.got.layout
        self.same = same_layout and identical(self.expected.array, self.got.array)

    @cached_property
    def error(self) -> Spread:
        return measure(self.expected, self.got)

    def moves(self, draws: Sequence[Draw]) -> list[Moved]:
        moved = (Moved(d.outputs[self.name], d.gain) for d in draws if self.name in d.outputs)
        return [move for move in moved if move.spread.comparable]

    def hopeless(self, result: OutputResult, draws: int) -> bool:
        """Whether more draws of a smooth graph could still explain the error."""
        if result.excess is None:
            return draws >= 2
        norms = [
            (self.error.l2, self.error.peak),
            (result.allowed_l2 or 0, result.allowed_max or 0),
        ]
        large = all(l2 >= peak * math.sqrt(margins.HOPELESS_VALUES) for l2, peak in norms)
        return result.excess > margins.HOPELESS_EXCESS ** (1 if large else 2)

    def by_limit(self, atol: float, rtol: float) -> OutputResult:
        if found := self._without_magnitudes([]):
            return found
        if name_of(self.expected.array) == "string":
            ratio = math.inf if self.error.differing else 0.0
        else:
            ratio = over_limit(self.expected.array, self.got.array, atol, rtol)
        limit = f"your limit (atol {atol:g}, rtol {rtol:g})"
        allowed = atol + rtol * self.error.reference_peak * self.error.scale
        figures: dict[str, Any] = {"basis": "limit", "allowed_max": allowed}
        if ratio <= 1:
            return self._measured(Verdict.NOISE, f"within {limit}", ratio, **figures)
        return self._measured(Verdict.DIVERGED, f"{_times(ratio)} {limit}", ratio, **figures)

    def by_draws(
        self,
        draws: Sequence[Draw],
        basis: str,
        approximates: bool = False,
        by_position: bool = False,
    ) -> OutputResult:
        if found := self._without_magnitudes(draws):
            return found
        moves = self.moves(draws)
        if self.continuous:
            moves = [move for move in moves if move.gain < margins.MAPPING_GAIN]
            excess = continuous_excess(self.error, moves, self._floor(basis))
        else:
            excess = discrete_excess(self.error, moves, by_position)
        # A fallback tolerance is no measurement, so the envelope's name is not used for it.
        against = "the fallback tolerance" if basis == "fallback" else "the envelope"
        figures: dict[str, Any] = {
            "basis": basis,
            "allowed_max": margins.THRESHOLD * excess.peak,
            "allowed_l2": excess.l2
            * (margins.THRESHOLD if self.continuous else margins.THRESHOLD**0.5),
        }
        if excess.ratio > margins.THRESHOLD:
            return self._measured(
                Verdict.DIVERGED, self._fault(excess, against), excess.ratio, **figures
            )
        relative, largest = self.error.relative, self.error.peak * self.error.scale
        negligible = largest <= margins.THRESHOLD * (
            APPROXIMATION if approximates else _SMALLEST_NORMAL
        )
        if (relative is None or relative > margins.UNSTABLE) and not negligible:
            moved = "away from zero" if relative is None else f"by {relative:.0%}"
            reason = f"rounding at {self.rounding} alone moves it {moved}"
            return self._measured(Verdict.UNSTABLE, reason, excess.ratio, **figures)
        reason = "near-tied rows are in another order" if self.reordered else "within rounding"
        return self._measured(Verdict.NOISE, reason, excess.ratio, **figures)

    def _floor(self, basis: str) -> Floor:
        contraction, other, *_ = margins.BITS[self.rounding]
        dtype = name_of(self.expected.array)
        own = margins.OUTPUT_BITS.get(dtype, other)
        relative = 2.0 ** -min(own, other)
        if basis == "fallback":
            bits = min(own, contraction)
            count = margins.FALLBACK_ROUNDINGS_FP32 if bits == 20 else margins.FALLBACK_ROUNDINGS
            relative = 2.0**-bits * count
        if "fp16" in self.rounding or dtype == "float16":
            return Floor(relative, FP16_TINY)
        return Floor(relative, 0.0 if dtype == "float64" else _SMALLEST_NORMAL)

    def _fault(self, excess: Excess, against: str) -> str:
        error = self.error
        if not self.continuous:
            moved = f"far more than {against} allows" if excess.l2 else "and rounding moves none"
            moved = "some where rounding moves none" if excess.measure == "position" else moved
            return f"{error.differing:,} of {error.size:,} values differ, {moved}"
        size = f"error {self.error.relative:.1e}" if self.error.relative else "the error"
        return f"{size} is {_times(excess.ratio)} {against}{_WHERE.get(excess.measure, '')}"

    def _without_magnitudes(self, draws: Sequence[Draw]) -> OutputResult | None:
        """Bits, types, shapes and NaN positions come before any norm."""
        if self.same:
            verdict = Verdict.NOISE if self.reordered else Verdict.IDENTICAL
            reason = "near-tied rows are in another order" if self.reordered else "bit for bit"
            return self._result(verdict, reason, relative_error=0.0, excess=0.0, max_error=0.0)
        usable = (draw for draw in draws if draw.gain < margins.MAPPING_GAIN)
        seen = [draw.outputs[self.name] for draw in usable if self.name in draw.outputs]
        found, wanted = name_of(self.got.array), name_of(self.expected.array)
        symptom: Symptom
        if self.expected.layout != self.got.layout:
            symptom, moves = "shape", any(not spread.comparable for spread in seen)
            reason = f"the shape is {self.got.layout[:80]}, not {self.expected.layout[:80]}"
        elif found != wanted:
            symptom, moves, reason = "dtype", False, f"the type is {found}, not {wanted}"
        elif count := self.error.nonfinite:
            symptom = "nonfinite"
            moves = any(spread.nonfinite * margins.THRESHOLD >= count for spread in seen)
            reason = f"NaN or infinity differs at {count:,} of {self.error.size:,} positions"
        else:
            return None
        return self._result(
            Verdict.UNSTABLE if moves else Verdict.DIVERGED,
            f"{reason}; rounding at {self.rounding} can do that" if moves else reason,
            relative_error=None,
            excess=None,
            symptom=symptom,
            worst_index=self._worst_index() if symptom == "nonfinite" else (),
        )

    def _worst_index(self) -> tuple[int, ...]:
        array = self.expected.array
        flat = self.error.worst // (2 if array.dtype.kind == "c" else 1)
        return tuple(map(int, np.unravel_index(flat, array.shape)))

    @cached_property
    def _figures(self) -> dict[str, Any]:
        error, expected, got = self.error, self.expected.array, self.got.array
        index = self._worst_index()
        figures: dict[str, Any] = {"relative_error": self.error.relative, "worst_index": index}
        if expected.dtype.kind in "iu" and expected.itemsize > 2:
            figures["max_error"] = over_limit(expected, got, 1, 0)
        elif name_of(expected) != "string":
            figures["max_error"] = error.peak * error.scale
        if self.continuous and error.l2 and error.reference_peak:
            rms = error.l2 / math.sqrt(error.size)
            figures["psnr"] = 20 * (math.log10(error.reference_peak) - math.log10(rms))
        if self.continuous and error.counts:
            low, shift = min(error.counts), round(math.log2(error.scale))
            counts = tuple(error.counts.get(e, 0) for e in range(low, max(error.counts) + 1))
            figures["histogram"] = Histogram(
                low=low + shift, counts=counts, exact=error.size - sum(counts)
            )
        if scores.looks_like_scores(self.name, expected):
            figures["top_k"] = scores.top_k(expected, got)
        return figures | {"cosine": error.cosine}

    def _measured(
        self, verdict: Verdict, reason: str, ratio: float, **figures: Any
    ) -> OutputResult:
        symptom = None if verdict.clean else "values"
        excess = ratio if math.isfinite(ratio) else None
        return self._result(
            verdict, reason, symptom=symptom, excess=excess, **self._figures, **figures
        )

    def _result(self, verdict: Verdict, reason: str, **figures: Any) -> OutputResult:
        array = self.expected.array
        return OutputResult(
            name=self.name,
            verdict=verdict,
            reason=reason,
            dtype=name_of(array),
            shape=array.shape,
            reordered=self.reordered,
            **figures,
        )


def _times(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "beyond"
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x" if ratio < 1e5 else f"{ratio:.0e}x"
