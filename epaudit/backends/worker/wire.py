"""The values file: how arrays cross between processes, and how a baseline stores them.

    raw little-endian buffers | JSON manifest | the manifest's length, in 8 bytes

Not .npz, which loses bfloat16, pickles strings and cannot take every name.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

# The element types that numpy lacks: ONNX's number, and the bits of one element.
FOREIGN = {
    "bfloat16": (16, 16),
    "float8_e4m3fn": (17, 8),
    "float8_e4m3fnuz": (18, 8),
    "float8_e5m2": (19, 8),
    "float8_e5m2fnuz": (20, 8),
    "uint4": (21, 4),
    "int4": (22, 4),
    "float4_e2m1fn": (23, 4),
    "float8_e8m0fnu": (24, 8),
    "uint2": (25, 2),
    "int2": (26, 2),
}
_RENAMED = {name.replace("_", ""): name for name in FOREIGN}
_RENAMED |= {"float": "float32", "double": "float64", "float8e8m0": "float8_e8m0fnu"}


class Bits(NamedTuple):
    """A tensor of a foreign type, with each element's bits in one unsigned integer."""

    dtype: str
    bits: Any


def dtype_name(element: str) -> str:
    """From ONNX Runtime's name for an element type to numpy's."""
    return _RENAMED.get(element, element)


def container(dtype: str) -> str:
    return "uint16" if FOREIGN[dtype][1] == 16 else "uint8"


def unpacked(data: bytes, dtype: str, shape: Sequence[int]) -> Any:
    """A tensor from its memory, in which elements of under a byte are packed."""
    if dtype not in FOREIGN:
        return np.frombuffer(data, dtype).reshape(shape)
    width, count, bits = FOREIGN[dtype][1], math.prod(shape), np.frombuffer(data, container(dtype))
    if width < 8:
        each = np.unpackbits(bits, count=count * width, bitorder="little").reshape(count, width)
        bits = np.packbits(each, axis=1, bitorder="little")
    return Bits(dtype, bits.reshape(shape))


def peaks(values: Mapping[str, Any]) -> dict[str, Any]:
    """The largest finite magnitude in each float32 tensor."""
    floats = {n: v for n, v in values.items() if getattr(v, "dtype", None) == np.float32}
    return {name: np.abs(v[np.isfinite(v)]).max(initial=0) for name, v in floats.items()}


def write(path: Path, values: Mapping[str, Any]) -> None:
    with path.open("wb") as file:
        manifest = json.dumps({name: _put(file, value) for name, value in values.items()}).encode()
        file.write(manifest + len(manifest).to_bytes(8, "little"))


def manifest(path: Path) -> Mapping[str, Any]:
    status = path.stat()
    return _manifest(path, status.st_size, status.st_mtime_ns)


@lru_cache(32)  # a file of many tensors is often read one at a time
def _manifest(path: Path, size: int, changed: int) -> Mapping[str, Any]:
    with path.open("rb") as file:
        file.seek(-8, 2)
        length = int.from_bytes(file.read(), "little")
        file.seek(-8 - length, 2)
        return dict(json.loads(file.read(length)))


def check(path: Path) -> None:
    """Raises if a file from elsewhere describes more than it holds."""
    pending = list(manifest(path).values())
    while pending:
        entry = pending.pop()
        if entry and "shape" not in entry:
            pending += entry["items"] if "items" in entry else [entry["values"]]
        elif entry and entry["dtype"] != "string":
            dtype = np.dtype(
                container(entry["dtype"]) if entry["dtype"] in FOREIGN else entry["dtype"]
            )
            end = entry["offset"] + math.prod(entry["shape"]) * dtype.itemsize
            if dtype.kind not in "biufc" or not 0 <= entry["offset"] <= end <= path.stat().st_size:
                raise ValueError("a tensor lies outside its file")


def read(
    path: Path,
    names: Collection[str] | None = None,
    foreign: Callable[[str, Any], Any] = Bits,
    most_copied: float = math.inf,
) -> dict[str, Any]:
    """A tensor of more bytes than `most_copied` is mapped. Changing it leaves the file as it is."""
    entries = manifest(path)
    order = entries if names is None or len(names) > 1 else names
    wanted = {n: entries[n] for n in order if n in entries and (names is None or n in names)}
    with path.open("rb") as file:
        return {name: _get(file, entry, foreign, most_copied) for name, entry in wanted.items()}


def _put(file: IO[bytes], value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return {"items": [_put(file, item) for item in value]}
    if isinstance(value, dict):
        return {"keys": list(value), "values": _put(file, np.array(list(value.values())))}
    array = np.asarray(value.bits if isinstance(value, Bits) else value)
    if array.dtype.kind in "OU":
        return {"dtype": "string", "shape": array.shape, "strings": array.ravel().tolist()}
    dtype = value.dtype if isinstance(value, Bits) else array.dtype.name
    entry = {"dtype": dtype, "shape": array.shape, "offset": file.tell()}
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return entry


def _get(
    file: IO[bytes], entry: Any, foreign: Callable[[str, Any], Any], most_copied: float
) -> Any:
    if entry is None:
        return None
    if "items" in entry:
        return [_get(file, item, foreign, most_copied) for item in entry["items"]]
    if "keys" in entry:
        return dict(zip(entry["keys"], _get(file, entry["values"], foreign, most_copied).tolist()))
    dtype, shape = entry["dtype"], entry["shape"]
    if dtype == "string":
        return np.array(entry["strings"], object).reshape(shape)
    stored = np.dtype(container(dtype) if dtype in FOREIGN else dtype)
    if math.prod(shape) * stored.itemsize > most_copied:
        array = np.asarray(np.memmap(file.name, stored, "c", entry["offset"], tuple(shape)))
    else:
        file.seek(entry["offset"])
        array = np.fromfile(file, stored, math.prod(shape)).reshape(shape)
    return foreign(dtype, array) if dtype in FOREIGN else array
