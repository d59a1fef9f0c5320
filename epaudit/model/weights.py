"""Reads weights where they lie, and saves edited graphs that share one copy of them.

In a loaded graph every large tensor points, by absolute path, into the user's files.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from epaudit.base.files import replacing
from epaudit.model.graph import all_tensors, copy_of
from epaudit.model.skeleton import INLINE_BYTES, point_at
from epaudit.model.values import Array, dtype_of, type_code, type_name

_CHUNK = 1 << 20  # it stays in the processor's cache
_ALIGNMENT = 64


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, self.length, _CHUNK):
                yield file.read(min(_CHUNK, self.length - done))


def extent_of(tensor: TensorProto) -> Extent | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    entry = {item.key: item.value for item in tensor.external_data}
    return Extent(Path(entry["location"]), int(entry["offset"]), int(entry["length"]))


def bring_inline(tensor: TensorProto) -> None:
    if extent := extent_of(tensor):
        tensor.raw_data = b"".join(extent.chunks())
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def to_array(tensor: TensorProto) -> Array:
    whole = TensorProto()
    whole.CopyFrom(tensor)
    bring_inline(whole)
    return numpy_helper.to_array(whole)


def pieces(tensor: TensorProto) -> Iterator[Array]:
    """The values of a tensor whose elements are whole bytes, a megabyte at a time."""
    if extent := extent_of(tensor):
        for chunk in extent.chunks():
            yield np.frombuffer(chunk, dtype_of(type_name(tensor.data_type)))
    else:
        yield to_array(tensor).ravel()


def with_weights(model: ModelProto) -> ModelProto:
    whole = copy_of(model)
    for tensor in all_tensors(whole):
        bring_inline(tensor)
    return whole


def weight_bytes(model: ModelProto) -> int:
    return sum(extent.length for t in all_tensors(model) if (extent := extent_of(t)))


class Store:
    """A folder of edited models. Each weight is copied there once, when a model first needs it.

    Links would save the copy, but new releases refuse a symbolic link to data, and onnx refuses
    the user's own file for as long as a hard link to it exists.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()
        self._copies: dict[Extent, Extent] = {}
        self._converted: dict[tuple[Extent, str], Extent] = {}
        self._lock = threading.Lock()

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def save(self, model: ModelProto) -> Path:
        saved = copy_of(model)
        with self._lock:
            # A new file each time, as Windows will not extend one that a session has mapped.
            data = self.new_path(".weights")
            for tensor in all_tensors(saved):
                if extent := extent_of(tensor):
                    if extent.path.parent != self.folder:
                        if extent not in self._copies:
                            self._copies[extent] = _append(data, extent.chunks())
                        extent = self._copies[extent]
                    point_at(tensor, extent.path.name, extent.offset, extent.length)
        path = self.new_path(".onnx")
        path.write_bytes(saved.SerializeToString())
        return path

    def converted(
        self, tensor: TensorProto, name: str, dtype: str, convert: Callable[[Array], Array]
    ) -> TensorProto:
        """A tensor of the same shape whose values went through `convert`, piece by piece."""
        result = TensorProto(name=name, data_type=type_code(dtype), dims=tensor.dims)
        chunks = (convert(piece).astype(dtype_of(dtype)).tobytes() for piece in pieces(tensor))
        if (extent := extent_of(tensor)) and extent.length > 4 * INLINE_BYTES:
            if (extent, dtype) not in self._converted:
                self._converted[extent, dtype] = _append(self.new_path(".weights"), chunks)
            written = self._converted[extent, dtype]
            point_at(result, str(written.path), written.offset, written.length)
        else:
            result.raw_data = b"".join(chunks)
        return result

    def patched(self, tensor: TensorProto, patch: Callable[[bytes], bytes]) -> TensorProto:
        """A tensor of the same type and shape whose bytes went through `patch`, piece by piece."""
        if extent := extent_of(tensor):
            written = _append(self.new_path(".weights"), map(patch, extent.chunks()))
            result = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            point_at(result, str(written.path), written.offset, written.length)
        else:
            result = numpy_helper.from_array(to_array(tensor), tensor.name)
            result.raw_data = patch(result.raw_data)
        return result


def save_model(model: ModelProto, path: Path) -> None:
    """Write a model that stands alone: one file or, if it is large, its weights in a second."""
    with replacing(path) as unfinished:
        if weight_bytes(model) < 64 << 20:  # far below protobuf's 2 GB, to keep this process small
            unfinished.write_bytes(with_weights(model).SerializeToString())
            return
        saved, data = copy_of(model), Path(f"{path}.data")
        with replacing(data) as weights:
            for tensor in all_tensors(saved):
                if extent := extent_of(tensor):
                    written = _append(weights, extent.chunks())
                    point_at(tensor, data.name, written.offset, written.length)
            unfinished.write_bytes(saved.SerializeToString())


def _append(path: Path, chunks: Iterable[bytes]) -> Extent:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        start = file.tell()
        file.writelines(chunks)
        return Extent(path, start, file.tell() - start)
