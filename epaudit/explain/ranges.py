"""Names the weight or tensor that float16 cannot hold, and shows that keeping it wide is a cure."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec import Struct
from onnx import ModelProto, TensorProto

from epaudit.backends import Cure, Network, Runner, Target, Workload, read_values
from epaudit.base import progress, replace
from epaudit.base.subsets import minimise
from epaudit.explain.cuts import can_cut
from epaudit.explain.experiments import Experiments
from epaudit.judge import Case
from epaudit.judge.branches import along_branches
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.cutting import Cutter, tapped
from epaudit.model.halving import holds_narrow_floats, widened
from epaudit.model.scaling import scalable, scaled_down
from epaudit.model.values import FP16_MAX
from epaudit.model.weights import pieces
from epaudit.records import Verdict

_FP16_NORMAL = 2.0**-14  # below this, float16 loses its bits one by one
_PRUNINGS = 24  # runs
_APART = 6  # overflows that each have to be cured, up to which each is a fault of its own


class Stray(Struct, frozen=True):
    """A weight or tensor that lies outside the range of float16."""

    name: str
    noun: str
    peak: float

    def __str__(self) -> str:
        if self.peak == math.inf:  # inside a loop, where it cannot be read
            return f"the {self.noun} {self.name!r} passes 65504, where fp16 ends"
        if self.peak > FP16_MAX:
            return f"the {self.noun} {self.name!r} reaches {self.peak:.3g}, and fp16 ends at 65504"
        return f"the {self.noun} {self.name!r} stays below {self.peak:.3g}, where fp16 underflows"


def out_of_range(tests: Experiments) -> Cure | None:
    """Whether keeping some values in float32 cures the fault."""
    model, given = tests.case.model.proto, tests.target
    if (
        not (model and can_cut(tests.case, given))
        or tests.case.script
        or tests.fault.failure
        or given.widened
    ):
        return None
    if holds_narrow_floats(model) and not given.converts:
        return _native(tests)
    if given.rounding not in ("fp16", "fp16 sums"):
        return None
    if given.may_use_fp16 and (cure := scaled_into_range(tests)):
        return cure
    change = "values outside fp16's range kept in fp32"
    progress.say(f"  trying {change}")
    cure = _converted(tests)
    tests.note(change, "cured" if cure else "inconclusive")
    return cure


def scaled_into_range(tests: Experiments) -> Cure | None:
    """For a runtime that picks each layer's precision itself, and so may ignore a cast to fp32."""
    runner, case, given = tests.runner, tests.case, tests.target
    if not (given.may_use_fp16 and can_cut(case, given)) or case.script or tests.fault.failure:
        return None
    if not (strays := scalable_strays(runner, case, case.model)):
        return None
    scaled = given.rewritten(scaled_down({stray.name: stray.peak for stray in strays}))
    if not tests.cures("values beyond fp16's range scaled down", scaled):
        return None
    summary = f"{strays[0]}{_and_more(strays[1:])}"
    return Cure("range", summary, scaled, specific=True, tensor=strays[0].name)


def scalable_strays(runner: Runner, case: Case, network: Network) -> list[Stray]:
    """Those that are too large, and that a power of two can bring into range."""
    model = network.graph
    wide = widened(model, runner.store) if holds_narrow_floats(model) else editable(model)
    strays = strays_of(runner, replace(case, model=network), wide)
    names = scalable(Cutter(model), {stray.name: stray.peak for stray in strays})
    return [stray for stray in strays if stray.name in names]


def _and_more(others: Sequence[Stray]) -> str:
    return f" ({len(others)} more: {', '.join(s.name for s in others[:3])})" if others else ""


def first_overflow(runner: Runner, case: Case) -> Stray | None:
    """The first weight or tensor that is too large for float16."""
    flat = along_branches(runner, case)
    strays = strays_of(runner, flat, editable(flat.model.graph))
    return next((stray for stray in strays if stray.peak > FP16_MAX), None)


def keeping(target: Target, nodes: Iterable[str]) -> Target:
    """With these nodes in fp32 too.

    A provider's own fp16 mode cannot keep single nodes wide, so a converted model stands in for it.
    """
    keep = tuple(dict.fromkeys([*(target.keep or ()), *nodes]))
    precision = target.precision if target.traits.converts else "fp32"
    return replace(target, keep=keep, precision=precision)


