"""Reads a runtime's log: the lines that matter."""

import re

from epaudit.base.privacy import hide_variables

_DECORATION = re.compile(r"\x1b\[[0-9;]*m|\x00|\r")
_TIMESTAMP = re.compile(r"^\d{4}-\d\d-\d\d [\d:.]+ ", re.M)
_CHATTER = re.compile(r"\[[VI]:onnxruntime|^\s*$|^  \S+ \(.*\)$")
# Printed in runs that are perfectly healthy.
_HARMLESS = re.compile(
    r"Skipping tactic|were not assigned to the preferred execution providers"
    r"|Rerunning with verbose output|Memcpy nodes are added|Removing initializer"
    r"|appears in graph inputs and will not be treated|generated with INT64 weights"
    r"|Make sure input .* has Int64 binding|device_discovery|pthread_setaffinity_np"
    r"|Could not find a CPU kernel and hence can't constant fold|lazy loading is not enabled"
    r"|Please follow https://|is not used due to OpenVINO optimization"
)
_SOURCE_LOCATION = re.compile(
    r"(?:[A-Za-z]:)?[\\/]\S+\.(?:cc|h|cpp|cu|hpp):\d+ (?:[^()]*?::[^()]*\((?:[^()]|\([^()]*\))*\)"
    r"(?: const)?(?: \[with [^\]]*\])? )?"
)
_TAIL_LINES, _LINE_LENGTH = 12, 500


def plain(log: str) -> str:
    return _TIMESTAMP.sub("", _DECORATION.sub("", log))


def tail(log: str) -> str:
    """The useful end of a log, fit to share."""
    lines = [
        _shortened(line)
        for line in dict.fromkeys(plain(log).splitlines())
        if not _CHATTER.search(line) and not _HARMLESS.search(line)
    ]
    return hide_variables("\n".join(lines[-_TAIL_LINES:]))


def first_complaint(log: str) -> str:
    """Of a failed start. The lines after it only say that the provider could not be created."""
    found = re.search(r"^\[[WE]:onnxruntime[^\]]*\] (.+)", log, re.M)
    return found[1] if found else ""


def gist(message: str) -> str:
    """An exception's text on one line, without ONNX Runtime's source paths and signatures."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", plain(message))
    text = re.sub(r"\b\w+\.(?:h|cc):\d+ [A-Z]\w+ (?=[A-Z])", "", text)
    text = re.sub(r"Load model from .*? failed:", "", text)
    return hide_variables(_shortened(text))


def _shortened(text: str) -> str:
    text = " ".join(_SOURCE_LOCATION.sub("", text[:4000]).split())
    return text if len(text) <= _LINE_LENGTH else f"{text[:200]} ... {text[-280:]}"
