"""The entry point: dispatches, and turns errors and signals into exit codes."""

import errno
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

from epaudit import ledger
from epaudit.cli.commands import app
from epaudit.cli.flags import normalised
from epaudit.cli.streams import outlast_readers, stdout_error
from epaudit.errors import EpauditError

UNUSABLE, INTERRUPTED, READER_LEFT = 2, 130, 141


def main() -> int:
    """Run the command line of this process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin at start-up
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            signal.signal(number, _interrupt)
    outlast_readers()
    gc.set_threshold(100_000)  # imports and graphs make many objects, and hardly any cycles
    sys.setswitchinterval(0.0005)  # threads that judge wait this long after each step of numpy's
    try:
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.stderr.write("interrupted\n")
        return INTERRUPTED
    gc.freeze()  # so that the exit does not look through them
    if (lost := stdout_error()) is None:
        return code
    if lost.errno in (errno.EPIPE, errno.EINVAL):  # the reader, such as head, has seen enough
        return code or READER_LEFT
    sys.stderr.write(f"epaudit: cannot write to stdout: {lost.strerror}; any files were written\n")
    return code or UNUSABLE


@ledger.kept()
def run(arguments: Sequence[str]) -> int:
    """The exit code of one command line. Only a fault of a target gives 1."""
    try:
        with app.make_context("epaudit", normalised(arguments), obj=arguments) as context:
            return int(app.invoke(context))
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        where = getattr(getattr(error, "ctx", None), "command_path", "epaudit")
        problem = f"{error.format_message().rstrip('.')}; see `{where} --help`"
    except EpauditError as error:
        problem = str(error)
    except MemoryError:
        problem = "out of memory; give smaller inputs, or fewer targets"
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
