"""One run of the target with some of its tensors tapped, and what the reference makes of them."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from epaudit.case.case import Case
from epaudit.case.cuts import Cuts
from epaudit.case.envelope import DrawnEnvelope
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, RunFailed, Workload, salvaged
from epaudit.core.stored import read_values
from epaudit.deep.cones import Cone, independent
from epaudit.deep.findings import WrongNodes
from epaudit.model.values import FP16_MAX, Value
from epaudit.records import OutputResult, badness
from epaudit.threads import mapped
from epaudit.verdict.limits import NO_LIMITS
from epaudit.verdict.output import judge_outputs
from epaudit.verdict.spread import Flat, flatten, is_continuous, measure


class Tapped:
    """A context manager, which removes the tensors again. Making one may raise RunFailed."""

    def __init__(self, cuts: Cuts, configuration: Configuration, cones: list[Cone]) -> None:
        self.cuts, self.configuration, self.executor = cuts, configuration, cuts.whole.executor
        self._makers = {name: cone for cone in cones for name in cone.gives}
        names = list(dict.fromkeys(n for cone in cones for n in (*sorted(cone.reads), *cone.gives)))
        self._names, self._threads = names, self.executor.abreast(0)
        self._graph, call = cuts.cut(cuts.cutter.upstream(names, lambda name: True), names)
        self._once = Workload((call,))
        run = self.executor.execute(self._graph.prepared(configuration), self._once)
        (self._file,) = run.succeeded().outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.unlink(missing_ok=True)

    def judged(self, cones: list[Cone]) -> dict[Cone, OutputResult | None]:
        """The worst output of each, in order. None where the reference cannot run it."""
        results = salvaged(self._judged, independent(self.cuts.cutter, cones))
        return {cone: results.get(cone) for cone in cones}

    def accumulated(self) -> dict[str, float]:
        """Each tensor's relative error against a run of the reference alone."""
        try:
            (right,) = self._graph.answer(self._once.calls).outputs
        except RunFailed:
            return {}

        def error(name: str) -> float | None:
            sides = (_numeric(read_values(file, {name})[name]) for file in (right, self._file))
            return measure(*sides).relative

        errors = dict(zip(self._names, mapped(error, self._names, self._threads), strict=True))
        right.unlink()
        return {name: each for name, each in errors.items() if each is not None}

    def is_out_of_range(self, cone: Cone) -> bool:
        """Whether it was handed, or ought to give, what the target's floats cannot hold.

        Where that matters, it shows in the outputs.
        """
        case, is_narrow = self._case([cone]), "fp16" in self.configuration.rounding
        values = [*read_values(self._file, cone.reads).values()]
        values += read_values(case.expected.outputs).values() if is_narrow else ()
        floats = (a for value in values if is_continuous(a := flatten(value).array))
        peaks = [float(np.abs(array).max(initial=0)) for array in floats]
        return not all(peak < FP16_MAX if is_narrow else peak == peak for peak in peaks)

    def alone(self, cone: Cone) -> WrongNodes | None:
        """The cone, or else it with those that feed it, if the target gets that wrong by itself."""
        feeding = [self._makers[name] for name in sorted(cone.reads) if name in self._makers]
        for cones in ([cone], [*feeding, cone])[: 1 + bool(feeding)]:
            with suppress(RunFailed):
                seen = (case := self._case(cones)).check(self.configuration)
                if seen.verdict.fault and not seen.failure:
                    chosen = sorted({index for each in cones for index in each.nodes})
                    return WrongNodes(tuple(self.cuts.cutter.nodes[i] for i in chosen), case, seen)
        return None

    def _case(self, cones: list[Cone]) -> Case:
        """The last one's outputs, from a copy of the target's values that outlasts this run."""
        chosen = {index for cone in cones for index in cone.nodes}
        kept = self.executor.save(read_values(self._file, set(self.cuts.cutter.needs(chosen))))
        reference, call = self.cuts.cut(chosen, cones[-1].gives, kept)
        return Case.of(reference, Workload((call,)), off_grid=True)

    def _judged(self, cones: list[Cone]) -> dict[Cone, OutputResult]:
        """Most are within the floor, and only the others go into the graph that is rounded."""
        results: dict[str, OutputResult] = {}
        right, pending = None, cones
        for may_draw in (False, True):
            names = [name for cone in pending for name in cone.gives]
            chosen = {index for cone in pending for index in cone.nodes}
            reference, call = self.cuts.cut(chosen, names, self._file)
            right = right or reference.answer([call]).outputs[0]
            envelope = DrawnEnvelope(reference, off_grid=True, draws=may_draw)
            job = partial(self._results, right, envelope, call)
            results |= {r.name: r for some in mapped(job, pending, self._threads) for r in some}
            envelope.discard()
            pending = [c for c in pending if not all(_is_settled(results[n]) for n in c.gives)]
            if not pending:
                break
        assert right
        right.unlink()
        return {cone: max((results[name] for name in cone.gives), key=badness) for cone in cones}

    def _results(
        self, right: Path, envelope: DrawnEnvelope, call: Call, cone: Cone
    ) -> list[OutputResult]:
        ours, theirs = (read_values(file, cone.gives) for file in (right, self._file))
        rounding = self.configuration.rounding
        return judge_outputs(ours, theirs, envelope, call, rounding, NO_LIMITS, quick=True)


def _is_settled(result: OutputResult) -> bool:
    return result.verdict.clean and result.basis != "fallback"


def _numeric(value: Value) -> Flat:
    flat = flatten(value)
    return flat._replace(array=flat.array.astype("f4")) if flat.array.dtype.kind in "iu" else flat
