"""The entry point: dispatches, and turns errors and signals into exit codes."""

import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import typer

from epaudit.cli.commands import app
from epaudit.cli.flags import normalised
from epaudit.errors import EpauditError

UNUSABLE, INTERRUPTED = 2, 130


def main() -> int:
    """Run the command line of this process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin at start-up
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.stderr.write("interrupted\n")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def run(arguments: Sequence[str]) -> int:
    """The exit code of one command line. Only a fault of a target gives 1."""
    command = typer.main.get_command(app)
    try:
        # Not `command.main`, which would exit 1 on a closed pipe.
        with command.make_context("epaudit", normalised(arguments), obj=arguments) as context:
            return int(command.invoke(context))
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        where = getattr(getattr(error, "ctx", None), "command_path", "epaudit")
        problem = f"{error.format_message().rstrip('.')}; see `{where} --help`"
    except EpauditError as error:
        problem = str(error)
    except MemoryError:
        problem = "out of memory; give smaller inputs, or fewer targets"
    except BrokenPipeError:
        raise
    except Exception as error:
        logging.getLogger("epaudit").debug("internal error", exc_info=error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        problem = (
            f"internal error, which says nothing of the model: {error!r} in "
            f"{Path(place.filename).name}:{place.lineno}; please report it"
        )
    sys.stderr.write(f"epaudit: {problem}\n")
    return UNUSABLE


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a second must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
