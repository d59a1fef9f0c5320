"""A folder of graphs that generate tokens, as Optimum or onnxruntime-genai has written it."""

import hashlib
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto

from epaudit.base import EpauditError, hub, replace
from epaudit.generation.embedding import EMBEDDING, with_embedding
from epaudit.inputs.configs import CONFIGS, GENAI, TOKENIZER, first_set, read_settings
from epaudit.inputs.roles import roles
from epaudit.inputs.text import token_input
from epaudit.model import graph
from epaudit.model.load import Model, load_model
from epaudit.model.signature import input_slots, output_slots
from epaudit.records import ModelInfo

_MERGED, _WITH_PAST, _PLAIN = "decoder_model_merged", "decoder_with_past_model", "decoder_model"
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NOT_GENERATING = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "ForCTC")


class Export(Model, frozen=True, kw_only=True, dict=True):
    """`proto` is the decoder's, and `data_files` are the files of all its graphs."""

    parts: Mapping[str, Model]  # "encoder", "decoder" and, for the first step alone, "first"
    home: Path  # the folder of its configs, which may lie above that of its graphs
    settings: Mapping[str, Any]  # the keys of all those
    others: tuple[str, ...]  # graphs beside it that the loop does not run
    embedding: Model | None = None  # which the decoder's `proto` has taken in

    @property
    def file(self) -> Path:
        return self.parts["decoder"].path

    @cached_property
    def size(self) -> int:
        """Of its graphs, with their weights."""
        return sum(part.size for part in self.parts.values())

    @cached_property
    def random_nodes(self) -> list[NodeProto]:
        return [node for part in self.parts.values() for node in part.random_nodes]

    @cached_property
    def info(self) -> ModelInfo:
        """With several graphs, its hash is that of their hashes."""
        parts = [part.info for part in self.parts.values()]
        joint = hashlib.sha256(" ".join(p.sha256 for p in parts).encode()).hexdigest()
        files = [*(each.info for each in [self.embedding] if each), *parts]
        nodes = (
            n for part in self.parts.values() for n in graph.all_nodes(part.editable_graph().graph)
        )
        return replace(
            parts[-1],
            name=folder_name(self.path) if self.path.is_dir() else self.path.name,
            sha256=joint if parts[1:] else parts[0].sha256,
            size=self.size,
            nodes=sum(1 for _ in nodes),
            graphs=tuple(each.name for each in files),
            hashes=tuple(each.sha256 for each in files),
        )

    def setting(self, *names: str) -> Any:
        """The first of these keys that is set, since each family of models has its own."""
        return first_set(self.settings, names)


def folder_name(folder: Path) -> str:
    """One in the hub's cache goes by its repository."""
    place = hub.place_of(folder)
    return place.repository.partition("/")[2] if place else folder.resolve().name


def graph_names(
    names: Collection[str], settings: Mapping[str, Any], decoder: str = "", split: bool = False
) -> dict[str, str]:
    """Among a folder's files, those of the loop. Of two layouts, the merged one unless `split`."""
    layouts = (_WITH_PAST, _MERGED) if split else (_MERGED, _WITH_PAST)
    stems = (*layouts, "model", _PLAIN)
    usual = [str(settings.get("filename")), *(f"{stem}.onnx" for stem in stems)]
    # transformers.js may have only variants, such as model_q4.onnx.
    usual += [n for stem in stems for n in sorted(names) if re.fullmatch(rf"{stem}_\w+\.onnx", n)]
    if not (decoder := decoder or next((name for name in usual if name in names), "")):
        return {}
    stem = next((each for each in stems if decoder.startswith(each)), "")
    ending = decoder.removeprefix(stem) if stem else ".onnx"
    if stem == _PLAIN and _WITH_PAST + ending in names:
        stem, decoder = _WITH_PAST, _WITH_PAST + ending
    wanted = {"encoder": "encoder_model"} if stem.startswith("decoder") else {}
    wanted |= {"first": _PLAIN} if stem == _WITH_PAST else {EMBEDDING: EMBEDDING}
    found = {}
    for role, its_stem in wanted.items():
        variants = (its_stem + each for each in (ending, ".onnx"))
        if name := next((each for each in variants if each in names), ""):
            found[role] = name
    return found | {"decoder": decoder}


