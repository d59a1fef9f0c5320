"""--deep: a wrong node is found under the rounding of others, and a right one is left alone."""

import subprocess
import zipfile

import graphs
import numpy as np
import pytest
from graphs import normal
from onnx import helper, parser

import epaudit
from epaudit.model.examples import normalisation

# The Softsign reaches the output at a thousandth of its size.
DILUTED = (
    """a = MatMul(x, w) b = Tanh(a) wrong = Softsign(b) c = Mul(wrong, little) d = Add(a, c)"""
)
WEIGHTS = {"w": normal(64, 64) / 8, "little": np.float32(1e-3)}
FLAT = graphs.model(f"(float[n, 64] x) => (float[n, 64] y) {{ {DILUTED} y = Neg(d) }}", **WEIGHTS)


def deep(model, env, target="cuda:fp16", **keywords):
    return epaudit.compare(model, targets=target, env=env, deep=True, **keywords)


def in_function():
    model = graphs.model(
        "(float[2, 64] x) => (float[2, 64] y) { y = own.F(x, w, little) }", **WEIGHTS
    )
    text = f'<domain: "own", opset_import: ["": 17]> F (x, w, little) => (d) {{ {DILUTED} }}'
    model.functions.append(parser.parse_function(text))
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model


INSIDE = {
    "if": graphs.model(
        f"""(float[2, 64] x) => (float[2, 64] y) {{ y = If<
            then_branch = t () => (float[2, 64] d) {{ {DILUTED} }},
            else_branch = e () => (float[2, 64] q) {{ q = Abs(x) }}>(yes) }}""",
        yes=True,
        **WEIGHTS,
    ),
    "loop": graphs.model(
        f"""(float[2, 64] first) => (float[2, 64] y) {{ y = Loop<
            body = b (int64 i, bool go, float[2, 64] x) => (bool on, float[2, 64] d) {{
                on = Identity(go) {DILUTED} }}>(two, yes, first) }}""",
        two=2,
        yes=True,
        **WEIGHTS,
    ),
    "scan": graphs.model(
        f"""(float[3, 2, 64] all) => (float[3, 2, 64] y) {{ y = Scan<num_scan_inputs=1,
            body = b (float[2, 64] x) => (float[2, 64] d) {{ {DILUTED} }}>(all) }}""",
        **WEIGHTS,
    ),
    "function": in_function(),
}


@pytest.mark.parametrize(("target", "factor"), [("cuda:fp16", 1.005), ("cuda:fp32", 1.00002)])
def test_a_wrong_node_that_the_outputs_hide_is_a_fault(tmp_path, standin, target, factor):
    env = standin(fault="is wrong", op="Softsign", factor=factor)
    assert epaudit.compare(FLAT, targets=target, env=env, quick=True).exit_code == 0
    audit = deep(FLAT, env, target, bundle=tmp_path / "b.zip")
    (result,) = audit.results
    assert (audit.exit_code, result.verdict, result.nodes_checked) == (1, "diverged", 1)
    assert [fault.culprit.nodes for fault in result.faults] == [("wrong",)]
    assert [node.name for node in result.node_errors if node.wrong] == ["wrong"]
    assert "wrong (Softsign): its own error is" in epaudit.render(audit, "html")
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    assert subprocess.run([env.python, tmp_path / "reproduce.py"]).returncode == 1
    assert subprocess.run([env.configure().python, tmp_path / "reproduce.py"]).returncode == 0


@pytest.mark.parametrize("place", INSIDE)
def test_the_inside_of_control_flow_is_checked(standin, place):
    env = standin(fault="is wrong", op="Softsign", factor=1.001)
    (result,) = deep(INSIDE[place], env, "cuda:fp32", explain=False).results
    assert [node.op for fault in result.faults for node in fault.culprit.graph] == ["Softsign"]
    assert (result.nodes_checked < 1) == (place == "if")
    assert any("branch" in note for note in result.notes) == (place == "if")


def test_every_wrong_node_is_listed_and_one_remedy_cures_all(standin):
    model = graphs.model(
        f"""(float[2, 64] x) => (float[2, 64] y) {{
            {DILUTED} other = Atan(d) e = Mul(other, little) y = Add(d, e) }}""",
        **WEIGHTS,
    )
    cure = {"trt_builder_optimization_level": "2"}
    env = standin(fault="is wrong", op="Softsign Atan", factor=1.001, cure=cure)
    (result,) = deep(model, env, "tensorrt:fp32").results
    assert [fault.culprit.nodes for fault in result.faults] == [("wrong",), ("other",)]
    assert result.faults[1].remedy.options == {"tensorrt.trt_builder_optimization_level": "2"}


