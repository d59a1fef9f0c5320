"""Both mistakes: rounding must pass, and faults must not. Outputs are handed in as `external`."""

from types import SimpleNamespace

import graphs
import numpy as np
import pytest
from graphs import normal
from judging import halved, judged
from standins.targets import CPU

import epaudit
from epaudit.backends import Call, Run, Workload
from epaudit.backends.worker import wire
from epaudit.judge.draws import GraphDraws
from epaudit.judge.envelope import Draw
from epaudit.judge.judgement import judge_calls
from epaudit.judge.spread import flatten, measure

X, W = normal(8, 4096), normal(4096, 32)
MATMUL = graphs.model("(float[8, 4096] x) => (float[8, 32] y) { y = MatMul(x, w) }", w=W)


def test_reversed_summation_is_noise():
    assert (
        judged(MATMUL, X, np.cumsum(X[:, ::-1, None] * W[::-1], axis=1)[:, -1]).verdict == "noise"
    )


@pytest.mark.parametrize(
    ("precision", "verdict"), [("fp32", "diverged"), ("tf32", "noise"), ("fp16", "noise")]
)
def test_rounding_is_judged_at_the_stated_precision(precision, verdict):
    assert judged(MATMUL, X, halved(X) @ halved(W), outputs_precision=precision).verdict == verdict


@pytest.mark.parametrize(("precision", "size"), [("fp32", 1e-4), ("fp16", 0.02)])
def test_one_bad_element_is_caught_and_located(precision, size):
    y = X @ W
    y[3, 7] += size * np.abs(y).max()
    (output,) = judged(MATMUL, X, y, outputs_precision=precision).outputs
    assert (output.verdict, output.worst_index) == ("diverged", (3, 7))
    assert output.excess > 8
    assert output.cosine > 0.999


@pytest.mark.parametrize(("factor", "verdict", "runs"), [(2, "diverged", 1), (1, "noise", 0)])
def test_a_gross_fault_of_a_heavy_model_takes_one_rounded_run(monkeypatch, factor, verdict, runs):
    steps, run = [], GraphDraws._run
    monkeypatch.setattr(GraphDraws, "_run", lambda *given: steps.extend(given[3]) or run(*given))
    w = np.round(normal(4096, 128) * 4)  # whole numbers, so that no sum is rounded
    model = graphs.model("(float[8, 4096] x) => (float[8, 128] y) { y = MatMul(x, w) }", w=w)
    y = np.nextafter(factor * np.round(X) @ w, np.float32(0))
    assert (judged(model, np.round(X), y).verdict, len(steps)) == (verdict, runs)


@pytest.mark.parametrize("size", [64, 1 << 19])  # the larger is first judged by one rounded run
def test_cancellation_is_unstable_and_not_a_pass(size):
    model = graphs.model(
        f"(float[{size}] x) => (float[{size}] y) {{ a = Add(x, big) y = Sub(a, big) }}",
        big=np.full(size, 2000, np.float32),
    )
    x = normal(size)
    result = judged(model, x, halved(x + 2000) - 2000, outputs_precision="fp16")
    assert result.verdict == "unstable"


def test_a_wrong_small_column_cannot_hide_behind_large_ones():
    x = np.abs(normal(100, 6)) * np.float32([900, 900, 900, 900, 1, 1])
    y = x.copy()
    y[:, 5] += 1
    assert judged(graphs.identity(x), x, y, outputs_precision="fp16").verdict == "diverged"


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3.4e38, -np.inf])
def test_masked_values_do_not_widen_the_rest(mask):
    x = np.where(normal(16, 16, seed=1) > 0, normal(16, 16), np.float32(mask))
    assert judged(graphs.identity(x), x, x * np.where(x > -100, 1.001, 1)).verdict == "diverged"


@pytest.mark.parametrize(
    ("wrong", "symptom"),
    [
        (lambda x: x[:, :3], "shape"),
        (lambda x: np.where(x > 1, np.nan, x), "nonfinite"),
        (lambda x: x.astype(str), "dtype"),
    ],
)
def test_shapes_types_and_nan_come_before_norms(wrong, symptom):
    result = judged(graphs.identity(x := normal(4, 8)), x, wrong(x))
    assert (result.verdict, result.symptom) == ("diverged", symptom)


