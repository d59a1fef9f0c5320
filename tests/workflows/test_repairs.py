"""epaudit fix. Each repaired file is run here, apart from epaudit's own check of it."""

import json

import classifiers
import graphs
import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import epaudit
from epaudit.backends import Runner
from epaudit.model.examples import normalisation
from epaudit.report.repair import repair_text
from epaudit.report.snippets import snippets

DATA = graphs.DATA


def outputs(model, feed):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, dict(feed))


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def fixed_copy(name, folder):
    case = DATA / "copies" / name
    repair = epaudit.fix(
        case / "copy.onnx",
        folder / "out.onnx",
        case / "inputs.npz",
        against=case / "model.onnx",
        targets="cpu",
    )
    (expected,) = np.load(case / "expected.npz").values()
    return repair, outputs(folder / "out.onnx", np.load(case / "inputs.npz"))[0], expected


def test_only_the_nodes_that_overflow_stay_in_fp32(cli, tmp_path):
    text = """(float[4, 16] x) => (float[4, 16] y) {
        a = MatMul(x, first) b = Tanh(a) large = Mul(b, k) small = Mul(large, back)
        c = Softsign(small) y = MatMul(c, first) }"""
    weights = {"first": graphs.normal(16, 16) / 4, "k": 1e6 * graphs.normal(16)}
    made = graphs.model(text, **weights, back=np.full(16, 1e-4, np.float32) / 100)
    model = graphs.saved(tmp_path, made)
    assert "epaudit fix" in cli("compare", model, "-t", "cpu:fp16").stdout
    done = cli("fix", model, "-t", "cpu:fp16", "-o", "out.onnx", "--json", "repair.json")
    repair = json.loads((tmp_path / "repair.json").read_text())
    assert (done.returncode, repair["edits"][0]["nodes"]) == (0, ["large", "small"])
    assert repair["after"]["relative_error"] < repair["max_error"] == 0.01
    assert repair["unseen"] > 0
    assert all(word in done.stdout for word in ("before", "after", "latency", "size", "0.01"))
    assert epaudit.compare(tmp_path / "out.onnx", against=model, targets="cpu").exit_code == 0


def test_a_wrong_fusion_is_blocked_in_the_file(tmp_path):
    case = DATA / "faults/layernorm-reversed-sub"
    feed = dict(np.load(case / "inputs.npz"))
    (expected,) = ReferenceEvaluator(str(case / "model.onnx")).run(None, feed)
    if error(outputs(case / "model.onnx", feed)[0], expected) < 1e-4:
        pytest.skip("this release of ONNX Runtime no longer has the fault")
    repair = epaudit.fix(case / "model.onnx", tmp_path / "out.onnx", targets="cpu")
    assert (repair.exit_code, repair.session, repair.options) == (0, {}, {})
    assert error(outputs(tmp_path / "out.onnx", feed)[0], expected) < 1e-5


def test_the_originals_nodes_go_back_where_a_copy_is_broken(tmp_path):
    repair, got, expected = fixed_copy("slim-slice-chain", tmp_path)
    assert [edit.kind for edit in repair.edits] == ["restored"]
    assert error(got, expected) < 1e-5


def test_the_quantiser_that_loses_the_scores_is_left_out(tmp_path):
    repair, got, expected = fixed_copy("int8-scores-zero", tmp_path)
    assert repair.max_error == 0.05
    small = np.abs(expected) <= 1
    assert error(got[small], expected[small]) < 0.05


def test_a_setting_is_printed_for_three_languages(cli, layers, standin):
    env = standin(fault="is wrong", op="Softsign", cure={"trt_builder_optimization_level": "0"})
    done = cli("fix", layers, "-t", "tensorrt:fp32", "--env", env, "-o", "out.onnx")
    assert done.returncode == 0
    assert done.stdout.count('trt_builder_optimization_level"') == 3
    assert all(f"\n{language}\n" in done.stdout for language in ("Python", "C++", "C#"))


def test_the_python_of_a_setting_runs():
    session = {"disabled_optimizers": "A,B", "graph_optimization_level": "ORT_ENABLE_BASIC"}
    scope = {"ort": ort, "options": (options := ort.SessionOptions())}
    exec("\n".join(snippets("CPUExecutionProvider", session, {})["Python"]), scope)
    assert options.get_session_config_entry("optimization.disable_specified_optimizers") == "A;B"
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC


def test_without_a_remedy_nothing_is_written(cli, layers, standin, tmp_path):
    (tmp_path / "out.onnx").write_text("earlier")
    env = standin(fault="is wrong", op="Softsign", factor=2)
    done = cli("fix", layers, "-t", "cuda:fp32", "--env", env, "-o", "out.onnx")
    assert (done.returncode, (tmp_path / "out.onnx").read_text()) == (1, "earlier")
    assert "no remedy cures the fault in d" in done.stdout


def test_a_target_that_does_not_start_is_never_repaired(layers, standin, tmp_path):
    env = standin(fault="falls back")
    repair = epaudit.fix(layers, tmp_path / "out.onnx", targets="cuda:fp32", env=env)
    assert (repair.exit_code, repair.output, (tmp_path / "out.onnx").exists()) == (1, None, False)


@pytest.mark.parametrize("name", ["model.onnx", "original.onnx"])
def test_no_model_is_overwritten(cli, layers, tmp_path, name):
    before = graphs.saved(tmp_path, graphs.layers(), "original.onnx").read_bytes()
    done = cli("fix", layers, "--against", "original.onnx", "-t", "cpu", "-o", name)
    assert (done.returncode, (tmp_path / name).read_bytes()) == (2, before)


