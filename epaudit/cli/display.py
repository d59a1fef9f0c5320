"""Shows the progress that the library logs: live on a terminal, and as plain lines when piped."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as progress
from rich.console import Console

from epaudit.base.progress import log
from epaudit.report.words import clipped, printable


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{printable(record.getMessage())}\n")
        sys.stderr.flush()


class _Live(logging.Handler):
    """One line for each target, below one for the audit as a whole."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, progress.TaskID] = {}
        self.bars = progress.Progress(
            progress.SpinnerColumn(finished_text=" "),
            progress.TextColumn("{task.description}", style="bold", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.fields[step]}", markup=False),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    def emit(self, record: logging.LogRecord) -> None:
        name, step = getattr(record, "task", ""), printable(record.getMessage().strip())
        if name not in self.lines:
            self.lines[name] = self.bars.add_task(
                clipped(printable(name), 32) or "epaudit", step=""
            )
        done, total = getattr(record, "done", 0), getattr(record, "total", None)
        task = self.bars.tasks[self.lines[name]]
        task.total, task.finished_time = total, None
        self.bars.update(task.id, completed=done, step=clipped(step, 60))


@contextmanager
def showing_progress(quiet: bool, plain: bool = False) -> Iterator[None]:
    """The live lines are gone afterwards, so that results can be printed.

    Keep to `plain` lines while another program has the terminal.
    """
    if quiet:
        yield
        return
    is_live = sys.stderr.isatty() and not plain
    handler, level = _Live() if is_live else _Plain(logging.INFO), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        with handler.bars if isinstance(handler, _Live) else nullcontext():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
