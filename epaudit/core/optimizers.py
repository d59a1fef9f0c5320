"""The names of graph optimisers that ONNX Runtime's log does not give."""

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
