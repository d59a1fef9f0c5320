"""Names the weight or tensor that float16 cannot hold, and shows that keeping it wide is a cure."""

from dataclasses import dataclass, replace

import numpy as np

from epaudit.explain.culprit import Search
from epaudit.explain.lab import Lab, Observation, Trial, minimise
from epaudit.model import graph
from epaudit.model.cutting import Cutter, tapped
from epaudit.model.halving import widened
from epaudit.model.proto import ModelProto, TensorProto
from epaudit.model.values import FP16_MAX
from epaudit.model.weights import pieces
from epaudit.records import Cause, Verdict
from epaudit.runtime.setups import Setup

_FP16_NORMAL = 2.0**-14  # below this, float16 loses its bits one by one


@dataclass(frozen=True)
class Stray:
    name: str
    noun: str
    peak: float

    def __str__(self) -> str:
        if self.peak > FP16_MAX:
            return f"the {self.noun} {self.name!r} reaches {self.peak:.3g}, and fp16 ends at 65504"
        return f"the {self.noun} {self.name!r} stays below {self.peak:.3g}, where fp16 underflows"


def converted_range(lab: Lab, trial: Trial, setup: Setup, fault: Observation) -> Cause | None:
    """For a float32 model on an fp16 target."""
    subject = trial.subject
    assert subject.proto
    cutter = Cutter(subject.proto)
    strays = _strays(trial, cutter.model)

    def observe(kept: list[Stray]) -> Observation:
        model = lab.bench.store.save(subject.in_fp16(set(_nodes_around(cutter, kept))))
        typed = setup if setup.converts else replace(setup, precision="fp32")
        return lab.observe(trial, typed, model=model, rounding=setup.rounding)

    # A provider's own fp16 mode cannot keep single nodes wide. The converted model stands in for
    # it, provided that it has the same fault.
    if not strays or not (setup.converts or observe([]).against(fault) == "same"):
        return None
    best = observe(strays).verdict
    if best.severity >= fault.verdict.severity or best is Verdict.SKIPPED:
        return None
    enough = (Verdict.IDENTICAL, Verdict.NOISE, best)
    needed = minimise(strays, lambda kept: observe(kept).verdict in enough)
    # An overflow travels on through the tensors after it. The one to name is where it starts.
    names = {stray.name for stray in strays}
    chain = cutter.upstream([needed[0].name], names.__contains__)
    first = next((s for s in strays if cutter.made_by.get(s.name) in chain), needed[0])
    needed = [first, *(stray for stray in needed if stray is not first)]
    others = (
        f" ({len(needed) - 1} more: {', '.join(s.name for s in needed[1:4])})" if needed[1:] else ""
    )
    if not best.clean:
        summary = f"{needed[0]}{others}; with that kept in fp32, the model is still unstable"
        return Cause(kind="range", summary=summary, fix="", tensor=needed[0].name)
    then = "" if setup.converts else ", and run that without the provider's fp16 option"
    return Cause(
        kind="range",
        summary=f"{needed[0]}{others}",
        fix=(
            "epaudit.convert_to_fp16(model, 'fp16.onnx', "
            f"keep={_nodes_around(cutter, needed)}){then}"
        ),
        tensor=needed[0].name,
    )


def native_range(lab: Lab, trial: Trial, setup: Setup) -> Cause | None:
    """For a model that holds float16 itself, which the CPU provider computes in float32."""
    assert trial.subject.proto
    wide = widened(trial.subject.proto, lab.bench.store)
    if not lab.observe(trial, setup, model=lab.bench.store.save(wide)).verdict.clean:
        return None
    fix = "epaudit.convert_to_fp32(model, 'fp32.onnx')"
    strays = [s for s in _strays(trial, wide) if trial.subject.dtypes.get(s.name) == "float16"]
    if first := next((stray for stray in strays if stray.peak > FP16_MAX), None):
        summary = f"{first}; the CPU provider hides that by computing in fp32"
        return Cause(kind="range", summary=summary, fix=fix, tensor=first.name)
    return Cause(
        kind="precision", summary="it goes away with the model's 16-bit floats widened", fix=fix
    )


def harmful_weight(search: Search) -> Stray | None:
    """A weight that overflows and spoils the outputs, even if a second fault hides the cure."""
    large = (weight for weight in _weights(search.cutter.model) if weight.peak > FP16_MAX)
    return next((w for w in large if search.spoils(_around(search.cutter, [w]))), None)


def _weights(model: ModelProto) -> list[Stray]:
    return [
        Stray(tensor.name, "weight", max(map(_peak, pieces(tensor)), default=0.0))
        for scope in graph.all_graphs(model.graph)
        for tensor in scope.initializer
        if tensor.data_type == TensorProto.FLOAT
    ]


def _strays(trial: Trial, model: ModelProto) -> list[Stray]:
    """Weights first, then tensors in the order in which they are computed."""
    with trial.subject.reference.open(tapped(model), lean=True) as session:
        peaks = session.peaks(trial.inputs)
    made = (name for node in model.graph.node for name in node.output if name in peaks)
    found = [*_weights(model), *(Stray(name, "tensor", peaks[name]) for name in made)]
    return [stray for stray in found if stray.peak > FP16_MAX or 0 < stray.peak < _FP16_NORMAL]


def _peak(values: np.typing.NDArray[np.float32]) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _nodes_around(cutter: Cutter, strays: list[Stray]) -> list[str]:
    return [graph.label(cutter.nodes[index]) for index in _around(cutter, strays)]


def _around(cutter: Cutter, strays: list[Stray]) -> list[int]:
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
