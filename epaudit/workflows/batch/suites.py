"""Reads a suite: a TOML file of models, each with the keywords of its own audit."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from epaudit.backends.planning import parse_target, target_named
from epaudit.base import EpauditError, hub, replace, suggestion
from epaudit.options import KnownFault, Options, options_for, spellings

_SEVERAL = str | list[str]
_SETTING = str | int | float | bool
_LIMIT = float | dict[str, float]
_KEYWORDS = spellings(Options, "record") | spellings(Options, "compare")
_TYPES: dict[str, Any] = {
    **{name: each.kind for name, each in _KEYWORDS.items() if each.flag},
    **dict.fromkeys(("targets", "inputs", "outputs", "custom_ops", "prompt", "engine"), _SEVERAL),
    "text_column": _SEVERAL,
    "labels": str | list[str | int],
    "options": dict[str, _SETTING],
    "session": dict[str, _SETTING | list[str] | dict[str, int]],
    "shapes": dict[str, list[int]],
    "dims": dict[str, int | list[int]],
    "ranges": dict[str, tuple[float, float]],
    "atol": _LIMIT,
    "rtol": _LIMIT,
    "known": list[dict[str, Any]],
}
_ON_THE_COMMAND = ("cluster", "anonymize", "template")  # they hold for a whole run
_OF_A_MODEL = dict.fromkeys(("path", "name", "baseline"), str)
_OF_A_FAULT: dict[str, Any] = {f.name: str for f in fields(KnownFault)} | {"nodes": tuple[str, ...]}
_PATHS = (
    *("path", "baseline", "against", "metric", "engine_cache", "bundle", "save_inputs"),
    "tokenizer",
)
_WORDS = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_WORDS |= {"array": "a list", "object": "a table"}
_SLASHES = "write a path with /, or between single quotes"


class Entry(Struct, frozen=True):
    """One [[model]], with the defaults of the file."""

    name: str
    path: Path
    baseline: Path | None
    keywords: dict[str, Any]


def read_suite(path: Path) -> list[Entry]:
    """Every mistake in it is found before anything runs."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        table = tomllib.loads(text)
    except OSError as error:
        raise EpauditError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise EpauditError(f"{path} is not in UTF-8; save it again, in that encoding") from error
    except tomllib.TOMLDecodeError as error:
        advice = _SLASHES if re.search("[Ee]scape|hex", str(error)) else "correct that line"
        raise EpauditError(f"{path} is not TOML: {error}; {advice}") from error
    return _Reader(path, text).entries(table)


