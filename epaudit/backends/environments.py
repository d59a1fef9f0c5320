"""Turns an ENV into an interpreter: one that exists, or one built with uv and then cached."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from uv import find_uv_bin

from epaudit.backends.ort import releases
from epaudit.backends.target import OWN, Environment
from epaudit.base import EpauditError, progress
from epaudit.base.files import cache_folder
from epaudit.base.privacy import redact

READY = "requirements.json"  # written last, so a folder without it is an unfinished build
_INTERPRETERS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_TENSORRT = re.compile(r"tensorrt([-_]rtx)?([-_]cu\d+)?", re.I)
_OTHER_PYTHONS = ("3.11", "3.12", "3.10", "3.13")  # for releases with no wheel for ours


def find_environment(spec: str | None, libraries: Collection[str] = ()) -> Environment:
    """`libraries` holds "cuda" and "tensorrt" if an onnxruntime-gpu is to come with them."""
    if not spec:
        return OWN
    path = Path(spec).expanduser()
    with suppress(OSError):  # requirements need not be a valid path
        if path.is_dir():
            if python := _interpreter(path):
                return Environment(spec, python)
            raise EpauditError(
                f"{spec} has no Python in it; give the top folder of a virtual or conda environment"
            )
        if path.is_file() and path.suffix != ".whl":
            return Environment(spec, path.absolute())
    if re.fullmatch(r"python[\d.]*(\.exe)?", spec) and (found := shutil.which(spec)):
        return Environment(spec, Path(found).absolute())
    requirements = _requirements(spec)
    is_gpu = any(re.match("onnxruntime[-_]gpu", Path(item).name) for item in requirements)
    python = _cached(requirements, sorted(libraries) if is_gpu else [])
    return Environment(spec, python, built=True)


def _interpreter(folder: Path) -> Path | None:
    return next((path.absolute() for n in _INTERPRETERS if (path := folder / n).is_file()), None)


def _requirements(spec: str) -> list[str]:
    refusal = EpauditError(
        f"the environment {spec!r} is no Python executable, no folder, and no requirements for "
        "ONNX Runtime or TensorRT; check the path, or write them as 'onnxruntime==1.20.1 "
        "numpy==2.1' or 'tensorrt==10.3.0'"
    )
    requirements, names = [], []
    for item in re.sub(r"\s*([<>=!~]=|[<>,])\s*", r"\1", spec).split():
        if item.endswith(".whl") and Path(item).is_file():
            requirements.append(str(Path(item).absolute()))
            names.append(Path(item).name.split("-")[0])
            continue
        try:
            names.append(Requirement(item).name)
        except InvalidRequirement as error:
            raise refusal from error
        requirements.append(item)
    runtimes = [name for name in names if re.match("onnxruntime|ort[-_]nightly", name, re.I)]
    if not runtimes and any(map(_TENSORRT.fullmatch, names)) and re.search("[=<>]", spec):
        return sorted([*requirements, *["numpy"] * ("numpy" not in names)])
    if not runtimes:  # a mistyped folder must not install whatever package has that name
        raise refusal
    if not any(is_runtime_package(name.lower().replace("_", "-")) for name in runtimes):
        requirements.append("onnxruntime")
    return sorted(requirements)


def is_runtime_package(name: str, version: str = "") -> bool:
    """Whether the package installs the `onnxruntime` module itself, as a plugin does not."""
    if name == "onnxruntime-qnn":  # a plugin from version 2 on
        return not version or version.startswith("1.")
    return bool(re.match(r"ort-nightly|onnxruntime($|-(?!ep-|extensions|genai|tools))", name))


def _cached(requirements: list[str], libraries: list[str]) -> Path:
    wheels = [Path(item).stat().st_mtime_ns for item in requirements if item.endswith(".whl")]
    key = json.dumps([requirements, libraries, wheels, sys.platform, sys.version_info[:2]])
    folder = cache_folder() / "environments" / hashlib.sha256(key.encode()).hexdigest()[:16]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not ((folder / READY).exists() and _interpreter(folder)):
                progress.say(f"installing {' '.join(requirements)} (once; it is then cached)")
                try:
                    _build(folder, requirements, libraries)
                    (folder / READY).write_text(json.dumps(requirements + libraries))
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
    except OSError as error:
        raise EpauditError(
            f"cannot use the cache {folder.parent}: {error.strerror}; "
            "set EPAUDIT_CACHE_DIR to a folder with room"
        ) from error
    python = _interpreter(folder)
    assert python
    return python


def _build(folder: Path, requirements: list[str], libraries: list[str]) -> None:
    def install(*packages: str) -> str:
        return _uv(folder, "pip", "install", "--python", str(folder), "--", *packages)

    problems = []
    for python in (sys.executable, *_OTHER_PYTHONS):
        shutil.rmtree(folder, ignore_errors=True)
        made = _uv(folder, "venv", "--no-project", "--python", python, str(folder))
        problems.append(made or install(*requirements))
        if not problems[-1] or not re.search("ABI|Python version|Requires-Python", problems[0]):
            break
    if problems[-1]:
        raise _cannot_install(requirements, problems[0])
    infos = (info.stem.split("-") for info in folder.glob("[Ll]ib*/**/onnxruntime*.dist-info"))
    versions = (v for name, v in infos if is_runtime_package(name.replace("_", "-"), v))
    if (version := next(versions, None)) is None:
        return
    more = ["numpy<2"] if releases.release_of(version) < (1, 19) else []
    more += releases.cuda_requirements(version) if libraries else []
    if more and (problem := install(*requirements, *more)):
        raise _cannot_install(requirements + more, problem)
    wants_tensorrt = "tensorrt" in libraries and not any("tensorrt" in r for r in requirements)
    if wants_tensorrt and install(requirement := releases.tensorrt_requirement(version)):
        progress.say(
            f"cannot install {requirement}; the system's TensorRT is used, if there is one"
        )


def _uv(folder: Path, *arguments: str) -> str:
    """Returns what went wrong, or nothing."""
    done = subprocess.run(
        [find_uv_bin(), "--quiet", "--color=never", *arguments],
        cwd=folder.parent,  # away from the overrides of any project around the user
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode == 0:
        return ""
    return " ".join(re.sub(r"[^\x20-\x7e]", " ", done.stderr).split()) or "uv failed"


def _cannot_install(requirements: list[str], problem: str) -> EpauditError:
    return EpauditError(
        f"cannot install {' '.join(requirements)}: {redact(shorten(problem, 400))} "
        "Check the versions, or give the folder of an environment that has them"
    )
