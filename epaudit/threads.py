"""Does the same job on several items at once."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")


def outcome(job: Future[T]) -> T:
    """Its result. On Windows, Ctrl-C does not end a plain wait."""
    while not wait([job], 0.25).done:
        pass
    return job.result()


@contextmanager
def alongside(job: Future[T]) -> Iterator[None]:
    """A block that ends no sooner than the job, so that the job outlasts no budget."""
    try:
        yield
    except Exception:
        outcome(job)
        raise
    outcome(job)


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
