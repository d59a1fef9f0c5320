"""What is particular to TensorRT's provider: its timing cache, its engines and its log."""

import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from epaudit.backends import logs
from epaudit.backends.ort.providers import Installation
from epaudit.backends.ort.settings import own_options
from epaudit.backends.run import Run
from epaudit.backends.target import Target
from epaudit.backends.workspace import Workspace
from epaudit.model.weights import weight_bytes

_KEPT_ENGINE = 32 << 20  # bytes of weights
_WARNING = re.compile(
    r"tensorrt_execution_provider\.h:\d+ \S*log\] \[[^\]]*(?:WARNING|ERROR)\] (.+)"
)
_SOURCE = re.compile(r"^(\S+\.(?:cpp|hpp|h):\d+:|-) ")
_TOPICS = {
    "narrowed": "INT64|INT32",
    "range": "overflow|infinity",
    "precision": "weights are affected|layernorm",
}
_MOST_WARNINGS = 4
# TensorRT's name for a layer that does the work of several nodes.
_FUSED_LAYER = re.compile(rb"\{ForeignNode\[[ -~]+?\]\}|PWN\([ -~]+\)|[ -~]+ (?:\+|\|\|) [ -~]+")
# And the kernels that its compiler makes inside such a layer, each with its nodes.
_KERNEL = re.compile(rb'\bname=(\S+) [^\n]*?\blayers="([^"\n]+\+[^"\n]+)"')
_LONGEST_NAME = 400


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
    if network.whole and not target.cache and weight_bytes(network.graph) < _KEPT_ENGINE:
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


def engines_of(run: Run) -> list[Path]:
    """The files that its session has left."""
    return sorted(run.engines.glob("*.engine")) if run.engines else []


def fused_layers(run: Run, nodes: Collection[str]) -> list[str]:
    """The provider does not list an engine's layers, but the file holds their names as text."""
    found: list[str] = []
    for data in map(Path.read_bytes, engines_of(run)):
        for text in re.findall(rb"[ -~]{8,}", data):
            if kernel := _KERNEL.search(text):
                found.append(f"{kernel[1].decode()} ({kernel[2].decode().replace('+', ' + ')})")
            elif len(text) < _LONGEST_NAME and (layer := _FUSED_LAYER.search(text)):
                found.append(layer[0].decode())
    return [name for name in dict.fromkeys(found) if _names_any(name, nodes)]


def warnings_on(runs: Iterable[Run], kind: str, nodes: Collection[str]) -> list[str]:
    """What TensorRT said of these nodes, or on the subject of this kind of cause."""
    lines = (line for run in runs for line in _WARNING.findall(logs.plain(run.log)))
    said = dict.fromkeys(logs.gist(_SOURCE.sub("", line)) for line in lines)
    topic = _TOPICS.get(kind)
    bearing = [s for s in said if (topic and re.search(topic, s)) or _names_any(s, nodes)]
    return bearing[:_MOST_WARNINGS]


def _names_any(text: str, nodes: Collection[str]) -> bool:
    return any(re.search(rf"(?<![\w/]){re.escape(name)}(?![\w/])", text) for name in nodes)