def _converted(tests: Experiments) -> Cure | None:
    """For a float32 model on an fp16 target."""
    fault, given, flat = tests.fault, tests.target, along_branches(tests.runner, tests.case)
    cutter = Cutter(flat.model.graph)

    def kept(some: list[Stray]) -> Target:
        return keeping(given, [graph.label(cutter.nodes[i]) for i in around(cutter, some)])

    strays = [s for s in strays_of(tests.runner, flat, cutter.model) if kept([s]) != kept([])]
    if not strays or not (given.converts or tests.check(kept([])).against(fault) == "same"):
        return None
    best = tests.check(kept(strays)).verdict
    if best.severity >= fault.verdict.severity or best is Verdict.SKIPPED:
        return None
    enough = (Verdict.IDENTICAL, Verdict.NOISE, best)
    needed = _fewest(strays, lambda some: tests.check(kept(some)).verdict in enough)
    # An overflow travels on through the tensors after it. The one to name is where it starts, and
    # all of them stay wide: a provider that skips a cast today may make it tomorrow.
    names = {stray.name for stray in strays}
    chains = {stray: cutter.upstream([stray.name], names.__contains__) for stray in strays}
    first = next((s for s in strays if cutter.made_by.get(s.name) in chains[needed[0]]), needed[0])
    spoilt = {index for stray in needed for index in chains[stray]}
    along = (s for s in strays if s in needed or (s.peak > FP16_MAX and chains[s] & spoilt))
    others = [stray for stray in along if stray is not first]
    still = "" if best.clean else "; with that kept in fp32, the model is still unstable"
    cured = kept([first, *others]) if best.clean else None
    cure = Cure(
        "range", f"{first}{_and_more(others)}{still}", cured, specific=True, tensor=first.name
    )
    parts = {}
    for stray in needed if len(needed) <= _APART else ():
        start = next((s for s in strays if cutter.made_by.get(s.name) in chains[stray]), stray)
        makers = (
            [cutter.made_by[start.name]]
            if start.name in cutter.made_by
            else around(cutter, [start])
        )
        parts[start] = (
            replace(cure, summary=f"{start}{still}", tensor=start.name),
            (*(cutter.nodes[i] for i in makers),),
        )
    return replace(cure, parts=tuple(parts.values())) if len(parts) > 1 else cure


def _fewest(strays: list[Stray], suffice: Callable[[list[Stray]], bool]) -> list[Stray]:
    """The first is needed. Where every layer overflows, the others are not tried one by one."""
    starts = range(1, len(strays))
    strays = strays[bisect_left(starts, True, key=lambda n: not suffice(strays[n:])) :]
    runs = itertools.count()
    return minimise(strays, lambda some: next(runs) < _PRUNINGS and suffice(some))


def _native(tests: Experiments) -> Cure | None:
    """For a model that holds float16 itself, which the CPU provider computes in float32."""
    wide = replace(tests.target, widened=True)
    if not tests.cures("16-bit floats widened", wide):
        return None
    runner, flat = tests.runner, along_branches(tests.runner, tests.case)
    strays = strays_of(runner, flat, widened(flat.model.graph, runner.store))
    narrow = (stray for stray in strays if runner.dtypes(flat.model).get(stray.name) == "float16")
    if first := next((stray for stray in narrow if stray.peak > FP16_MAX), None):
        summary = f"{first}; the CPU provider hides that by computing in fp32"
        return Cure("range", summary, wide, tensor=first.name)
    return Cure("precision", "it goes away with the model's 16-bit floats widened", wide)


def weights_of(model: ModelProto) -> list[Stray]:
    return [
        Stray(tensor.name, "weight", max(map(_peak, pieces(tensor)), default=0.0))
        for scope in graph.all_graphs(model.graph)
        for tensor in scope.initializer
        if tensor.data_type == TensorProto.FLOAT
    ]


def strays_of(runner: Runner, case: Case, model: ModelProto) -> list[Stray]:
    """Weights first, then tensors in the order in which they are computed."""
    workload = Workload(case.workload.samples, peaks=True)
    run = runner.run(case.model.rewrite(tapped(model)), workload).succeeded()
    seen = [read_values(file) for file in run.outputs]
    made = (name for node in model.graph.node for name in node.output if name in seen[0])
    tensors = (Stray(n, "tensor", float(np.max([each[n] for each in seen]))) for n in made)
    found = [*weights_of(model), *tensors]
    return [stray for stray in found if stray.peak > FP16_MAX or 0 < stray.peak < _FP16_NORMAL]


def _peak(values: np.typing.NDArray[np.float32]) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def around(cutter: Cutter, strays: list[Stray]) -> list[int]:
    """The nodes that make or take these values, past any that only rearrange a constant."""
    found: set[int] = set()
    pending = [stray.name for stray in strays]
    found.update(cutter.made_by[name] for name in pending if name in cutter.made_by)
    while pending:
        for index in cutter.users[pending.pop()]:
            found.add(index)
            pending += [
                name for name in cutter.nodes[index].output if name and name not in cutter.variable
            ]
    return sorted(found)
