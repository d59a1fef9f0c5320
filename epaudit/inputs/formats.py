"""Reads one file of arrays into samples. Knows nothing of the model, and never unpickles."""

import base64
import io
import itertools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import safetensors
from google.protobuf.message import DecodeError
from onnx import TensorProto

from epaudit.base import EpauditError, listed
from epaudit.base.user_code import function_in, guarded
from epaudit.inputs import images, sound, tables
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of
from epaudit.model.weights import to_array

# Arrays by name. UNNAMED stands for the one array of a file that gives it no name. A Path stands
# for a picture, a sound, protobuf or raw bytes, which only make sense once the input is known.
Raw = dict[str, Any]
UNNAMED = ""
MAX_SAMPLE_BYTES = 4 << 30
SAMPLE_PREFIX = re.compile(r"sample\d+/")  # in a .npz of several samples
RAW_SUFFIXES = {".bin", ".raw", ".dat"}
_DAMAGE = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error, DecodeError)


def read_file(path: Path, runner: str | None = None) -> Iterator[Raw]:
    """`runner` picks one of the runners in a file of Polygraphy's results."""
    suffix = path.suffix.lower()
    if not is_readable(path):
        raise EpauditError(
            f"cannot read {path}: epaudit takes {', '.join(_READERS)}, .json and .bin; as inputs "
            f"also pictures, sounds, {', '.join(tables.SUFFIXES)}. It never unpickles; save the "
            "arrays with numpy.savez"
        )
    try:
        if suffix != ".npz":
            _check_size(path, path.stat().st_size)
        if suffix == ".json":
            yield from _json(path, runner)
        else:
            yield from _READERS[suffix](path) if suffix in _READERS else [{UNNAMED: path}]
    except (*_DAMAGE, RecursionError, NotImplementedError) as error:
        raise EpauditError(f"cannot read {path}: {error}; save it again") from error


def is_readable(path: Path) -> bool:
    return path.suffix.lower() in {*_READERS, ".json", *RAW_SUFFIXES} or is_recording(path)


def is_recording(path: Path) -> bool:
    """Whether it is a picture or a sound."""
    return path.suffix.lower() in images.SUFFIXES | sound.SUFFIXES


def _check_size(path: Path, size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise EpauditError(
            f"{path} holds {size / 2**30:.1f} GiB for one sample, over the limit of "
            f"{MAX_SAMPLE_BYTES >> 30} GiB; split it into a folder of smaller samples"
        )


def _array(file: IO[bytes], path: Path) -> Array:
    """The header is checked first, since numpy allocates whatever it declares."""
    old = np.lib.format.read_magic(file) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise EpauditError(
            f"{path} holds pickled Python objects, which epaudit never loads; save plain arrays "
            "with numpy.savez(path, **arrays), and text with dtype=str"
        )
    _check_size(path, math.prod(shape) * dtype.itemsize)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _npy(path: Path) -> Iterator[Raw]:
    with path.open("rb") as file:
        yield {UNNAMED: _array(file, path)}


def _npz(path: Path) -> Iterator[Raw]:
    def prefix(member: zipfile.ZipInfo) -> str:
        return match[0] if (match := SAMPLE_PREFIX.match(member.filename)) else ""

    with zipfile.ZipFile(path) as archive:
        for start, group in itertools.groupby(archive.infolist(), prefix):
            members = list(group)
            _check_size(path, sum(member.file_size for member in members))
            sample = {}
            for member in members:
                with archive.open(member) as file:
                    sample[member.filename[len(start) :].removesuffix(".npy")] = _array(file, path)
            yield sample


def _pb(path: Path) -> Iterator[Raw]:
    """A tensor may carry its name. Its value waits for `read_pb`."""
    name = UNNAMED
    with suppress(DecodeError):
        name = TensorProto.FromString(path.read_bytes()).name
    yield {name: path}


def read_pb(path: Path, slot: Slot) -> Any:
    """Nothing in the file says which kind of value it is. Only the model's declaration does."""
    data = path.read_bytes()
    try:
        if slot.kind == "tensor" and not slot.optional:
            tensor = TensorProto.FromString(data)
            if not tensor.data_type or tensor.data_location == TensorProto.EXTERNAL:
                raise ValueError("it is not a TensorProto that holds its own values")
            return to_array(tensor)
        if slot.optional:
            return onnx.numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        if slot.kind == "map":
            return onnx.numpy_helper.to_dict(onnx.MapProto.FromString(data))
        return onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    except (*_DAMAGE, TypeError) as error:
        raise EpauditError(
            f"cannot read {path} as a {slot.kind}: {error}; save it again"
        ) from error


def _safetensors(path: Path) -> Iterator[Raw]:
    kinds = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat"}
    names = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    try:
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    sample = {}
    for name, tensor in tensors:
        kind = tensor["dtype"].rstrip("0123456789")
        dtype = names.get(tensor["dtype"]) or tensor["dtype"].replace(kind, kinds[kind])
        sample[name] = np.frombuffer(tensor["data"], dtype_of(dtype)).reshape(tensor["shape"])
    yield sample


def _script(path: Path) -> Iterator[Raw]:
    data = function_in(path, "load_data", "yields dicts of arrays")()
    samples = guarded(path, iter, [data] if isinstance(data, Mapping) else data)
    while (sample := guarded(path, next, samples, StopIteration)) is not StopIteration:
        if not isinstance(sample, Mapping):
            raise EpauditError(
                f"load_data() in {path} gave a {type(sample).__name__}; yield dicts of arrays"
            )
        yield dict(sample)


def _json(path: Path, runner: str | None) -> Iterator[Raw]:
    def polygraphy(item: dict[str, Any]) -> Any:
        kind = item.get("polygraphy_class")
        if kind in ("ndarray", "Tensor"):
            return _array(io.BytesIO(base64.b64decode(item["array"])), path)
        if kind in ("LazyArray", "LazyNumpyArray"):
            return item["values"]
        if kind == "RunResults":
            runs = dict(item["lst"])
            if len(runs) > 1 and runner not in runs:
                raise EpauditError(
                    f"{path} holds the runners {listed(runs)}; pick one as RUNNER={path}"
                )
            return runs[runner] if runner in runs else next(iter(runs.values()), [])
        return item["outputs"] if kind == "IterationResult" else item

    text = path.read_bytes()
    if b'"dimensions"' in text[:1024]:  # trtexec prints nan and inf as C++ does
        text = re.sub(rb"(?<=[\[,\s])-?nan(\(ind\))?(?=\s*[,\]])", b"NaN", text)
        text = re.sub(rb"(?<=[\[,\s-])inf(?=\s*[,\]])", b"Infinity", text)
    data = json.loads(text, object_hook=polygraphy)
    if isinstance(data, dict):
        yield data
    elif not (isinstance(data, list) and data and all(isinstance(item, dict) for item in data)):
        yield {UNNAMED: data}
    elif all(item.keys() == {"name", "dimensions", "values"} for item in data):
        shapes = [list(map(int, re.findall(r"\d+", str(item["dimensions"])))) for item in data]
        yield {i["name"]: np.reshape(i["values"], s) for i, s in zip(data, shapes, strict=True)}
    else:
        yield from data


_READERS: dict[str, Callable[[Path], Iterator[Raw]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".pb": _pb,
    ".safetensors": _safetensors,
    ".py": _script,
}
