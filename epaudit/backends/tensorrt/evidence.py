"""What TensorRT itself says of a build: its warnings, and the names of its layers."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from epaudit.backends import logs
from epaudit.backends.run import Run

KEPT_ENGINE = 32 << 20  # bytes of weights, up to which a cut's engine is written to a file
# As the provider logs one, or as epaudit's own worker does.
_WARNING = re.compile(
    r"(?:tensorrt_execution_provider\.h:\d+ \S*log\]|\[TRT\]) \[[^\]]*(?:WARNING|ERROR)\] (.+)"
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


def engines_of(run: Run) -> list[Path]:
    """The files that its session has left."""
    return sorted(run.engines.glob("*.engine")) if run.engines else []


def fused_layers(run: Run, nodes: Collection[str]) -> list[str]:
    """The file of an engine holds their names as text, even without detailed profiling."""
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
