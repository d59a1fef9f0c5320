"""Faults that TensorRT 8.6 really has, on a stand-in and, where there is one, on TensorRT."""

import subprocess
import zipfile

import graphs
import numpy as np
import pytest
from graphs import normal
from standins.targets import CPU

import epaudit
from epaudit.backends import Run, Workload
from epaudit.backends.ort.backend import ORT


def scattering(rows):
    return graphs.model(
        """(float[3, 8] x, float[6, 8] base) => (float[6, 8] y) {
            m = Tanh(x) s = ScatterND<reduction="add">(base, rows, m) y = Neg(s) }""",
        rows=np.array(rows)[:, None],
    )


CENTRING = graphs.model(
    """(float[2, 8, 16] x) => (float[2, 8, 16] y) {
        e = Tanh(x) mean = ReduceMean(e, last) d = Sub(e, mean) y = Neg(d) }""",
    18,
    last=[-1],
)
LOG_SUM = graphs.model(
    """(float[4, 32] x) => (float[4] y) {
        e = Mul(x, gain) y = ReduceLogSumExp<axes=[1], keepdims=0>(e) }""",
    gain=np.float32(200),
)
HASH = graphs.model(
    """(int64[2, 16] ids) => (float[2, 16, 8] y) {
        hash = Mul(ids, prime) q = Div(hash, n) whole = Mul(q, n) rest = Sub(hash, whole)
        slot = Abs(rest) y = Gather(table, slot) }""",
    prime=1000003,
    n=97,
    table=normal(97, 8),
)
TWO_GEMMS = graphs.model(
    """(float[4, 16] a, float[4, 16] b) => (float[4, 16] y) {
        c = Gather(a, rows) q = Gemm(c, wq) k = Gemm(b, wk)
        p = Mul(q, k) t = Neg(p) y = Softsign(t) }""",
    rows=[3, 1, 1, 0],
    wq=normal(16, 16),
    wk=normal(16, 16, seed=1),
)
SQUARES = graphs.model(
    """(float[8, 32] x) => (float[8, 32] y) {
        d = Mul(x, gains) sq = Pow(d, two) v = ReduceMean<axes=[-1]>(sq) sd = Sqrt(v)
        y = Div(d, sd) }""",
    gains=np.float32([400, *[1] * 31]),
    two=np.float32(2),
)
IDS = {"ids": np.arange(20_000, 20_032).reshape(2, 16)}


def named(model):
    for node in model.graph.node:
        node.name = f"{node.output[0]}_{node.op_type}"
    return model


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.tensorrt)])
def env(request, standin):
    if request.param == "stand-in":
        return standin(misreads=True)
    libraries = request.getfixturevalue("real_machine").runtime.libraries
    if not libraries["tensorrt"].startswith("8."):
        pytest.skip("these faults were seen on TensorRT 8")
    return request.getfixturevalue("gpu_env")


def result_of(model, env, inputs=None, target="tensorrt:fp32", **keywords):
    audit = epaudit.compare(named(model), inputs, targets=target, env=env, fresh=True, **keywords)
    assert audit.exit_code == 1
    return audit.results[0]


@pytest.mark.parametrize(
    ("model", "culprit", "kind", "words", "fix"),
    [
        (scattering([4, 0, 2]), "s_ScatterND", "ignored", "attribute 'reduction'", "GatherND"),
        (CENTRING, "mean_ReduceMean", "ignored", "the input 'axes' of ReduceMean", "ReduceSum"),
        (LOG_SUM, "y_ReduceLogSumExp", "formula", "log(sum(exp(x)))", "the maximum taken out"),
    ],
    ids=["attribute", "input", "formula"],
)
def test_a_misread_node_has_its_cause_and_a_remedy_in_few_builds(
    env, model, culprit, kind, words, fix
):
    (fault,) = (result := result_of(model, env, samples=1)).faults
    assert (fault.culprit.nodes, fault.cause.kind) == ((culprit,), kind)
    assert words in fault.cause.summary and fix in fault.cause.fix
    assert fix in fault.remedy.rewrites[0] and result.builds <= 4


def test_narrowed_integers_are_one_fault_with_tensorrts_warning(env):
    (fault,) = (result := result_of(HASH, env, IDS)).faults
    assert (fault.culprit.nodes, fault.cause.kind) == (("hash_Mul",), "narrowed")
    assert "cast down to INT32" in fault.cause.warnings[0]
    assert fault.remedy is None and result.builds <= 4


def test_a_place_that_comes_twice_is_not_rewritten(standin):
    (fault,) = result_of(scattering([4, 0, 4]), standin(misreads=True), samples=1).faults
    assert (fault.cause.kind, fault.remedy) == ("ignored", None)


def test_a_wrong_kernel_is_no_misreading(standin):
    env = standin(fault="is wrong", op="ReduceMean", factor=1.5)
    assert result_of(CENTRING, env, samples=1).cause.kind == "unknown"


