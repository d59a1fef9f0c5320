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
        if not (fresh := [name for name in active if name not in disabled]):
            break
        disabled += fresh
    return ()
