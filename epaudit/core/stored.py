"""Values files as the main process reads them, with the element types that numpy lacks."""

import math
import sys
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np

from epaudit.model.values import Array, Values, dtype_of
from epaudit.records import InputInfo
from epaudit.worker import wire

Shapes = dict[str, tuple[int, ...]]

# Bytes. Each mapped tensor holds a file open, and Windows will not remove such a file.
_MOST_COPIED = math.inf if sys.platform == "win32" else 16 << 20


def read_values(files: Path | Iterable[Path], names: Container[str] | None = None) -> Values:
    values: Values = {}
    for file in [files] if isinstance(files, Path) else files:
        values = wire.read(file, names, _viewed, _MOST_COPIED) | values
    return values


def _viewed(dtype: str, bits: Array) -> Array:
    return bits.view(dtype_of(dtype))


def read_row(file: Path, name: str, index: tuple[int, ...]) -> Array:
    """Of a tensor, the values along its last axis at one place."""
    entry = wire.manifest(file)[name]
    dtype, (*lead, width) = dtype_of(entry["dtype"]), entry["shape"]
    skipped = int(np.ravel_multi_index(index, lead)) * width * dtype.itemsize
    return np.fromfile(file, dtype, width, offset=entry["offset"] + skipped)


def shapes_in(files: Iterable[Path]) -> Shapes:
    """Of the tensors, without reading them."""
    entries = (item for file in files for item in wire.manifest(file).items())
    return {name: tuple(entry["shape"]) for name, entry in entries if entry and "shape" in entry}


def manifest_inputs(file: Path, origin: str) -> tuple[InputInfo, ...]:
    """What reports say of the tensors in a file of inputs."""
    return tuple(
        InputInfo(name=name, dtype=entry["dtype"], shape=tuple(entry["shape"]), origin=origin)
        for name, entry in wire.manifest(file).items()
        if entry and "shape" in entry
    )
