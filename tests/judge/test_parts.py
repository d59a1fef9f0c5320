"""Small values beside large ones, integers at near-ties, and a reference that varies."""

import subprocess
import sys
import zipfile

import graphs
import numpy as np
import pytest
from graphs import normal
from judging import halved, judged
from onnx.reference import ReferenceEvaluator

import epaudit


def scaled(x, factors):
    shape = ",".join(map(str, x.shape))
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Mul(x, s) }}"
    return graphs.model(text, s=np.float32(factors)), x * np.float32(factors)


@pytest.mark.parametrize(
    ("shape", "factors", "where"),
    [
        ((1, 6), [640] * 4 + [1, 1], (0, 4)),
        ((3, 6), [640] * 4 + [1, 1], (slice(None), 4)),
        ((100, 6), [640] * 4 + [1, 1], (37, 4)),
        ((1, 12, 300), [[640]] * 4 + [[1]] * 8, (0, 7, 100)),
        ((4, 5, 16), [[[1]], [[1]], [[1e-3]], [[1]]], 2),
        ((60,), np.logspace(-3, 3, 60), 5),
    ],
    ids=["one row", "few rows", "one score", "grid", "quiet item", "no structure"],
)
def test_a_zeroed_part_is_a_fault_and_its_rounding_is_not(shape, factors, where):
    x = np.random.default_rng(1).uniform(0.3, 1, shape).astype(np.float32)
    model, y = scaled(x, factors)
    y = halved(halved(x) * halved(np.float32(factors)))
    assert judged(model, x, y, outputs_precision="fp16").verdict == "noise"
    y[where] = 0
    (output,) = judged(model, x, y, outputs_precision="fp16").outputs
    assert (output.verdict, y[output.local.index]) == ("diverged", 0)


