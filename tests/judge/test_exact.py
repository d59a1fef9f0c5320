"""Values that no rounding touches, float64, and sums that are long."""

import graphs
import numpy as np
import pytest
from graphs import normal
from judging import halved, judged

DETECTOR = graphs.model(
    """(float[40, 9] x) => (float[40, 10] y) {
        s = Sigmoid(x) boxes = Mul(s, side) best = ArgMax<axis=1>(x) label = Gather(ids, best)
        y = Concat<axis=1>(boxes, label) }""",
    side=np.float32(640),
    ids=np.arange(900, 909, dtype="f4"),
)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_an_id_beside_computed_values_must_match_unless_it_is_a_near_tie(precision):
    x = normal(40, 9)
    x[7, :2] = 5.0001, 5.0001 + 5e-7
    y = halved(np.hstack([640 / (1 + np.exp(-x)), 900 + x.argmax(1)[:, None]]))
    y = y if precision == "fp16" else np.float32(np.hstack([640 / (1 + np.exp(-x)), y[:, 9:]]))
    y[7, 9] = 900
    assert judged(DETECTOR, x, y, outputs_precision=precision).verdict == "noise"
    y[20, 9] += 1
    (output,) = judged(DETECTOR, x, y, outputs_precision=precision).outputs
    assert (output.verdict, output.local.index) == ("diverged", (20, 9))


def test_a_table_may_be_stored_in_fp16_but_not_changed_in_fp32():
    table = normal(16, 8)
    model = graphs.model("(int64[4] x) => (float[4, 8] y) { y = Gather(table, x) }", table=table)
    x = np.array([3, 0, 15, 7])
    assert judged(model, x, halved(table[x]), outputs_precision="fp16").verdict == "noise"
    assert judged(model, x, np.nextafter(table[x], np.float32(9))).verdict == "diverged"


@pytest.mark.parametrize(("shift", "verdict"), [(3e-7, "noise"), (1, "diverged")])
def test_float64_is_held_to_float64(shift, verdict):
    model = graphs.model(
        "(double[16] x) => (double[16] y) { a = Mul(x, k) y = Add(a, start) }",
        k=np.float64(60),
        start=np.float64(1.7e9),
    )
    x = normal(16).astype(float)
    assert judged(model, x, x * 60 + 1.7e9 + shift).verdict == verdict


def test_float64_that_comes_from_float32_is_not():
    model = graphs.model("(float[16] x) => (double[16] y) { a = Exp(x) y = Cast<to=11>(a) }")
    x = normal(16)
    assert judged(model, x, np.exp(x.astype(float))).verdict == "noise"


def product(terms):
    return graphs.model(
        f"(float[2, {terms}] x) => (float[2, 64] y) {{ y = MatMul(x, w) }}", w=normal(terms, 64)
    )


def test_a_million_positive_products_may_be_added_one_by_one():
    w, x = np.abs(normal(1 << 20, 2)), np.abs(normal(2, 1 << 20))
    model = graphs.model("(float[2, 1048576] x) => (float[2, 2] y) { y = MatMul(x, w) }", w=w)
    y = np.cumsum(x[:, :, None] * w, 1)[:, -1]
    assert judged(model, x, y).verdict == "noise"
    assert judged(model, x, y * np.float32(1.01)).verdict == "diverged"


def test_sums_in_fp16_are_noise_and_a_scale_of_their_size_is_not():
    x, w = normal(2, 4096), normal(4096, 64)
    y = np.float32(np.cumsum(np.float16(x[:, :, None] * w), 1)[:, -1])
    assert np.linalg.norm(y - x @ w) > 0.005 * np.linalg.norm(y)
    assert judged(product(4096), x, y, outputs_precision="fp16").verdict == "noise"
    assert (
        judged(product(4096), x, x @ w * np.float32(1.01), outputs_precision="fp16").verdict
        == "diverged"
    )


def test_sums_in_fp16_are_noise_where_a_few_channels_are_loud():
    x, w = normal(512, 4096), normal(4096, 64)
    w[:, :2] *= 20
    model = graphs.model("(float[512, 4096] x) => (float[512, 64] y) { y = MatMul(x, w) }", w=w)
    y, spiked = np.zeros((512, 64), "f4"), halved(x @ w)
    for start in range(0, 4096, 8):
        y = halved(y + halved(x[:, start : start + 8]) @ halved(w[start : start + 8]))
    spiked[3, 1] += 0.02 * np.abs(spiked).max()
    verdicts = [judged(model, x, each, outputs_precision="fp16").verdict for each in (y, spiked)]
    assert verdicts == ["noise", "diverged"]


def test_the_pool_of_a_flat_map_may_be_exact():
    model = graphs.model(
        "(float[1, 64, 64, 64] x) => (float[1, 64, 1, 1] y) { y = GlobalAveragePool(x) }"
    )
    levels = np.abs(normal(1, 64, 1, 1)) + 1
    assert judged(model, np.tile(levels, (1, 1, 64, 64)), levels).verdict == "noise"


def test_no_pattern_or_answer_says_what_is_not_so():
    model = graphs.model(
        "(float[1, 1, 32, 32] x) => (float[1, 1, 32, 32] mask) { mask = Sigmoid(x) }"
    )
    x = normal(1, 1, 32, 32)
    right = 1 / (1 + np.exp(-x))
    (output,) = judged(model, x, {"mask": right * (0.003 + normal(32, 32, seed=1) / 100)}).outputs
    assert "scale" not in [pattern.kind for pattern in output.patterns]
    (answer,) = judged(model, x, {"mask": np.where(right < 0.4, np.nan, right)}).answers
    assert answer.changed
