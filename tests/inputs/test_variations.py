"""Faults that are found without the input that shows them, and what a report says it covered."""

import json
import shlex
import subprocess
import zipfile
from pathlib import Path

import graphs
import numpy as np
import pytest
from graphs import normal

import epaudit
from epaudit.backends import read_values
from epaudit.explain.triggers import _rule

TRIGGERS = graphs.DATA / "triggers"
MAP = graphs.model(
    "(float[n, 2, height, width] x) => (float[n, 2, height, width] y) { y = Softsign(x) }"
)
MASKED = graphs.model(
    """(float[batch, seq] x, int64[batch, seq] attention_mask) => (float[batch, seq] y) {
        m = Cast<to=1>(attention_mask) a = Softsign(x) y = Mul(a, m) }"""
)
MERGED = graphs.model(
    """(bool[1] later, float[4, 8] x) => (float[4, 8] y) { [pick] y = If<
        then_branch = t () => (float[4, 8] p) { p = Neg(x) },
        else_branch = e () => (float[4, 8] q) { q = Softsign(x) }>(later) }"""
)


def on_cuda(model, env, **keywords):
    return epaudit.compare(model, targets="cuda:fp32", env=env, **keywords)


@pytest.mark.parametrize(
    ("model", "when", "trigger", "nearby"),
    [
        (MAP, "x.shape[2] % 2", "any odd height", "height=4"),
        (MASKED, "x.shape[1] > 160", "seq over 160", "seq=160"),
        (MASKED, "not attention_mask[:, 0].all()", "left padding", "the usual values"),
    ],
    ids=["odd", "long", "padding"],
)
def test_a_trigger_is_found_named_and_shown_again(
    cli, tmp_path, monkeypatch, standin, model, when, trigger, nearby
):
    env, path = standin(fault="is wrong", op="Softsign", when=when), graphs.saved(tmp_path, model)
    monkeypatch.chdir(tmp_path)
    audit = on_cuda(path, env, bundle=tmp_path / "b.zip")
    (fault,) = audit.results[0].faults
    assert (fault.inputs, fault.trigger, fault.nearby) == ("ordinary", trigger, nearby)
    assert (audit.exit_code, audit.samples, audit.results[0].samples) == (1, 1, ())
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert np.load(bundle.open("trigger.npz"))["x"].size < 200
    assert cli(*shlex.split(fault.command)[1:], "--no-explain").returncode == 1


@pytest.mark.parametrize(
    ("fails", "wrong", "right", "words"),
    [
        (lambda n: n % 8 > 0, 13, 128, "any n that is no multiple of 8"),
        (lambda n: n & (n - 1) > 0, 1031, 128, "any n that is no power of two"),
        (lambda n: n == 1, 1, 128, "n of 1"),
        (lambda n: n < 16, 13, 128, "n under 16"),
        (lambda n: n == 13, 13, 128, "n of 13"),
    ],
)
def test_a_rule_for_sizes_is_only_stated_once_its_neighbours_bear_it_out(
    fails, wrong, right, words
):
    said, least, near = _rule("n", wrong, right, fails)
    assert (said, fails(least), fails(near)) == (words, True, False)


@pytest.mark.parametrize(
    "fixed",
    [
        {"samples": 1},
        {"dims": {"height": 8}},
        {"shapes": {"x": (1, 2, 8, 8)}},
        {"inputs": {"x": normal(1, 2, 8, 8)}},
        {"session": {"free_dimension_overrides": {"height": 224}}},
    ],
    ids=lambda fixed: next(iter(fixed)),
)
def test_what_the_user_fixed_is_left_alone(standin, fixed):
    assert on_cuda(MAP, standin(fault="is wrong", when="x.shape[2] % 2"), **fixed).exit_code == 0


def test_a_range_is_kept_and_saved_inputs_are_the_samples(tmp_path, standin):
    env, saved = standin(fault="is wrong", when="x.min() < 2"), tmp_path / "x.npz"
    assert on_cuda(MAP, env, ranges={"x": (2, 3)}, save_inputs=saved).exit_code == 0
    assert {name: array.shape for name, array in np.load(saved).items()} == {"x": (2, 2, 224, 224)}


