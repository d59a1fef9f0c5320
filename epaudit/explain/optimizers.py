"""Names the graph optimisers that have to be off for a fault to go."""

from dataclasses import replace

from epaudit.explain.lab import Lab, Trial, minimise
from epaudit.runtime.logs import active_optimizers
from epaudit.runtime.setups import Setup

# The log only names the two passes that apply these, but each can be disabled alone.
_RULES = (
    *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout"),
    *("ExpandElimination", "CastElimination", "CastChainElimination", "PreShapeNodeElimination"),
    *("NoopElimination", "DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion"),
    *("NotWhereFusion", "ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "Pad_Fusion"),
    *("MatMul_BatchNormalization_Fusion", "LabelEncoderFusion", "ClipQuantRewrite"),
    "ReluQuantRewrite",
)
# For when the log names nothing: before 1.17, and after a crash inside the pass itself.
_PASSES = (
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


def guilty_optimizers(lab: Lab, trial: Trial, setup: Setup) -> tuple[str, ...]:
    def cures(names: list[str]) -> bool:
        return lab.observe(trial, replace(setup, disabled=tuple(names))).verdict.clean

    disabled: list[str] = []
    for _ in range(_ROUNDS):
        seen = lab.observe(trial, replace(setup, disabled=tuple(disabled)), explained=True)
        if seen.verdict.clean:
            return tuple(minimise(disabled, cures)) if disabled else ()
        active = active_optimizers(seen.log or lab.runner(setup).log())
        if any("RuleBased" in name for name in active):
            # A whole pass is only tried once its known rules have not been enough.
            rules_are_off = _RULES[0] in disabled
            active = [*_RULES, *(n for n in active if rules_are_off or "RuleBased" not in n)]
        fresh = [name for name in active if name not in disabled]
        if not (fresh := fresh or [name for name in (*_RULES, *_PASSES) if name not in disabled]):
            break
        disabled += fresh
    return ()
