"""Progress, as records of the `epaudit` logger.

Steps are INFO and counts are DEBUG. Each record has `task`, the line of the display that it belongs
to; a count also has `done` and `total`, which is None while the end is unknown.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

log = logging.getLogger("epaudit")
_task = ContextVar("task", default="")
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def say(step: str) -> None:
    """Announce what the current task does now."""
    log.info("%s", step, extra={"task": _task.get()})
    if listener := _listener.get():
        listener(step)


def count(step: str, done: int, total: int | None) -> None:
    log.debug("%s", step, extra={"task": _task.get(), "done": done, "total": total})


def end(outcome: str) -> None:
    """Leave the current task's line with how it ended."""
    count(outcome, 1, 1)


@contextmanager
def task(name: str) -> Iterator[None]:
    """Give the steps and counts inside a line of their own."""
    token = _task.set(name)
    try:
        yield
    finally:
        _task.reset(token)


@contextmanager
def heard_by(listener: Listener | None) -> Iterator[None]:
    """Also hand the steps inside to `listener`, which hears nothing of audits in other threads."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
