"""Long sums: what float32 loses in adding them up is rounding, and nothing more is."""

import re

import graphs
import numpy as np
import pytest
from graphs import normal

import epaudit
from epaudit.model.builder import Builder
from epaudit.model.signature import input_slots
from epaudit.model.sums import Sums

TERMS = 1 << 18
X = np.maximum(normal(1, 2, TERMS), 0)
GAIN, BIAS = np.float32([2, 0.5]), np.float32([1, -1])


def standard(x):
    return (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)


def squares(x):
    return (x * x).sum(2, keepdims=True)


def log_sum(x):
    return np.log(np.exp(x).sum(2, keepdims=True))


SUMS = {
    "y = InstanceNormalization(x, gain, bias)": lambda x: (
        standard(x) * GAIN[:, None] + BIAS[:, None]
    ),
    "y = LayerNormalization(x, ones)": standard,
    "y = LpNormalization(x)": lambda x: x / np.sqrt(squares(x)),
    "s = Mul(x, x) y = GlobalAveragePool(s)": lambda x: squares(x) / TERMS,
    "s = Mul(x, x) y = ReduceMean(s, axes)": lambda x: squares(x) / TERMS,
    "s = Mul(x, x) y = ReduceSum(s, axes)": squares,
    "s = Mul(x, x) y = CumSum(s, axis)": lambda x: (x * x).cumsum(2),
    "y = ReduceSumSquare(x, axes)": squares,
    "s = Mul(x, x) y = ReduceL1(s, axes)": squares,
    "y = ReduceL2(x, axes)": lambda x: np.sqrt(squares(x)),
    "y = ReduceLogSumExp(x, axes)": log_sum,
    "y = Softmax(x)": lambda x: np.exp(x - log_sum(x)),
    "y = LogSoftmax(x)": lambda x: x - log_sum(x),
}


def summing(nodes, shape=f"1, 2, {TERMS}", opset=18, outputs="y"):
    weights = {"gain": GAIN, "bias": BIAS, "ones": np.ones(TERMS, "f")}
    weights |= {"axes": [2], "axis": 2, "none": [0]}
    used = {name: value for name, value in weights.items() if f", {name}" in nodes}
    gives = ", ".join(f"float[?, ?, ?] {name}" for name in outputs)
    return graphs.model(f"(float[{shape}] x) => ({gives}) {{ {nodes} }}", opset, **used)


def results(model, x, outputs, **keywords):
    asked = {"outputs": outputs, "targets": "cpu", "explain": False, **keywords}
    return epaudit.compare(model, {"x": x}, **asked).results[-1].outputs


def judged(model, x, y):
    return results(model, x, {"y": y.astype(np.float32)})[0]


def verdicts_of_all(factor, **keywords):
    """One model has an output for each sum."""
    names = [f"y{n}" for n in range(len(SUMS))]
    nodes = (re.sub(r"\b[sy]\b", rf"\g<0>{n}", each) for n, each in enumerate(SUMS))
    model = summing(" ".join(nodes), outputs=names)
    exact = (np.float32(factor * each(X.astype(float))) for each in SUMS.values())
    outputs = dict(zip(names, exact, strict=True))
    found = results(model, X, outputs, **keywords)
    assert "fallback" not in {output.basis for output in found}
    return dict(zip(SUMS, (output.verdict for output in found), strict=True))


@pytest.mark.parametrize(("factor", "verdict"), [(1, "noise"), (1.01, "diverged")])
def test_the_exact_result_is_noise_and_one_percent_off_is_a_fault(factor, verdict):
    assert verdicts_of_all(factor) == dict.fromkeys(SUMS, verdict)


def test_a_group_is_one_long_sum():
    model = summing("y = GroupNormalization<num_groups=1>(x, gain, bias)", opset=21)
    exact = standard(X.astype(float).reshape(1, 1, -1)).reshape(X.shape)
    exact = exact * GAIN[:, None] + BIAS[:, None]
    right, wrong = (judged(model, X, exact * factor) for factor in (1, 1.01))
    assert (right.verdict, wrong.verdict, wrong.basis) == ("noise", "diverged", "envelope")


def test_adding_one_term_after_another_is_noise():
    total = (X * X).cumsum(2, dtype=np.float32)[..., -1:]
    assert abs(total / squares(X.astype(float)) - 1).max() > 1e-5
    assert judged(summing("s = Mul(x, x) y = GlobalAveragePool(s)"), X, total / TERMS).verdict.clean


def test_an_empty_batch_still_has_an_envelope():
    model = summing(
        "e = Slice(x, none, none) p = GlobalAveragePool(e) n = InstanceNormalization(e, gain, bias)"
        " a = Add(p, n) b = Concat<axis=0>(a, x) y = Tanh(b)",
        "batch, 2, length",
    )
    x = normal(1, 2, 64)
    assert judged(model, x, np.tanh(x) + 1e-3).basis == "envelope"


