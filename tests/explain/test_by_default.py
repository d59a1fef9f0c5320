"""What an audit finds with no flags, beyond the outputs; and what --quick then says."""

import graphs
import numpy as np
import onnx
import onnx.reference
import pytest
from graphs import normal
from onnx import numpy_helper

import epaudit
from epaudit.model.examples import normalisation


def deep_stack(layers=12, width=96):
    """Its residual paths dilute the error of any one MatMul."""
    steps = " ".join(
        f"m{n} = MatMul(v{n}, w{n}) t{n} = Tanh(m{n}) s{n} = Mul(t{n}, small) "
        f"v{n + 1} = Add(v{n}, s{n})"
        for n in range(layers)
    )
    weights = {f"w{n}": normal(width, width, seed=n) / 10 for n in range(layers)}
    weights["first"], shape = normal(width, width, seed=99) / 10, f"float[8, {width}]"
    text = f"({shape} x) => ({shape} v{layers}) {{ v0 = MatMul(x, first) {steps} }}"
    return graphs.model(text, small=np.float32(0.03), **weights)


@pytest.mark.parametrize("target", ["cuda:tf32", "tensorrt:fp16"])
def test_a_percent_in_one_product_is_found_unless_quick(standin, nvml, target):
    nvml(("H100", (9, 0)))
    asked = {"targets": target, "env": standin(fault="is wrong", op="w5", rounds=True)}
    quick = epaudit.compare(deep_stack(), quick=True, **asked)
    assert (quick.exit_code, "With --quick, single nodes" in quick.conclusion) == (0, True)
    (result,) = epaudit.compare(deep_stack(), **asked).results
    assert (result.verdict, result.culprit.nodes) == ("diverged", ("m5",))


def test_a_healthy_loose_target_has_all_its_nodes_checked(standin):
    audit = epaudit.compare(
        deep_stack(), targets="tensorrt:fp16", env=standin(rounds=True), samples=1
    )
    assert (audit.exit_code, audit.results[0].nodes_checked) == (0, 1)


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.01, 1)])
def test_a_percent_in_one_weight_of_an_fp16_copy(tmp_path, factor, code):
    original, model = graphs.saved(tmp_path, deep_stack()), deep_stack()
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w5")
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), "w5")
    )
    epaudit.convert_to_fp16(model, tmp_path / "half.onnx")
    audit = epaudit.compare(tmp_path / "half.onnx", against=original, targets="cpu")
    assert audit.exit_code == code
    assert not code or audit.results[0].culprit.original == ("m5",)
    assert "was not checked; for that" not in audit.conclusion
    alone = epaudit.compare(tmp_path / "half.onnx", targets="cpu", quick=True).conclusion
    assert "conversion to 16 bits was not checked" in alone
    assert "half.onnx --against ORIGINAL" in alone


def test_quick_and_deep_exclude_each_other(layers):
    with pytest.raises(epaudit.EpauditError, match="give one of them"):
        epaudit.compare(layers, quick=True, deep=True)


SQUARES = graphs.model(
    """(float[4, 32] x, float[4, 32] z) => (float[4, 32] p, float[4, 32] q) {
        a = Mul(x, k) aa = Mul(a, a) ra = Sqrt(aa) p = Div(x, ra)
        b = Mul(z, k) bb = Mul(b, b) rb = Sqrt(bb) q = Div(z, rb) }""",
    k=np.float32(400),
)


def test_each_overflow_that_the_cpu_hides_is_named_and_repaired(tmp_path):
    (result,) = epaudit.compare(SQUARES, targets="cpu:fp16", samples=1).results
    assert result.verdict == "diverged"
    assert {(f.cause.tensor, f.culprit.nodes) for f in result.faults} == {
        ("aa", ("aa",)),
        ("bb", ("bb",)),
    }
    assert epaudit.fix(SQUARES, tmp_path / "out.onnx", targets="cpu:fp16", samples=1).edits
    assert epaudit.compare(tmp_path / "out.onnx", targets="cpu", samples=1).exit_code == 0


def test_an_fp16_file_that_overflows_is_a_fault_and_outputs_that_show_it_are_right(tmp_path):
    epaudit.convert_to_fp16(SQUARES, half := tmp_path / "half.onnx")
    inputs = {"x": normal(4, 32), "z": normal(4, 32) / 100}
    with np.errstate(over="ignore"):
        p, q = onnx.reference.ReferenceEvaluator(str(half)).run(None, inputs)
    cpu, given = epaudit.compare(half, inputs, outputs={"p": p, "q": q}, targets="cpu").results
    assert (cpu.verdict, cpu.cause.tensor, given.verdict.clean) == ("diverged", "aa", True)


def test_a_mask_beyond_the_range_of_fp16_stays_clean():
    model = graphs.model(
        """(float[2, 16] x, int64[2, 16] mask) => (float[2, 16] y) {
            m = Cast<to=1>(mask) off = Sub(one, m) low = Mul(off, least) wide = Mul(x, thirty)
            s = Add(wide, low) y = Softmax(s) }""",
        one=np.float32(1),
        thirty=np.float32(30),
        least=np.finfo(np.float32).min,
    )
    assert epaudit.compare(model, targets="cpu:fp16").exit_code == 0


