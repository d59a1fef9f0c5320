"""Fits a user's array to a declared input or output, or refuses. Every change is reported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from epaudit.base import EpauditError, replace, shape_text
from epaudit.inputs.images import scale_pixels
from epaudit.inputs.roles import channels_last
from epaudit.model.signature import Slot
from epaudit.model.values import Array, Value, dtype_of, is_float, name_of
from epaudit.options import Options


def adapt(given: Any, slot: Slot, options: Options, changes: list[str]) -> Value:
    """Appends to `changes` what had to be done."""
    if given is None and slot.optional:
        return None
    if slot.kind == "sequence":
        if not isinstance(given, list | tuple):
            raise EpauditError(f"{slot.name!r} takes a sequence; give a list of arrays, as JSON")
        return [adapt(item, replace(slot, kind="tensor"), options, changes) for item in given]
    if slot.kind == "map":
        if not isinstance(given, Mapping):
            raise EpauditError(f"{slot.name!r} takes a map; give an object, as JSON")
        keys = np.array(list(given), dtype_of(slot.key)).tolist()
        values = fit_type(to_array(list(given.values()), slot), slot, [])
        return dict(zip(keys, values.tolist(), strict=True))
    array = to_array(given, slot)
    if array.dtype == np.uint8 and is_float(slot.dtype) and len(slot.dims or ()) == 4:
        array = _pixels(array, slot, options, changes)
    typed = fit_type(array, slot, changes if hasattr(given, "dtype") else [])  # JSON has no types
    return _fit_shape(typed, slot, changes)


def to_array(given: Any, slot: Slot) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise EpauditError(f"{slot.name!r} takes {slot}, but is no array: {error}") from error


def fit_type(array: Array, slot: Slot, changes: list[str]) -> Array:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
        changes.append("byte order swapped")
    found, wanted = name_of(array), dtype_of(slot.dtype)
    if found == "string" or slot.dtype == "string":
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        if found != slot.dtype or not all(isinstance(text, str) for text in texts):
            raise _refusal(slot, f"holds {'text or objects' if found == 'string' else found}")
        return np.array([str(text) for text in texts], object).reshape(array.shape)
    if found == slot.dtype:
        return array
    if array.dtype.type is np.void:  # how .npy saves bfloat16 and its kin
        if wanted.isbuiltin != 2 or wanted.itemsize != array.itemsize:
            raise _refusal(slot, f"holds untyped items of {array.itemsize} bytes")
        changes.append(f"untyped bytes read as {slot.dtype}")
        return array.view(wanted)
    if array.dtype.kind in "mM" or (array.dtype.kind == "c" and wanted.kind != "c"):
        raise _refusal(slot, f"holds {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if is_float(found) and is_float(slot.dtype):
            lost = np.isfinite(array) != np.isfinite(converted)
        else:
            lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if lost.any():
        raise _refusal(slot, f"holds the {found} value {array[lost].flat[0]}, which would change")
    changes.append(f"{found} converted to {slot.dtype}")
    return converted


def _fit_shape(array: Array, slot: Slot, changes: list[str]) -> Array:
    if slot.fits(array.shape):
        return array
    if slot.fits((1, *array.shape)):
        changes.append("batch axis added")
        return array[None]
    if slot.dims == () and array.shape == (1,):
        changes.append("made a scalar")
        return array.reshape(())
    raise _refusal(slot, f"has the shape {shape_text(array.shape)}")


def _pixels(array: Array, slot: Slot, options: Options, changes: list[str]) -> Array:
    if array.ndim not in (3, 4):
        return array
    batch = (1,) * (4 - array.ndim)
    if not slot.fits(batch + array.shape) and array.shape[-1] in (1, 3):
        planar = np.moveaxis(array, -1, -3)
        if slot.fits(batch + planar.shape):
            array = planar
            changes.append("channels moved first")
    scaled, scaling = scale_pixels(array, -1 if channels_last(slot) else -3, slot, options)
    changes.append(f"uint8 pixels {scaling} (change with --image-scale)")
    return scaled


def _refusal(slot: Slot, found: str) -> EpauditError:
    return EpauditError(f"{slot.name!r} takes {slot}, but the array {found}; convert it first")
