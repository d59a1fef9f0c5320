"""Takes the machine's and the user's identity out of text that will be shared."""

import getpass
import os
import re
import shlex
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from epaudit.base.frozen import replace
from epaudit.records import Cause, Record, Remedy

R = TypeVar("R", bound=Record)

HIDDEN = "<hidden>"

# Fields that can quote a path or another program. Causes and culprits hold only the model's names,
# epaudit's own words and settings, and stay exact; whoever puts a path in one redacts it first.
_FREE_TEXT = {
    *("reason", "log", "fix", "notes", "warnings", "origin", "command", "conclusion", "bundle"),
    *("target", "reference", "first", "second", "options", "session", "variables", "unavailable"),
    *("arbiter", "before", "after", "cause", "next_command"),
}
_EXACT = (Cause, Remedy)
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


def redact(text: str, names: Collection[str] = ()) -> str:
    """`names` are the model's own, which stay as they are wherever they stand whole."""
    quoted = sorted((name for name in names if name in text), key=len, reverse=True)
    if not quoted:
        return _redacted(text)
    parts = re.split(rf"(?<![\w/\\])({'|'.join(map(re.escape, quoted))})(?![\w/\\])", text)
    return "".join(part if number % 2 else _redacted(part) for number, part in enumerate(parts))


def without_identity(setting: str) -> str:
    """An option's value or an environment. Only a path can say whose it is."""
    return _redacted(setting) if "/" in setting or "\\" in setting else setting


def _redacted(text: str) -> str:
    home = str(Path.home())
    if len(home) > 3:
        for spelling in {home, home.replace("\\", "/"), home.replace("\\", "\\\\")}:
            text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "~", text)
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
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET and value not in (*_COMMON_WORDS, str(Path.home())):
            log = log.replace(value, f"${name}")
    return log


def shareable(record: R, names: Collection[str] = ()) -> R:
    """The record with its free text redacted, but for the model's `names`."""

    @cache
    def scrubbed_text(text: str) -> str:
        return text if _redacted(text) == text else redact(text, names)

    def scrub(value: Any, free: bool) -> Any:
        if isinstance(value, Record) and not isinstance(value, _EXACT):
            fields = msgspec.structs.asdict(value)
            changes = {key: scrub(item, key in _FREE_TEXT) for key, item in fields.items()}
            return replace(value, **changes)
        if isinstance(value, tuple):
            return tuple(scrub(item, free) for item in value)
        if isinstance(value, dict):
            return {key: scrub(item, free) for key, item in value.items()}
        return scrubbed_text(value) if free and type(value) is str and value else value

    scrubbed: R = scrub(record, False)
    return scrubbed


def without_values(record: R, is_private: Callable[[str], bool]) -> R:
    """With the values of those session settings hidden, wherever they are quoted."""
    secrets: set[tuple[str, str]] = set()

    def scrub(value: Any, field: str) -> Any:
        if isinstance(value, Record):
            fields = msgspec.structs.asdict(value)
            return replace(value, **{key: scrub(item, key) for key, item in fields.items()})
        if isinstance(value, tuple):
            return tuple(scrub(item, field) for item in value)
        if isinstance(value, dict):
            private = {k: v for k, v in value.items() if field == "session" and is_private(k)}
            secrets.update(private.items())
            return {k: HIDDEN if k in private else scrub(v, "") for k, v in value.items()}
        return hide_settings(value, secrets) if type(value) is str else value

    scrub(record, "")  # which finds them all
    hidden: R = scrub(record, "") if secrets else record
    return hidden


def hide_settings(text: str, settings: Collection[tuple[str, str]]) -> str:
    """Each value after its key, as a command or a log quotes it; and a long one anywhere."""
    for key, value in settings:
        for form in {value, shlex.quote(value)[1:-1] if "'" in value else value} - {"", HIDDEN}:
            before = "" if len(value) >= _SHORTEST_SECRET else rf"{re.escape(key)}\W{{1,4}}?"
            text = re.sub(f"({before}){re.escape(form)}", rf"\g<1>{HIDDEN}", text)
    return text
