"""The constants that a verdict depends on. scripts/calibrate.py measures their effect."""

from epaudit.model.rounding import Bits
from epaudit.records import THRESHOLD as THRESHOLD
from epaudit.records import Rounding

# Explained by rounding or not, a relative L2 error above this is too large to vouch for.
UNSTABLE = 0.05

# fp32 keeps four bits fewer than it has, since one rounding of each input stands in for the
# rounding of every partial sum. Where the sums themselves are in fp16, their totals lose three
# bits: on WebGPU, a MatMul over 256 terms has ten times the error of one rounding.
BITS: dict[Rounding, Bits] = {
    "fp32": Bits(20, 20, 24),
    "tf32": Bits(11, 20, 24),
    "fp16": Bits(11, 11, 11),
    "fp16 sums": Bits(11, 11, 11, total=8),
    "bf16": Bits(8, 8, 8),
}

# An output cannot be more exact than its own type.
OUTPUT_BITS = {"float16": 11, "bfloat16": 8}

# Without an envelope, this many roundings at the target's precision stand in for it.
FALLBACK_ROUNDINGS_FP32, FALLBACK_ROUNDINGS = 16, 4

# A column or channel is judged apart once it has this many values, so that an error in class ids
# cannot hide behind box coordinates. It is never held to less than this share of the average one.
LANE_VALUES = 4
LANE_FLOOR = 1 / 16

# Values from here on that stand this many octaves above all the others are masks, not data. They
# are compared one by one, so that they do not widen what the others are allowed.
OUTSIZED_FROM = 2.0**13
OUTSIZED_GAP = 4

# Where outputs move in steps, the largest error says little. From this many errors on, their
# number is held against the envelope's too.
RANK_VALUES = 16

# The runs of the rounded graph, as (draw, gain), in the order in which they are taken. More are
# only taken while an output is about to be called a fault. Where outputs can jump, larger
# roundings in both directions look for the near-ties; their effect is scaled back by the gain.
SMOOTH_DRAWS = tuple((draw, 1.0) for draw in range(0, 12, 2))
JUMPING_DRAWS = ((0, 1.0), (1, 1.0), *((draw, 4.0) for draw in range(10)))

# Then much larger ones, which only map where the near-ties are. Where no jump feeds another, an
# integer may differ at those places alone.
MAPPING_GAIN = 4 * THRESHOLD
MAPPING_DRAWS = tuple((draw, MAPPING_GAIN) for draw in range(10, 16))
MAPPED_POSITIONS = 1 << 16

# Past this excess, more draws cannot change the verdict on a smooth output, provided that error
# and envelope are each spread over this many values. If not, it takes the square of it.
HOPELESS_EXCESS = 64.0
HOPELESS_VALUES = 16
