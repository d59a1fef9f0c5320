"""What every package needs, and what knows nothing of models: files, text, threads, progress."""

from epaudit.base.errors import EpauditError
from epaudit.base.frozen import replace

__all__ = ["EpauditError", "replace"]
