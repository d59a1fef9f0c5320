"""A folder of graphs that generate tokens, as Optimum or onnxruntime-genai has written it."""

import hashlib
import json
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from epaudit.base import EpauditError, hub, replace
from epaudit.model import graph
from epaudit.model.load import Model, load_model
from epaudit.model.signature import input_slots
from epaudit.records import ModelInfo

GENAI = "genai_config.json"
CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", GENAI)
TOKENIZER = "tokenizer.json"
_MERGED, _WITH_PAST, _PLAIN = "decoder_model_merged", "decoder_with_past_model", "decoder_model"
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Export(Model, frozen=True, kw_only=True, dict=True):
    """`proto` is the decoder's, and `data_files` are the files of all its graphs."""

    parts: Mapping[str, Model]  # "encoder", "decoder" and, for the first step alone, "first"
    home: Path  # the folder of its configs, which may lie above that of its graphs
    settings: Mapping[str, Any]  # the keys of all those
    others: tuple[str, ...]  # graphs beside it that the loop does not run

    @property
    def file(self) -> Path:
        return self.parts["decoder"].path

    @cached_property
    def size(self) -> int:
        """Of its graphs, with their weights."""
        return sum(part.size for part in self.parts.values())

    @cached_property
    def info(self) -> ModelInfo:
        """Its hash is that of its graphs' hashes."""
        parts = [part.info for part in self.parts.values()]
        nodes = (
            n for part in self.parts.values() for n in graph.all_nodes(part.editable_graph().graph)
        )
        return replace(
            parts[-1],
            name=folder_name(self.path) if self.path.is_dir() else self.path.name,
            sha256=hashlib.sha256(" ".join(p.sha256 for p in parts).encode()).hexdigest(),
            size=self.size,
            nodes=sum(1 for _ in nodes),
            graphs=tuple(part.name for part in parts),
        )

    def setting(self, *names: str) -> Any:
        """The first of these keys that is set, since each family of models has its own."""
        return next((self.settings[n] for n in names if self.settings.get(n) is not None), None)


def folder_name(folder: Path) -> str:
    """One in the hub's cache goes by its repository."""
    place = hub.place_of(folder)
    return place.repository.partition("/")[2] if place else folder.resolve().name


def graph_names(
    names: Collection[str], settings: Mapping[str, Any], decoder: str = "", split: bool = False
) -> dict[str, str]:
    """Among a folder's files, those of the loop. Of two layouts, the merged one unless `split`."""
    layouts = (_WITH_PAST, _MERGED) if split else (_MERGED, _WITH_PAST)
    usual = [
        str(settings.get("filename")),
        *(f"{stem}.onnx" for stem in (*layouts, "model", _PLAIN)),
    ]
    if not (decoder := decoder or next((name for name in usual if name in names), "")):
        return {}
    stem = next((each for each in (*layouts, _PLAIN) if decoder.startswith(each)), "")
    ending = decoder.removeprefix(stem) if stem else "/"  # as in decoder_model_merged_q4.onnx
    if stem == _PLAIN and _WITH_PAST + ending in names:
        stem, decoder = _WITH_PAST, _WITH_PAST + ending
    found: dict[str, str] = {"encoder": f"encoder_model{ending}"}
    found |= {"first": _PLAIN + ending} if stem == _WITH_PAST else {}
    return {role: name for role, name in found.items() if name in names} | {"decoder": decoder}


def generates(settings: Mapping[str, Any], names: Collection[str]) -> bool:
    """Whether the configs, or the names of the files, say that a folder's model does."""
    kinds = settings.get("architectures") or ()
    return (
        GENAI in names
        or any(name.startswith((_MERGED, _WITH_PAST)) for name in names)
        or any(str(kind).endswith(_GENERATING) for kind in kinds)
    )


def find_export(path: Path, asked: bool = False, split: bool = False) -> Export | None:
    """The export in a folder. With `asked`, the user has said that it, or one file, generates."""
    if not (path.is_dir() or (asked and path.is_file())):
        return None
    path = path.absolute()
    folder = path if path.is_dir() else path.parent
    if not any(folder.glob("*.onnx")) and (folder / "onnx").is_dir():
        folder /= "onnx"
    home = next((f for f in (folder, folder.parent) if _has_configs(f, folder)), folder)
    names, settings = {file.name for file in folder.iterdir()}, read_settings(home)
    chosen = graph_names(names, settings, "" if path.is_dir() else path.name, split)
    if not chosen:
        return None
    parts = {role: load_model(folder / name) for role, name in chosen.items()}
    decoder = parts["decoder"].editable_graph()
    is_cached = any("past" in slot.name for slot in input_slots(decoder))
    has_logits = any("logits" in value.name for value in decoder.graph.output)
    if not (
        asked or generates({}, names) or (has_logits and (is_cached or generates(settings, names)))
    ):
        return None
    return Export(
        path,
        decoder,
        tuple(file for part in parts.values() for file in (part.path, *part.data_files)),
        parts=parts,
        home=home,
        settings=settings,
        others=tuple(sorted({n for n in names if n.endswith(".onnx")} - set(chosen.values()))),
    )


def open_model(path: Path, asked: bool = False, split: bool = False) -> Model:
    """An export or a single graph. The arguments are those of `find_export`."""
    if not (export := find_export(path, asked, split)) and path.is_dir():
        raise EpauditError(
            f"{path} holds no decoder that epaudit knows: model.onnx, {_MERGED}.onnx or "
            f"{_WITH_PAST}.onnx. Give one .onnx file, or audit your own loop with `epaudit run`"
        )
    return export or load_model(path)


def _has_configs(candidate: Path, folder: Path) -> bool:
    is_its_own = candidate == folder or folder.name == "onnx"
    return is_its_own and any((candidate / name).is_file() for name in (*CONFIGS, TOKENIZER))


def read_settings(home: Path) -> dict[str, Any]:
    """onnxruntime-genai nests its keys, and they are brought to the top."""
    settings: dict[str, Any] = {}
    for file in (home / name for name in CONFIGS if (home / name).is_file()):
        try:
            data = json.loads(file.read_bytes())
            if file.name == GENAI:
                data = {**data["model"], **data["model"]["decoder"]}
            settings |= data
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise EpauditError(f"cannot read {file}: {error}; export the model again") from error
    return settings
