"""Runs a graph with its floats rounded, and makes sure that the reference repeats those runs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from epaudit.backends import Call, Network, Run, RunFailed, Runner, Target, Workload, read_values
from epaudit.backends.networks import types_of
from epaudit.backends.values import read_value, shapes_in
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.base.threads import Lanes, Memo
from epaudit.judge import margins
from epaudit.judge.envelope import Draw
from epaudit.judge.spread import flatten, identical, measure
from epaudit.judge.ties import tie_unit, untangle
from epaudit.model import graph, operators
from epaudit.model.rounding import Rounded, Step, choices, rounded
from epaudit.records import Rounding

UNROUNDED, _FIRST = Step(0, 0.0), Step(0)
_AS_BEFORE = 2
_HEAVY_ANSWER = 1 << 20  # bytes
_LAST_BITS = margins.THRESHOLD * 2.0 ** -margins.BITS["fp32"].other


def rounding_graph(
    runner: Runner, network: Network, rounding: Rounding, step: Step, off_grid: bool = False
) -> tuple[Target, Path]:
    """How to run the graph that rounds, and the further inputs that say in which way.

    One graph serves most precisions and steps. Raises RunFailed.
    """
    bits = margins.BITS[rounding]
    bits = bits._replace(underflows=bits.underflows and step.local)

    def written() -> tuple[Rounded, Target]:
        slots, dtypes = types_of(runner, network)
        rewrite = rounded(network.graph, dtypes, slots, bits, off_grid)
        return rewrite, network.rewrite(rewrite.model)

    key = Rounded, bits.total, bits.underflows, bits.narrows, off_grid
    rewrite, target = network.once(key, written)
    return target, runner.save(rewrite.controls(bits, step))


def lanes_for(runner: Runner, network: Network, answer_bytes: int) -> int:
    """The workers that draw side by side. A further one only pays where calls are heavy."""
    is_heavy = network.is_heavy or answer_bytes > _HEAVY_ANSWER
    return runner.lanes(network.source.size) if is_heavy else 1


def unsteady(first: Path, second: Path) -> Iterator[str]:
    """The outputs in which two runs on the same inputs really differ.

    Threads that sum in another order change only the last bits, which does not count.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes_in([first]).items()}
    for name in sorted(wire.manifest(first), key=lambda n: sizes.get(n, 0)) * (first != second):
        one, other = (flatten(read_value(file, name)) for file in (first, second))
        if not identical(one.array, other.array):
            spread = measure(one, other)
            is_close = spread.continuous and spread.peak <= _LAST_BITS * spread.reference_peak
            if not is_close or spread.relative is None:
                yield name


class GraphDraws:
    """`off_grid` is for inputs that a target has rounded already.

    `answers` are the reference's own, where it has been steady. A draw depends on its call, its
    rounding and its step, and never on which others came before it.
    """

    def __init__(
        self, runner: Runner, network: Network, off_grid: bool, answers: Run | None = None
    ) -> None:
        self.runner, self.network, self.off_grid = runner, network, off_grid
        self.choices = choices(network.proto) if network.proto else {}
        self.ranks = not graph.operators_in(network.proto).isdisjoint(operators.RANKING)
        pairs = zip(answers.workload.calls, answers.outputs, strict=True) if answers else ()
        self._answers, self._memo, self._lanes = dict(pairs), Memo(), Lanes()
        largest = max((file.stat().st_size for file in self._answers.values()), default=0)
        self._width = lanes_for(runner, network, largest)
        self._is_costly = not network.is_small or largest > _HEAVY_ANSWER
        self.files: list[Path] = []  # that it has made

    def glance(self, call: Call, rounding: Rounding) -> Path | None:
        return None if self.network.is_small else self._memo(self._moved, call, rounding, _FIRST)

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        draw = self._memo(self._repeated, call, rounding, step)
        if draw and (self.ranks or not self.off_grid):  # a node that does not rank cannot swap rows
            got = read_values(draw.moved)
            ordered = untangle(read_values(draw.base), got, tie_unit(rounding), self.ranks)
            scores = {c.scores: got[c.scores] for c in self.choices.values() if c.scores in got}
            if any(ordered[name] is not got[name] for name in got):
                return Draw(draw.base, self.runner.save(ordered | scores), draw.unsteady)
        return draw

    def _repeated(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        try:
            moved = self._memo(self._moved, call, rounding, step)
        except RunFailed as error:
            if error.failure.symptom != "error":
                raise
            self._base(call, rounding)  # which must run
            return None
        answer = self._answers.get(call) if self._is_costly and not self.choices else None
        if answer and not any(unsteady(answer, moved)):  # so both have repeated
            return Draw(answer, moved)
        draw = Draw(base := self._base(call, rounding), moved)
        if self._is_costly and self._is_as_first(draw, call, rounding, step):
            return draw
        # A race shows in one run of a pair; stale memory, in the unrounded run after others.
        bases = 2 * (step == _FIRST and not (answer and not any(unsteady(answer, base))))
        again = self._run(call, rounding, [step, *[UNROUNDED] * bases])
        varying = frozenset[str]().union(*map(unsteady, (moved, base, base), again))
        for file in set(again):
            file.unlink()
        first = self._memo(self._repeated, call, rounding, _FIRST) if step != _FIRST else None
        return Draw(base, moved, varying | first.unsteady if first else varying)

    def _is_as_first(self, draw: Draw, call: Call, rounding: Rounding, step: Step) -> bool:
        """Whether it moves no output much further than the first draw, which has repeated."""
        lead = next(iter(self._answers), call)
        if (lead, _FIRST) == (call, step):
            return False
        if not (first := self._memo(self._repeated, lead, rounding, _FIRST)) or first.unsteady:
            return False
        pairs = (
            (draw.spread(n).relative, first.spread(n).relative) for n in wire.manifest(draw.base)
        )
        return all(
            far is None or (now is not None and now <= _AS_BEFORE * step.gain * far)
            for now, far in pairs
        )

    def _moved(self, call: Call, rounding: Rounding, step: Step) -> Path:
        return self._run(call, rounding, [step])[0]

    def _base(self, call: Call, rounding: Rounding) -> Path:
        """The same graph with no rounding. The reference's answer will not always do: the added
        nodes can keep ONNX Runtime from a mistake of its own, and that difference is no rounding.
        """
        return self._memo(self._moved, call, rounding if "sums" in rounding else "fp32", UNROUNDED)

    def _run(self, call: Call, rounding: Rounding, steps: Sequence[Step]) -> tuple[Path, ...]:
        """The outputs of each step, all in the graph of the first."""
        calls = {}
        for number, step in enumerate(dict.fromkeys(steps)):
            same = step._replace(local=steps[0].local)
            target, controls = rounding_graph(
                self.runner, self.network, rounding, same, self.off_grid
            )
            calls[step] = Call((*call.inputs, controls), number)
        with self._lanes.one_of(self._width) as lane:
            in_lane = replace(target, lane="rounded" * lane)
            run = self.runner.run(in_lane, Workload(tuple(calls[step] for step in steps)))
        self.files += run.succeeded().outputs
        return run.outputs
