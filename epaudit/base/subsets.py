"""Finds the few of many items that matter, by trying some of them at a time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def salvaged(
    results_of: Callable[[Sequence[T]], dict[T, R] | None], items: Sequence[T]
) -> dict[T, R]:
    """A batch that gives None is halved, to lose only its bad items."""
    if (results := results_of(items) if items else {}) is not None or not items[1:]:
        return results or {}
    half = len(items) // 2
    return salvaged(results_of, items[:half]) | salvaged(results_of, items[half:])


def minimise(
    items: Sequence[T], holds: Callable[[list[T]], bool], longest: int = 0, finest: int = 1
) -> list[T]:
    """Drop ever shorter runs of `items`, from the `longest` to the `finest`, while `holds` does.

    By default it begins with halves. Where most are needed, single ones are quicker.
    """
    kept, run = list(items), 2 * longest or len(items)
    while run > finest and len(kept) > 1:
        run = max(finest, min(run, len(kept)) // 2)
        for start in reversed(range(0, len(kept), run)):
            rest = kept[:start] + kept[start + run :]
            if rest and holds(rest):
                kept = rest
    return kept
