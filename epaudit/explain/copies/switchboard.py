"""What each segment's lower precision costs. One session holds both sides, and a call switches."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from epaudit.backends import Call, Runner, Target, Workload, read_values
from epaudit.base import progress, replace
from epaudit.judge import Case
from epaudit.judge.checks import envelope_of
from epaudit.judge.losses import loss, negligible, usual_sizes
from epaudit.model.splicing import Pairing, Segment

_PATIENCE = 0.5  # of the time that is left, after which groups are no longer split


class Switchboard:
    """Of the `lossy` segments, on one target. Every method may raise RunFailed."""

    def __init__(
        self, runner: Runner, case: Case, target: Target, pairing: Pairing, lossy: list[Segment]
    ) -> None:
        self.runner, self.case, self.pairing, self.lossy = runner, case, pairing, lossy
        self._usual = usual_sizes(case.answers)
        model, self._switches = pairing.switchboard(lossy)
        plain = replace(target.uncached, binding=False, keep=None, is_reference=True)
        plain = replace(plain, precision="fp32") if plain.converts else plain
        self._target = plain.on(case.model.of(model))

    def error(self, low: Collection[Segment], calls: Sequence[Call]) -> float:
        """The largest over the calls, with only these segments taken from the copy."""
        chosen = set(low)
        switches = self.runner.save(
            {self._switches: np.array([s not in chosen for s in self.lossy])}
        )
        workload = Workload(tuple(Call((switches, *call.inputs), call.sample) for call in calls))
        run, errors = self.runner.run(self._target, workload).succeeded(), []
        least = negligible(envelope_of(self.runner, self.case).approximates)
        for sample, file in run.by_sample.items():
            expected, got = read_values(self.case.answers.by_sample[sample]), read_values(file)
            errors.append(loss(expected, got, self.case.limits.quantised, least, self._usual))
            file.unlink()
        return max(errors)

    def costliest(
        self, calls: Sequence[Call], among: Sequence[Segment]
    ) -> Iterator[tuple[list[Segment], float, float]]:
        """Each segment, from the worst on, with its error and an estimate of that of the rest.

        A group is only split once it is the worst, so the harmless ones cost few calls. Errors
        are taken to add up as squares. When time is short, whole groups come.
        """
        enough = self.runner.seconds_left * (1 - _PATIENCE)
        groups = [(-self.error(among, calls), 0, len(among))] if among else []
        while groups:
            error, start, end = heapq.heappop(groups)
            if end - start == 1 or self.runner.seconds_left < enough:
                yield list(among[start:end]), -error, math.hypot(*(each for each, _, _ in groups))
                continue
            progress.count(f"weighing {len(groups) + 2} groups of layers", 0, None)
            for part in ((start, (start + end) // 2), ((start + end) // 2, end)):
                heapq.heappush(groups, (-self.error(among[slice(*part)], calls), *part))
