"""Describes how a session was opened: its model, providers, options and surroundings."""

from __future__ import annotations

import os
import re
import site
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import wire
from .models import keep_model

Called = list[tuple[str, list[Any]]]  # the methods of an options object that were called, and how

OPTION_METHODS = (
    *("add_session_config_entry", "add_free_dimension_override_by_name", "add_provider"),
    *("add_provider_for_devices", "register_custom_ops_library", "add_initializer"),
    *("add_external_initializers", "add_external_initializers_from_files_in_memory"),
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
    model = keep_model(root, given["path_or_bytes"], session.pop(_WEIGHTS_FOLDER, None))
    options, usual = given.get("sess_options"), ort.SessionOptions()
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
    added = [(devices[0].ep_name, each) for devices, each in calls("add_provider_for_devices")]
    asked = given.get("providers") or [*added, *calls("add_provider")]
    libraries = (Path(path).absolute() for (path,) in calls("register_custom_ops_library"))
    return {
        "model": {**model, "weights": _given_weights(Path(model["copy"]), calls)},
        "asked": providers_of(asked, given.get("provider_options")),
        "session": session,
        "custom_ops": list(map(str, libraries)),
        "python": sys.executable,
        "directory": str(Path.cwd()),
        "variables": {n: v for n, v in os.environ.items() if VARIABLES.fullmatch(n)},
        "paths": _unusual_paths(ort),
    }


def running(session: Any) -> dict[str, Any]:
    """What an open session says of itself. A retry drops the options that were asked for."""
    cuda = session.get_provider_options().get("CUDAExecutionProvider", {})
    return {"ran": session.get_providers(), "use_tf32": cuda.get("use_tf32")}


def _given_weights(copy: Path, calls: Any) -> str | None:
    """Saves the weights that the application handed over itself."""
    for names, buffers, lengths in calls("add_external_initializers_from_files_in_memory"):
        for name, data, length in zip(names, buffers, lengths):
            (copy.parent / Path(name).name).write_bytes(memoryview(data).cast("B")[:length])
    weights = dict(calls("add_initializer"))
    for names, given in calls("add_external_initializers"):
        weights.update(zip(names, given))
    if not weights:
        return None
    path = copy.parents[1] / f"weights-{os.getpid()}-{os.urandom(4).hex()}"
    wire.write(path, {name: value.numpy() for name, value in weights.items()})
    return str(path)


def _unusual_paths(ort: Any) -> list[str]:
    """What a new process needs on its path, to import the same runtime."""
    usual = {*map(Path, site.getsitepackages()), Path(site.getusersitepackages())}
    homes = (Path(str(module.__file__)).absolute().parents[1] for module in (ort, np))
    return list(dict.fromkeys(str(home) for home in homes if home not in usual))
