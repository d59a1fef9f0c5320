"""Loads the NVIDIA libraries that pip installed, which are not on the search path."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_CUDA_IN_LOAD_ORDER = ("cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas", "cufft", "curand")
_NVINFER = re.compile(rb"libnvinfer\.so\.\d+|nvinfer(?:_\d+)?\.dll")


def preload(ort: Any, libraries: Collection[str]) -> None:
    """`libraries` may hold "cuda" and "tensorrt". The provider will name what it still misses."""
    if libraries:
        _cuda(ort)
    if "tensorrt" in libraries:
        _tensorrt(ort)


@cache
def _cuda(ort: Any) -> None:
    if hasattr(ort, "preload_dlls"):  # since 1.21
        ort.preload_dlls()
        return
    for folder in _folders("nvidia"):
        for name in (*_CUDA_IN_LOAD_ORDER, "cudnn"):
            _load([*folder.glob(f"*/*/lib{name}.so.*"), *folder.glob(f"*/*/{name}64_*.dll")])


@cache
def _tensorrt(ort: Any) -> None:
    """Only the version that the provider links: another would take its symbols."""
    providers = Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_tensorrt.*")
    linked = {name.decode() for file in providers for name in _NVINFER.findall(file.read_bytes())}
    for folder in (*_folders("tensorrt_libs"), *_folders("tensorrt")):  # the latter until 8.6.0
        if not any((folder / name).exists() for name in linked):
            continue
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            _load(folder.glob(f"lib{name}.so.*"))
        # Windows does not look beside a library for the builder's resources, which it loads late.
        if windows := sorted(folder.glob("*.dll")):
            os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', '')}"
            _load(windows)


def _folders(package: str) -> list[Path]:
    return [found for entry in sys.path if (found := Path(entry, package).absolute()).is_dir()]


def _load(files: Iterable[Path]) -> None:
    for file in files:
        with suppress(OSError):
            ctypes.CDLL(str(file), mode=ctypes.RTLD_GLOBAL)