class _Reader:
    """`_model` is the number of the one that is being read, or 0 for the defaults."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text, self._model = path, text, 0

    def entries(self, table: dict[str, Any]) -> list[Entry]:
        models = table.pop("model", [])
        defaults = self._keywords(table, _TYPES, ["model"])
        if not (models and isinstance(models, list) and all(isinstance(m, dict) for m in models)):
            raise self._mistake("model", "it lists no model; begin each with a line [[model]]")
        entries = []
        for self._model, given in enumerate(models, 1):
            own = self._keywords(given, _TYPES | _OF_A_MODEL)
            if "path" not in own:
                raise self._mistake("path", 'it has no path; add path = "model.onnx"')
            path, name, baseline = own.pop("path"), own.pop("name", ""), own.pop("baseline", None)
            keywords = defaults | own
            for key in (
                each for each in own if type(own[each]) is type(defaults.get(each)) is dict
            ):
                keywords[key] = defaults[key] | own[key]
            keywords["known"] = [*defaults.get("known", ()), *own.get("known", ())]
            self._check(keywords)
            if re.search(r"^[/\\]|:|(^|[/\\])\.\.", name):
                raise self._mistake(
                    "name", "name is used for a file; leave out :, .. and a first /"
                )
            entries.append(Entry(name or _name(path, self.path), path, baseline, keywords))
        return list(_numbered(entries))

    def _keywords(
        self, table: Mapping[str, Any], types: Mapping[str, Any], more: list[str] | None = None
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in table.items():
            if key in _ON_THE_COMMAND:
                raise self._mistake(key, f"{key} holds for a whole run; give it as --{key}")
            if key not in types or (more and key in ("bundle", "save_inputs")):
                near = (
                    suggestion(key, [*types, *(more or ())]) or "docs/reference.md lists the keys"
                )
                is_misplaced = key in {*_TYPES, *_OF_A_MODEL}
                advice = "put it right below a line [[model]]" if is_misplaced else near
                raise self._mistake(key, f"there is no key {key!r} here; {advice}")
            try:
                flat = (
                    dict(_dotted(value))
                    if key in ("options", "session") and isinstance(value, dict)
                    else value
                )
                found[key] = self._resolved(key, msgspec.convert(flat, types[key]))
            except msgspec.ValidationError as error:
                said = re.sub(
                    r"\w+(?=`| \|)", lambda word: _WORDS.get(word[0], word[0]), str(error)
                )
                said = said.replace("`", "").replace(" |", " or").partition(" - at ")[0]
                raise self._mistake(key, f"{key} has the wrong type: e{said[1:]}") from error
        return found

    def _resolved(self, key: str, value: Any) -> Any:
        """Paths are relative to the file."""
        several = [value] if isinstance(value, str) else value
        if key == "known":
            return [self._known(self._keywords(each, _OF_A_FAULT)) for each in value]
        if key in _PATHS:
            return (
                value if hub.is_address(value) and key != "path" else Path(self._beside(key, value))
            )
        if key in ("inputs", "outputs", "custom_ops"):
            return [self._source(key, each) for each in several]
        if key == "engine":
            return [self._beside(key, each) for each in several]
        if key == "prompt":
            return [
                self._if_there(each) if each.lower().endswith(".wav") else each for each in several
            ]
        if key == "targets":
            parts = (each.partition("@") for each in several)
            return [head + at + (env and self._if_there(env)) for head, at, env in parts]
        may_be_a_path = key in ("env", "labels") and isinstance(value, str)
        return self._if_there(value) if may_be_a_path else value

    def _known(self, table: dict[str, Any]) -> KnownFault:
        for key in {"target", "reason"} - table.keys():
            raise self._mistake("known", f"a known fault has no {key}; add one")
        return KnownFault(**table)

    def _beside(self, key: str, text: str) -> str:
        if not text.isprintable():  # TOML has read the \n of C:\new as a line break
            raise self._mistake(
                key, f"{key} holds a backslash, which TOML reads as an escape; {_SLASHES}"
            )
        return text if hub.is_address(text) else self._joined(text)

    def _joined(self, text: str) -> str:
        return str(self.path.parent / Path(text.replace("\\", "/")).expanduser())

    def _if_there(self, text: str) -> str:
        return self._joined(text) if os.path.exists(self._joined(text)) else text  # noqa: PTH110

    def _source(self, key: str, text: str) -> str:
        name, equals, path = text.partition("=")
        is_whole = not equals or self._if_there(text) != text
        return self._beside(key, text) if is_whole else f"{name}={self._beside(key, path)}"

    def _check(self, keywords: Mapping[str, Any]) -> None:
        """Each value alone, so that a message can say where it stands."""
        for key, value in keywords.items():
            try:
                options_for("compare" if key == "latency" else "record", **{key: value})
                specs = [entry.target for entry in value] if key == "known" else []
                for spec in value if key == "targets" else specs:
                    target_named(parse_target(spec).provider, {})
            except EpauditError as error:
                raise self._mistake(key, str(error)) from error

    def _mistake(self, key: str, words: str) -> EpauditError:
        heads = [0, *(m.start() for m in re.finditer(r"(?m)^[ \t]*\[\[\s*model\s*\]\]", self.text))]
        start, end = [*heads, None][min(self._model, len(heads) - 1) :][:2]
        named = re.compile(rf"(?m)^[ \t\[\"']*(model\.)?{re.escape(key)}\b")
        found = named.search(self.text, start or 0, end or len(self.text)) or named.search(
            self.text, 0, heads[1] if heads[1:] else 0
        )
        line = self.text.count("\n", 0, found.start() if found else start) + 1
        return EpauditError(
            f"{self.path}, line {line}{f' (model {self._model})' * bool(self._model)}: {words}"
        )


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML makes tables of a key that has a dot."""
    for key, value in table.items():
        if isinstance(value, dict) and key != "free_dimension_overrides":
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _name(model: Path, suite: Path) -> str:
    """Its path from the suite's folder, or its last two parts."""
    inside = model.is_relative_to(suite.parent) and not hub.is_address(model)
    parts = model.relative_to(suite.parent).parts if inside else model.parts[1:][-2:]
    return "/".join(part for part in parts if part.strip("./\\:")) or suite.stem


def _numbered(entries: list[Entry]) -> Iterator[Entry]:
    """One model may be listed twice, with other inputs."""
    seen = Counter[str]()
    for entry in entries:
        seen[entry.name] += 1
        count = seen[entry.name]
        yield replace(entry, name=f"{entry.name}-{count}") if count > 1 else entry
