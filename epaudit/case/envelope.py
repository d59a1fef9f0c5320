"""How far outputs move when the reference runs the graph with its floats rounded."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epaudit.case.reference import Reference
from epaudit.case.rounded import SLOW_SECONDS, UNROUNDED, RoundedGraph
from epaudit.core.run import Call, RunFailed
from epaudit.core.stored import read_values
from epaudit.model import graph, operators
from epaudit.model.proto import NodeProto
from epaudit.model.rounding import Choice, Step, choices
from epaudit.model.values import is_float, type_name
from epaudit.records import Rounding
from epaudit.verdict.draws import Draw
from epaudit.verdict.repeats import unsteady
from epaudit.verdict.ties import tie_unit, untangle
from epaudit.worker import wire

_QUICK_SECONDS = 0.05
_AS_BEFORE = 2
_HEAVY_ANSWER, _LIGHT_ANSWER = 1 << 20, 1 << 16  # bytes


class DrawnEnvelope:
    """The `Envelope` of one graph. Each draw is made when it is first asked for.

    `varying` are the outputs in which the reference has not repeated itself. `off_grid` is for
    inputs that a target has rounded already. Unless it `draws`, the fallback tolerance judges,
    which is quick, and good for a first look. `answers` are the reference's, where it is steady.
    """

    def __init__(
        self,
        reference: Reference,
        off_grid: bool = False,
        draws: bool = True,
        answers: Mapping[Call, Path] | None = None,
    ) -> None:
        self.reference, self.off_grid, self._draws = reference, off_grid, draws
        self.answers = answers or {}
        self._answer_bytes = max((file.stat().st_size for file in self.answers.values()), default=0)
        # The workers that draw side by side. A further one only pays where calls are heavy.
        is_heavy = reference.configuration.is_heavy or self._answer_bytes > _HEAVY_ANSWER
        self.lanes = reference.executor.abreast(reference.configuration.size) if is_heavy else 1
        self.problem = "" if (model := reference.proto) else "a .ort model cannot be edited"
        self.varying: set[str] = set()
        self.operators = {node.op_type for node in graph.all_nodes(model.graph)} if model else set()
        self.ranks = not self.operators.isdisjoint(operators.RANKING)
        self.selects = self.ranks or not self.operators.isdisjoint(operators.CHOOSING)
        self.computes = not model or not self.operators <= operators.EXACT | {"Constant"}
        self.approximates = not model or not self.operators.isdisjoint(operators.APPROXIMATED)
        self.choices: Mapping[str, Choice] = choices(model) if model else {}
        self._drawn: dict[tuple[Call, Rounding, Step], Draw | None] = {}
        self._moved: dict[tuple[Call, Rounding, Step], tuple[Path, float]] = {}  # with its seconds
        busy = min(self.lanes, len(self.answers))
        self._rounded = RoundedGraph(reference, off_grid, self.lanes, busy)
        self._bases: dict[Call, Path] = {}
        self._reaches: dict[Rounding, dict[str, float]] = {}
        self._lock = threading.Lock()
        self._turns: dict[object, threading.RLock] = defaultdict(threading.RLock)

    @cached_property
    def _jumps(self) -> list[NodeProto]:
        """The nodes whose output moves in steps, and that a rounding error can reach."""
        if not self._draws or self.problem or self.operators.isdisjoint(operators.JUMPING):
            return []
        assert self.reference.proto
        main = self.reference.proto.graph
        varying = graph.input_dependents(main, through_shapes=False)
        nodes = [n for n in graph.all_nodes(main) if _steps(n) and not varying.isdisjoint(n.input)]
        with suppress(RunFailed):  # then every value may be a float
            dtypes = self.reference.dtypes if nodes else {}  # which takes a session
            varying = {name for name in varying if is_float(dtypes.get(name, "float"))}
        return [node for node in nodes if not varying.isdisjoint(node.input)]

    @property
    def jumps(self) -> bool:
        """Whether a rounding error can make an output move in steps."""
        return bool(self._jumps)

    @cached_property
    def jumps_once(self) -> bool:
        """Whether near-ties keep their places: no jump feeds another, or shifts what follows."""
        if not self._jumps or not self.operators.isdisjoint(operators.COMPACTING):
            return False
        assert self.reference.proto
        made = (name for node in self._jumps for name in node.output if name)
        after = graph.dependents(self.reference.proto.graph, made, through_shapes=True)
        return all(after.isdisjoint(node.input) for node in self._jumps)

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        """None where the rounded graph does not run."""
        with self._turn(key := (call, rounding, step)):
            if self._draws and not self.problem and key not in self._drawn:
                try:
                    self._drawn[key] = self._draw(call, rounding, step)
                except RunFailed as error:
                    self.problem = f"the rounded graph does not run: {error}"
            return self._drawn.get(key)

    def glance(self, call: Call, rounding: Rounding) -> Path | None:
        """None where the whole draw costs no more."""
        with self._turn(key := (call, rounding, Step(0))), suppress(RunFailed):
            if self._draws and not (self.problem or self.reference.is_small or key in self._drawn):
                self.reference.executor.evaluator()  # for the ruling that is now likely
                return self._first_run(*key)[0]
        return None

    def complete(self, calls: Iterable[Call], rounding: Rounding) -> None:
        """Make whole draws of its glances at these calls, unless they were slow."""
        for call in calls:
            _, seconds = self._moved.get(key := (call, rounding, Step(0)), (None, math.inf))
            if seconds < SLOW_SECONDS:
                self.draw(*key)

    def prepare(self, roundings: Iterable[Rounding]) -> None:
        """Write the graphs that round, and open the first. At fp32, a few values need no draw."""
        likely = [r for r in roundings if r != "fp32" or self._answer_bytes > _LIGHT_ANSWER]
        if likely and not self.problem:
            with suppress(RunFailed):  # a draw will say so
                for rounding in likely:
                    self._rounded.written(rounding, Step(0))
                self._rounded.open(likely[0], Step(0))

    def of(self, reference: Reference) -> "DrawnEnvelope":
        """That of another graph, for the same calls."""
        return DrawnEnvelope(reference)

    def discard(self) -> None:
        """Remove the files of its draws, which nothing may still be reading."""
        for draw in filter(None, self._drawn.values()):
            draw.base.unlink(missing_ok=True)
            draw.moved.unlink(missing_ok=True)
        for moved, _ in self._moved.values():
            moved.unlink(missing_ok=True)
        self._drawn, self._moved, self._bases = {}, {}, {}

    def _turn(self, key: object) -> threading.RLock:
        """With one lane, all take turns. Else only those who ask for the same."""
        with self._lock:
            return self._turns[key if self.lanes > 1 else None]

    def _draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        try:
            moved, seconds = self._first_run(call, rounding, step)
        except RunFailed as error:
            if error.failure.symptom != "error":
                raise
            self._base(call, rounding)  # which must run
            return None  # a rounded value was an index or a size
        is_slow = seconds > (SLOW_SECONDS if self.reference.is_small else _QUICK_SECONDS)
        answer = None if self.choices else self.answers.get(call)
        if answer and is_slow and not any(unsteady(answer, moved)):  # so both have repeated
            return Draw(answer, moved)
        is_first, draw = call not in self._bases, Draw(self._base(call, rounding), moved)
        varying: set[str] = set()
        if not (is_slow and self._is_as_before(draw, rounding, step)):
            has_repeated = not is_first or (
                answer and is_slow and not any(unsteady(answer, draw.base))
            )
            varying = self._varying(call, rounding, step, draw, 0 if has_repeated else 2)
        if self.ranks or not self.off_grid:  # a node that does not rank cannot swap rows
            got = read_values(moved)
            ordered = untangle(read_values(draw.base), got, tie_unit(rounding), self.ranks)
            scores = {c.scores: got[c.scores] for c in self.choices.values() if c.scores in got}
            if any(ordered[name] is not got[name] for name in got):
                draw = Draw(draw.base, self.reference.executor.save(ordered | scores))
        return Draw(draw.base, draw.moved, frozenset(varying)) if varying else draw

    def _first_run(self, call: Call, rounding: Rounding, step: Step) -> tuple[Path, float]:
        if (key := (call, rounding, step)) not in self._moved:
            (moved,), seconds = self._rounded.run(call, rounding, [step])
            self._moved[key] = moved, seconds
        return self._moved[key]

    def _base(self, call: Call, rounding: Rounding) -> Path:
        """The same graph with no rounding. The reference's answer will not always do: the added
        nodes can keep ONNX Runtime from a mistake of its own, and that difference is no rounding.
        """
        with self._turn(call):
            if not (base := self._bases.get(call)):
                (base,), _ = self._rounded.run(call, rounding, [UNROUNDED])
                self._bases[call] = base
            return base

    def _is_as_before(self, draw: Draw, rounding: Rounding, step: Step) -> bool:
        """Whether it moves no output much further than a draw that has repeated."""
        known = self._reaches.setdefault(rounding, {})
        moves = {name: draw.spread(name).relative for name in wire.manifest(draw.base)}
        reach = {n: math.inf if far is None else far / step.gain for n, far in moves.items()}
        if known and not self.varying and all(reach[n] <= _AS_BEFORE * known[n] for n in reach):
            return True
        known |= {name: max(far, known.get(name, 0)) for name, far in reach.items()}
        return False

    def _varying(
        self, call: Call, rounding: Rounding, step: Step, draw: Draw, bases: int
    ) -> set[str]:
        # A race shows in one run of a pair; stale memory, in the unrounded run after others.
        again, _ = self._rounded.run(call, rounding, [step, *[UNROUNDED] * bases])
        varying = set().union(*map(unsteady, (draw.moved, *[draw.base] * bases), again))
        for file in set(again):
            file.unlink()
        self.varying |= varying
        if varying:
            self._bases.pop(call, None)
        return varying


def _steps(node: NodeProto) -> bool:
    """Whether its output would move in steps, if it were given floats."""
    if node.op_type not in operators.JUMPING:
        return False
    to = graph.attribute(node, "to")
    return not (to and type_name(to.i) in ("float16", "bfloat16", "float32", "float64"))
