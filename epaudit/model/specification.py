"""Where onnx.reference may be believed. It has faults of its own, which change between releases.

scripts/opinions.py holds it to PyTorch and to the CPU provider, for every form that passes here.
"""

from collections.abc import Mapping
from fractions import Fraction

from onnx import NodeProto, TensorProto

from epaudit.model import graph, operators

_POOLS = "MaxPool", "AveragePool"
_REDUCTIONS = b"add", b"mul", b"max", b"min"
_PLAIN_RESIZE = {b"half_pixel", b"pytorch_half_pixel", b"asymmetric", b"align_corners"}

# It works these out by their formulas, so that no other opinion is needed.
_FORMULAS = operators.named("""
    Add Sub Mul Div Pow Sqrt Reciprocal Exp Log Sin Cos Tan Tanh Sigmoid Erf Softsign LeakyRelu
    Elu HardSigmoid HardSwish Gelu Floor Ceil Round Sign Min Max Sum Mean MatMul Gemm Einsum Conv
    ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceProd CumSum DFT STFT
    LayerNormalization InstanceNormalization GlobalAveragePool
""")
# On these it may decide between two runtimes.
CHECKED = operators.named("""
    Abs Acos Acosh AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh BatchNormalization BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike Celu Clip Col2Im Compress Concat Constant
    ConstantOfShape ConvInteger ConvTranspose Cosh DeformConv DepthToSpace DequantizeLinear Det
    DynamicQuantizeLinear Equal Expand EyeLike Flatten GRU Gather GatherElements GatherND
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupQueryAttention
    Identity IsInf IsNaN LRN LSTM Less LessOrEqual LpNormalization MatMulInteger Mish Mod Neg
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad QLinearConv QLinearMatMul QuantizeLinear
    RMSNormalization RNN Range ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin Relu Reshape
    Resize ReverseSequence RotaryEmbedding Selu Shape Shrink Sinh Size Slice Softplus SpaceToDepth
    Split Squeeze Swish ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where Xor
""")


def is_specified(node: NodeProto, opset: int) -> bool:
    """Whether onnx.reference may be believed on this node's floats, with no other opinion."""
    if node.domain not in ("", "ai.onnx"):
        return False
    if node.op_type in ("ScatterND", "ScatterElements"):  # else a repeated index is undefined
        return _text(node, "reduction", b"none") in _REDUCTIONS
    if node.op_type in ("Softmax", "LogSoftmax"):
        return opset >= 13
    if node.op_type in _POOLS:  # ONNX Runtime pads these as if they were not dilated
        is_dilated = bool((given := graph.attribute(node, "dilations")) and max(given.ints) > 1)
        return is_dilated and b"SAME" in _text(node, "auto_pad", b"") and not any(node.output[1:])
    return node.op_type in _FORMULAS or is_exact_resize(node)


def is_exact_resize(node: NodeProto) -> bool:
    """Whether it only picks values, at places that whole numbers decide."""
    return (
        node.op_type == "Resize"
        and any(node.input[3:])
        and _text(node, "mode", b"nearest") == b"nearest"
        and _text(node, "coordinate_transformation_mode", b"half_pixel") in _PLAIN_RESIZE
        and _text(node, "keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )


def source_place(mode: str, position: int, length: int, size: int) -> Fraction:
    """Where a Resize from `length` to `size` reads for one position."""
    if mode == "asymmetric":
        return Fraction(position * length, size)
    if size == 1 and mode != "half_pixel":
        return Fraction(0)
    if mode == "align_corners":
        return Fraction(position * (length - 1), size - 1)
    return (position + Fraction(1, 2)) * length / size - Fraction(1, 2)


def has_ties(node: NodeProto, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether such a Resize reads at a place that lies exactly between two choices."""
    if not is_exact_resize(node) or not {node.input[0], node.output[0]} <= shapes.keys():
        return False
    mode = _text(node, "coordinate_transformation_mode", b"half_pixel").decode()
    tie = Fraction(b"round" in _text(node, "nearest_mode", b"round"), 2)
    sides = zip(shapes[node.input[0]], shapes[node.output[0]], strict=True)
    return any(
        source_place(mode, n, a, b) % 1 == tie for a, b in sides if a != b for n in range(1, b)
    )


def is_checked(node: NodeProto, opset: int) -> bool:
    """Whether onnx.reference has agreed with a third opinion on nodes of this form."""
    if node.op_type in _POOLS:
        return not any(node.output[1:])
    if node.op_type == "Attention":
        return not (node.domain or any(node.output[3:]))
    if node.op_type == "Cast":
        return bool((to := graph.attribute(node, "to")) and to.i <= TensorProto.BFLOAT16)
    if node.op_type.startswith("Scatter"):
        return _text(node, "reduction", b"none") in (b"none", *_REDUCTIONS)
    if node.op_type == "Dropout":
        return not any(node.input[2:])
    if node.op_type == "Resize" and _text(node, "mode", b"nearest") != b"linear":
        return is_exact_resize(node)
    if node.op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        return opset >= 13
    return node.op_type in CHECKED or is_specified(node, opset)


def _text(node: NodeProto, name: str, default: bytes) -> bytes:
    return given.s if (given := graph.attribute(node, name)) else default