def test_each_branch_is_taken_or_owned_up_to(standin):
    env = standin(fault="is wrong", op="Softsign")
    (fault,) = on_cuda(MERGED, env).results[0].faults
    assert (fault.trigger, fault.culprit.nodes) == ("later=0", ("q",))
    audit = on_cuda(MERGED, env, samples=1)
    assert (audit.exit_code, audit.coverage.not_checked[0]) == (0, "the else branch of pick")
    for form in ("text", "markdown", "html"):
        assert "the else branch of pick" in epaudit.render(audit, form)


def test_lengths_positions_and_a_past_keep_agreeing(tmp_path):
    model = graphs.model(
        """(float[batch, seq, 4] x, float[batch, 2, past, 4] past_key, int64[batch] lengths,
            int64[batch, total] attention_mask, int64[batch, seq] position_ids)
        => (float[batch, seq, 4] y) { y = Neg(x) }"""
    )
    audit = epaudit.record(model, tmp_path / "b.epaudit", targets="cpu")
    assert {"odd sizes", "sizes of 1", "left padding"} <= set(audit.coverage.variations)
    zipfile.ZipFile(tmp_path / "b.epaudit").extractall(tmp_path)
    for sample in json.loads((tmp_path / "baseline.json").read_text())["samples"]:
        values = read_values(tmp_path / sample["inputs"])
        total = values["x"].shape[1] + values["past_key"].shape[2]
        assert values["attention_mask"].shape[1] == values["lengths"].max() == total
        assert values["position_ids"].max() == total - 1


def test_verify_runs_the_recorded_variations_in_one_build(tmp_path, standin):
    path, env = graphs.saved(tmp_path, MAP), standin()
    epaudit.record(path, tmp_path / "b.epaudit", targets="tensorrt:fp32", env=env, fresh=True)
    (built,) = (dict(s["providers"]) for s in env.sessions if "x:" in str(s["providers"]))
    profile = built["TensorrtExecutionProvider"]
    assert profile["trt_profile_min_shapes"] == "x:1x2x1x1"
    assert profile["trt_profile_opt_shapes"] == "x:2x2x224x224"
    env.configure(fault="is wrong", op="Softsign", when="x.shape[2] % 2")
    audit = epaudit.verify(tmp_path / "b.epaudit", env=env, explain=False)
    assert (audit.upgrade.safe, audit.samples) == (False, 1)
    assert "(odd sizes)" in audit.results[0].reason


def test_an_unstable_or_refused_variation_does_not_worsen_the_verdict(standin):
    model = graphs.model(
        """(float[n, 64] x) => (float[m, 32] y) { a = Add(x, tenth) b = MatMul(a, w)
            c = Sub(b, at_rest) y = Reshape(c, shape) }""",
        tenth=np.float32(0.1),
        w=(w := normal(64, 64)),
        at_rest=np.float32(0.1) * w.sum(0),
        shape=[4, 32],
    )
    audit = epaudit.compare(model, targets="cuda:tf32", env=standin())
    assert (audit.exit_code, "a blank input" in audit.coverage.variations) == (0, True)
    assert "sizes of 1" in audit.coverage.not_checked


@pytest.mark.parametrize(
    ("text", "weights", "shape"),
    [
        ("(float[n] x) => (float[7] y) { y = Reshape(x, s) }", {"s": [7]}, (7,)),
        (
            "(float[n, p, q] x) => (float[n, p, q] y) { y = Add(x, w) }",
            {"w": normal(37, 5)},
            (1, 37, 5),
        ),
        (
            "(float[n, 1, h, w] x) => (float[n, 3] y) { f = Flatten(x) y = MatMul(f, m) }",
            {"m": normal(361, 3)},
            (1, 1, 19, 19),
        ),
    ],
    ids=["reshape", "broadcast", "flatten"],
)
def test_sizes_are_solved_from_the_graph(text, weights, shape):
    audit = epaudit.compare(graphs.model(text, **weights), targets="cpu")
    assert (audit.exit_code, audit.inputs[0].shape) == (0, shape)


