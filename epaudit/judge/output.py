"""Gives each output of a run its verdict, with the evidence."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from epaudit.backends import Call
from epaudit.base import replace, some_of
from epaudit.judge import margins, scores
from epaudit.judge.envelope import Envelope
from epaudit.judge.evidence import Evidence
from epaudit.judge.exact import wrong_places
from epaudit.judge.limits import Limits, over_limit
from epaudit.judge.losses import (
    FEW_VALUES,
    Sizes,
    lost_part,
    negligible,
    relative_error,
    without_shifts,
)
from epaudit.judge.spread import Spread, flatten, identical, measure
from epaudit.judge.ties import tie_unit, untangle
from epaudit.model import operators
from epaudit.model.values import Value, Values, name_of
from epaudit.records import Histogram, LocalError, OutputResult, Rounding, Symptom, Verdict

_WHERE = {"count": " in how many values it moves", "outsized": " in its largest values"}


def judge_outputs(
    expected: Values,
    got: Values,
    envelope: Envelope,
    call: Call,
    rounding: Rounding,
    limits: Limits,
    quick: bool = False,
    settles: bool = True,
    usual: Sizes | None = None,
) -> list[OutputResult]:
    """Outputs are matched by name. The envelope is drawn only as far as it is needed.

    With `quick`, any error within the floors of its rows and columns is noise without a draw.
    Unless it `settles`, the draws end once an output is clean, and its excess is an upper bound.
    """
    ordered = untangle(expected, got, tie_unit(rounding), envelope.ranks)
    results = []
    for name, value in expected.items():
        if name not in got:
            results.append(_missing(name))
            continue
        is_moved, size = ordered[name] is not got[name], (usual or {}).get(name, 0)
        pair = _Pair(name, value, ordered[name], rounding, is_moved, limits.logits, size)
        if found := pair.if_same():
            results.append(found)
        elif limit := limits.of(name):
            results.append(pair.by_limit(*limit))
        elif limits.quantised:
            results.append(pair.by_size(envelope.jumps))
        else:
            results.append(pair.by_rounding(envelope, call, limits, quick, settles))
    return results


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
    are_logits: bool
    usual_size: float

    def __post_init__(self) -> None:
        self.expected, self.got = flatten(self.expected_value), flatten(self.got_value)

    @cached_property
    def error(self) -> Spread:
        return measure(self.expected, self.got)

    @cached_property
    def relative(self) -> float | None:
        return relative_error(self.error, self.usual_size)

    def if_same(self) -> OutputResult | None:
        expected, got = self.expected, self.got
        if expected.layout != got.layout or not identical(expected.array, got.array):
            return None
        verdict = Verdict.NOISE if self.reordered else Verdict.IDENTICAL
        reason = "near-tied rows are in another order" if self.reordered else "bit for bit"
        return self._result(verdict, reason, relative_error=0.0, excess=0.0, max_error=0.0)

    def by_limit(self, atol: float, rtol: float) -> OutputResult:
        if found := self._without_magnitudes(False):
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

    def by_size(self, jumps: bool) -> OutputResult:
        if found := self._without_magnitudes(jumps and not self.error.nonfinite):
            return found
        verdict, reason, figures = Verdict.UNSTABLE, "", dict[str, Any](basis="quantisation")
        if self._is_far():
            reason = f"quantisation moves it {self._distance()}"
        elif not self.are_logits and (part := lost_part(self.expected.array, self.got.array)):
            slices = some_of(list(map(str, part.slices)), 6)
            reason = (
                f"quantisation loses {slices} along axis {part.axis}, by up to {part.error:.0%}"
            )
            error = abs(float(self.got.array[part.worst]) - float(self.expected.array[part.worst]))
            figures["local"] = LocalError(index=part.worst, error=error, allowed=error / 2)
        else:
            verdict, reason = Verdict.NOISE, "a small loss to quantisation"
        return self._measured(verdict, reason, math.nan, **figures)

    def by_rounding(
        self, envelope: Envelope, call: Call, limits: Limits, quick: bool, settles: bool
    ) -> OutputResult:
        if limits.lacks_float64 and self._is_as_exact_as_its_precision():
            self.rounding = margins.NARROWED.get(self.rounding, self.rounding)
        evidence = self._evidence(envelope, self.rounding)
        evidence.gather(call, quick, settles)
        result = self.by_evidence(evidence)
        if limits.any_kernels and result.verdict.fault and result.symptom == "values":
            result = self._by_quicker_kernels(envelope, call) or result
        is_plain = isinstance(self.expected_value, np.ndarray) and self.error.continuous
        if quick or call.link or result.verdict.fault or not is_plain or result.excess is None:
            return result
        return self._by_exact_values(envelope, call) or result

    def _is_as_exact_as_its_precision(self) -> bool:
        """Of float64. A larger error shows that the model needs that type, and stays a fault."""
        usual = margins.THRESHOLD * 2.0 ** -margins.BITS[self.rounding].contraction
        return name_of(self.expected.array) == "float64" and (self.relative or math.inf) <= usual

    def _evidence(self, envelope: Envelope, rounding: Rounding) -> Evidence:
        return Evidence(self.name, self.expected, self.got, self.error, envelope, rounding)

    def _by_quicker_kernels(self, envelope: Envelope, call: Call) -> OutputResult | None:
        """Their envelope is wide enough to hide a fault, so the error must lie well within it."""
        coarser, how = margins.QUICKER_KERNELS.get(self.rounding, (None, ""))
        if not (coarser and self.error.continuous):
            return None
        has_tanh = not envelope.operators.isdisjoint(operators.WITH_TANH)
        if not (self._is_scatter() if coarser == "fp16 sums" else has_tanh):
            return None
        (evidence := self._evidence(envelope, coarser)).settle(call)
        result = self.by_evidence(evidence)
        if result.verdict.fault or (result.excess or 0) > margins.SETTLED:
            return None
        return replace(result, reason=f"{result.reason}, if it {how}")

    def _is_scatter(self) -> bool:
        """Whether its error is all over it and in no one direction, as that of narrow sums is.

        Each value counts by its own size, or the few largest would decide it by chance.
        """
        is_finite = np.isfinite(self.expected.array)
        right, got = (side.array[is_finite].astype(float) for side in (self.expected, self.got))
        if not (level := np.abs(right).mean()):
            return False
        sizes = np.maximum(np.abs(right), level)
        errors, values = (got - right) / sizes, right / sizes
        norm, in_line = np.linalg.norm(errors), abs(errors @ values) / np.linalg.norm(values)
        most = max(margins.SCATTER_PEAK / math.sqrt(errors.size), margins.SCATTER_MOST)
        return bool(np.abs(errors).max() <= most * norm and in_line < margins.IN_LINE * norm)

    def _by_exact_values(self, envelope: Envelope, call: Call) -> OutputResult | None:
        expected, got = self.expected.array, self.got.array
        if not (
            wrong := wrong_places(self.name, expected, got, envelope, call, self.rounding)
        ).size:
            return None
        index = tuple(map(int, np.unravel_index(wrong[0], expected.shape)))
        error = float(abs(got[index].item() - expected[index].item()))
        reason = (
            f"{wrong.size:,} of the values that no rounding touches differ, as at {list(index)}"
        )
        local = LocalError(index=index, error=error, allowed=0)
        return self._measured(Verdict.DIVERGED, reason, math.inf, local=local, basis="floor")

    def by_evidence(self, evidence: Evidence) -> OutputResult:
        if found := self._without_magnitudes(evidence.breaks):
            return found
        whole, local, error = evidence.whole, evidence.local, self.error
        ratio = max(whole.ratio, local.ratio)
        figures: dict[str, Any] = {
            "basis": evidence.basis,
            "allowed_max": margins.THRESHOLD * whole.peak,
            "allowed_l2": whole.l2 * margins.THRESHOLD ** (1 if error.continuous else 0.5),
        }
        if whole.ratio <= margins.THRESHOLD < local.ratio:
            index = tuple(map(int, np.unravel_index(local.position, self.expected.array.shape)))
            figures["local"] = LocalError(index=index, error=local.error, allowed=local.allowed)
        if ratio > margins.THRESHOLD:
            reason = self._fault(evidence, figures.get("local"))
            return self._measured(Verdict.DIVERGED, reason, ratio, **figures)
        matters = error.peak * error.scale > negligible(evidence.envelope.approximates)
        if matters and self._is_far():
            reason = f"rounding at {self.rounding} alone moves it {self._distance()}"
            return self._measured(Verdict.UNSTABLE, reason, ratio, **figures)
        reason = "near-tied rows are in another order" if self.reordered else "within rounding"
        return self._measured(Verdict.NOISE, reason, ratio, **figures)

    def _is_far(self) -> bool:
        """Too far to vouch for, whatever the reason."""
        if (relative := self.relative) is None or relative <= margins.UNSTABLE:
            return relative is None
        arrays = self.expected.array, self.got.array
        return not self.are_logits or without_shifts(*arrays) > margins.UNSTABLE

    def _distance(self) -> str:
        if self.relative is None:
            return "away from zero"
        if self.relative > 1 and self.error.continuous and self.error.size <= FEW_VALUES:
            return f"by up to {self.error.peak * self.error.scale:.2g}, from values near zero"
        return f"by {self.relative:.0%}"

    def _fault(self, evidence: Evidence, local: LocalError | None) -> str:
        against = (
            "a fixed tolerance allows" if evidence.basis == "fallback" else "rounding explains"
        )
        error, whole = self.error, evidence.whole
        if not error.continuous:
            moved = f"far more than {against}" if whole.l2 else "and rounding moves none"
            moved = f"and the one at {list(local.index)} is no near-tie" if local else moved
            return f"{error.differing:,} of {error.size:,} values differ, {moved}"
        if local:
            times = f"{_times(evidence.local.ratio)} what {against} there"
            return f"the error at {list(local.index)}, {local.error:.2g}, is {times}"
        size = f"error {error.relative:.1e}" if error.relative else "the error"
        is_single = name_of(self.expected.array) == "float64" and (error.relative or 1) < 2e-7
        where = _WHERE.get(whole.measure, "") + ", as if it were computed in float32" * is_single
        return f"{size} is {_times(whole.ratio)} what {against}{where}"

    def _without_magnitudes(self, moves: bool) -> OutputResult | None:
        """Types, shapes and NaN positions come before any norm. `moves`: rounding does that too."""
        found, wanted = name_of(self.got.array), name_of(self.expected.array)
        symptom: Symptom
        if self.expected.layout != self.got.layout:
            symptom = "shape"
            reason = f"the shape is {self.got.layout[:80]}, not {self.expected.layout[:80]}"
        elif found != wanted:
            symptom, reason = "dtype", f"the type is {found}, not {wanted}"
        elif count := self.error.nonfinite:
            symptom = "nonfinite"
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
        figures: dict[str, Any] = {"relative_error": self.relative, "worst_index": index}
        if expected.dtype.kind in "iu" and expected.itemsize > 2:
            figures["max_error"] = over_limit(expected, got, 1, 0)
        elif name_of(expected) != "string":
            figures["max_error"] = error.peak * error.scale
        if error.continuous and error.l2 and error.reference_peak:
            rms = error.l2 / math.sqrt(error.size)
            figures["psnr"] = 20 * (math.log10(error.reference_peak) - math.log10(rms))
        if error.continuous and error.counts:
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
