"""The one exception that callers see."""

import importlib
from typing import Any


class EpauditError(Exception):
    """The audit cannot proceed. The message names the cause and the fix."""


def needed(module: str, extra: str, purpose: str) -> Any:
    """A module that only an extra of epaudit installs, or one message that says so."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EpauditError(
            f'{purpose} needs {module}; install the {extra} extra: pip install "epaudit[{extra}]"'
        ) from error
