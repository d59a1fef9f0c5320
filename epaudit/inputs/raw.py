"""Reads bare little-endian values, as trtexec takes them. Nothing in such a file gives its type."""

import math
import re
from pathlib import Path

import numpy as np

from epaudit.base import EpauditError, shape_text
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of

_LOOKED_AT = 1 << 16  # bytes
_USUAL = 1e-12, 1e12  # the magnitudes that real data keeps within, but for zeros and masks
_CANDIDATES = ("int64", "int32", "float64", "float32")


def read_raw(path: Path, slot: Slot) -> Array:
    """One dimension can be left to the file's size."""
    if slot.dims is None or slot.dtype == "string":
        raise EpauditError(f"{path} is raw bytes; give the shape with --shape {slot.name}=...")
    dtype, size = dtype_of(slot.dtype), path.stat().st_size
    with path.open("rb") as file:
        if other := _looks_like(file.read(_LOOKED_AT), slot.dtype, size):
            raise EpauditError(
                f"{path} does not look like {slot.dtype}, which {slot.name!r} takes, but like "
                f"{other}; write it with array.astype('{slot.dtype}').tofile(), or save it as .npy"
            )
    shape = [dim if isinstance(dim, int) else -1 for dim in slot.dims]
    if shape.count(-1) > 1:
        sizes = shape_text(size if size >= 0 else None for size in shape)
        raise EpauditError(
            f"{path} is raw bytes, which have no shape; give --shape {slot.name}={sizes}, with a "
            "size for each ?"
        )
    unit = math.prod(map(abs, shape)) * dtype.itemsize
    if (not unit or not size or size % unit) if -1 in shape else size != unit:
        raise EpauditError(
            f"{path} has {size:,} bytes, but {slot.name!r} ({slot}) takes "
            f"{'a multiple of ' if -1 in shape else ''}{unit:,}; check its type and shape"
        )
    return np.fromfile(path, dtype).reshape(shape)


def _looks_like(head: bytes, declared: str, size: int) -> str:
    """What the file seems to hold in place of the declared type, if anything."""
    if head.startswith(b"\x93NUMPY"):
        return "a .npy file"
    text = head.removeprefix(b"\xef\xbb\xbf").removeprefix(b"\xff\xfe")
    text = text[::2] if head.startswith(b"\xff\xfe") else text
    if dtype_of(declared).itemsize > 1 and re.fullmatch(rb"[ -~\t\r\n]{16,}", text):
        return "text" if re.search(rb"\d[\s,;]", text) else ""

    def read(name: str) -> Array:
        return np.frombuffer(head, dtype_of(name), len(head) // dtype_of(name).itemsize)

    if declared not in (*_CANDIDATES, "float16") or len(ours := read(declared)) < 8:
        return ""
    # Wide values with few digits, read as narrow ones, have a zero in every other place.
    between, filled = np.count_nonzero(ours[declared == "int32" :: 2]), np.count_nonzero(ours)
    is_spread = ours.itemsize == 4 and not between and filled > ours.size / 4
    if _usual_share(ours) > 0.95 and not is_spread:
        return ""
    others = (n for n in _CANDIDATES if n != declared and not size % dtype_of(n).itemsize)
    return next((name for name in others if _usual_share(read(name)) > 0.99), "")


def _usual_share(values: Array) -> float:
    if values.dtype.kind == "i":
        return float(np.mean(np.abs(values.astype(float)) < 2**24))
    with np.errstate(all="ignore"):
        sizes = np.abs(values.astype(float))
        masks = sizes >= np.finfo(values.dtype).max
        return float(np.mean((sizes == 0) | masks | ((sizes > _USUAL[0]) & (sizes < _USUAL[1]))))
