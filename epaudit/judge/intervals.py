"""How sure a change of accuracy is, when both sides have answered the same samples."""

import math
from typing import Literal, NamedTuple

_Z = 1.959964  # 95% of a normal distribution lies within so many deviations
_MOST_SAMPLES = 10**7


class Tally(NamedTuple):
    """Only the samples that one side has right, and the other wrong, tell them apart."""

    samples: float
    gained: float = 0
    lost: float = 0

    def scaled_to(self, samples: float) -> "Tally":
        """At the same rates."""
        return Tally(samples, *(n * samples / self.samples for n in (self.gained, self.lost)))

    @property
    def interval(self) -> tuple[float, float]:
        """Tango's score interval (Statistics in Medicine 17, 1998) for the paired difference.

        Unlike the textbook's, it keeps its width where few answers have changed, or none.
        """
        return -Tally(self.samples, self.lost, self.gained)._upper_end(), self._upper_end()

    def beside(self, max_drop: float) -> Literal["within", "beyond", "open"]:
        """Where the interval lies."""
        low, high = self.interval
        return "within" if low >= -max_drop else "beyond" if high < -max_drop else "open"

    def needed(self, max_drop: float) -> int | None:
        """About how many more would decide, at these rates. None if the drop is the limit's."""
        total = self.samples
        while self.scaled_to(total).beside(max_drop) == "open":
            if (total := total * 1.02) > _MOST_SAMPLES:
                return None
        more = math.ceil(total - self.samples)
        unit: int = 10 ** max(0, len(str(more)) - 2)
        return -(-more // unit) * unit

    def _upper_end(self) -> float:
        """The largest difference that the counts do not reject."""
        low, high = (self.gained - self.lost) / self.samples, 1.0
        for _ in range(50):
            middle = (low + high) / 2
            shortfall = self.samples * middle - (self.gained - self.lost)
            low, high = (middle, high) if shortfall <= _Z * self._spread(middle) else (low, middle)
        return low

    def _spread(self, difference: float) -> float:
        """The deviation of gained less lost, at the likeliest rates that differ by so much."""
        n, gained, lost = self
        b = (2 * n - gained + lost) * difference - gained - lost
        c = -lost * difference * (1 - difference)
        losing = (math.sqrt(max(0, b * b - 8 * n * c)) - b) / (4 * n)
        return math.sqrt(max(0, n * (2 * losing + difference * (1 - difference))))
