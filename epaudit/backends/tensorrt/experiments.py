"""The changes to a build that are worth trying against a fault, and a remedy as trtexec's flags."""

from collections.abc import Iterator, Sequence

from epaudit.backends.advice import model_changes
from epaudit.backends.backend import Attempt, Cure
from epaudit.backends.run import Call, Run
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.backends.tensorrt import flags as flag
from epaudit.backends.tensorrt.sessions import version_of
from epaudit.backends.values import dynamic_shapes
from epaudit.base import replace


def experiments(runner: Runner, target: Target, calls: Sequence[Call]) -> list[Cure]:
    found = []
    if not target.retimes:
        summary = "a kernel that one build picks and another does not: a second build is right"
        found.append(Cure("tactic", summary, replace(target, retimes=True), "kernels timed afresh"))
    shapes, *others = (dynamic_shapes(target, call) for call in calls)
    if shapes and all(other == shapes for other in others):
        summary = "dynamic shapes: it goes away when the input shapes are fixed"
        found.append(
            Cure("dynamic-shapes", summary, replace(target, shapes=shapes), "fixed shapes")
        )
    return [*found, *_switches(target, version_of(runner.pool.hello(target)))]


def _switches(target: Target, version: flag.Version) -> Iterator[Cure]:
    changes = [{"builderOptimizationLevel": level} for level in "20" if version >= (8, 6)]
    changes += [{"tacticSources": "-CUBLAS,-CUBLAS_LT,-CUDNN"}] * (version < (10,))
    for change in changes:
        words = flag.flags_text(change)
        yield Cure("option", f"it goes away with {words}", flag.with_flags(target, **change), words)


def wide_layers(cure: Cure, target: Target, tried: Attempt) -> Cure | None:
    """Where fp32 cures a culprit, it may be enough for those layers alone."""
    network = target.network
    if not (cure.kind == "precision" and target.may_use_fp16 and network.whole):
        return None
    nodes = (node for node in network.graph.graph.node if node.op_type != "Constant")
    held = flag.with_flags(target, **flag.held_to_fp32(map(flag.layer_name, nodes)))
    summary = "fp16 in these layers: it goes away with them held to fp32"
    return Cure("precision", summary, held, specific=True) if tried(held)[0] else None


def advice(runner: Runner, faulty: Run, clean: Run) -> str:
    before, after = faulty.target, clean.target
    flags = {key: value for key, value in clean.options.items() if key not in flag.SHAPES}
    if before.precision != after.precision and not clean.options:  # the same run, but for TF32
        flags = {**flags, "noTF32": "1"}
    differs = flags != {k: v for k, v in faulty.options.items() if k not in flag.SHAPES}
    steps = list(model_changes(before, after, "" if differs else "with the same flags"))
    if after.retimes and not before.retimes:
        steps.append("build again without the timing cache, and keep the engine that passes")
    if differs or not steps:
        text = flag.flags_text(flags)
        steps.append(f"build with trtexec {text}" if text else "build with trtexec's defaults")
    return "; ".join(steps)
