"""Lets jobs work side by side."""

import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar, cast

A = TypeVar("A")
T = TypeVar("T")
Leave = Callable[[], None]


def outcome(job: Future[T]) -> T:
    """Its result. On Windows, Ctrl-C does not end a plain wait."""
    while not wait([job], 0.25).done:
        pass
    return job.result()


def mapped(job: Callable[[A], T], items: Sequence[A], threads: int) -> Iterator[T]:
    """In order. The jobs' progress is told as the caller's is."""
    if min(threads, len(items)) <= 1:
        yield from map(job, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        jobs = [pool.submit(contextvars.copy_context().run, job, item) for item in items]
        yield from map(outcome, jobs)
    except Exception:
        pool.shutdown(cancel_futures=True)  # so that none outlasts its budget
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def staggered(job: Callable[[A, Leave], T], items: Sequence[A], places: int) -> Iterator[T]:
    """As `mapped`. A job starts once the one so many `places` before it has left, or has ended."""
    left = [threading.Event() for _ in items]

    def in_turn(number: int) -> T:
        try:
            if number >= places:
                left[number - places].wait()
            return job(items[number], left[number].set)
        finally:
            left[number].set()

    return mapped(in_turn, range(len(items)), places + 1)


class Lanes:
    """Numbers the threads that work side by side, so that each can use a worker of its own."""

    def __init__(self) -> None:
        self._taken: set[int] = set()
        self._changed = threading.Condition()

    @contextmanager
    def one_of(self, count: int) -> Iterator[int]:
        """Wait for a free one, and hold the lowest."""
        with self._changed:
            lane = min(self._changed.wait_for(lambda: set(range(count)) - self._taken))
            self._taken.add(lane)
        try:
            yield lane
        finally:
            with self._changed:
                self._taken.remove(lane)
                self._changed.notify_all()


class Gate:
    """A thread that waits to be alone does not hold others up, so one inside may enter again."""

    def __init__(self) -> None:
        self._limits: list[float] = []  # of the threads inside
        self._changed = threading.Condition()

    @property
    def inside(self) -> int:
        return len(self._limits)

    @contextmanager
    def among(self, limit: float = math.inf) -> Iterator[None]:
        """Inside, as one of at most `limit`."""
        with self._changed:
            while len(self._limits) >= min([limit, *self._limits]):
                self._changed.wait(0.25)  # so that Windows sees Ctrl-C
            self._limits.append(limit)
        try:
            yield
        finally:
            with self._changed:
                self._limits.remove(limit)
                self._changed.notify_all()


class Memo:
    """Calls a function once for each set of arguments. Other threads wait for that call."""

    def __init__(self) -> None:
        self._turns: dict[object, threading.RLock] = {}
        self._results: dict[object, Any] = {}

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        with self._turns.setdefault(key := (function, *arguments), threading.RLock()):
            if key not in self._results:
                self._results[key] = function(*arguments)
        return cast(T, self._results[key])
