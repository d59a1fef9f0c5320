"""Opens a model file, or says what is wrong with it."""

import hashlib
import math
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from msgspec import Struct
from onnx import ModelProto, NodeProto, TensorProto

from epaudit.base import EpauditError, hub
from epaudit.model import graph, randomness
from epaudit.model.functions import inlined
from epaudit.model.skeleton import INLINE_BYTES, point_at, read_skeleton
from epaudit.model.values import dtype_of, is_known, type_name
from epaudit.model.weights import bring_inline
from epaudit.records import ModelInfo

_LFS_POINTER = b"version https://git-lfs"
_LFS_FIX = "run `git lfs pull`, or download the file itself"


class Model(Struct, frozen=True, dict=True):
    path: Path  # absolute but never resolved: the Hugging Face cache is made of links
    proto: ModelProto | None  # sorted, functions inlined, weights on disk; None for .ort
    data_files: tuple[Path, ...] = ()

    @property
    def file(self) -> Path:
        """That of `proto`."""
        return self.path

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in (self.path, *self.data_files))

    @cached_property
    def random_nodes(self) -> list[NodeProto]:
        return randomness.random_nodes(self.proto) if self.proto else []

    def editable_graph(self) -> ModelProto:
        if self.proto is None:
            raise EpauditError(f"{self.path.name} is in the .ort format; give the .onnx file")
        return self.proto

    @cached_property
    def info(self) -> ModelInfo:
        """What reports say of it. This reads every byte, for the hash."""
        digest = hashlib.sha256()
        for path in (self.path, *self.data_files):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return ModelInfo(
            name=self.path.name,
            sha256=digest.hexdigest(),
            size=self.size,
            nodes=len(self.proto.graph.node) if self.proto else None,
            opset=graph.opset(self.proto) if self.proto else None,
            repository=found.repository if (found := hub.place_of(self.path)) else "",
            revision=found.revision if found else "",
        )


def load_model(path: Path) -> Model:
    if path.is_dir():
        raise EpauditError(f"{path} is a folder; give the .onnx file in it")
    try:
        with path.open("rb") as file:
            head, is_engine = file.read(64), engine_start(file) is not None
    except OSError as error:
        raise EpauditError(f"cannot read {path}: {error.strerror}; check the path") from error
    if is_engine:
        raise EpauditError(
            f"{path} is a TensorRT engine; give the ONNX file that it was built from as MODEL, "
            f"and add --engine {path}"
        )
    if head[4:8] == b"ORTM":
        return Model(path.absolute(), None)
    try:
        proto = read_skeleton(path)
    except (ValueError, IndexError, DecodeError) as error:
        raise EpauditError(f"{path} {_what_it_is(head)}") from error
    if not proto.graph.output:
        raise EpauditError(f"{path} holds no graph with outputs; export the model again")
    data_files = _locate_weights(proto, path.absolute())
    if proto.functions:
        proto = inlined(proto)
    graph.make_names_unique(proto.graph)
    graph.sort(proto.graph)
    return Model(path.absolute(), proto, data_files)


def engine_start(file: BinaryIO) -> int | None:
    """Where a TensorRT engine begins, if this is one. Ultralytics puts a length and JSON first."""
    file.seek(0)
    head = file.read(5)
    start = 4 + int.from_bytes(head[:4], "little") if head[4:] == b"{" else 0
    file.seek(start)
    return start if file.read(4) in (b"ptrt", b"ftrt", b"vtrt") else None


def data_names(path: Path) -> set[str]:
    """The files beside it that a model keeps weights in, which need not be there yet."""
    with suppress(ValueError, IndexError, DecodeError):  # loading it will say what is wrong
        entries = (e for t in graph.all_tensors(read_skeleton(path)) for e in t.external_data)
        return {entry.value for entry in entries if entry.key == "location"} - {path.name}
    return set()


def _what_it_is(head: bytes) -> str:
    if not head:
        return "is empty; download or export the model again"
    if head.startswith(_LFS_POINTER):
        return f"is a Git LFS pointer, not the model; {_LFS_FIX}"
    if head.lstrip().startswith(b"<"):
        return "is an HTML page, not a model; download it again from the raw file's address"
    if head.startswith(b"PK"):
        return "is a zip archive (a PyTorch checkpoint, perhaps); export the model to ONNX"
    return "is truncated or is not an ONNX model; download or export it again"


def _locate_weights(proto: ModelProto, path: Path) -> tuple[Path, ...]:
    """Check each tensor's bytes on disk, and make its pointer absolute and complete."""
    sizes = {path: path.stat().st_size}
    for tensor in graph.all_tensors(proto):
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        entry = {item.key: item.value for item in tensor.external_data}
        location = Path(entry.get("location", ""))
        file = path.parent / location
        if file not in sizes:
            sizes[file] = _data_file_size(path, location)
        if not all(entry.get(key, "0").isdigit() for key in ("offset", "length")):
            raise EpauditError(f"{path}: {tensor.name!r} has a bad offset; export it again")
        offset, length = int(entry.get("offset", 0)), int(entry.get("length", 0))
        length = length or _bytes(tensor)  # ONNX Runtime takes 0 for "not given"
        if offset + length > sizes[file]:
            raise EpauditError(
                f"the weights file {file} is truncated: it has {sizes[file]:,} bytes, and "
                f"{tensor.name!r} ends at {offset + length:,}; download or export it again"
            )
        point_at(tensor, str(file), offset, length)
        if length <= INLINE_BYTES:
            bring_inline(tensor)
    return tuple(sorted(set(sizes) - {path}))


def _data_file_size(model: Path, location: Path) -> int:
    file = model.parent / location
    if location.anchor or ".." in location.parts:
        raise EpauditError(
            f"{model} keeps its weights in {location}, outside its own folder, which ONNX Runtime "
            "refuses; save the model again with the weights beside it"
        )
    if not file.is_file():
        raise EpauditError(
            f"the weights file {location} of {model} is missing; put it beside the model"
        )
    with file.open("rb") as data:
        if data.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise EpauditError(f"the weights file {file} is a Git LFS pointer; {_LFS_FIX}")
    if not any(
        map(file.resolve().is_relative_to, (model.resolve().parent, model.parent.resolve()))
    ):
        raise EpauditError(
            f"the weights file {file} is a link that leaves the model's folder, which ONNX Runtime "
            "refuses; copy the model and its weights into one folder"
        )
    return file.stat().st_size


def _bytes(tensor: TensorProto) -> int:
    if not is_known(name := type_name(tensor.data_type)):
        raise EpauditError(f"the weight {tensor.name!r} has the unknown {name}; upgrade epaudit")
    packed = re.match(r"(?:u?int|float)([246])(_|$)", name)
    bits = int(packed[1]) if packed else 8 * dtype_of(name).itemsize
    return math.ceil(math.prod(tensor.dims) * bits / 8)
