"""Calls the functions in a user's Python file."""

import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from epaudit.base.errors import EpauditError
from epaudit.base.files import StrPath


def function_in(path: Path, name: str, meaning: str) -> Callable[..., Any]:
    """One that the file defines. `meaning` says what it should do, for when it is missing."""
    function = guarded(path, runpy.run_path, str(path)).get(name)
    if not callable(function):
        raise EpauditError(f"{path} has no {name}(); define one that {meaning}")
    return update_wrapper(partial(guarded, path, function), function)  # for its signature


def guarded(
    path: Path, function: Callable[..., Any], /, *arguments: object, **named: object
) -> Any:
    """Call code of that file, which may import its neighbours, print or raise."""
    sys.path.insert(0, str(path.absolute().parent))
    try:
        with redirect_stdout(sys.stderr):  # stdout may be carrying JSON
            return function(*arguments, **named)
    except (Exception, SystemExit) as error:
        raise EpauditError(f"{path} raised {error!r}; fix the script") from error
    finally:
        sys.path.remove(str(path.absolute().parent))


def metric_in(given: StrPath | Callable[..., Any]) -> Callable[..., Any]:
    """What --metric names."""
    if callable(given):
        return given
    if not Path(given).is_file():
        raise EpauditError(f"--metric: there is no file {given}; check the path")
    return function_in(Path(given), "metric", "takes expected, got and inputs, and returns a dict")
