"""Reads the first bytes of an engine's file, which need neither TensorRT nor a GPU."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from epaudit.base import EpauditError
from epaudit.model.load import engine_start

_HEAD = 32


class Plan(NamedTuple):
    """`maker` is the TensorRT that built it, as closely as the file says."""

    start: int  # Ultralytics puts a length and JSON before the engine
    maker: str
    version: tuple[int, ...]
    notes: dict[str, Any]  # that JSON


def read_plan(path: Path) -> Plan:
    """Raises EpauditError for a file that is no engine, or is cut short."""
    try:
        with path.open("rb") as file:
            start = engine_start(file)
            file.seek(0)
            before, head = file.read(start or 0), file.read(_HEAD)
    except OSError as error:
        raise EpauditError(
            f"--engine: cannot read {path}: {error.strerror}; check the path"
        ) from error
    if start is None:
        raise EpauditError(
            f"--engine: {path} is not a TensorRT engine; give the file that trtexec's "
            "--saveEngine wrote, and the ONNX file as MODEL"
        )
    is_old, has = head.startswith(b"ptrt"), path.stat().st_size - start
    needs = int.from_bytes(head[16:24], "little") + 24 * is_old
    if len(head) < _HEAD or has < needs:
        of = f" of {needs:,}" * (len(head) == _HEAD)
        raise EpauditError(f"{path} is truncated: it has {has:,}{of} bytes; copy or build it again")
    notes: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        notes = dict(json.loads(before[4:]))
    if is_old:
        return Plan(start, "TensorRT 8.5 or older", (), notes)
    product, version = "TensorRT RTX" if head.startswith(b"vtrt") else "TensorRT", (*head[24:27],)
    return Plan(start, f"{product} {'.'.join(map(str, version))}", version, notes)