def test_a_fusion_is_named_by_its_layer(standin):
    (fault,) = (result := result_of(TWO_GEMMS, standin(misreads=True), samples=1)).faults
    assert fault.culprit.nodes == ("c_Gather", "q_Gemm", "k_Gemm", "p_Mul")
    assert fault.cause.kind == "fusion"
    assert "{ForeignNode[q_Gemm...p_Mul]}" in fault.cause.summary
    assert fault.remedy.rewrites == ("make 'k' an output too",) and result.builds <= 8


def test_a_kernel_that_another_build_does_not_pick_is_kept_in_the_bundle(standin, tmp_path):
    env = standin(fault="is wrong", op="Softsign", cure={"trt_timing_cache_enable": None})
    bundle = tmp_path / "fault.zip"
    result = result_of(graphs.layers(), env, samples=1, bundle=bundle)
    assert (result.cause.kind, result.culprit.nodes) == ("tactic", ("d_Softsign",))
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(tmp_path / "out")
    assert {".engine", ".timing"} <= {file.suffix for file in (tmp_path / "out").iterdir()}
    assert subprocess.run([env.python, tmp_path / "out/reproduce.py"]).returncode == 1


@pytest.mark.parametrize("model", [CENTRING, LOG_SUM], ids=["input", "formula"])
def test_fix_writes_the_other_form(env, model, tmp_path):
    fixed = tmp_path / "fixed.onnx"
    repair = epaudit.fix(named(model), fixed, targets="tensorrt:fp32", env=env)
    assert (repair.exit_code, [edit.kind for edit in repair.edits]) == (0, ["rewrite"])
    assert (
        epaudit.compare(fixed, against=graphs.saved(tmp_path, model), targets="cpu").exit_code == 0
    )


def test_an_overflow_that_this_build_escapes_is_proven_and_repaired(env, tmp_path):
    bundle, fixed = tmp_path / "fault.zip", tmp_path / "fixed.onnx"
    (fault,) = result_of(SQUARES, env, target="tensorrt:fp16", samples=1, bundle=bundle).faults
    assert (fault.culprit.nodes, fault.cause.kind, fault.cause.tensor) == (
        ("sq_Pow",),
        "range",
        "sq",
    )
    assert "scale 'sq' down" in fault.remedy.rewrites[0]
    assert "A build with fp16 forced there is wrong" in fault.cause.summary
    assert "reproduce.py" in zipfile.ZipFile(bundle).namelist()
    assert epaudit.fix(SQUARES, fixed, targets="tensorrt:fp16", env=env).exit_code == 0
    # The CPU's fp16 stands for a build that takes fp16 everywhere.
    assert epaudit.compare(fixed, targets="cpu:fp16", samples=1).exit_code == 0


def test_a_mask_and_a_folded_variance_are_no_overflow(env):
    model = graphs.model(
        """(float[1, 4, 8] x, bool[1, 4, 8] hidden) => (float[1, 4, 8] y) {
            big = Mul(x, gain) n = BatchNormalization(big, ones, ones, ones, variance)
            mask = Where(hidden, least, zero) s = Add(n, mask) y = Softmax(s) }""",
        gain=np.float32(1000),
        ones=np.ones(4, "f"),
        variance=np.full(4, 1e6, "f"),
        least=np.float32(-1e9),
        zero=np.float32(0),
    )
    inputs = {"x": normal(1, 4, 8), "hidden": np.arange(32).reshape(1, 4, 8) % 8 > 5}
    assert epaudit.compare(model, inputs, targets="tensorrt:fp16", env=env).exit_code == 0


@pytest.mark.parametrize("op", ["Softmax", "Transpose"])
def test_float64_that_is_as_exact_as_float32_is_rounding_and_is_noted(env, op):
    model = graphs.model(f"(double[8, 8] x) => (double[8, 8] y) {{ y = {op}(x) }}")
    inputs = {"x": np.random.default_rng(0).normal(size=(8, 8))}
    audit = epaudit.compare(model, inputs, targets="tensorrt:fp32", env=env)
    assert (audit.exit_code, audit.results[0].verdict) == (0, "noise")
    assert "it has no float64, so y is only as exact as fp32" in audit.results[0].notes


def test_ids_that_only_float64_holds_are_not_rounding(standin):
    model = graphs.model("(double[2, 4] x) => (double[4, 2] y) { y = Transpose(x) }")
    ids = {"x": 2.0**30 + np.arange(8).reshape(2, 4)}
    assert result_of(model, standin(misreads=True), ids).cause.kind == "narrowed"