def test_large_integers_must_match_exactly():
    x = 2**60 + np.arange(1000)
    y = x + (np.arange(1000) == 5)
    (output,) = judged(graphs.identity(x), x, y).outputs
    assert (output.verdict, output.max_error) == ("diverged", 1)


@pytest.mark.parametrize(
    ("runner_up", "verdict"), [(np.float32(3.1416), "noise"), (np.float32(3.1), "diverged")]
)
def test_argmax_may_move_only_at_a_near_tie(runner_up, verdict):
    model = graphs.model(
        "(float[99, 2] x) => (int64[99] y) { a = Mul(x, s) y = ArgMax<axis=1, keepdims=0>(a) }",
        s=np.float32([1, 1.7]),
    )
    x = np.tile(np.float32([3, 1]), (99, 1))
    x[0] = np.nextafter(np.float32(3.1416), 4, dtype=np.float32), runner_up / np.float32(1.7)
    assert judged(model, x, (np.arange(99) == 0).astype(np.int64)).verdict == verdict


def test_a_near_tie_in_one_place_excuses_no_other():
    model = graphs.model(
        "(float[99, 2] x) => (int64[99] y) { a = Mul(x, s) y = ArgMax<axis=1, keepdims=0>(a) }",
        s=np.float32([1, 1.7]),
    )
    x = np.tile(np.float32([3, 1]), (99, 1))
    x[0] = np.nextafter(np.float32(3.1416), 4, dtype=np.float32), np.float32(3.1416 / 1.7)
    assert judged(model, x, (np.arange(99) == 50).astype(np.int64)).verdict == "diverged"


def test_a_saturated_sigmoid_has_an_absolute_error():
    model = graphs.model("(float[500] x) => (float[500] y) { y = Sigmoid(x) }")
    x = normal(500) - 17
    assert judged(model, x, 1 / (1 + np.exp(-x))).verdict == "noise"


def test_a_subgraph_is_rounded_too():
    model = graphs.model(
        """(float[64] x) => (float[64] y) { y = If<
            then_branch = a () => (float[64] t) { p = Mul(x, k) t = Sin(p) },
            else_branch = b () => (float[64] e) { e = Identity(x) }>(yes) }""",
        yes=True,
        k=np.float32(333),
    )
    (output,) = judged(model, x := normal(64), np.sin(x.astype(float) * 333)).outputs
    assert (output.verdict, output.basis) == ("noise", "envelope")


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [({"rtol": 0.02}, "noise"), ({"atol": {"y": 1e-4}}, "diverged"), ({"atol": 1.0}, "noise")],
)
def test_the_users_limit_replaces_the_envelope(limits, verdict):
    (output,) = judged(graphs.identity(x := normal(4, 8)), x, x * 1.01, **limits).outputs
    assert (output.verdict, output.basis) == (verdict, "limit")


def test_outputs_are_matched_by_name_and_missing_ones_are_owned_up_to():
    model = graphs.model(
        "(float[8] x) => (float[8] a, float[8] b, float[8] c) { a = Neg(x) b = Abs(x) c = Relu(x) }"
    )
    result = judged(model, x := normal(8), {"b": np.abs(x), "a": -x})
    assert result.verdict == "identical"
    assert "not checked: 'c'" in result.notes[0]


def test_wrongly_handed_tensors_point_outside_the_runtime():
    x = normal(1, 3, 8, 10)
    audit = epaudit.compare(
        graphs.identity(x), {"x": x}, outputs={"y": x.transpose(0, 2, 3, 1).ravel()}, targets="cpu"
    )
    assert "Look outside ONNX Runtime" in audit.conclusion
    assert audit.results[-1].outputs[0].patterns[0].kind == "transpose"


def test_outputs_are_refused_without_their_inputs():
    with pytest.raises(epaudit.EpauditError, match="inputs that made them"):
        epaudit.compare(MATMUL, outputs={"y": X @ W}, targets="cpu")