def test_two_weights_out_of_range_are_two_faults():
    model = graphs.model(
        """(float[8] x) => (float[8] p, float[8] q) {
            p = Div(x, first) n = Neg(x) q = Div(n, second) }""",
        first=np.full(8, 1e6, "f4"),
        second=np.full(8, 3e5, "f4"),
    )
    (result,) = epaudit.compare(model, {"x": normal(8) * 1e3}, targets="cpu:fp16").results
    assert {(f.cause.tensor, f.culprit.nodes) for f in result.faults} == {
        ("first", ("p",)),
        ("second", ("q",)),
    }


@pytest.mark.parametrize("session", [{}, {"disabled_optimizers": "EliminateDropout"}])
def test_a_target_that_is_no_longer_random_is_a_fault(session):
    model = graphs.model(
        "(float[2, 16] x) => (float[2, 16] y) { a = Neg(x) b = Dropout(a, p, t) y = Neg(b) }",
        p=np.float32(0.5),
        t=np.array(True),
    )
    (result,) = epaudit.compare(model, targets="cpu", session=session).results
    if session:
        assert result.verdict.clean
    else:
        assert (result.verdict, result.culprit.nodes) == ("diverged", ("b",))
        assert result.culprit.optimizers == ("EliminateDropout",)


def test_a_random_copy_with_inputs_of_another_type_is_clean(tmp_path):
    text = "({0}[64] x) => ({0}[64] y) {{ r = RandomNormalLike(x) y = Add(x, r) }}"
    original = graphs.saved(tmp_path, graphs.model(text.format("float")))
    audit = epaudit.compare(graphs.model(text.format("float16")), against=original, targets="cpu")
    assert (audit.exit_code, audit.results[0].verdict) == (0, "noise")


@pytest.mark.parametrize(
    ("scale", "off", "verdict", "code"),
    [(1, 0, "skipped", 3), (0, 0, "identical", 0), (0, 1, "diverged", 1)],
)
def test_given_outputs_are_judged_only_where_no_draw_changes_them(scale, off, verdict, code):
    model = graphs.model(
        """(float[64] x) => (float[64] y) {
            r = RandomNormalLike(x) noise = Mul(r, scale) y = Add(x, noise) }""",
        scale=np.float32(scale),
    )
    x = graphs.normal(64)
    y = x + scale * graphs.normal(64, seed=1) + off
    audit = epaudit.compare(model, {"x": x}, outputs={"y": y}, targets="cpu")
    assert (audit.results[-1].verdict, audit.exit_code) == (verdict, code)


def test_a_culprit_among_random_nodes_has_the_users_name(standin):
    model = graphs.model("(float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    env = standin(fault="is wrong", op="Gather", factor=2)
    (result,) = epaudit.compare(model, targets="cuda", env=env).results
    assert [(node.name, node.op) for node in result.culprit.graph] == [("r", "RandomNormalLike")]
    assert "~" not in epaudit.render(epaudit.compare(model, targets="cuda", env=env))


def test_the_models_own_settings_do_not_reach_the_reference(monkeypatch):
    model = normalisation()
    config = '{"session_options": {"graph_optimization_level": 99}}'
    onnx.helper.set_model_props(model, {"ort_config": config})
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    assert epaudit.compare(model, targets="cpu", explain=False).exit_code == 1


def test_given_inputs_that_look_wrong_get_a_warning():
    model = graphs.model(
        "(float[1, 3, 32, 32] x) => (float[1, 4, 30, 30] y) { y = Conv(x, w) }",
        w=normal(4, 3, 3, 3),
    )
    pixels = np.linspace(0, 255, 3072, dtype="f4").reshape(1, 3, 32, 32)
    audit = epaudit.compare(model, {"x": pixels}, targets="cpu")
    assert (audit.exit_code, "the weights suggest 0..1" in audit.warnings[0]) == (0, True)
    assert not epaudit.compare(model, {"x": pixels / 255}, targets="cpu").warnings


def norm_of(x, y, n=""):
    return f"""d{n} = Mul({x}, gains) sq{n} = Pow(d{n}, two) v{n} = ReduceMean<axes=[-1]>(sq{n})
        sd{n} = Sqrt(v{n}) {y} = Div(d{n}, sd{n})"""


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (
            f"""y = If(c) <then_branch = t () => (float[8, 32] a) {{ {norm_of("x", "a")} }},
                else_branch = e () => (float[8, 32] b) {{ {norm_of("x", "b", 2)} }}>""",
            {"sq", "sq2"},
        ),
        (
            f"""y = Loop(n, c, x) <body = b (int64 i, bool on, float[8, 32] s)
                => (bool still, float[8, 32] a) {{ still = Identity(on) {norm_of("s", "a")} }}>""",
            {"sq"},
        ),
    ],
)
def test_an_overflow_inside_both_branches_or_a_loop_is_named(body, named):
    model = graphs.model(
        f"(float[8, 32] x, bool c) => (float[8, 32] y) {{ {body} }}",
        gains=np.float32([400, *[1] * 31]),
        two=np.float32(2),
        n=np.int64(2),
    )
    [result] = (audit := epaudit.compare(model, targets="cpu:fp16")).results
    assert audit.exit_code == 1 and named <= {fault.cause.tensor for fault in result.faults}
    assert named <= set(result.faults[0].remedy.keep)
