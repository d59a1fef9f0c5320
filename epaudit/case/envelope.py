"""How far outputs move when the reference runs the graph with its floats rounded."""

import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epaudit import progress
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.model import graph, operators
from epaudit.model.proto import NodeProto
from epaudit.model.rounding import Rounded, rounded
from epaudit.model.values import is_float, type_name
from epaudit.records import Rounding
from epaudit.verdict import margins
from epaudit.verdict.excess import Draw
from epaudit.verdict.spread import flatten, measure
from epaudit.verdict.ties import tie_unit, untangle

_SLOW_SECONDS = 5


class DrawnEnvelope:
    """The `Envelope` of one graph. Each draw is one run, made when it is first asked for."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.drawn: dict[tuple[Call, Rounding], list[Draw]] = {}
        self.problem = "" if reference.proto else "a .ort model cannot be edited"
        nodes = graph.all_nodes(reference.proto.graph) if reference.proto else ()
        self.operators = {node.op_type for node in nodes}
        self.ranks = not self.operators.isdisjoint(operators.RANKING)
        self.approximates = not self.operators.isdisjoint(operators.APPROXIMATED)
        self._rewrites: dict[bool, tuple[Rounded, Configuration]] = {}
        self._base: tuple[Call, Path] | None = None
        self._lock = threading.Lock()

    @cached_property
    def _jumps(self) -> list[NodeProto]:
        """The nodes whose output moves in steps, and that a rounding error can reach."""
        if self.problem or self.operators.isdisjoint(operators.JUMPING):
            return []
        assert self.reference.proto
        main, dtypes = self.reference.proto.graph, {}
        with suppress(RunFailed):  # then every value may be a float
            dtypes = dict(self.reference.dtypes)
        varying = graph.dependents(main, graph.fed_names(main), through_shapes=False)

        def jumps(node: NodeProto) -> bool:
            to = graph.attribute(node, "to")
            stays_float = to and type_name(to.i) in ("float16", "bfloat16", "float32", "float64")
            floats = (n in varying and is_float(dtypes.get(n, "float")) for n in node.input)
            return not stays_float and any(floats)

        return [n for n in graph.all_nodes(main) if n.op_type in operators.JUMPING and jumps(n)]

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

    def draws(self, call: Call, rounding: Rounding, count: int) -> list[Draw]:
        """The first `count` draws; fewer when the schedule ends, or the graph does not run."""
        with self._lock:
            drawn = self.drawn.setdefault((call, rounding), [])
            try:
                while not self.problem and len(drawn) < count:
                    schedule = margins.JUMPING_DRAWS if self.jumps else margins.SMOOTH_DRAWS
                    schedule += margins.MAPPING_DRAWS if self.jumps_once else ()
                    if len(drawn) >= len(schedule):
                        break
                    drawn.append(self._draw(call, rounding, *schedule[len(drawn)]))
            except RunFailed as error:
                self.problem = f"the rounded graph does not run: {error}"
            return drawn[:count]

    def _draw(self, call: Call, rounding: Rounding, draw: int, gain: float) -> Draw:
        # Against the same graph with no rounding, not against the reference: the added nodes can
        # keep ONNX Runtime from a mistake of its own, and that difference is no rounding.
        if self._base is None or self._base[0] != call:
            if self._base:
                self._base[1].unlink()
            self._base = None
            self._base = call, self._run(call, rounding, 0, 0.0)
        try:
            file = self._run(call, rounding, draw, gain)
        except RunFailed as error:
            if error.failure.symptom != "error":
                raise
            return Draw(gain=gain, outputs={})  # a rounded value was an index or a size
        base, moved = read_values(self._base[1]), read_values(file)
        file.unlink()
        moved, _ = untangle(base, moved, tie_unit(rounding), self.ranks)
        return Draw(
            gain=gain, outputs={n: measure(flatten(base[n]), flatten(moved[n])) for n in base}
        )

    def _run(self, call: Call, rounding: Rounding, draw: int, gain: float) -> Path:
        reference, bits = self.reference, margins.BITS[rounding]
        if (totals := bits.total < 24) not in self._rewrites:
            assert reference.proto
            rewrite = rounded(reference.proto, reference.dtypes, totals)
            self._rewrites[totals] = rewrite, reference.rewrite(rewrite.model)
        rewrite, configuration = self._rewrites[totals]
        controls = reference.executor.save(rewrite.controls(bits, draw, gain))
        started, workload = time.monotonic(), Workload((Call((*call.inputs, controls)),))
        (file,) = reference.executor.execute(configuration, workload).succeeded().outputs
        if gain and (seconds := time.monotonic() - started) > _SLOW_SECONDS:
            progress.say(
                f"  a rounded run at {rounding} took {seconds:.0f} s; smaller inputs are quicker"
            )
        return file
