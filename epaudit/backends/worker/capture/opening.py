"""Describes how a session was opened: its model, providers, options and surroundings."""

from __future__ import annotations

import hashlib
import os
import re
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import wire
from .models import keep_model
from .values import read

Called = list[tuple[str, list[Any]]]  # the methods of an options object that were called, and how

OPTION_METHODS = (
    *("add_session_config_entry", "add_free_dimension_override_by_name", "add_provider"),
    *("add_provider_for_devices", "register_custom_ops_library", "add_initializer"),
    *("add_external_initializers", "add_external_initializers_from_files_in_memory"),
    "set_provider_selection_policy",
)
_ATTRIBUTES = (
    *("graph_optimization_level", "execution_mode", "execution_order", "intra_op_num_threads"),
    *("inter_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    "use_deterministic_compute",
)
VARIABLES = re.compile(
    r"(ORT|CUDA|CUBLAS|CUBLASLT|CUDNN|TRT|OV|ONEDNN|DNNL|OMP|VK)_\w+|NVIDIA_TF32_OVERRIDE|PATH"
    r"|(LD|DYLD)_LIBRARY_PATH"
)
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_FOLDER_OF_PATHS = (1, 28)  # before this release, that is only for a model in memory


def providers_of(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> list[Any]:
    """Each name with its options as text, however the two were given."""
    pairs = []
    for number, each in enumerate(providers or ()):
        name, given = (each, options[number] if options else {}) if isinstance(each, str) else each
        pairs.append((name, {str(key): str(value) for key, value in dict(given).items()}))
    return pairs


def described(ort: Any, root: Path, given: dict[str, Any], called: Called) -> dict[str, Any]:
    """`given` are the arguments of InferenceSession, and `called` is of its SessionOptions."""

    def calls(method: str) -> Iterator[list[Any]]:
        return (arguments for name, arguments in called if name == method)

    session = {key: str(value) for key, value in calls("add_session_config_entry")}
    options, usual = given.get("sess_options"), ort.SessionOptions()
    session.pop(_WEIGHTS_FOLDER, None)
    source = given["path_or_bytes"]
    in_memory = {
        name: memoryview(data).cast("B")[:length]
        for arguments in calls("add_external_initializers_from_files_in_memory")
        for name, data, length in zip(*arguments)
    }
    model = keep_model(root, source, _weights_folder(ort, source, options), in_memory)
    for name in _ATTRIBUTES if options else ():
        if (value := getattr(options, name, None)) != getattr(usual, name, None):
            session[name] = getattr(value, "name", None) or str(int(value or 0))
    lists = {
        "disabled_optimizers": sorted(given.get("disabled_optimizers") or ()),
        "free_dimension_overrides": [
            f"{name}:{size}" for name, size in calls("add_free_dimension_override_by_name")
        ],
    }
    session.update({key: ",".join(items) for key, items in lists.items() if items})
    added = [
        (devices[0].ep_name, each, _number(ort, devices[0]))
        for devices, each in calls("add_provider_for_devices")
        if not given.get("providers")
    ]
    asked = given.get("providers") or [*(each[:2] for each in added), *calls("add_provider")]
    policies = [] if asked else [each.name for (each,) in calls("set_provider_selection_policy")]
    libraries = (Path(path).absolute() for (path,) in calls("register_custom_ops_library"))
    return {
        "model": {**model, "weights": _given_weights(root, calls)},
        "asked": providers_of(asked, given.get("provider_options")),
        "session": session,
        "custom_ops": list(map(str, libraries)),
        "policy": policies[-1] if policies else "",
        "chosen": [number for *_, number in added],
        "package": getattr(ort, "package_name", "") or "onnxruntime",
        **surroundings(ort),
    }


def surroundings(runtime: Any) -> dict[str, Any]:
    """What a replay needs of this process, given the module that it runs models with."""
    return {
        "version": runtime.__version__,
        "python": sys.executable,
        "directory": str(Path.cwd()),
        "variables": {n: v for n, v in os.environ.items() if VARIABLES.fullmatch(n)},
        "paths": _unusual_paths(runtime),
    }


def running(ort: Any, session: Any, facts: dict[str, Any]) -> dict[str, Any]:
    """What an open session says of itself. A retry drops the options that were asked for."""
    cuda = session.get_provider_options().get("CUDAExecutionProvider", {})
    devices = list(map(_device, ort.get_ep_devices())) if facts["policy"] or facts["chosen"] else []
    return {"ran": session.get_providers(), "use_tf32": cuda.get("use_tf32"), "devices": devices}


def model_in(package: Any) -> Path:
    """The file of the variant that was chosen from a model package."""
    folder = Path(package.get_selected_variant_folder_path())
    files = [file for file in folder.rglob("*") if file.suffix in (".onnx", ".ort")]
    if len(files) != 1:
        raise LookupError(f"a model package has {len(files)} models in the variant {folder.name}")
    return files[0]


def _device(device: Any) -> dict[str, Any]:
    return {
        "provider": device.ep_name,
        "kind": device.device.type.name,
        "options": dict(device.ep_options),
        "metadata": dict(device.ep_metadata),
    }


def _number(ort: Any, device: Any) -> int:
    """Its place among all. The same device is the same object while that is alive."""
    return list(ort.get_ep_devices()).index(device)


def _weights_folder(ort: Any, model: Any, options: Any) -> str | None:
    release = tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))
    if options and (isinstance(model, bytes) or release >= _FOLDER_OF_PATHS):
        with suppress(RuntimeError):  # which says that there is no such entry
            return str(options.get_session_config_entry(_WEIGHTS_FOLDER))
    return None


def _given_weights(root: Path, calls: Any) -> list[str]:
    """Saves the tensors that the application handed over, under a name that follows from them."""
    given = dict(calls("add_initializer"))
    for names, values in calls("add_external_initializers"):
        given.update(zip(names, values))
    if not given:
        return []
    weights = {name: read(value, value.data_type(), None) for name, value in given.items()}
    digest = hashlib.sha256()
    for name, value in weights.items():
        array = np.ascontiguousarray(getattr(value, "bits", value))
        digest.update(repr((name, array.shape, array.dtype)).encode())
        digest.update(array.data)
    if not (path := root / f"weights-{digest.hexdigest()[:16]}").exists():
        wire.write(unfinished := root / f"unfinished-{os.urandom(8).hex()}", weights)
        unfinished.replace(path)
    return [str(path)]


def _unusual_paths(runtime: Any) -> list[str]:
    """What a new process needs on its path, to import the same runtime."""
    usual = {*map(Path, site.getsitepackages()), Path(site.getusersitepackages())}
    files = (Path(str(module.__file__)).absolute() for module in (runtime, np))
    homes = (file.parents[file.stem == "__init__"] for file in files)
    return list(dict.fromkeys(str(home) for home in homes if home not in usual))
