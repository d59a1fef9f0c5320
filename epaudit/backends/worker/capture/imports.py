"""Waits for the application to import a runtime or subprocess, and then wraps them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from os.path import dirname, join
from types import ModuleType

TYPE_CHECKING = False  # so that a program that needs no typing does not wait for it
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

VARIABLE = "EPAUDIT_CAPTURE"  # the most calls of a session, the most bytes, and the folder
LIBRARY = "EPAUDIT_CAPTURE_LIBRARY"  # for programs on the C API, if it could be built
SITE = join(dirname(__file__), "site")
_ANY_ORDER = "verify_asan_link_order=0"
_TENSORRT = ("tensorrt", "tensorrt_rtx")
_MOST_PROBLEMS = 64


def with_capture(variables: Mapping[str, str], setting: str, library: str) -> dict[str, str]:
    """The variables under which a process is captured."""
    paths = [path for path in variables.get("PYTHONPATH", "").split(os.pathsep) if path != SITE]
    search = os.pathsep.join([SITE, *paths] if any(paths) else [SITE])
    ours = {VARIABLE: setting, "PYTHONPATH": search}
    if library:  # last, since an allocator or a sanitiser must be first
        theirs = variables.get("LD_PRELOAD", "").replace(":", " ").split()
        ours |= {LIBRARY: library, "LD_PRELOAD": ":".join(dict.fromkeys([*theirs, library]))}
        # A program that links AddressSanitizer would refuse to start after any other library.
        checks = variables.get("ASAN_OPTIONS", "")
        ours["ASAN_OPTIONS"] = checks if _ANY_ORDER in checks else f"{checks}:{_ANY_ORDER}"
    return {"ORT_DISABLE_TELEMETRY": "1", **variables, **ours}


class Capture:
    """One process's wrappers. It is also the finder that sees the imports."""

    def __init__(self, setting: str) -> None:
        calls, size, self.folder = setting.split(",", 2)
        self.setting, self.most_calls, self.most_bytes = setting, int(calls), int(size)
        self.undo: list[Callable[[], object]] = []
        self._library, self._problems = os.environ.get(LIBRARY, ""), 0
        self._awaited = {"onnxruntime": self._onnxruntime, "subprocess": self._subprocess}
        self._awaited |= dict.fromkeys(_TENSORRT, self._tensorrt)

    def start(self) -> None:
        """Modules that are loaded already are wrapped now."""
        self.note("python")
        for name in [name for name in self._awaited if name in sys.modules]:
            self._awaited.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)
        self.undo.append(lambda: sys.meta_path.remove(self))

    def stop(self) -> None:
        while self.undo:
            self.undo.pop()()

    def note(self, name: str, text: str = "") -> None:
        """Add a line to one of the folder's lists."""
        with suppress(OSError), open(join(self.folder, name), "a", encoding="utf-8") as file:
            file.write(f"{text}\n")

    def safely(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """What it raises is noted, and never reaches the application."""
        try:
            return job(*arguments)
        except Exception as error:
            self._problems += 1
            if self._problems <= _MOST_PROBLEMS:
                self.note("problems", " ".join(f"{type(error).__name__}: {error}".split())[:300])
            return None

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a method, if this release has it, by `make(method)`."""
        if (method := getattr(owner, name, None)) is not None:
            own = vars(owner).get(name)
            setattr(owner, name, wraps(method)(make(method)))
            self.undo.append(lambda: setattr(owner, name, own) if own else delattr(owner, name))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """The usual spec, whose loader wraps the module once it has run."""
        if (then := self._awaited.pop(name, None)) is None:
            return None
        try:
            spec = find_spec(name)
        finally:
            self._awaited[name] = then  # the caller may only be asking whether it is there
        if spec and spec.loader and not isinstance(spec.loader, type):
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and name in self._awaited and self.undo:
                    self._awaited.pop(name)(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _onnxruntime(self, ort: ModuleType) -> None:
        self.note("onnxruntime")
        self.safely(lambda: import_module(".hooks", __package__).Hooks(self, ort))

    def _tensorrt(self, trt: ModuleType) -> None:
        if hasattr(trt, "IExecutionContext"):  # a folder of the program's may have that name
            self.note("tensorrt")
            self.safely(lambda: import_module(".engines", __package__).Engines(self, trt))

    def _subprocess(self, subprocess: ModuleType) -> None:
        """A child that is given variables of its own is followed too."""

        def make(init: Any) -> Any:
            def __init__(process: object, *arguments: Any, **keywords: Any) -> None:
                with suppress(Exception):
                    if (given := keywords.get("env")) is not None and given.get(VARIABLE) != "":
                        setting = given.get(VARIABLE, self.setting)
                        keywords["env"] = with_capture(given, setting, self._library)
                init(process, *arguments, **keywords)

            return __init__

        self.wrap(subprocess.Popen, "__init__", make)


def start(variables: Mapping[str, str]) -> None:
    """If the variables ask for it."""
    if setting := variables.get(VARIABLE):
        Capture(setting).start()
