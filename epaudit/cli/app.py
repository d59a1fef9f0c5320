"""The entry point: parses, dispatches, and turns errors and signals into exit codes."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from epaudit.cli.flags import build_parser
from epaudit.errors import EpauditError

INTERRUPTED = 130


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a second must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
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
    try:
        flags = vars(build_parser().parse_args(arguments or ["--help"]))
        from epaudit.cli import commands

        code: int = getattr(commands, flags.pop("verb"))(flags, arguments)
    except EpauditError as error:
        sys.stderr.write(f"epaudit: {error}\n")
        return 2
    except MemoryError:
        sys.stderr.write("epaudit: out of memory; give smaller inputs, or fewer targets\n")
        return 2
    return code
