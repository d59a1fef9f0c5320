"""Values files as the main process reads them, with the element types that numpy lacks."""

import math
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from epaudit.backends.run import Call
from epaudit.backends.target import Target
from epaudit.backends.worker import wire
from epaudit.model.values import Array, Value, Values, dtype_of
from epaudit.model.weights import Store
from epaudit.records import InputInfo

Shapes = dict[str, tuple[int, ...]]

# Bytes. Each mapped tensor holds a file open, and Windows will not remove such a file.
_MOST_COPIED = math.inf if sys.platform == "win32" else 16 << 20


def save_values(store: Store, values: Values) -> Path:
    wire.write(path := store.new_path(".values"), values)
    return path


def read_values(files: Path | Iterable[Path], names: Collection[str] | None = None) -> Values:
    values: Values = {}
    for file in [files] if isinstance(files, Path) else files:
        values = wire.read(file, names, _viewed, _MOST_COPIED) | values
    return values


def read_value(file: Path, name: str) -> Value:
    """None where the file lacks it."""
    return read_values(file, [name]).get(name)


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


def dynamic_shapes(target: Target, call: Call) -> Shapes:
    """Those of the inputs that are not fixed."""
    shapes = shapes_in(reversed(call.inputs)) | dict(call.link.shapes if call.link else ())
    dynamic = target.dynamic
    return {name: shape for name, shape in shapes.items() if name in dynamic}


def elements(call: Call) -> int:
    return sum(map(math.prod, shapes_in(call.inputs).values()))
