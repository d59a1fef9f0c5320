"""Runs a reference's graph with its floats rounded."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from epaudit import progress
from epaudit.case.reference import Reference
from epaudit.core.configuration import THREADS, Configuration
from epaudit.core.run import Call, Workload
from epaudit.frozen import replace
from epaudit.model.rounding import Bits, Rounded, Step, rounded
from epaudit.records import Rounding
from epaudit.threads import Lanes
from epaudit.verdict import margins

UNROUNDED = Step(0, 0.0)
SLOW_SECONDS = 5


class RoundedGraph:
    """Any thread may use it, and every method may raise RunFailed.

    `off_grid` is for inputs that a target has rounded already. Up to `lanes` runs go side by side,
    and as many as are likely to be `busy` share the cores.
    """

    def __init__(
        self, reference: Reference, off_grid: bool = False, lanes: int = 1, busy: int = 1
    ) -> None:
        self.reference, self.off_grid, self._most = reference, off_grid, lanes
        # The same in every run, since another number of threads may change the last bits.
        self._share = {THREADS: str(max(1, reference.executor.cores // busy))} if busy > 1 else {}
        self._written: dict[object, tuple[Rounded, Configuration]] = {}
        self._lanes, self._lock = Lanes(), threading.Lock()

    def written(self, rounding: Rounding, step: Step) -> tuple[Rounded, Configuration]:
        """The graph that rounds. One serves most precisions and steps."""
        reference, bits = self.reference, _bits(rounding, step)
        with self._lock:
            if (kind := (bits.total, bits.underflows)) not in self._written:
                types = reference.dtypes, reference.slots
                rewrite = rounded(reference.graph, *types, bits, self.off_grid)
                self._written[kind] = rewrite, reference.rewrite(rewrite.model)
            return self._written[kind]

    def controlled(self, rounding: Rounding, step: Step) -> tuple[Configuration, Path]:
        """How to run that graph, and the further inputs that say in which way it rounds."""
        rewrite, configuration = self.written(rounding, step)
        controls = rewrite.controls(_bits(rounding, step), step)
        return configuration, self.reference.executor.save(controls)

    def open(self, rounding: Rounding, step: Step) -> None:
        """Build the session that a run will use."""
        self._execute(self.written(rounding, step)[1], Workload())

    def run(
        self, call: Call, rounding: Rounding, steps: Sequence[Step]
    ) -> tuple[tuple[Path, ...], float]:
        """The outputs of each step, all in the graph of the first, and the seconds of one."""
        calls = {}
        for number, step in enumerate(dict.fromkeys(steps)):
            configuration, controls = self.controlled(rounding, step._replace(local=steps[0].local))
            calls[step] = Call((*call.inputs, controls), number)
        workload = Workload(tuple(calls[step] for step in steps))
        outputs, seconds = self._execute(configuration, workload)
        seconds /= len(steps)
        if steps[0].gain and seconds > SLOW_SECONDS:
            progress.say(
                f"  a rounded run at {rounding} took {seconds:.0f} s; smaller inputs are quicker"
            )
        return outputs, seconds

    def _execute(
        self, configuration: Configuration, workload: Workload
    ) -> tuple[tuple[Path, ...], float]:
        with self._lanes.one_of(self._most) as lane:
            started, session = time.monotonic(), {**self._share, **configuration.session}
            in_lane = replace(configuration, lane=self.reference.lane(lane), session=session)
            outputs = self.reference.executor.execute(in_lane, workload).succeeded().outputs
        return outputs, time.monotonic() - started


def _bits(rounding: Rounding, step: Step) -> Bits:
    bits = margins.BITS[rounding]
    return bits._replace(underflows=bits.underflows and step.local)
