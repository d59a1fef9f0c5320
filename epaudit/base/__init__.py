"""What every package needs, and what knows nothing of models: files, text, threads, progress."""

from epaudit.base.errors import EpauditError
from epaudit.base.frozen import replace
from epaudit.base.text import counted, joined, listed, shape_text, some_of, suggestion
from epaudit.base.threads import mapped

__all__ = [
    "EpauditError",
    "counted",
    "joined",
    "listed",
    "mapped",
    "replace",
    "shape_text",
    "some_of",
    "suggestion",
]