def generates(settings: Mapping[str, Any], names: Collection[str]) -> bool:
    """Whether the configs, or the names of the files, say that a folder's model does."""
    kinds = settings.get("architectures") or ()
    return (
        GENAI in names
        or any(name.startswith((_MERGED, _WITH_PAST)) for name in names)
        or any(str(kind).endswith(_GENERATING) for kind in kinds)
    )


def find_export(path: Path, asked: bool = False, split: bool = False) -> Export | None:
    """The export in a folder. With `asked`, there is a prompt, and one file may be one too."""
    if not (path.is_dir() or (asked and path.is_file())):
        return None
    path = path.absolute()
    folder = path if path.is_dir() else path.parent
    if not any(folder.glob("*.onnx")) and (folder / "onnx").is_dir():
        folder /= "onnx"
    home = next((f for f in (folder, folder.parent) if _has_configs(f, folder)), folder)
    names, settings = (
        {file.name for file in folder.iterdir()},
        read_settings(home / n for n in CONFIGS),
    )
    chosen = graph_names(names, settings, "" if path.is_dir() else path.name, split)
    if not chosen:
        return None
    parts = {role: load_model(folder / name) for role, name in chosen.items()}
    decoder, embedding = parts["decoder"].editable_graph(), parts.pop(EMBEDDING, None)
    if embedding and "inputs_embeds" in graph.fed_names(decoder.graph):
        parts["decoder"] = with_embedding(parts["decoder"], embedding)
        decoder = graph.copy_of(parts["decoder"].editable_graph())  # so that `file` is not run
    elif embedding:
        del chosen[EMBEDDING]
        embedding = None
    is_named = generates({}, names if path.is_dir() else {path.name, *names & {GENAI}})
    if not (is_named or _is_decoder(decoder, settings, asked)):
        return None
    return Export(
        path,
        decoder,
        tuple(file for part in parts.values() for file in (part.path, *part.data_files)),
        parts=parts,
        home=home,
        settings=settings,
        others=tuple(sorted({n for n in names if n.endswith(".onnx")} - set(chosen.values()))),
        embedding=embedding,
    )


def _is_decoder(model: ModelProto, settings: Mapping[str, Any], asked: bool) -> bool:
    """If the user has `asked`, a cache will do, or a logit for each token that it takes."""
    if any(str(kind).endswith(_NOT_GENERATING) for kind in settings.get("architectures") or ()):
        return False
    slots, logits = input_slots(model), [s for s in output_slots(model) if "logits" in s.name]
    if any("past" in slot.name for slot in slots):
        return asked or bool(logits)
    if not logits or not (tokens := token_input(slots, found := roles(model, slots))):
        return False
    width = (logits[0].dims or [None])[-1]
    is_wide = not isinstance(width, int) or 2 * width > (found[tokens.name].usage.table or 0)
    return generates(settings, ()) or (asked and is_wide and len(logits[0].dims or "?") != 2)


def open_model(path: Path, asked: bool = False, split: bool = False) -> Model:
    """An export or a single graph. The arguments are those of `find_export`."""
    if not (export := find_export(path, asked, split)) and path.is_dir():
        for file in (path / "model.onnx", path / "onnx/model.onnx") if asked else ():
            if file.is_file():  # a classifier or an encoder, to which a prompt is an input
                return load_model(file)
        raise EpauditError(
            f"{path} holds no decoder that epaudit knows: model.onnx, {_MERGED}.onnx or "
            f"{_WITH_PAST}.onnx. Give one .onnx file, or audit your own loop with `epaudit run`"
        )
    return export or load_model(path)


def _has_configs(candidate: Path, folder: Path) -> bool:
    is_its_own = candidate == folder or folder.name == "onnx"
    return is_its_own and any((candidate / name).is_file() for name in (*CONFIGS, TOKENIZER))
