"""Progress, as records of the `epaudit` logger.

Steps are INFO and counts are DEBUG. Each record has `task`, the line of the display that it belongs
to; a count also has `done` and `total`, which is None while the end is unknown.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

Listener = Callable[[str], None]

_FIRST_SAID, _SAID_EVERY = 3, 30  # seconds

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
def timed(step: str) -> Iterator[None]:
    """Count the seconds of a step that has no other sign of life. A long one is announced too."""
    ended = threading.Event()

    def tick() -> None:
        for seconds in itertools.takewhile(lambda _: not ended.wait(1), itertools.count(1)):
            words = f"{step}, for {seconds} s now"
            if seconds == _FIRST_SAID or seconds % _SAID_EVERY == 0:
                say(f"  {words}")
            else:
                count(words, 0, None)

    (clock := threading.Thread(target=copy_context().run, args=[tick], daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        clock.join()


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
