"""Checks session settings before any work. ONNX Runtime takes most mistakes without a word."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from epaudit.backends import allowed
from epaudit.backends.ort.experiments import PASSES, RULES, optimizers_in
from epaudit.backends.ort.providers import CPU, Installation, installation_of
from epaudit.backends.ort.settings import DIMENSIONS, DISABLED, LEVEL, disabled_in, installed
from epaudit.backends.probe import probe
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.base import EpauditError, listed, replace, suggestion
from epaudit.inputs.samples import dimension_names
from epaudit.model.signature import input_slots

_DISABLED_ENTRY = "optimization.disable_specified_optimizers"
# Every supported release has these, but the compiler left no whole copy of them in some wheels.
_INLINED = ("session.load_model_format", "session.strict_shape_type_inference")
_KEY = re.compile(rb"(?:session|optimization|mlas|ep)\.[a-z_.0-9]{4,}(?=\0)")
_TAKES = {"bool": "1 or 0", "int": "a whole number", "str": "text"}


def vetted(runner: Runner, target: Target) -> list[str]:
    """Warnings about what would be ignored."""
    if not target.session:
        return []
    proto = target.network.proto
    dimensions = dimension_names(input_slots(proto)) if proto else None
    session = target.session
    with runner.pool.lease(target) as worker:
        reply = worker.ask("attributes", "open", settings=session)
        installed = installation_of(worker.hello)
    takes = reply["takes"] | {DISABLED: "A,B", DIMENSIONS: "NAME:SIZE,NAME:SIZE"}
    for key, value in session.items():
        if allowed.writes(key):
            raise EpauditError(f"-S {key} would have every run write files; leave it out")
        if "." not in key and key not in takes:
            advice = suggestion(key, takes) or f"use a config entry, or one of {', '.join(takes)}"
            raise EpauditError(f"-S {key}: SessionOptions has no such attribute; {advice}")
        if key in reply["refused"]:
            wanted = _TAKES.get(kind := takes.get(key, "a shorter key and value"), kind)
            raise EpauditError(f"cannot use -S {key}={value}; it takes {wanted}")
    runtime = f"{installed.runtime.package} {installed.runtime.version}"
    ignored = [
        *_entries(target, installed),
        *_optimizers(runner, target, installed),
    ]
    fixed = [item.rpartition(":")[0] for item in session.get(DIMENSIONS, "").split(",") if item]
    ignored += [
        (f"the dimension {name!r}", f"the model has {listed(dimensions)}")
        for name in fixed
        if dimensions is not None and name not in dimensions
    ]
    return [
        f"-S: {runtime} ignores {what} in silence; {advice or 'it knows no such name'}"
        for what, advice in ignored
    ]


def private_keys(runner: Runner, target: Target) -> set[str]:
    entries = (key for key in target.session if "." in key)
    return {key for key in entries if not _is_known(key, installed(runner, target).folder)}


def _is_known(key: str, home: Path) -> bool:
    if allowed.is_foreign(key) or key in _INLINED:
        return key in _INLINED
    # A provider makes the keys of its options as it starts, so its library has only their ends.
    ends = key.split(".", 2)[2:] if key.startswith("ep.") else []
    return any(_is_in_libraries(text, home) for text in (key.removeprefix("run."), *ends))


def _entries(target: Target, installed: Installation) -> Iterator[tuple[str, str]]:
    for key, value in (item for item in target.session.items() if "." in item[0]):
        if not _is_known(key, installed.folder):
            main = b"".join(path.read_bytes() for path in _libraries(installed.folder)[:1])
            yield f"the config key {key}", suggestion(key, map(bytes.decode, _KEY.findall(main)))
        elif value.lower() in ("true", "false", "on", "off", "yes", "no"):
            yield f"the word in {key}={value}", "write 1 or 0"


def _optimizers(
    runner: Runner, target: Target, installed: Installation
) -> Iterator[tuple[str, str]]:
    entry = target.session.get(_DISABLED_ENTRY, "")
    if not (names := [*disabled_in(target.session), *filter(None, entry.split(";"))]):
        return
    kept = {k: v for k, v in target.session.items() if k.startswith("optimization.enable")}
    session = kept | {LEVEL: "ORT_ENABLE_ALL", "log_severity_level": "1"}
    log = probe(runner, replace(target, provider=CPU.name, session=session)).log
    known = [*(optimizers_in(log) or PASSES), *RULES]
    for name in names:
        if name not in known and not _is_in_libraries(name, installed.folder):
            advice = "separate the names by ;" if "," in name else suggestion(name, known)
            yield f"the optimiser {name}", advice


def _libraries(home: Path) -> list[Path]:
    """The runtime's own first, and then its providers'."""
    found = [*home.glob("capi/*onnxruntime*"), *home.parent.glob("onnxruntime_ep_*/**/*")]
    native = (path for path in found if re.search(r"\.(so|dll|pyd|dylib)\b", path.name))
    return sorted(native, key=lambda path: "pybind" not in path.name)


@cache
def _is_in_libraries(text: str, home: Path) -> bool:
    """No API lists the keys. A library cannot act on one that is nowhere in it."""
    whole = re.compile(re.escape(text.encode()) + rb"\0")
    for path in _libraries(home):
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            starts = [match.start() for match in whole.finditer(data)]
            if any(not re.match(rb"[\w.]", data[start - 1 : start]) for start in starts):
                return True
    return not _libraries(home)