def test_a_long_sum_that_loses_nothing_excuses_nothing():
    x = np.round(X)
    exact = x.sum(2, keepdims=True)
    model = summing("y = ReduceSum(x, axes)")
    assert judged(model, x, exact * (1 + 2e-5)).verdict == "diverged"


def test_a_reference_that_is_wrong_widens_nothing():
    """The CPU's variance overflows, and it then gives the bias for every value."""
    x, model = normal(1, 2, 64) * 3e18, summing(nodes := next(iter(SUMS)), "1, 2, length")
    assert judged(model, x, SUMS[nodes](x.astype(float))).verdict == "diverged"


@pytest.mark.packages
def test_the_oldest_release_runs_every_sum_in_float64(release):
    assert verdicts_of_all(1, env=release("onnxruntime==1.16.3")) == dict.fromkeys(SUMS, "noise")


@pytest.mark.parametrize(
    ("nodes", "shape", "opset", "is_long"),
    [
        ("y = ReduceMean<axes=[-1]>(x)", "batch, tokens, 768", 11, False),
        ("y = ReduceMean(x, axes)", "batch, tokens, 768", 18, False),
        ("y = ReduceMean(x, axes)", "batch, channels, 4096", 18, True),
        ("y = ReduceMean<axes=[1]>(x)", "batch, tokens, 4096", 11, True),
        ("y = ReduceMean(x)", "4, 64, 64", 11, True),
        ("y = GlobalAveragePool(x)", "batch, channels, 49", 11, False),
        ("y = GlobalAveragePool(x)", "1, 2, length", 11, True),
        ("y = Softmax(x)", "batch, tokens, tokens", 13, False),
        ("y = Softmax(x)", "1, 128, 128", 13, False),
        ("y = Softmax(x)", "1, 128, 128", 11, True),
    ],
)
def test_only_sums_that_may_be_long_are_made_twice(nodes, shape, opset, is_long):
    build = Builder(model := summing(nodes, shape, opset), "rounded")
    sums = Sums(build, {slot.name: slot for slot in input_slots(model)})
    assert sums.may_be_long(model.graph.node[0]) is is_long


def summed_in_fp16(x, w):
    """As a tensor core does: eight terms at a time."""
    total = np.zeros((len(x), w.shape[1]), "f2")
    for start in range(0, len(w), 8):
        total += (x[:, start:][:, :8].astype("f") @ w[start:][:8].astype("f")).astype("f2")
    return total.astype("f")


def verdict_at_fp16(x, w, got):
    model = graphs.model("(float[?, ?] x) => (float[?, ?] y) { y = MatMul(x, w) }", w=w.astype("f"))
    return results(model, x.astype("f"), {"y": got}, outputs_precision="fp16")[0].verdict


@pytest.mark.parametrize(
    ("column", "factor", "verdict"),
    [(5, 1, "noise"), (5, 1.05, "diverged"), (..., 1.01, "diverged")],
)
def test_a_sum_in_fp16_errs_most_in_a_transformers_outliers(column, factor, verdict):
    x, w = normal(64, 4096).astype("f2"), (normal(4096, 64) / 64).astype("f2")
    x[0, 0], w[0, 0] = 60, 8
    got = summed_in_fp16(x, w)
    got[:, column] *= factor
    assert verdict_at_fp16(x, w, got) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "noise"), (1.02, "diverged")])
def test_a_sum_in_fp16_that_cancels_errs_by_its_partial_sums(factor, verdict):
    """In one column the later terms take back the earlier ones."""
    x, w = np.abs(normal(64, 2048)).astype("f2"), (normal(2048, 32) / 32).astype("f2")
    x[:, 1024:] = x[:, :1024]
    w[1024:, 0] = -w[:1024, 0]
    assert verdict_at_fp16(x, w, factor * summed_in_fp16(x, w)) == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "noise"), (0.03, "diverged")])
def test_erf_that_is_worked_out_in_fp16_loses_its_small_values(offset, verdict):
    """By formula 7.1.26 of Abramowitz and Stegun, as on WebGPU."""
    x = (normal(64, 64) / 4).astype("f2")
    t, terms = 1 / (1 + np.float16(0.3275911) * abs(x)), np.float16(0)
    for factor in np.float16([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]):
        terms = (terms + factor) * t
    got = np.sign(x) * (1 - terms * np.exp(-x * x)) + offset
    model = graphs.model("(float[64, 64] x) => (float[64, 64] y) { y = Erf(x) }")
    found = results(model, x.astype("f"), {"y": got.astype("f")}, outputs_precision="fp16")
    assert found[0].verdict == verdict
