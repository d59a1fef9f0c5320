"""How far outputs move when the reference runs the graph with its floats rounded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from onnx import NodeProto

from epaudit.backends import Call, Network, RunFailed, Runner, read_values
from epaudit.base.threads import Memo
from epaudit.judge.spread import Flat, Spread, flatten, measure
from epaudit.model import graph, operators
from epaudit.model.rounding import Choice, Step, choices
from epaudit.model.values import is_float, type_name
from epaudit.records import Rounding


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


class Draws(Protocol):
    """Makes rounded runs: of one graph, or of a loop. Both methods may raise RunFailed."""

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        """None where a rounded value was an index or a size."""

    def glance(self, call: Call, rounding: Rounding) -> Path | None:
        """The first draw's outputs, before its repeats; or None, where that saves nothing."""


class Envelope:
    """Of one graph. Each draw is made when it is first asked for, in any thread.

    Without `draws`, the fallback tolerance judges, which is quick, and good for a first look.
    """

    def __init__(self, runner: Runner, network: Network, draws: Draws | None) -> None:
        model, self.runner, self.network = network.proto, runner, network
        self.problem = "" if model else "a .ort model cannot be edited"
        self.varying: set[str] = set()  # outputs in which the reference has not repeated itself
        self.operators = used = graph.operators_in(model)
        self.ranks = not used.isdisjoint(operators.RANKING)  # it sorts rows by score
        # It has integers that name something, and that do not measure it.
        self.selects = self.ranks or not used.isdisjoint(operators.CHOOSING)
        self.computes = not model or not used <= operators.EXACT | {"Constant"}
        self.approximates = not model or not used.isdisjoint(operators.APPROXIMATED)
        # Outputs that are positions among scores, which draws also hold.
        self.choices: Mapping[str, Choice] = choices(model) if model else {}
        self._draws, self._drawn, self._broken = draws if model else None, Memo(), set[object]()

    @cached_property
    def _jumps(self) -> list[NodeProto]:
        """The nodes whose output moves in steps, and that a rounding error can reach."""
        if not self._draws or self.operators.isdisjoint(operators.JUMPING):
            return []
        main = self.network.graph.graph
        varying = graph.input_dependents(main, through_shapes=False)
        nodes = [n for n in graph.all_nodes(main) if _steps(n) and not varying.isdisjoint(n.input)]
        with suppress(RunFailed):  # then every value may be a float
            dtypes = self.runner.dtypes(self.network) if nodes else {}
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
        made = (name for node in self._jumps for name in node.output if name)
        after = graph.dependents(self.network.graph.graph, made, through_shapes=True)
        return all(after.isdisjoint(node.input) for node in self._jumps)

    def draw(self, call: Call, rounding: Rounding, step: Step) -> Draw | None:
        """None where the rounded graph does not run."""
        if not self._draws or not self._broken.isdisjoint([rounding, (call, rounding)]):
            return None
        try:
            draw = self._drawn(self._draws.draw, call, rounding, step)
        except RunFailed as error:
            self.problem = f"the rounded graph does not run: {error}"
            self._broken.add((call, rounding) if error.failure.stage == "run" else rounding)
            return None
        self.varying |= draw.unsteady if draw else set()
        return draw

    def glance(self, call: Call, rounding: Rounding) -> Path | None:
        """One rounded run. It can show a fault, but excuse none."""
        with suppress(RunFailed):
            return self._draws.glance(call, rounding) if self._draws else None
        return None


def _steps(node: NodeProto) -> bool:
    """Whether its output would move in steps, if it were given floats."""
    if node.op_type not in operators.JUMPING:
        return False
    to = graph.attribute(node, "to")
    return not (to and type_name(to.i) in ("float16", "bfloat16", "float32", "float64"))
