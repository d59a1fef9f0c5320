"""Takes the machine's and the user's identity out of text that will be shared."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from epaudit.records import Record

R = TypeVar("R", bound=Record)

# Fields that can quote a path or another program. Tensor names and versions are left exact.
_FREE_TEXT = {
    *("reason", "log", "fix", "notes", "warnings", "origin", "command", "conclusion", "cause"),
    *("target", "reference", "first", "second", "options", "variables", "unavailable"),
    *("summary", "arbiter", "before", "after", "label"),
}
_IDENTIFIERS = [
    (re.compile(r"\b(GPU|MIG)-[0-9a-f]{4,}(-[0-9a-f]+)*", re.I), r"\1-<uuid>"),
    (re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.I), "<uuid>"),
    (re.compile(r"\b(hostname|serial(?: number)?)(\s*[=:]\s*)[^\s;,]+", re.I), r"\1\2<hidden>"),
    (re.compile(r"(?<=://)[^/\s@]+@"), "<hidden>@"),
    (re.compile(r"(/home|/Users|[A-Za-z]:\\+Users)[/\\]+[^/\\\s'\"]+"), "~"),
]
# Names that identify nobody, and that reports need as words.
_COMMON_WORDS = {
    *("cpu", "gpu", "cuda", "tensorrt", "openvino", "webgpu", "onnx", "onnxruntime", "epaudit"),
    *("nvidia", "python", "model", "node", "target", "reference", "external"),
}
_SHORTEST_SECRET = 8  # shorter values, such as 1 or "true", occur in any log by chance


def redact(text: str) -> str:
    home = str(Path.home())
    if len(home) > 3:
        for spelling in {home, home.replace("\\", "/"), home.replace("\\", "\\\\")}:
            text = re.sub(re.escape(spelling) + r"(?!\w)", "~", text)
    for pattern, replacement in _IDENTIFIERS:
        text = pattern.sub(replacement, text)
    host = socket.gethostname()
    names = {host: "<host>", host.split(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's uid may have no name
        names[getpass.getuser()] = "<user>"
    for name, replacement in names.items():
        if len(name) > 1 and name not in _COMMON_WORDS:
            text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9>])", replacement, text)
    return text


def hide_variables(log: str) -> str:
    """Replace the values of environment variables in another program's output by their names."""
    log = redact(log)
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET and value not in _COMMON_WORDS:
            log = log.replace(redact(value), f"${name}")
    return log


def shareable(record: R) -> R:
    def scrub(value: Any, free: bool) -> Any:
        if isinstance(value, Record):
            fields = msgspec.structs.asdict(value)
            changes = {key: scrub(item, key in _FREE_TEXT) for key, item in fields.items()}
            return msgspec.structs.replace(value, **changes)
        if isinstance(value, tuple):
            return tuple(scrub(item, free) for item in value)
        if isinstance(value, dict):
            return {key: scrub(item, free) for key, item in value.items()}
        return redact(value) if free and type(value) is str and value else value

    scrubbed: R = scrub(record, False)
    return scrubbed
