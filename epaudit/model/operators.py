"""What epaudit knows about the arithmetic of operators, by type name."""

from onnx import NodeProto


def named(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Sums of products: where TF32 applies, and whose weights are rounded too.
CONTRACTIONS = named("""
    Conv ConvTranspose DeformConv MatMul Gemm Einsum LSTM GRU RNN Attention MultiHeadAttention
    GroupQueryAttention FusedConv FusedGemm FusedMatMul LinearClassifier LinearRegressor
    MatMulNBits FlexAttention LinearAttention PackedAttention PackedMultiHeadAttention
    PagedAttention
    DecoderAttention DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention LongformerAttention
    SparseAttention DynamicSparseAttention SparsePagedAttention GemmFastGelu TransposeMatMul
    FusedMatMulActivation MatMulBnb4 MatMulNBitsMlp MatMulNBitsQkv NhwcConv NhwcFusedConv MoE QMoE
    ConvTransposeWithDynamicPads CausalConvWithState VarlenCausalConvWithState GatedDeltaNet
    AttnLSTM
""")

# Other sums, which lose digits where they are long; by what they run over.
ALONG_AXES = named("CumSum ReduceSum ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSumExp")
OVER_MAPS = named("GlobalAveragePool InstanceNormalization GroupNormalization")
OVER_ROWS = named("Softmax LogSoftmax LayerNormalization LpNormalization")
SUMMING = ALONG_AXES | OVER_MAPS | OVER_ROWS

_ACCUMULATING = named("Reduce Pool Normalization Softmax CumSum LRN Loss")  # parts of names

# These pass their first input's elements on unchanged.
RESHAPING = named("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split")

# These add no rounding and amplify none.
EXACT = RESHAPING | named("""
    Concat Gather GatherElements GatherND Where Shape Size Relu Neg Abs DepthToSpace SpaceToDepth
""")

# A rounding error at the input of one of these can make the output jump.
JUMPING = named("""
    Floor Ceil Round Sign Cast CastLike Mod ArgMax ArgMin TopK Hardmax NonMaxSuppression NonZero
    Unique Greater GreaterOrEqual Less LessOrEqual Equal QuantizeLinear DynamicQuantizeLinear
    DynamicQuantizeMatMul DynamicQuantizeLSTM MatMulNBits ThresholdedRelu Shrink GridSample
    TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor LinearClassifier SVMClassifier MoE
    QMoE BitCast
""")

# After one of these, a single jump can shift or change everything that follows.
COMPACTING = named("NonZero NonMaxSuppression Unique Compress Loop Scan")

# These give the positions of scores, as the output with this number, along this default axis.
CHOOSING = {"TopK": (1, -1), "ArgMax": (0, 0), "ArgMin": (0, 0)}

# These round and cancel inside, even where their inputs are exact.
INEXACT = named("""
    Softmax LogSoftmax ReduceLogSumExp SoftmaxCrossEntropyLoss DFT STFT LayerNormalization
    InstanceNormalization GroupNormalization MeanVarianceNormalization
""")

# These order rows by score.
RANKING = named("TopK NonMaxSuppression")

# Approximated to a fixed absolute error, however small the result. The value is the middle of a
# bounded range, towards which the envelope nudges the result so that it stays in that range.
APPROXIMATED: dict[str, float | None] = {
    "Sigmoid": 0.5,
    **dict.fromkeys(named("Tanh Erf Sin Cos"), 0.0),
    **dict.fromkeys(
        named("""
            Gelu FastGelu BiasGelu QuickGelu Swish Mish Softplus Elu Selu Celu Log LogSoftmax
            ReduceLogSumExp SoftmaxCrossEntropyLoss Asin Acos Atan Sinh Asinh Acosh Atanh LSTM GRU
            RNN
        """)
    ),
}

# Of those, the ones that can use an instruction for tanh.
WITH_TANH = named("Tanh Gelu FastGelu Mish LSTM GRU RNN")

# And the ones that add a logarithm to their input, so that the error grows with it.
OFFSET = named("Softplus Mish")

# Inputs that are settings rather than data, from this position on: never rounded or converted.
_FIRST_SETTING = {
    **dict.fromkeys(named("Resize Upsample Dropout QuantizeLinear DequantizeLinear"), 1),
    **dict.fromkeys(named("Range OneHot MelWeightMatrix BitCast"), 0),
    "NonMaxSuppression": 2,
}


def accumulates(op_type: str) -> bool:
    """Whether it adds up many values, whose total may be far larger than its result."""
    return op_type in CONTRACTIONS or any(word in op_type for word in _ACCUMULATING)


def is_setting(node: NodeProto, position: int) -> bool:
    return position >= _FIRST_SETTING.get(node.op_type, position + 1)
