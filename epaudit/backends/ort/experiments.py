"""The changes to a session that are worth trying against a fault."""

import os
import re
from collections.abc import Iterator, Sequence

from onnx import NodeProto

from epaudit.backends import logs
from epaudit.backends.backend import Attempt, Cure
from epaudit.backends.ort.providers import CPU, offered_providers, provider_named
from epaudit.backends.ort.settings import (
    DIMENSIONS,
    DISABLED,
    FROM_THE_MODEL,
    ONE_THREAD,
    UNOPTIMISED,
    disabled_in,
    installed,
    own_options,
    with_option,
)
from epaudit.backends.run import Call, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.backends.values import dynamic_shapes
from epaudit.base import replace
from epaudit.base.privacy import without_identity
from epaudit.base.subsets import minimise
from epaudit.model import graph
from epaudit.model.halving import original_name
from epaudit.model.signature import input_slots
from epaudit.model.skeleton import read_skeleton
from epaudit.model.workarounds import ON_THE_CPU

# The log only names the two passes that apply these, but each can be disabled alone.
RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout"),
    *("ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    *("NoopElimination", "DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion"),
    *("NotWhereFusion", "ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "Pad_Fusion"),
    *("MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)
# For when the log names nothing: before 1.17, and after a crash inside the pass itself.
PASSES = (
    *("ConstantFolding", "CommonSubexpressionElimination", "ConstantSharing", "MatMulAddFusion"),
    *("ReshapeFusion", "TransposeOptimizer", "DoubleQDQPairsRemover", "QDQPropagationTransformer"),
    *("QDQSelectorActionTransformer", "GemmActivationFusion", "MatMulIntegerToFloatFusion"),
    *("DynamicQuantizeMatMulFusion", "ConvActivationFusion", "GeluFusion", "LayerNormFusion"),
    *("SimplifiedLayerNormFusion", "AttentionFusion", "EmbedLayerNormFusion", "BiasGeluFusion"),
    *("GatherToSplitFusion", "GatherToSliceFusion", "MatmulTransposeFusion", "SkipLayerNormFusion"),
    *("FastGeluFusion", "QuickGeluFusion", "BiasSoftmaxFusion", "MatMulScaleFusion"),
    *("NchwcTransformer", "NhwcTransformer", "ConvAddActivationFusion"),
)
_ROUNDS = 6  # with one fusion off, another may take the same nodes


def experiments(runner: Runner, target: Target, calls: Sequence[Call]) -> list[Cure]:
    change = "one thread for each operator"
    alone, off = target.with_session(ONE_THREAD), target.with_session(UNOPTIMISED)
    found = [Cure("race", f"a race: it goes away with {change}", alone, change, specific=True)]
    if {**os.environ, **target.environ}.get(FROM_THE_MODEL) == "1":
        unset = replace(target, environ={**target.environ, FROM_THE_MODEL: None})
        summary = f"the settings in the model: it goes away without {FROM_THE_MODEL}"
        found.append(Cure("option", summary, unset, f"without {FROM_THE_MODEL}", specific=True))
    if off != target and not target.unoptimised:
        summary = "graph optimisation: it goes away with that off"
        is_same = replace(target, unoptimised=True).is_like(target.network.reference)
        found.append(Cure("optimizer", summary, off, "graph optimisation off", False, is_same))
    if target.traits.tunes and not target.retimes:
        summary = "a kernel that one build picks and another does not: a second build is right"
        found.append(Cure("tactic", summary, replace(target, retimes=True), "kernels timed afresh"))
    return [*found, *_fixed_shapes(target, calls), *_switches(target), *_version(runner, target)]


def _fixed_shapes(target: Target, calls: Sequence[Call]) -> Iterator[Cure]:
    shapes, *others = (dynamic_shapes(target, call) for call in calls)
    if shapes and all(other == shapes for other in others):
        slots = [slot for slot in input_slots(target.network.graph) if slot.name in shapes]
        pairs = [p for s in slots for p in zip(s.dims or (None,), shapes[s.name], strict=False)]
        sizes = {dim: size for dim, size in pairs if isinstance(dim, str) and "," not in dim}
        fixed = replace(target, shapes=shapes)
        if all(isinstance(dim, int) or sizes.get(dim or "") == size for dim, size in pairs):
            fixed = target.with_session(
                {DIMENSIONS: ",".join(f"{d}:{n}" for d, n in sizes.items())}
            )
        summary = "dynamic shapes: it goes away when the input shapes are fixed"
        yield Cure("dynamic-shapes", summary, fixed, "fixed shapes")


def _switches(target: Target) -> Iterator[Cure]:
    convolves = any("Conv" in op for op in graph.operators_in(target.network.proto))
    for key, value in provider_named(target.provider).switches:
        idle = ("conv" in key or "nhwc" in key) and not convolves
        if not (idle or ("fp32_fallback" in key and target.precision in ("fp32", "tf32"))):
            switched, change = with_option(target, key, value), f"{key}={value}"
            yield Cure("option", f"it goes away with {change}", switched, change)


def _version(runner: Runner, target: Target) -> Iterator[Cure]:
    moved = replace(target, environment=target.network.answerer.environment)
    if moved != target and provider_named(target.provider) in offered_providers(
        installed(runner, moved)
    ):
        ours, theirs = (f"{r.package}=={r.version}" for r in map(runner.runtime, (target, moved)))
        change = f"in {without_identity(moved.environment.label) or theirs}"
        if ours == theirs:
            yield Cure("environment", "it goes away in the reference's environment", moved, change)
        else:
            yield Cure("version", f"{ours} has it, and {theirs} does not", moved, change)


def optimizers_in(log: str) -> dict[str, bool]:
    """Each pass that an informative log names, and whether it changed the graph."""
    found: dict[str, bool] = {}
    for name, changed in re.findall(r"GraphTransformer (\S+) modified: (\d)", logs.plain(log)):
        found[name] = found.get(name, False) or changed == "1"
    return found


def guilty_optimizers(cure: Cure, target: Target, tried: Attempt) -> Cure | None:
    """The fewest that have to be off, beyond those that are off already."""

    def without(names: list[str]) -> Target:
        return target.with_session({DISABLED: ",".join([*disabled_in(target.session), *names])})

    off: list[str] = []
    for _ in range(_ROUNDS if cure.kind == "optimizer" else 0):
        is_clean, run = tried(without(off).with_session({"log_severity_level": "1"}))
        if is_clean:
            names = minimise(off, lambda some: tried(without(some))[0])
            return Cure.of_optimizers(tuple(names), without(names)) if names else None
        active = [name for name, changed in optimizers_in(run.log).items() if changed]
        if any("RuleBased" in name for name in active):
            # A whole pass is only tried once its known rules have not been enough.
            active = [*RULES, *(n for n in active if RULES[-1] in off or "RuleBased" not in n)]
        known = {*off, *disabled_in(target.session)}
        fresh = [name for name in active if name not in known]
        if not (fresh := fresh or [name for name in (*RULES, *PASSES) if name not in known]):
            break
        off += fresh
    return None


def unfused(runner: Runner, target: Target) -> set[str]:
    if target.traits.compiles:
        return set()
    saved = runner.store.new_path(".onnx")
    run = runner.run(target.with_session({"optimized_model_filepath": str(saved)}), Workload())
    nodes = read_skeleton(saved).graph.node if saved.exists() and not run.failure else ()
    saved.unlink(missing_ok=True)
    return set(map(original_name, graph.producers(nodes)))


def exclusions(
    runner: Runner, target: Target, nodes: Sequence[NodeProto]
) -> Iterator[tuple[Target, bool]]:
    provider, release = provider_named(target.provider), installed(runner, target).release
    labels, kinds = list(map(graph.label, nodes)), sorted({node.op_type for node in nodes})
    for option, names, mark in (
        (provider.excludes_types, kinds, ","),
        (provider.excludes_names, labels, "\n"),
    ):
        if option and (provider.key != "tensorrt" or release >= (1, 21)):
            before = filter(None, own_options(target).get(option, "").split(mark))
            yield with_option(target, option, mark.join([*before, *names])), names is kinds
    for first, key, value in (
        ((1, 25), "session.layer_assignment_settings", f"cpu(={ON_THE_CPU})"),
        ((1, 28), "session.name_based_layer_assignment", f"cpu({','.join(labels)})"),
    ):
        if release >= first and provider is not CPU:
            yield target.with_session({key: value}), False
