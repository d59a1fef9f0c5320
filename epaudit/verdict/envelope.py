"""How far outputs move when the reference runs the graph with its floats rounded."""

import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epaudit.model import graph, operators
from epaudit.model.proto import NodeProto
from epaudit.model.rounding import Rounded, rounded
from epaudit.model.values import Values, is_float, type_name
from epaudit.records import Rounding
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Session
from epaudit.runtime.subject import Inputs, Subject
from epaudit.runtime.transport import read_values
from epaudit.verdict import margins
from epaudit.verdict.excess import Draw
from epaudit.verdict.spread import flatten, measure
from epaudit.verdict.ties import untangle

Key = tuple[tuple[Path, ...], Rounding]

_SLOW_SECONDS = 5


class Envelope:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.drawn: dict[Key, list[Draw]] = {}
        self.problem = "" if subject.proto else "a .ort model cannot be edited"
        nodes = graph.all_nodes(subject.proto.graph) if subject.proto else ()
        self.operators = {node.op_type for node in nodes}
        self._open: dict[bool, tuple[Rounded, Session]] = {}
        self._base: tuple[tuple[Path, ...], Path] | None = None
        self._lock = threading.Lock()

    @property
    def ranks(self) -> bool:
        return not self.operators.isdisjoint(operators.RANKING)

    @cached_property
    def _jumps(self) -> list[NodeProto]:
        """The nodes whose output moves in steps, and that a rounding error can reach."""
        if self.problem or self.operators.isdisjoint(operators.JUMPING):
            return []
        assert self.subject.proto
        main, dtypes = self.subject.proto.graph, {}
        with suppress(Failure):  # then every value may be a float
            dtypes = dict(self.subject.dtypes)
        varying = graph.dependents(main, graph.fed_names(main), through_shapes=False)

        def jumps(node: NodeProto) -> bool:
            to = graph.attribute(node, "to")
            stays_float = to and type_name(to.i) in ("float16", "bfloat16", "float32", "float64")
            floats = (n in varying and is_float(dtypes.get(n, "float")) for n in node.input)
            return not stays_float and any(floats)

        return [n for n in graph.all_nodes(main) if n.op_type in operators.JUMPING and jumps(n)]

    @property
    def jumps(self) -> bool:
        return bool(self._jumps)

    @cached_property
    def jumps_once(self) -> bool:
        """Whether near-ties keep their places: no jump feeds another, or shifts what follows."""
        if not self._jumps or not self.operators.isdisjoint(operators.COMPACTING):
            return False
        assert self.subject.proto
        made = (name for node in self._jumps for name in node.output if name)
        after = graph.dependents(self.subject.proto.graph, made, through_shapes=True)
        return all(after.isdisjoint(node.input) for node in self._jumps)

    def draws(self, inputs: Inputs, rounding: Rounding, count: int) -> list[Draw]:
        """The first `count` draws; fewer when the schedule ends, or the graph does not run."""
        with self._lock:
            drawn = self.drawn.setdefault((tuple(inputs), rounding), [])
            try:
                while not self.problem and len(drawn) < count:
                    schedule = margins.JUMPING_DRAWS if self.jumps else margins.SMOOTH_DRAWS
                    schedule += margins.MAPPING_DRAWS if self.jumps_once else ()
                    if len(drawn) >= len(schedule):
                        break
                    drawn.append(self._draw(inputs, rounding, *schedule[len(drawn)]))
            except Failure as failure:
                self.problem = f"the rounded graph does not run: {failure.message}"
            return drawn[:count]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def _draw(self, inputs: Inputs, rounding: Rounding, draw: int, gain: float) -> Draw:
        # Against the same graph with no rounding, not against the reference: the added nodes can
        # keep ONNX Runtime from a mistake of its own, and that difference is no rounding.
        if self._base is None or self._base[0] != tuple(inputs):
            if self._base:
                self._base[1].unlink()
            self._base = tuple(inputs), self._run(inputs, rounding, 0, 0.0)
        try:
            file = self._run(inputs, rounding, draw, gain)
        except Failure as failure:
            if failure.symptom != "error":
                raise
            return Draw(gain=gain, outputs={})  # a rounded value was an index or a size
        base, moved = read_values(self._base[1]), read_values(file)
        file.unlink()
        moved, _ = untangle(base, moved, tie_unit(rounding), self.ranks)
        return Draw(
            gain=gain, outputs={n: measure(flatten(base[n]), flatten(moved[n])) for n in base}
        )

    def _run(self, inputs: Inputs, rounding: Rounding, draw: int, gain: float) -> Path:
        subject, totals = self.subject, margins.BITS[rounding].total < 24
        if totals not in self._open or not self._open[totals][1].alive:
            assert subject.proto
            rewrite = rounded(subject.proto, subject.dtypes, totals)
            self._open[totals] = rewrite, subject.reference.open(rewrite.model, lean=True)
        rewrite, session = self._open[totals]
        if session.run_seconds > _SLOW_SECONDS:
            subject.bench.say(
                f"  rounded run at {rounding}; each takes {session.run_seconds:.0f} s, and "
                "smaller inputs would be quicker"
            )
        controls: Values = rewrite.controls(margins.BITS[rounding], draw, gain)
        return session.run([*inputs, subject.bench.save(controls)])


def tie_unit(rounding: Rounding) -> float:
    return margins.THRESHOLD * 2.0 ** -margins.BITS[rounding].other