def test_a_sample_that_detects_nothing_is_not_held_to_a_relative_limit(tmp_path):
    text = "(float[64, 64] x) => (float[64, 64] y) { a = MatMul(x, w) y = Sigmoid(a) }"
    model = graphs.saved(tmp_path, graphs.model(text, w=1.0004 * np.eye(64, dtype="f4")))
    something = graphs.normal(64, 64)
    samples = [{"x": something}, {"x": something / 4 - 12}]
    repair = epaudit.fix(model, tmp_path / "out.onnx", samples, targets="cpu:fp16", max_error=1e-3)
    assert (repair.exit_code, repair.edits) == (0, ())
    assert repair.after.relative_error < 1e-3
    assert "all but zero" in repair.notes[0]


def test_a_fault_that_the_reference_shares_is_not_called_repaired(tmp_path):
    model = DATA / "triggers/dft-odd-length/model.onnx"
    if epaudit.compare(model, targets="cpu", deep=True).exit_code == 0:
        pytest.skip("this release of ONNX Runtime no longer has the fault")
    repair = epaudit.fix(model, tmp_path / "out.onnx", targets="cpu", deep=True)
    assert (repair.exit_code, repair.output) == (1, None)
    assert "the reference runs too" in repair.left[0]


@pytest.mark.parametrize("wrong", ["reference", "target"])
def test_a_hidden_difference_only_needs_a_repair_if_it_is_the_targets(tmp_path, standin, wrong):
    model = graphs.model("(float[4, 64] x) => (float[4, 64] y) { s = Softsign(x) y = Sign(s) }")
    faulty = f"cuda:fp32@{standin(fault='is wrong', op='Softsign')}"
    sides = {"reference": "cpu", "target": "cpu", wrong: faulty}
    asked = {"reference": sides["reference"], "targets": sides["target"], "samples": 1}
    repair = epaudit.fix(model, tmp_path / "out.onnx", deep=True, **asked)
    assert repair.before.verdict.clean
    assert (repair.exit_code == 0 and not repair.edits) == (wrong == "reference")


def test_a_small_model_is_repaired_against_a_reference_on_one_thread(tmp_path, monkeypatch):
    threads, execute = set(), Runner.run

    def watched(self, target, *more, **keywords):
        run = execute(self, target, *more, **keywords)
        if target.is_reference and run.outputs:
            threads.add(target.serial)
        return run

    monkeypatch.setattr(Runner, "run", watched)
    repair = epaudit.fix(normalisation(), tmp_path / "out.onnx", targets="cpu")
    assert (repair.exit_code, bool(repair.edits), threads) == (0, True, {True})


def fixed_classifier(folder, steps, levels=127, **keywords):
    asked = classifiers.with_a_copy(folder, steps, levels=levels) | keywords
    return epaudit.fix(folder / "copy.onnx", folder / "out.onnx", **asked), asked


def test_with_labels_only_the_layer_that_costs_accuracy_goes_back(tmp_path):
    repair, asked = fixed_classifier(tmp_path, [0.1, 0.1, 1.5, 0.1, 0.1], labels="label")
    assert (repair.exit_code, repair.max_drop, repair.max_error) == (0, 0.01, None)
    assert ("i2" in repair.edits[0].nodes, "i0" in repair.edits[0].nodes) == (True, False)
    assert (repair.samples, repair.after.accuracy.outcome) == (602, "within")
    assert epaudit.compare(tmp_path / "out.onnx", **asked).exit_code == 0


def test_a_copy_that_is_accurate_enough_is_left_alone(tmp_path):
    repair, _ = fixed_classifier(tmp_path, [0.4] * 5, labels="label", max_drop=0.2)
    assert (repair.exit_code, repair.edits, repair.after.verdict) == (0, (), "unstable")
    assert "loses at most 20 points" in repair.conclusion


@pytest.mark.parametrize("labels", [None, "label"])
def test_a_repair_that_gives_back_most_of_the_size_is_no_success(tmp_path, labels):
    repair, _ = fixed_classifier(tmp_path, [0.04] * 5, 3, labels=labels)
    assert (repair.exit_code, (tmp_path / "out.onnx").exists()) == (1, False)
    sizes = [each.size for each in (repair.before, *repair.steps)]
    assert len(sizes) > 2 and sizes[-1] > (sizes[0] + repair.original.size) / 2 > sizes[-2]
    assert repair.steps[-1].relative_error < repair.before.relative_error
    assert "of the size that the copy saved" in repair.left[0]
    assert "step 2" in repair_text(repair).plain


@pytest.mark.parametrize("limit", [{"max_error": 0.05}, {"labels": "label", "max_drop": 0.01}])
def test_the_users_own_limit_may_cost_the_size(tmp_path, limit):
    repair, _ = fixed_classifier(tmp_path, [0.04] * 5, 3, **limit)
    assert (repair.exit_code, "your limit demands that" in repair.notes[-1]) == (0, True)


def test_too_few_labels_are_not_aimed_at(tmp_path):
    repair, _ = fixed_classifier(tmp_path, [0.04] * 5, labels="label", samples=100)
    assert (repair.exit_code, repair.max_drop, repair.max_error) == (0, None, 0.05)
    assert "give 290 more" in repair.notes[0]
