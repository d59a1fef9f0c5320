"""Imports TensorRT or TensorRT RTX, hears its log, and loads its plugins."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import sys
from functools import cache
from typing import Any

_IS_RTX = not importlib.util.find_spec("tensorrt") and importlib.util.find_spec("tensorrt_rtx")
trt: Any = importlib.import_module("tensorrt_rtx" if _IS_RTX else "tensorrt")


class _Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT raises little: a call returns None or False, and logs the reason."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            sys.stderr.write(f"[TRT] [{severity.name}] {message}\n")


LOG = _Log()


def checked(result: Any, step: str) -> Any:
    """What a call of TensorRT has returned, unless that says that it failed."""
    errors, LOG.errors = LOG.errors, []
    if result is None or result is False:
        raise RuntimeError(f"{step}: {' '.join(errors[:2]) or 'TensorRT gave no reason'}")
    return result


def load_plugins(flags: dict[str, str]) -> None:
    """TensorRT's own, and the libraries that the flags name."""
    _own_plugins()
    for flag in ("plugins", "staticPlugins", "dynamicPlugins"):
        for library in filter(None, flags.get(flag, "").split(",")):
            _load(library, flag == "dynamicPlugins")


@cache
def _own_plugins() -> None:
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(LOG, "")


@cache
def _load(library: str, through_the_registry: bool) -> None:
    if through_the_registry:
        checked(trt.get_plugin_registry().load_library(library), f"cannot load {library}")
    else:  # it registers its plugins as it loads
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
