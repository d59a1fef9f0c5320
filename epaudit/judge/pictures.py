"""Small pictures of an image-like output: the reference, the target and their difference."""

import io

import numpy as np
from PIL import Image

from epaudit.model.values import Array, name_of
from epaudit.records import Pictures

_SHORTEST_SIDE, _THUMBNAIL = 16, 256


def pictures_of(expected: Array, got: Array, worst: tuple[int, ...]) -> Pictures | None:
    """Of the plane that holds the worst value."""
    shape = expected.shape
    if shape != got.shape or not 2 <= len(shape) <= 4 or not expected.size:
        return None
    if name_of(expected) == "string" or expected.dtype.kind == "c":
        return None
    channels_last = len(shape) > 2 and shape[-1] <= 4
    axes = range(len(shape) - 2 - channels_last, len(shape) - channels_last)
    sides = sorted(shape[axis] for axis in axes)
    # Fewer than four axes are more often tokens by features than a picture.
    if sides[0] < _SHORTEST_SIDE or sides[1] > sides[0] * (8 if len(shape) == 4 else 2):
        return None
    at = worst or (0,) * len(shape)
    index = tuple(slice(None) if axis in axes else at[axis] for axis in range(len(shape)))
    with np.errstate(all="ignore"):
        a, b = (array[index].astype(np.float64) for array in (expected, got))
        finite = a[np.isfinite(a)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(b - a))
        largest = error[np.isfinite(error)].max(initial=0)
        where = ", ".join(":" if isinstance(part, slice) else str(part) for part in index)
        return Pictures(
            reference=_png(a, low, high),
            target=_png(b, low, high),
            difference=_png(error, 0, largest),
            caption=f"[{where}]: black to white is {low:.3g} to {high:.3g}, "
            f"and 0 to {largest:.3g} in the difference",
        )


def _png(plane: Array, low: float, high: float) -> bytes:
    levels = np.nan_to_num((plane - low) / ((high - low) or 1), nan=1).clip(0, 1)
    picture = Image.fromarray((levels * 255).astype(np.uint8))
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
