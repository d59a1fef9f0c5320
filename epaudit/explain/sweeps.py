"""Reads the samples of a --dim sweep for the size at which a difference begins."""

from collections.abc import Sequence

# TF32 keeps 13 bits fewer than fp32, so where it is used the error grows far more than this.
TF32_GAIN = 16
_FP32_ERROR = 2.0**-23


def shows_tf32(error: float | None, without: float | None) -> bool:
    return (error or 0.0) > TF32_GAIN * max(without or 0.0, _FP32_ERROR)


def onset(labels: Sequence[str], affected: Sequence[bool]) -> str | None:
    """The first size that is affected, if an earlier one is not."""
    hit = {label for label, is_hit in zip(labels, affected, strict=False) if is_hit}
    first = next((label for label in labels if label in hit), None)
    return first if first and first != labels[0] else None