def test_an_output_that_proves_little_gets_a_warning():
    model = graphs.model("(float[8] x) => (float[8] y) { y = Sub(x, x) }")
    audit = epaudit.compare(model, targets="cpu")
    assert "'y' is constant" in audit.warnings[0]
    assert audit.conclusion.endswith("Mind the warning.")


def detections(rows=60):
    random = np.random.default_rng(3)
    scores = np.sort(random.random(rows))[::-1]
    return np.column_stack(
        [random.random((rows, 4)) * 640, scores, random.integers(0, 80, rows)]
    ).astype(np.float32)[None]


def test_a_wrong_class_column_under_reordered_rows():
    x = detections()
    y = x[:, [1, 0, *range(2, 20), 25, 24, 23, 22, 21, 20, *range(26, 60)]] * np.float32(1 + 1e-7)
    y[0, 5:55, 5] = (y[0, 5:55, 5] + 7) % 80
    patterns = judged(graphs.identity(x), x, y).outputs[0].patterns
    assert [(p.kind, p.columns) for p in patterns] == [("rows", ()), ("columns", (5,))]


@pytest.mark.parametrize(("gap", "verdict"), [(1e-7, "noise"), (5e-3, "diverged")])
def test_only_near_tied_detections_may_swap(gap, verdict):
    x = detections()
    x[0, 11, 4] = x[0, 10, 4] * (1 - gap)
    x[0] = x[0, np.argsort(-x[0, :, 4], kind="stable")]
    y = x[:, [*range(10), 11, 10, *range(12, 60)]]
    assert judged(graphs.identity(x), x, y).verdict == verdict


def test_a_mask_shifted_by_six_pixels():
    x = np.zeros((1, 1, 96, 96), np.float32)
    x[..., 20:50, 30:70] = x[..., 60:70, 10:25] = 1
    (pattern,) = judged(graphs.identity(x), x, np.roll(x, (6, 6), (2, 3))).outputs[0].patterns
    assert (pattern.kind, pattern.offset) == ("shift", (6, 6))


def test_rows_and_columns_of_one_output_out_of_order_get_a_verdict():
    model = graphs.model("(float[6, 9] x) => (float[6, 6] y) { y, i = TopK(x, k) }", k=[6])
    x = np.sort(normal(54))[::-1].reshape(6, 9)
    assert judged(model, x, x[[1, 0, 2, 3, 4, 5]][:, [0, 1, 2, 3, 5, 4]]).verdict == "diverged"


def test_errors_are_counted_by_octave_and_the_extremes_at_the_ends():
    errors = np.array([0, 1e-300, 2.0**-159, 0.75, 1, 1.5, 2.0**158, 2.0**159, 1e300])
    spread = measure(flatten(np.zeros(errors.size)), flatten(errors))
    assert spread.counts == {-159: 1, -1: 1, 0: 2, 158: 1, 159: 2}


def test_draws_that_do_not_run_leave_the_others_to_be_taken(tmp_path):
    """The first moves all but one row, the local ones fail, and a later one moves that row."""
    right = normal(64, 64)
    row = (np.arange(64) == 7)[:, None]
    shifts = {"right": 0, "got": 2e-3 * row, "first": 2e-3 * ~row, "later": 2e-3}
    for name, shift in shifts.items():
        wire.write(tmp_path / name, {"y": np.float32(right + shift * normal(64, 64, seed=1))})

    def draw(call, rounding, step):
        moved = tmp_path / ("later" if step.number else "first")
        return None if step.local else Draw(tmp_path / "right", moved)

    traits = dict.fromkeys(["ranks", "selects", "computes", "approximates", "jumps"], False)
    envelope = SimpleNamespace(**traits, draw=draw, glance=lambda *_: None, choices={})
    envelope.runner, envelope.network = None, SimpleNamespace(proto=None)
    once = Workload((Call(()),))
    runs = (Run(CPU, once, (tmp_path / name,)) for name in ("right", "got"))
    assert judge_calls(*runs, envelope).verdict == "noise"