class TestSearch:
    def test_an_extreme_fault_is_reported_and_leaves_the_verdict(self, layers, standin):
        env = standin(fault="is wrong", op="MatMul", when="abs(x).max() > 99")
        audit = on_cuda(layers, env, deep=True, explain=False)
        assert (audit.exit_code, audit.results[0].verdict.clean) == (0, True)
        found = {(fault.inputs, fault.trigger) for fault in audit.results[0].faults}
        assert ("extreme", "values 300 times larger") in found
        assert "Only extreme inputs" in audit.conclusion

    def test_a_bound_is_read_from_the_graph_and_given_values_are_a_start(self, standin):
        model = graphs.model(
            "(float[64] x) => (float[64] y) { a = Min(x, top) y = Softsign(x) }",
            top=np.float32(1.75),
        )
        env = standin(fault="is wrong", op="Softsign", when="(x == 1.75).sum() > 20")
        (fault,) = on_cuda(model, env, inputs={"x": normal(64)}, deep=True).results[0].faults
        assert (fault.inputs, fault.trigger) == ("ordinary", "values of exactly 1.75")

    def test_a_single_node_gets_edge_values_that_no_input_gives(self, layers, standin):
        env = standin(fault="is wrong", op="Softsign", when="(c == 2.5).any()")
        (fault,) = on_cuda(layers, env, deep=True, explain=False).results[0].faults
        assert (fault.inputs, fault.trigger) == ("extreme", "edge values of Softsign")

    def test_concurrent_calls_are_tried(self, layers, standin):
        env = standin(fault="is wrong in company", op="Softsign")
        assert on_cuda(layers, env, deep=True, explain=False).exit_code == 1

    def test_the_same_seed_gives_the_same_search(self, standin):
        calls = []
        for seed in (1, 1, 2):
            on_cuda(MASKED, env := standin(records=True), deep=True, seed=seed)
            calls.append(list(dict.fromkeys(Path(env, "calls.txt").read_text().split())))
        assert calls[0] == calls[1] != calls[2]


class TestTheReference:
    def test_a_kernel_that_misses_its_formula_is_convicted(self, tmp_path, real_machine):
        if real_machine.runtime.version != "1.32.0":
            pytest.skip("this fault is known in 1.32.0")
        model, bundle = TRIGGERS / "dft-odd-length/model.onnx", tmp_path / "b.zip"
        audit = epaudit.compare(model, targets="cpu", deep=True, bundle=bundle)
        (fault,) = audit.results[0].faults
        assert (audit.exit_code, fault.cause.kind, fault.culprit.wrong_side) == (
            1,
            "shared",
            "reference",
        )
        assert fault.trigger == "any length that is no power of two"
        assert "reproduce.py" in zipfile.ZipFile(bundle).namelist()

    def test_onnx_reference_alone_convicts_no_operator_that_it_gets_wrong(self):
        model = graphs.model(
            """(float[2, 3, 7, 7] x) => (float[2, 3, h, w] y) {
                a = BatchNormalization(x, s, s, s, v)
                b = Softmax<axis=1>(a) y = AveragePool<kernel_shape=[2, 2], strides=[2, 2],
                ceil_mode=1, count_include_pad=1>(b) }""",
            opset=11,
            s=normal(3),
            v=np.ones(3, np.float32),
        )
        audit = epaudit.compare(model, targets="cpu", deep=True)
        assert (audit.exit_code, audit.warnings) == (0, ())

    @pytest.mark.packages
    @pytest.mark.parametrize(
        ("name", "trigger"),
        [("gqa-window-off-by-one", "seq over 160"), ("attention-softcap-mask", "left padding")],
    )
    def test_another_release_is_a_second_opinion(self, tmp_path, release, name, trigger):
        env = release(json.loads((TRIGGERS / name / "case.json").read_text())["bad_env"])
        audit = epaudit.compare(TRIGGERS / name / "model.onnx", targets="cpu", env=env, deep=True)
        (fault,) = (each for each in audit.results[0].faults if each.cause.kind == "shared")
        assert (fault.trigger, fault.culprit.wrong_side) == (trigger, "reference")
        assert "agree with each other" in fault.culprit.arbiter


