"""Reads audits and fingerprints back from JSON, and writes several audits as one list."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from epaudit.base import EpauditError
from epaudit.records import SCHEMA, Audit, Fingerprint

T = TypeVar("T", Audit, Fingerprint)


def audits_json(audits: Sequence[Audit]) -> str:
    return msgspec.json.format(msgspec.json.encode(audits), indent=2).decode() + "\n"


def read_audits(path: Path) -> list[Audit]:
    return [_convert(path, item, Audit, "compare") for item in _documents(path)]


def read_fingerprint(path: Path) -> Fingerprint:
    """Of `epaudit env`, or out of an audit."""
    item = _documents(path)[0]
    return _convert(path, item.get("fingerprint", item), Fingerprint, "env")


def _documents(path: Path) -> list[dict[str, Any]]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise EpauditError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise EpauditError(
            f"{path} is not JSON ({error}); give a file that --json wrote"
        ) from error
    items = data if isinstance(data, list) else [data]
    if not items or not all(
        isinstance(item, dict) and isinstance(item.get("schema"), int) for item in items
    ):
        raise EpauditError(f"{path} is not from epaudit; give a file that --json wrote")
    if (newest := max(item["schema"] for item in items)) > SCHEMA:
        raise EpauditError(f"{path} has schema {newest}, from a newer epaudit; upgrade epaudit")
    return items


def _convert(path: Path, item: object, kind: type[T], command: str) -> T:
    try:
        return msgspec.convert(item, kind)
    except msgspec.ValidationError as error:
        raise EpauditError(
            f"{path} is no {kind.__name__.lower()} ({error}); give a file from `epaudit "
            f"{command} --json`"
        ) from error
