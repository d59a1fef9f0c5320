"""The constants that a verdict depends on. scripts/calibrate.py measures their effect."""

from epaudit.model.rounding import Bits
from epaudit.model.rounding import Step as Step
from epaudit.records import THRESHOLD as THRESHOLD
from epaudit.records import Rounding

# Draws go on while the excess is above this, so that a clean figure is no accident of few draws.
# In a call of more values than this it is none, and further draws are slow.
SETTLED, SETTLED_VALUES = 3.0, 1 << 22

# Explained by rounding or not, a relative L2 error above this is too large to vouch for.
UNSTABLE = 0.05

# A relative error below this is fp32's own. One rounding to fp16 is a hundred times as much.
FP32_ERROR = 2e-6

# Within this many errors of an approximated function, such as Sigmoid, no relative error is too
# large: an output that detects nothing consists of those.
NEGLIGIBLE = 32

# In a quantised copy, a slice of an output is lost if its own error is above the first figure. It
# must have this many values, and one that reaches this share of the output's largest, or of 1.
LOST, LOST_VALUES, LOST_FROM = 0.5, 16, 0.1

# A quantised segment is wrong from this many times the error that its grids explain. It is below
# THRESHOLD, since the L2 norm of a whole tensor varies little.
QUANTISED_THRESHOLD = 4.0
# For a quiet part of it, it is above, since one draw stands for the envelope. PP-OCR reaches 9.
QUANTISED_PART = 20.0

# fp32 keeps four bits fewer than it has, since one rounding of each input stands in for the
# rounding of every partial sum. Where the sums themselves are in fp16, their totals lose three
# bits: on WebGPU, a MatMul over 256 terms has ten times the error of one rounding.
BITS: dict[Rounding, Bits] = {
    "fp32": Bits(20, 20, 24),
    "tf32": Bits(11, 20, 24),
    "fp16": Bits(11, 11, 11, underflows=True),
    "fp16 sums": Bits(11, 11, 11, total=8, underflows=True),
    "bf16": Bits(8, 8, 8),
    # An NVIDIA GPU has an instruction for tanh, which TensorRT uses. It is off by up to 1e-5.
    "fp32 quick": Bits(20, 20, 24, tanh=2.0**-16),
    "tf32 quick": Bits(11, 20, 24, tanh=2.0**-16),
}

# How a target that has no float64 rounds that type, at each precision.
NARROWED: dict[Rounding, Rounding] = {
    "fp32": "fp32 narrowed",
    "tf32": "tf32 narrowed",
    "fp16": "fp16 narrowed",
    "bf16": "bf16 narrowed",
}
BITS |= {name: BITS[plain]._replace(narrows=True) for plain, name in NARROWED.items()}

# What a target that picks the quickest kernels may have done, at each precision.
QUICKER_KERNELS: dict[Rounding, tuple[Rounding, str]] = {
    "fp32": ("fp32 quick", "has the GPU's quick tanh"),
    "tf32": ("tf32 quick", "has the GPU's quick tanh"),
    "fp16": ("fp16 sums", "sums in fp16"),
}

# An output cannot be more exact than its own type.
OUTPUT_BITS = {"float16": 11, "bfloat16": 8}

# Sums in fp16 may excuse an error whose largest value is within this many times its mean, or this
# share of its norm; and of whose norm less than the last share is a common factor on the output.
# That is under 0.25 in ResNet-50 and MiniLM, and over 0.95 once 1% is added.
SCATTER_PEAK, SCATTER_MOST, IN_LINE = 10.0, 0.25, 0.7

# Without an envelope, this many roundings at the target's precision stand in for it.
FALLBACK_ROUNDINGS_FP32, FALLBACK_ROUNDINGS = 16, 4

# A single value may be this many times further off than its part's largest movement suggests.
PART_SLACK = 2.0
# The allowance of a part in which n values move is widened by (PART_CHANCE * parts) ** (1 / 2n).
PART_CHANCE = 16
# Where fewer than this move, the draws say nothing of rounding inside an operator. Such a part may
# be off by this share of the output's largest value.
PART_MOVING, PART_STILL = 3, 2.0**-23

# Values from here on that stand this many octaves above all the others are masks, not data. They
# are compared one by one, so that they do not widen what the others are allowed.
OUTSIZED_FROM = 2.0**13
OUTSIZED_GAP = 4

# Where outputs move in steps, the largest error says little. From this many errors on, their
# number is held against the envelope's too.
RANK_VALUES = 16

# The runs of the rounded graph, in the order in which they are taken. Where outputs can jump,
# larger roundings in both directions look for the near-ties; their effect is scaled back by the
# gain.
SMOOTH_DRAWS = tuple(Step(draw) for draw in range(0, 12, 2))
JUMPING_DRAWS = (Step(0), Step(1), *(Step(draw, 4.0) for draw in range(10)))

# These only count for single parts. They find the values that lie just behind a kink, such as a
# Relu's, and those that fp16 holds with fewer bits.
LOCAL_DRAWS = tuple(Step(draw, THRESHOLD, local=True) for draw in range(10, 18))

# Then much larger ones, which only map where the near-ties of integers are.
MAPPING_GAIN = 4 * THRESHOLD
MAPPING_DRAWS = tuple(Step(draw, MAPPING_GAIN, local=True) for draw in range(18, 24))

# Past this excess, more draws cannot change the verdict on a smooth output, provided that error
# and envelope are each spread over this many values. If not, it takes the square of it.
HOPELESS_EXCESS = 64.0
HOPELESS_VALUES = 16
