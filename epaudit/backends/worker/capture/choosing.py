"""Which calls of a session are kept: the first, each new shape, and a spread of the rest."""

from __future__ import annotations

from collections.abc import Hashable


class Chooser:
    """Of at most `most` calls. Its memory does not grow with those that it is asked about."""

    def __init__(self, most: int) -> None:
        self.first, self._pairs = max(min(most, 2), most // 8), most // 8
        self._new_shapes = most - self.first - 2 * self._pairs
        self._shapes: set[Hashable] = set()
        self._spread: list[int] = []
        self._stride = 2
        self.unseen = 0  # calls whose shapes are those of no kept call

    def keeps(self, number: int, shapes: Hashable) -> tuple[bool, list[int]]:
        """Whether to keep this call, counted from 1; and the earlier ones to drop for it."""
        is_new = shapes not in self._shapes
        if number <= self.first or (is_new and self._new_shapes):
            self._new_shapes -= number > self.first
            self._shapes.add(shapes)
            return True, []
        if not (self._pairs and self._is_due(number)):
            self.unseen += is_new
            return False, []
        before = self._spread = [*self._spread, number]
        while len(self._spread) > 2 * self._pairs:
            self._stride *= 2
            self._spread = list(filter(self._is_due, self._spread))
        dropped = [each for each in before[:-1] if each not in self._spread]
        return number in self._spread, dropped

    def _is_due(self, number: int) -> bool:
        """Two in a row, so that a result that is left from the call before can be told."""
        return (number + 1) % self._stride < 2