@pytest.mark.parametrize(("precision", "verdict"), [("tf32", "noise"), ("fp32", "diverged")])
def test_a_product_of_float64_is_held_to_the_targets_precision(standin, precision, verdict):
    model = graphs.model(
        "(double[64, 64] x) => (double[64, 64] y) { y = MatMul(x, w) }",
        w=normal(64, 64).astype(float),
    )
    target, env = f"tensorrt:{precision}", standin(misreads=True)
    audit = epaudit.compare(model, targets=target, env=env, samples=1, explain=False)
    assert audit.results[0].verdict == verdict


def test_float64_that_the_model_needs_is_a_fault_and_is_named(env):
    model = graphs.model(
        "(double[4, 8] x) => (double[4, 8] y) { t = Add(x, epoch) r = Abs(t) y = Sub(r, epoch) }",
        epoch=np.float64(1e5),
    )
    assert "narrows float64 to float32" in result_of(model, env, samples=1).cause.summary


@pytest.mark.parametrize(
    ("kind", "words"), [("range", "would overflow in FP16"), ("narrowed", "INT64"), ("fusion", "")]
)
def test_only_the_warnings_on_the_cause_are_shown(kind, words):
    log = (graphs.DATA / "logs/tensorrt-8.6.0-warnings.txt").read_text()
    shown = ORT.warnings_on([Run(CPU, Workload(), log=log)], kind, ["conv"])
    assert [words in line and "\x1b" not in line for line in shown] == [True] * bool(words)


def test_the_nodes_around_a_layer_normalisation_are_checked_at_fp16(standin):
    model = graphs.model(
        """(float[4, 16] x) => (float[4, 16] y) {
            a = Tanh(x) b = Add(a, x) n = LayerNormalization(b, gain) y = Softsign(n) }""",
        gain=normal(16),
    )
    env = standin(misreads=True, rounds=True)
    (result,) = epaudit.compare(model, targets="tensorrt:fp16", env=env, fresh=True).results
    assert (result.verdict, result.nodes_checked, result.builds) == ("noise", 1, 2)


def test_where_so_many_outputs_are_refused_the_sums_of_products_are_still_checked(standin):
    env = standin(rounds=True, most_outputs=3, fault="is wrong", op="first", factor=1.008)
    model = graphs.layers()
    audit = epaudit.compare(model, targets="tensorrt:fp16", env=env, explain=False, samples=1)
    (result,) = audit.results
    assert (result.nodes_checked, [n.name for n in result.node_errors if n.wrong]) == (1, ["a"])


def test_a_weight_that_underflows_hides_no_overflow(standin):
    model = graphs.model(
        """(float[8, 32] x) => (float[8, 32] y, float[8, 32] z) {
            d = Mul(x, gain) sq = Mul(d, d) y = Sqrt(sq) t = Mul(x, tiny) u = Mul(t, gain)
            z = Mul(u, gain) }""",
        gain=np.float32(6e3),
        tiny=np.float32(1e-9),
    )
    assert result_of(model, standin(), target="tensorrt:fp16", samples=1).cause.tensor == "sq"


def test_a_weight_that_another_build_would_clamp_is_named_and_kept_in_fp32(standin, tmp_path):
    model = graphs.model(
        """(float[4, 8] x) => (float[4, 8] y) {
            m = Add(x, least) s = Max(m, x) q = Div(s, large) t = Mul(q, gain) y = Tanh(t) }""",
        least=np.float32(-1e9),
        large=np.float32(2e5),
        gain=np.float32(6e4),
    )
    env, fixed = standin(), tmp_path / "fixed.onnx"
    inputs = {"x": 4 + normal(4, 8)}
    (fault,) = result_of(model, env, inputs, "tensorrt:fp16").faults
    assert (fault.cause.tensor, fault.culprit.nodes) == ("large", ("q_Div",))
    assert "q_Div" in fault.remedy.keep
    repair = epaudit.fix(model, fixed, inputs, targets="tensorrt:fp16", env=env)
    assert repair.exit_code == 0 and "without the provider's fp16 option" in " ".join(repair.notes)


@pytest.mark.parametrize(("last", "edit"), [("Sqrt", "rewrite"), ("Log", "precision")])
def test_an_fp16_file_is_scaled_or_else_widened(standin, tmp_path, last, edit):
    model = graphs.model(
        f"(float[8] x) => (float[8] y) {{ d = Add(x, far) sq = Mul(d, d) y = {last}(sq) }}",
        far=np.float32(300),
    )
    epaudit.convert_to_fp16(named(model), half := tmp_path / "half.onnx")
    keywords = {"targets": "tensorrt:fp16", "env": standin(), "samples": 1}
    assert epaudit.compare(half, **keywords).results[0].culprit.nodes == ("sq_Mul",)
    repair = epaudit.fix(half, fixed := tmp_path / "fixed.onnx", **keywords)
    assert [each.kind for each in repair.edits] == [edit]
    assert epaudit.compare(fixed, targets="cpu", samples=1).exit_code == 0
