"""Says what an export has lost, in which line of the source, and what to change."""

import linecache
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from epaudit.backends import Cure, Runner, Workload
from epaudit.backends.source.backend import IN_EVAL
from epaudit.backends.source.traces import Line, Module
from epaudit.base import listed, replace
from epaudit.base.files import nearby
from epaudit.explain.exports.twins import Twins
from epaudit.explain.finding import Finding
from epaudit.judge import judge
from epaudit.judge.varier import Answered
from epaudit.model import graph
from epaudit.model.builder import editable
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.randomness import training_nodes
from epaudit.model.values import is_float, type_name
from epaudit.model.weights import pieces
from epaudit.records import SourceLine

_READS_A_SIZE = re.compile(r"\b(int|float|len|range)\(|\.item\(\)"), re.compile(r"\.(shape|size)\b")
_AGAIN = "export again"
_UNBRANCH = f"write the branch with torch.where or torch.cond, and {_AGAIN}"


class _Cause(NamedTuple):
    summary: str
    advice: str
    line: Line | None = None  # where that is not the module's own


_UNKNOWN = _Cause(
    "on the CPU too, the graph computes something other than the source",
    f"{_AGAIN} from this very source. If that does not help, the exporter has a fault",
)


def explained(runner: Runner, found: Finding, control: Answered | None) -> Finding:
    """`control` is an input on which the two agree. It may raise RunFailed."""
    source, network, worst = found.case.answers.target, found.case.model, found.judgement.worst
    most = 1e-2 if holds_narrow_floats(network.graph) else 1e-3
    tolerance = min(max(((worst and worst.relative_error) or 1) / 10, most / 100), most)
    ours = Twins(runner, network, source, found.case.workload.calls[0], tolerance)
    modules = ours.trace.modules
    if nodes := training_nodes(network.source.editable_graph()):
        kind = nodes[0].op_type
        name = next((n for n, m in modules.items() if kind[:7] in m.kind), ours.module_of(None))
        advice = f"call .eval() on the model, and {_AGAIN} without TrainingMode.TRAINING"
        cause = _Cause(f"it was exported in training mode: its {kind} still trains", advice)
        return _with(found.at(nodes[:1], minimal=True), cause, name, modules[name])
    stray, theirs = ours.first_stray(None), None
    name = ours.module_of(stray)
    # Other weights can give the same on some input, as where a softmax is saturated.
    is_fed = stray is not None and not ours.found.keys().isdisjoint(
        ours.trace.events[stray].follows
    )
    known = _source_trains(runner, found, ours) or (
        _other_weights(network.graph, name, modules[name]) if is_fed or not control else None
    )
    if control and not known:
        theirs = Twins(runner, network, source, control.call, tolerance)
        name = ours.module_of(stray := ours.first_stray(theirs))
    right = theirs.trace.modules.get(name) if theirs else None
    if nodes := ours.nodes_for(stray, theirs):
        found = found.at(nodes, minimal=True)
    return _with(found, known or _frozen(found, modules[name], right), name, modules[name])


def unexplained(found: Finding) -> Finding:
    return replace(found, cure=Cure("source", _UNKNOWN.summary), advice=_UNKNOWN.advice)


def _with(found: Finding, cause: _Cause, name: str, module: Module) -> Finding:
    file, line = cause.line or module.where
    place = SourceLine(module=name, file=_short(file), line=line)
    return replace(found, cure=Cure("source", cause.summary), advice=cause.advice, line=place)


def _source_trains(runner: Runner, found: Finding, ours: Twins) -> _Cause | None:
    case = found.case
    if not any(module.training for module in ours.trace.modules.values()):
        return None
    calm = runner.run(replace(case.answers.target, options=IN_EVAL), Workload(case.workload.calls))
    if (
        calm.failure
        or judge(runner, replace(case, answers=calm), found.judgement.run).verdict.fault
    ):
        return None
    summary = "the source is in training mode, and the export is not: after eval(), the two agree"
    return _Cause(summary, "call .eval() on the model before you return it, or take its outputs")


def _frozen(found: Finding, module: Module, right: Module | None) -> _Cause:
    """`right` is the module on an input on which the two agree."""
    is_size = "=" in found.nearby or found.judgement.symptom in ("error", "shape")
    fork, leaves = right and _fork(module.lines, right.lines), module.leaves
    is_loop = fork and re.match(r"\s*(for|while)\b", _text(fork))
    if fork and not is_loop:
        on = "a size" if is_size else "the data"
        return _Cause(
            f"tracing froze a branch on {on}: the source goes another way here than on an input "
            "that is right",
            _UNBRANCH,
            fork,
        )
    if is_size:
        reading = (n for sign in _READS_A_SIZE for n in module.lines if sign.search(_text(n)))
        return _Cause(
            "tracing wrote the example's size into the graph"
            + ", by unrolling a loop" * bool(fork),
            "keep sizes as x.shape[i], without int(), len() or a Python loop over them, declare "
            f"the axis as dynamic, and {_AGAIN}",
            fork or next(reading, None),
        )
    if leaves and leaves[0] == "__bool__":
        return _Cause(
            "the source branches on its data here, which tracing freezes", _UNBRANCH, leaves[1:]
        )
    if leaves:
        summary = f"the source takes a value out of a tensor here, with {leaves[0].strip('_')}()"
        advice = f"keep it a tensor, and {_AGAIN}"
        return _Cause(f"{summary}, and tracing writes down the example's", advice, leaves[1:])
    return _UNKNOWN


def _fork(first: tuple[Line, ...], second: tuple[Line, ...]) -> Line | None:
    """The last line that both ran, before they part."""
    same = next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    same = min(len(first), len(second)) if same is None else same
    return first[same - 1] if same and first != second else None


def _other_weights(model: ModelProto, name: str, module: Module) -> _Cause | None:
    """The sum of the magnitudes is the same in any layout."""
    tensors = [t for t in graph.all_tensors(editable(model)) if is_float(type_name(t.data_type))]

    def is_there(count: int, total: float) -> bool:
        alike = (tensor for tensor in tensors if math.prod(tensor.dims) == count)
        sums = (sum(np.abs(part.astype(np.float64)).sum() for part in pieces(t)) for t in alike)
        return any(math.isclose(each, total, rel_tol=1e-6) for each in sums)

    if not (missing := [own for own, figures in module.weights.items() if not is_there(*figures)]):
        return None
    folded = ", or those of a batch normalisation that was folded into it" * ("Conv" in module.kind)
    summary = f"the weights differ: the graph does not hold {listed(missing)} of {name}{folded}"
    return _Cause(summary, f"load the checkpoint that was exported, or {_AGAIN} from this one")


def _text(line: Line) -> str:
    return linecache.getline(*line)


def _short(file: str) -> str:
    """From its package, or from here."""
    if "-packages" in file:
        return re.split(r"-packages[\\/]", file)[-1]
    return str(nearby(file) or file) if Path(file).is_absolute() else file
