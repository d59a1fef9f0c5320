"""What a worker can tell about its own process: its packages and native libraries."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PACKAGES = re.compile(
    r"((?:onnxruntime|ort_nightly|tensorrt|openvino|nvidia_(?:cuda_runtime|cudnn|cublas))\w*)"
    r"-(.+)\.dist-info"
)
_LIBRARIES = {  # and the function that gives each one's version
    "cuda": (r"(lib)?cudart(64_\d+\.dll|\.so)", "cudaRuntimeGetVersion"),
    "cudnn": (r"(lib)?cudnn(64_\d+\.dll|\.so)", "cudnnGetVersion"),
    "cublas": (r"(lib)?cublas(64_\d+\.dll|\.so)", "cublasGetProperty"),
    "tensorrt": (r"(lib)?nvinfer((_\d+)?\.dll|\.so)", "getInferLibVersion"),
    "tensorrt-rtx": (r"(lib)?tensorrt_rtx((_\d+)*\.dll|\.so)", "getInferLibVersion"),
}


def _site_entries() -> Iterator[Path]:
    for folder in sys.path:
        with suppress(OSError):
            yield from Path(folder).absolute().iterdir()


def packages(home: Path) -> dict[str, str]:
    """By folder name, since importlib.metadata takes as long to import as numpy.

    `home` holds the onnxruntime that was imported. Another, elsewhere on the path, is not in use.
    """
    found: dict[str, str] = {}
    for entry in _site_entries():
        match = _PACKAGES.fullmatch(entry.name)
        shadowed = entry.parent != home and re.match("onnxruntime(?!_ep_|_qnn)|ort_", entry.name)
        if match and not shadowed:
            found.setdefault(match[1].replace("_", "-"), match[2])
    return dict(sorted(found.items()))


def plugins() -> list[str]:
    """Not imported: some change the process, or their own folder, when they are."""
    names = (entry.name.removesuffix(".py") for entry in _site_entries())
    return sorted({name for name in names if re.fullmatch(r"onnxruntime_(ep_\w+|qnn)", name)})


def libraries() -> dict[str, str]:
    """Versions of the providers' libraries in this process. pip may list other copies."""
    found = {}
    mapped = _mapped_files()
    for name, (pattern, function) in _LIBRARIES.items():
        for path in (path for path in mapped if re.match(pattern, Path(path).name)):
            with suppress(OSError, AttributeError):
                found[name] = _version(name, getattr(ctypes.CDLL(path), function))
    for path in (
        path for path in mapped if re.match(r"(lib)?openvino(\.dll|\.so)", Path(path).name)
    ):
        with suppress(OSError, AttributeError):
            found["openvino"] = _openvino_version(Path(path))
    return found


def _openvino_version(library: Path) -> str:
    """Its files are named by a number of their own, such as 2541 for 2025.4.1."""
    texts = (ctypes.c_char_p * 2)()  # the build, and a description
    interface = ctypes.CDLL(str(library.with_name(library.name.replace("openvino", "openvino_c"))))
    interface.ov_get_openvino_version(texts)
    return (texts[0] or b"").decode().partition("-")[0]


def _version(name: str, function: ctypes._NamedFuncPointer) -> str:
    value = ctypes.c_int()
    if name == "cuda":
        function(ctypes.byref(value))
        return f"{value.value // 1000}.{value.value % 1000 // 10}"
    if name == "cublas":
        parts = []
        for position in range(3):
            function(position, ctypes.byref(value))
            parts.append(str(value.value))
        return ".".join(parts)
    number = function()
    major = 10000 if number >= 10000 else 1000  # cuDNN 9 and TensorRT 10 added a digit
    return f"{number // major}.{number % major // 100}.{number % 100}"


def _mapped_files() -> set[str]:
    if sys.platform == "win32":
        handles, size = (ctypes.c_void_p * 2048)(), ctypes.c_ulong()
        kernel, name = ctypes.windll.kernel32, ctypes.create_unicode_buffer(1024)
        this_process = ctypes.c_void_p(-1)
        kernel.K32EnumProcessModules(
            this_process, handles, ctypes.sizeof(handles), ctypes.byref(size)
        )
        found = set()
        for handle in filter(None, handles):
            kernel.GetModuleFileNameW(ctypes.c_void_p(handle), name, len(name))
            found.add(name.value)
        return found
    with suppress(OSError):
        return set(re.findall(r" (/.+)", os.fsdecode(Path("/proc/self/maps").read_bytes())))
    return set()
