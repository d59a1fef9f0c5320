"""Holds on to a session's model, which the application may delete or never have had in a file."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

_COPIED_BYTES = 256 << 20  # a larger model is left where it is, unless that is a temporary folder
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")  # as protobuf writes the entry


def keep_model(folder: Path, model: Any, weights: str | None) -> dict[str, Any]:
    """Where it was, how its files stood, and where its copy is.

    `model` is a path or bytes. `weights` is the folder of the external weights of the latter.
    """
    if isinstance(model, bytes):
        copy = folder / hashlib.sha256(model).hexdigest()[:16] / "model.onnx"
        files = _weights(model, Path(weights or "."))
        _fill(copy, model, files)
        return {"path": None, "stamps": {}, "copy": str(copy)}
    path = Path(model).absolute()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        files = {path.name: path, **_weights(data, path.parent)}
    stamps = {str(file): stamp_of(file) for file in files.values()}
    copy = folder / hashlib.sha256(repr(stamps).encode()).hexdigest()[:16] / path.name
    is_small = sum(size for size, _ in stamps.values()) <= _COPIED_BYTES
    if is_small or path.is_relative_to(tempfile.gettempdir()):
        _fill(copy, None, files)
    return {"path": str(path), "stamps": stamps, "copy": str(copy)}


def stamp_of(file: Path) -> list[int]:
    """What changes when the file does."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _weights(data: Any, home: Path) -> dict[str, Path]:
    found = (data[each.end() : each.end() + each[1][0]] for each in _LOCATION.finditer(data))
    names = {name.decode(errors="replace") for name in found}
    inside = (name for name in names if not Path(name).anchor and ".." not in Path(name).parts)
    return {name: home / name for name in inside if os.path.isfile(home / name)}  # noqa: PTH113


def _fill(copy: Path, model: bytes | None, files: dict[str, Path]) -> None:
    if copy.exists():
        return
    unfinished = Path(tempfile.mkdtemp(dir=copy.parents[1]))
    for name, file in files.items():
        (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, unfinished / name)
    if model is not None:
        (unfinished / copy.name).write_bytes(model)
    try:
        unfinished.rename(copy.parent)
    except OSError:  # another process got there first
        shutil.rmtree(unfinished)