@pytest.mark.packages
def test_a_kept_result_that_is_overwritten_has_a_script(tmp_path, release):
    env, model = release("onnxruntime==1.22.1"), TRIGGERS / "passthrough-output-kept/model.onnx"
    audit = epaudit.compare(model, targets=f"cpu@{env}", bundle=tmp_path / "b.zip")
    assert "overwrote the result 'x'" in audit.results[0].reason
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    assert subprocess.run([env, tmp_path / "reproduce.py"]).returncode == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(path.name for path in TRIGGERS.glob("cuda-*")))
def test_cudas_faults_are_found_without_their_inputs(real_machine, name):
    if real_machine.runtime.version != "1.32.0":
        pytest.skip("these faults are known in 1.32.0")
    assert epaudit.compare(TRIGGERS / name / "model.onnx", targets="cuda:fp32").exit_code == 1


def test_no_variation_is_too_small_for_a_pool(standin):
    model = graphs.model(
        """(float[1, 1, h, w] x) => (float[1, 1, p, q] y) {
            a = Conv<strides=[16, 16]>(x, k)
            y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(a) }""",
        k=normal(1, 1, 1, 1),
    )
    audit = on_cuda(model, standin(fault="is wrong", when="min(x.shape[2:]) < 33"))
    assert (audit.exit_code, "odd sizes" in audit.coverage.variations) == (0, True)


@pytest.mark.parametrize("rows", ["n", 1])
def test_the_thresholds_of_trees_are_met_exactly(tmp_path, rows):
    def tree(mode):
        model = graphs.model(
            f"""(float[{rows}, 2] x) => (float[{rows}, 1] y) {{
                y = ai.onnx.ml.TreeEnsembleRegressor<
                n_targets=1, nodes_treeids=[0, 0, 0, 0, 0], nodes_nodeids=[0, 1, 2, 3, 4],
                nodes_modes=["BRANCH_LEQ", "LEAF", "{mode}", "LEAF", "LEAF"],
                nodes_featureids=[0, 0, 1, 0, 0], nodes_values=[2010., 0., 0.1234567, 0., 0.],
                nodes_truenodeids=[1, 0, 3, 0, 0], nodes_falsenodeids=[2, 0, 4, 0, 0],
                target_treeids=[0, 0, 0], target_nodeids=[1, 3, 4], target_ids=[0, 0, 0],
                target_weights=[1.0, 2.0, 5.0]>(x) }}"""
        )
        model.opset_import.add(domain="ai.onnx.ml", version=3)
        return model

    original = graphs.saved(tmp_path, tree("BRANCH_LEQ"))
    assert epaudit.compare(tree("BRANCH_LEQ"), against=original, targets="cpu").exit_code == 0
    assert epaudit.compare(tree("BRANCH_LT"), against=original, targets="cpu").exit_code == 1


def test_one_query_meets_many_keys(standin):
    model = graphs.model(
        "(float[queries, 8] q, float[8, keys] k) => (float[queries, keys] y) { y = MatMul(q, k) }"
    )
    env = standin(fault="is wrong", when="len(q) == 1 and k.shape[1] > 64")
    assert epaudit.compare(model, targets="cuda", env=env, explain=False).exit_code == 1


@pytest.mark.parametrize(("pads", "code"), [(0, 0), (2, 1)])
def test_a_size_below_a_window_is_tried_only_where_the_graph_allows_it(standin, pads, code):
    model = graphs.model(
        f"""(float[1, 2, length] x) => (float[1, 2, left] y) {{
            y = MaxPool<kernel_shape=[5], pads=[{pads}, {pads}]>(x) }}"""
    )
    env = standin(fault="is wrong", when="1 < x.shape[2] < 5")
    assert epaudit.compare(model, targets="cuda", env=env, explain=False).exit_code == code