def test_a_wrong_fusion_is_found_though_taps_would_block_it():
    model = normalisation()
    inner = model.graph.output[0].name
    model.graph.node.append(helper.make_node("Mul", [inner, "little"], ["faint"]))
    model.graph.node.append(helper.make_node("Add", ["faint", "one"], ["y"]))
    model.graph.initializer.append(helper.make_tensor("one", 1, [], [1]))
    model.graph.initializer.append(helper.make_tensor("little", 1, [], [1e-9]))
    model.graph.output[0].name = "y"
    assert epaudit.compare(model, targets="cpu").exit_code == 0
    (result,) = deep(model, None, "cpu").results
    assert (result.verdict, result.cause.kind) == ("diverged", "optimizer")
    assert "centre" in result.culprit.nodes


@pytest.mark.parametrize("target", ["cpu", "cpu:fp16"])
def test_masks_cancellation_and_shapes_raise_no_alarm(target):
    model = graphs.model(
        """(float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, w) far = Add(a, hundred) near = Sub(far, hundred) keep = Greater(x, zero)
            m = Where(keep, near, mask) s = Softmax(m) size = Shape(x) y = Reshape(s, size) }""",
        w=WEIGHTS["w"],
        hundred=np.float32(8),
        zero=np.float32(0),
        mask=np.float32(-3.4e38),
    )
    audit = deep(model, None, target)
    assert (audit.exit_code, audit.results[0].nodes_checked) == (0, 1)


def test_a_large_model_goes_in_pieces(standin, monkeypatch):
    monkeypatch.setattr("epaudit.explain.nodes._BATCH", 200)
    (result,) = deep(FLAT, standin(fault="is wrong", op="Softsign"), explain=False).results
    assert (result.nodes_checked, result.culprit.nodes) == (1, ("wrong",))


def test_nodes_that_were_not_checked_are_no_pass():
    audit = deep(FLAT, None, "cpu", deep_budget=0)
    assert (audit.exit_code, audit.results[0].nodes_checked) == (3, 0)
    assert "time ran out" in audit.results[0].notes[0]


def test_a_baseline_is_verified_as_deeply_as_it_was_recorded(tmp_path, standin):
    model = graphs.saved(tmp_path, FLAT)
    epaudit.record(model, tmp_path / "b.epaudit", targets="cuda:fp16", env=standin(), deep=True)
    audit = epaudit.verify(tmp_path / "b.epaudit", env=standin(fault="is wrong", op="Softsign"))
    assert (audit.upgrade.safe, audit.results[0].history.change) == (False, "regression")


class TestUnstable:
    def result(self, env):
        model = graphs.model(
            """(float[4, 64] x) => (float[4, 64] y) {
                far = MatMul(x, same) near = Sub(far, big) y = Softsign(near) }""",
            same=np.eye(64, dtype=np.float32),
            big=np.float32(500),
        )
        inputs = {"x": normal(4, 64) + 500}
        return epaudit.compare(model, inputs, targets="cuda:tf32", env=env).results[0]

    def test_the_provider_is_cleared_and_the_magnifying_node_is_named(self, standin):
        result = self.result(standin())
        assert (result.verdict, result.nodes_checked) == ("unstable", 1)
        assert (result.culprit.nodes, result.cause.kind) == (("near",), "tf32")
        assert result.culprit.magnify[0] > 100

    def test_a_wrong_node_under_it_is_a_fault(self, standin):
        result = self.result(standin(fault="is wrong", op="Softsign", factor=1.05))
        assert (result.verdict, result.culprit.nodes) == ("diverged", ("y",))


@pytest.mark.parametrize(
    ("factor", "last", "code"),
    [(1, "Where(kept, little, zero)", 0), (1.01, "Where(kept, little, zero)", 1), (1, "Neg(p)", 1)],
    ids=["discarded", "wrong elsewhere", "used"],
)
def test_a_value_that_is_undefined_only_counts_where_it_is_used(standin, factor, last, code):
    model = graphs.model(
        f"""(float[4, 8] x) => (float[4, 8] y) {{ m = Where(kept, x, hidden) p = Softmax(m)
            little = Mul(p, tiny) last = {last} y = Add(x, last) }}""",
        kept=np.arange(4).reshape(4, 1) > 0,
        hidden=np.float32(-np.inf),
        zero=np.float32(0),
        tiny=np.float32(1e-3),
    )
    env = standin(fault="is wrong", op="Softmax", factor=factor, fills_nan=True)
    audit = epaudit.compare(model, {"x": normal(4, 8)}, targets="cuda:fp32", env=env, deep=True)
    assert audit.exit_code == code
