"""What judging needs to know of an envelope: runs of the graph with its floats rounded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from epaudit.core.run import Call
from epaudit.core.stored import read_values
from epaudit.model.rounding import Choice
from epaudit.records import Rounding
from epaudit.verdict.margins import Step
from epaudit.verdict.spread import Flat, Spread, flatten, measure


class Draw(Struct, frozen=True, eq=False):
    """One rounded run, beside the same graph with no rounding."""

    base: Path
    moved: Path
    unsteady: frozenset[str] = frozenset()  # outputs that did not repeat, and so say nothing
    _spreads: dict[str, Spread] = {}

    def of(self, name: str) -> tuple[Flat, Flat] | None:
        """One output before and after."""
        before, after = (read_values(file, {name}) for file in (self.base, self.moved))
        if name in self.unsteady or name not in before or name not in after:
            return None
        return flatten(before[name]), flatten(after[name])

    def spread(self, name: str, pair: tuple[Flat, Flat] | None = None) -> Spread:
        """How far one output has moved. Give the `pair` where it has been read already."""
        if name not in self._spreads:
            pair = pair or self.of(name)
            self._spreads[name] = measure(*pair) if pair else Spread(comparable=False)
        return self._spreads[name]


class Envelope(Protocol):
    """How far rounding moves a graph's outputs, and what kind of graph it is."""

    ranks: bool  # it sorts rows by score
    selects: bool  # it has integers that name something, and that do not measure it
    computes: bool  # it does more than move its inputs about
    approximates: bool  # it has functions with a fixed absolute error
    choices: Mapping[str, Choice]  # outputs that are positions among scores, which draws also hold

    @property
    def jumps(self) -> bool:
        """Whether a rounding error can make an output move in steps."""

    @property
    def jumps_once(self) -> bool:
        """Whether near-ties keep their places: no jump feeds another, or shifts what follows."""

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        """None where the rounded graph does not run."""

    def glance(self, call: Call, rounding: Rounding) -> Path | None:
        """The first draw's outputs, before its repeats. They can show a fault, but excuse none."""