def test_a_very_quiet_row_counts_at_fp32():
    x = normal(4, 64) * np.float32([[1], [1e-9], [1], [1]])
    w = normal(64, 64)
    model = graphs.model("(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=w)
    y = x.astype(float) @ w
    assert judged(model, x, y).verdict == "noise"
    y[1] *= 1.001
    assert judged(model, x, y).verdict == "diverged"


def test_a_value_just_behind_a_kink_may_come_out():
    model = graphs.model(
        "(float[64] x) => (float[64] y) { a = Mul(x, s) b = Sub(a, one) y = Relu(b) }",
        s=np.float32(1.7),
        one=np.float32(1),
    )
    x = np.float32([*np.linspace(2, 900, 32), *np.linspace(-9, -2, 31), 0.9994 / 1.7])
    y = np.maximum(x * np.float32(1.7) - 1, 0)
    y[-1] = 2e-4
    assert judged(model, x, y, outputs_precision="fp16").verdict == "noise"
    y[-2] = 0.5
    assert judged(model, x, y, outputs_precision="fp16").verdict == "diverged"


def test_rounding_inside_an_operator_is_allowed_for():
    model = graphs.model("(float[2, 4] x) => (float[2, 4] y) { y = LogSoftmax(x) }")
    x = np.float32([[0, 1, 2, 3], [10000, 10001, 10002, 10003]])
    top = x.max(1, keepdims=True)
    y = x - (top + np.log(np.exp(x - top).sum(1, keepdims=True)))
    assert judged(model, x, y).verdict == "noise"
    assert judged(model, x, y * np.float32([[1.001], [1]])).verdict == "diverged"


def test_softplus_has_an_absolute_error_in_its_tail():
    model = graphs.model("(float[500] x) => (float[500] y) { y = Softplus(x) }")
    x = np.linspace(-12, -8, 500, dtype=np.float32)
    assert judged(model, x, x + np.logaddexp(0, -x)).verdict == "noise"
    assert judged(model, x, np.zeros_like(x)).verdict == "diverged"


class TestIndices:
    W, X = normal(16, 1000) / 4, normal(8, 16)
    ORDER = np.argsort(-halved(halved(X) @ halved(W)), kind="stable")

    def verdict(self, tail, indices):
        model = graphs.model(
            f"(float[8, 16] x) => (int64[8, 100] y) {{ s = MatMul(x, w) v, i = TopK(s, k) {tail}}}",
            w=self.W,
            k=[100],
            names=np.arange(1000),
        )
        return judged(model, self.X, indices, outputs_precision="fp16").verdict

    @pytest.mark.parametrize("tail", ["y = Identity(i)", "y = Gather(names, i)"])
    def test_real_near_ties_are_excused(self, tail):
        assert (self.ORDER[:, :100] != np.argsort(-(self.X @ self.W))[:, :100]).any()
        assert not self.verdict(tail, self.ORDER[:, :100]).fault

    @pytest.mark.parametrize("tail", ["y = Identity(i)", "y = Gather(names, i)"])
    @pytest.mark.parametrize("index", [-5, 1000])
    def test_an_impossible_one_is_not(self, tail, index):
        wrong = self.ORDER[:, :100].copy()
        wrong[:, -1] = index
        assert self.verdict(tail, wrong) == "diverged"

    @pytest.mark.parametrize("rank", [98, 700], ids=["twice", "far down"])
    def test_nor_is_a_possible_one_that_is_no_tie(self, rank):
        wrong = self.ORDER[:, [*range(99), rank]]
        assert self.verdict("y = Identity(i)", wrong) == "diverged"


def test_a_script_follows_a_small_wrong_value(tmp_path):
    model = graphs.model(
        """(float[50, 4] b, float[50, 1] c) => (float[50, 5] y) {
            box = Mul(b, size) q = Mul(c, huge) s = Div(q, less) y = Concat<axis=1>(box, s) }""",
        size=np.float32(640),
        huge=np.float32(1e5),
        less=np.float32(6e4),
    )
    inputs = {"b": normal(50, 4), "c": np.abs(normal(50, 1)) / 9}
    audit = epaudit.compare(
        model, inputs, targets="cpu:fp16", explain=False, bundle=tmp_path / "b.zip"
    )
    assert audit.results[0].outputs[0].local.index[1] == 4
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    script = [sys.executable, tmp_path / "reproduce.py"]
    assert subprocess.run(script).returncode == 1
    epaudit.convert_to_fp16(model, tmp_path / "model.onnx", keep=["q"])
    assert subprocess.run(script).returncode == 0


@pytest.mark.parametrize("every", [2, 3, 5])
def test_a_reference_that_varies_is_a_finding_and_widens_nothing(layers, standin, every):
    env = standin(fault="races", op="Softsign", every=every, factor=1.03)
    right = epaudit.compare(layers, targets="cpu", save_inputs=layers.with_name("x.npz"))
    assert right.reference_varies == ()
    x = np.load(layers.with_name("x.npz"))["x"]
    y = ReferenceEvaluator(str(layers)).run(None, {"x": x})[0] * np.float32(1.01)
    audit = epaudit.compare(
        layers, {"x": x}, targets="cpu", env=env, reference="cuda", outputs={"y": y}, explain=False
    )
    assert (audit.reference_varies, audit.results[-1].verdict) == (("y",), "diverged")
    assert epaudit.compare(layers, targets="cpu", env=env, reference="cuda").exit_code == 3


@pytest.mark.parametrize("fault", ["races", "always races"])
def test_a_race_is_named_with_its_cure(layers, standin, fault):
    env = standin(fault=fault, op="Softsign", every=2, cure={"threads": 1})
    (result,) = epaudit.compare(layers, targets="cuda:fp32", env=env).results
    assert (result.cause.kind, result.culprit.nodes) == ("race", ("d",))
    assert result.faults[0].remedy.session == {"intra_op_num_threads": "1"}


class TestOutputsFromElsewhere:
    def audit(self, model, x, y):
        audit = epaudit.compare(model, {"x": x}, outputs={"y": y}, targets="cpu")
        assert (audit.exit_code, "Look outside" in audit.conclusion) == (1, False)
        return audit.results[-1].cause

    def test_fp16_rounding_is_named(self):
        model, y = scaled(x := normal(8, 8), 3.3)
        assert "--outputs-precision fp16" in self.audit(model, x, halved(y)).fix

    def test_so_is_a_weight_that_fp16_cannot_hold(self):
        model, _ = scaled(x := normal(8, 8) / 9, 1e5)
        assert self.audit(model, x, halved(x * 65504)).tensor == "s"

    def test_nothing_is_claimed_where_the_reference_cannot_be_checked(self):
        model = graphs.model("(float[8] x) => (float[8] y) { y = com.microsoft.Gelu(x) }")
        model.opset_import.add(domain="com.microsoft", version=1)
        assert self.audit(model, normal(8), -normal(8)).kind == "unknown"


def test_every_output_of_a_recurrent_node_has_its_approximations():
    model = graphs.model(
        """(float[1, 2, 8] x) => (float[1, 2, 64] y) {
            all, y = LSTM<hidden_size=64>(x, w, r, b) }""",
        w=normal(1, 256, 8) / 4,
        r=normal(1, 256, 64) / 8,
        b=normal(1, 512) * 4,
    )
    (y,) = ReferenceEvaluator(model).run(None, {"x": (x := normal(1, 2, 8))})
    assert judged(model, x, y + np.float32(3e-4), outputs_precision="fp16").verdict == "noise"


@pytest.mark.parametrize("every", [2, 3])
def test_a_race_in_a_large_model_widens_nothing(layers, standin, monkeypatch, every):
    monkeypatch.setattr("epaudit.backends.target._SMALL_BYTES", 0)
    env = standin(fault="races", op="Softsign", every=every, factor=1.03)
    epaudit.compare(layers, targets="cpu", save_inputs=layers.with_name("x.npz"))
    x = np.load(layers.with_name("x.npz"))["x"]
    y = ReferenceEvaluator(str(layers)).run(None, {"x": x})[0] * np.float32(1.01)
    asked = {"targets": "cpu", "env": env, "reference": "cuda", "explain": False}
    audit = epaudit.compare(layers, {"x": x}, outputs={"y": y}, **asked)
    assert audit.results[-1].verdict == "diverged"


@pytest.mark.parametrize(("error", "verdict"), [(7e-6, "noise"), (3e-4, "diverged")])
def test_the_gpus_instruction_for_tanh_is_rounding(error, verdict):
    """TensorRT 8.6 gives these values of tanh(1) and tanh(-1) that far off, at fp32."""
    model, x = graphs.model("(float[3] x) => (float[3] y) { y = Tanh(x) }"), np.float32([-1, 0, 1])
    assert judged(model, x, np.tanh(x) - np.float32(error) * x).verdict == verdict
