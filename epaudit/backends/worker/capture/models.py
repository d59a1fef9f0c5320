"""Holds on to a session's model, which the application may delete or never have had in a file."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_COPIED_BYTES = 256 << 20  # a larger model is left where it is, unless that is a temporary folder
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")  # as protobuf writes the entry


def keep_model(
    folder: Path, model: Any, home: str | None, in_memory: Mapping[str, Any]
) -> dict[str, Any]:
    """Where it was, how its files stood, and where its copy is. `model` is a path or bytes.

    Its external weights are the files `in_memory`, or else in `home`, or else beside it.
    """
    path = None if isinstance(model, bytes) else Path(model).absolute()
    where = Path(home or (path.parent if path else ".")).absolute()
    if path:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            files = {path.name: path, **_weights(data, where)}
    else:
        files, in_memory = _weights(model, where), {**in_memory, "model.onnx": model}
    in_memory = {name: data for name, data in in_memory.items() if _is_inside(name)}
    files = {name: file for name, file in files.items() if name not in in_memory}
    stamps = {str(file): stamp_of(file) for file in files.values()}
    digests = {name: hashlib.sha256(data).digest() for name, data in in_memory.items()}
    key = hashlib.sha256(repr([stamps, digests]).encode()).hexdigest()[:16]
    copy = folder / key / (path.name if path else "model.onnx")
    if not path or in_memory or (len(files) > 1 and where != path.parent):
        _fill(copy, in_memory, files)  # no folder of the user's holds it whole
        return {"path": None, "stamps": {}, "copy": str(copy)}
    is_small = sum(size for size, _ in stamps.values()) <= _COPIED_BYTES
    if is_small or path.is_relative_to(tempfile.gettempdir()):
        _fill(copy, {}, files)
    return {"path": str(path), "stamps": stamps, "copy": str(copy)}


def keep_bytes(folder: Path, name: str, content: Any) -> dict[str, Any]:
    """As `keep_model`, of something that has no files beside it."""
    _fill(copy := folder / hashlib.sha256(content).hexdigest()[:16] / name, {name: content}, {})
    return {"path": None, "stamps": {}, "copy": str(copy), "weights": []}


def stamp_of(file: Path) -> list[int]:
    """What changes when the file does."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _weights(data: Any, home: Path) -> dict[str, Path]:
    found = (data[each.end() : each.end() + each[1][0]] for each in _LOCATION.finditer(data))
    names = {name.decode(errors="replace") for name in found}
    inside = filter(_is_inside, sorted(names))
    return {name: home / name for name in inside if os.path.isfile(home / name)}  # noqa: PTH113


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _fill(copy: Path, in_memory: Mapping[str, Any], files: dict[str, Path]) -> None:
    if copy.exists():
        return
    unfinished = Path(tempfile.mkdtemp(dir=copy.parents[1]))
    for name in (*files, *in_memory):
        (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        shutil.copyfile(file, unfinished / name)
    for name, data in in_memory.items():
        (unfinished / name).write_bytes(data)
    try:
        unfinished.rename(copy.parent)
    except OSError:  # another process got there first
        shutil.rmtree(unfinished)
