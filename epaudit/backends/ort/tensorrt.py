"""What is particular to TensorRT's provider: its timing cache and its engines."""

import shutil
from pathlib import Path

from epaudit.backends.ort.providers import Installation
from epaudit.backends.ort.settings import own_options
from epaudit.backends.run import Run
from epaudit.backends.target import Target
from epaudit.backends.tensorrt.evidence import KEPT_ENGINE, engines_of
from epaudit.backends.workspace import Workspace
from epaudit.model.weights import weight_bytes


def cache_options(workspace: Workspace, target: Target, installed: Installation) -> dict[str, str]:
    """All of a target's builds share their timings. That of a small cut also leaves its engine."""
    is_theirs = target.caching in ("user", "warm") or any("cache" in k for k in own_options(target))
    # On Windows, the provider misreads any other path.
    is_plain = str(workspace.folder).isascii()
    if target.traits.name != "tensorrt" or target.as_given or is_theirs or not is_plain:
        return {}
    options: dict[str, str] = {}
    if installed.release >= (1, 17) and not target.retimes:
        timings = workspace.timings(target)
        options |= {"trt_timing_cache_enable": "True", "trt_timing_cache_path": str(timings)}
    network = target.network
    if network.whole and not target.cache and weight_bytes(network.graph) < KEPT_ENGINE:
        (engines := workspace.store.new_path(".engines")).mkdir()
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(engines)}
    return options


def forget_timings(workspace: Workspace, target: Target) -> bool:
    """Whether there were any. A build that was stopped may have left half a file."""
    files = list(workspace.timings(target).iterdir())
    for file in files:
        file.unlink()
    return bool(files)


def keep_the_build(workspace: Workspace, run: Run, folder: Path) -> dict[str, str]:
    """Put its engines and its timings in the folder. With the options, builds there pick alike."""
    timings = list(workspace.timings(run.target).iterdir())
    for file in (*timings, *engines_of(run)):
        shutil.copyfile(file, folder / file.name)
    return {"trt_timing_cache_enable": "True", "trt_timing_cache_path": "."} if timings else {}
