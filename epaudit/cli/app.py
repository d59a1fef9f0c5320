"""The entry point: dispatches, and turns errors and signals into exit codes."""

import errno
import gc
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import typer

from epaudit.base import EpauditError, ledger
from epaudit.cli.commands import app
from epaudit.cli.flags import normalised
from epaudit.cli.streams import outlast_readers, stdout_error

UNUSABLE, INTERRUPTED, READER_LEFT = 2, 130, 141


def main() -> int:
    gc.freeze()  # walking the imports' objects again and again takes 4% to 8% of a short audit
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            signal.signal(number, _interrupt)
    outlast_readers()
    if (code := run(sys.argv[1:])) == INTERRUPTED:
        sys.stderr.write("interrupted\n")
    if code == INTERRUPTED or (lost := stdout_error()) is None:
        return code
    if lost.errno in (errno.EPIPE, errno.EINVAL):  # the reader, such as head, has seen enough
        return code or READER_LEFT
    sys.stderr.write(f"epaudit: cannot write to stdout: {lost.strerror}; any files were written\n")
    return code or UNUSABLE


@ledger.kept()
def run(arguments: Sequence[str]) -> int:
    """The exit code of one command line. Only a fault of a target gives 1."""
    try:
        return int(app(normalised(arguments), "epaudit", standalone_mode=False, obj=arguments))
    except typer.TyperException as error:
        where = getattr(getattr(error, "ctx", None), "command_path", "epaudit")
        problem = f"{' '.join(error.format_message().split()).rstrip('.')}; see `{where} --help`"
    except KeyboardInterrupt:
        return INTERRUPTED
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
