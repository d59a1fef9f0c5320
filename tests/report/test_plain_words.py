"""What a reader who knows nothing of epaudit is shown, and the commands that are suggested."""

import hashlib
import re
import shlex
from xml.etree import ElementTree

import exports
import graphs
import numpy as np
import pytest
from graphs import normal

import epaudit
from epaudit.base import replace

SQUARES = graphs.model(
    """(float[n, 8] x) => (float[n, 8] y) {
        big = Mul(x, k) sq = Mul(big, big) y = Div(sq, square) }""",
    k=np.float32(400),
    square=np.float32(40_000),
)
PRODUCT = graphs.model(
    "(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)
)
OWN_WORDS = r"\b(envelope|margin|arbiter|floor|lane|taps?|gross|host|ties|left out)\b|<0\.00"


def printed_commands(text):
    return [shlex.split(line)[1:] for line in re.findall(r"^ *\w* +(epaudit \w+ .*)", text, re.M)]


def test_the_suggested_repair_runs_as_it_is_printed(cli, tmp_path):
    model = graphs.saved(tmp_path, SQUARES, "my model.onnx")
    np.savez(tmp_path / "it's mine.npz", x=normal(5, 8))
    (tmp_path / "my model.fixed.onnx").write_text("an earlier one")
    done = cli("compare", model, "-t", "cpu:fp16", "--inputs", "it's mine.npz", "--json", "a.json")
    (command,) = printed_commands(done.stdout)
    assert command[0] == "fix" and cli(*command).returncode == 0
    assert (tmp_path / "my model.fixed.onnx").read_text() == "an earlier one"
    assert (tmp_path / "my model.fixed1.onnx").exists()


def test_the_suggested_repair_names_an_environment_once(cli, standin, tmp_path):
    model, env = graphs.saved(tmp_path, SQUARES), standin()
    (command,) = printed_commands(cli("compare", model, "-t", "tensorrt:fp16", "--env", env).stdout)
    assert command[2:5] == ["-t", "tensorrt:fp16", "--env"] and cli(*command).returncode == 0


def test_the_release_in_a_target_s_own_environment_is_named_once(cli, standin, tmp_path):
    env = standin(tensorrt="8.5.3")
    targets = ["-t", f"tensorrt-native:fp32@{env}", "-t", f"tensorrt-native:tf32@{env}"]
    shown = cli("compare", graphs.saved(tmp_path, PRODUCT), *targets, "--quick").stdout
    assert re.findall(r"^runtime +(.*?), for", shown, re.M) == ["TensorRT 8.5.3"]


def test_the_remedy_of_an_overflow_gives_the_flags_to_build_with_once(standin):
    target = f"tensorrt-native:fp16@{standin(tensorrt='8.6.0')}"
    model = graphs.model("(float[12] x) => (float[1] y) { y = ReduceProd(x) }")
    inputs = {"x": np.arange(1, 13, dtype=np.float32)}
    (result,) = epaudit.compare(model, targets=target, inputs=inputs).results
    assert re.fullmatch(r"epaudit\S+\(.*\]\); build with trtexec --\S+", result.cause.fix)


@pytest.mark.parametrize(("model", "is_hidden"), [(SQUARES, True), (PRODUCT, False)])
def test_a_fault_beside_figures_that_are_noise_is_pointed_out(standin, model, is_hidden):
    audit = epaudit.compare(model, targets="tensorrt:fp16", env=standin(), samples=1)
    assert ("outputs hide" in epaudit.render(audit, "markdown")) is is_hidden


def test_the_command_that_shows_a_fault_again_does(cli, tmp_path):
    (tmp_path / "source.py").write_text(
        "def load_model():\n    return lambda x: x * (2 if abs(x).max() > 7 else 1)\n"
    )
    model = graphs.saved(
        tmp_path, graphs.model("(float[n, 8] x) => (float[n, 8] y) { y = Identity(x) }")
    )
    done = cli("compare", model, "-t", "cpu", "--against", "source.py")
    (command,) = printed_commands(done.stdout)
    assert "--variation" in command and cli(*command).returncode == 1


@pytest.mark.parametrize(("stored", "named"), [(np.float16, "fp16"), (np.float32, "fp16 or tf32")])
def test_outputs_are_put_down_to_the_precision_that_they_show(stored, named, tmp_path):
    x, w = normal(4, 64, seed=1), normal(64, 64)
    y = x.astype(np.float16).astype(np.float32) @ w.astype(np.float16).astype(np.float32)
    outputs = {"y": y.astype(stored).astype(np.float32)}
    audit = epaudit.compare(
        graphs.saved(tmp_path, PRODUCT), {"x": x}, targets="cpu", outputs=outputs
    )
    assert audit.results[-1].cause.summary == f"rounding at {named} explains them"
    assert not printed_commands(epaudit.render(audit))


@pytest.mark.parametrize(("factor", "code"), [(1.02, 0), (1.2, 3), (np.nan, 1)])
def test_int8_outputs_are_judged_by_the_size_of_their_error(factor, code):
    x = normal(4, 64, seed=1)
    outputs = {"y": (x @ normal(64, 64) * factor).astype(np.float32)}
    keywords = {"targets": "cpu", "outputs": outputs, "outputs_precision": "int8"}
    assert epaudit.compare(PRODUCT, {"x": x}, **keywords).exit_code == code


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_no_format_has_words_of_our_own(form):
    audit = epaudit.compare(SQUARES, targets=["cpu", "cpu:fp16"])
    text = re.sub(r"<style>.*</style>|base64,[^\"]*", "", epaudit.render(audit, form), flags=re.S)
    assert "1 generated sample, and also" in text and "max diff" in text
    assert not re.search(OWN_WORDS, text)


def test_a_converted_file_is_not_called_fp32(tmp_path):
    epaudit.convert_to_fp16(PRODUCT, copy := tmp_path / "copy.onnx")
    audit = epaudit.compare(copy, targets="cpu", against=graphs.saved(tmp_path, PRODUCT))
    assert audit.results[0].target == "cpu:fp32"
    assert re.search(r"^cpu \(fp16 model\) +noise", text := epaudit.render(audit), re.M)
    assert "where the original takes" in text
    assert "No fault: cpu (fp16 model) matches" in text and "cpu:fp32" not in text


def test_a_fault_with_nothing_to_say_has_no_entry():
    audit = epaudit.compare(SQUARES, targets="cpu:fp16", explain=False)
    (result,) = audit.results
    empty = replace(result.faults[0], trigger="", command="", cause=None, culprit=None)
    twice = replace(audit, results=(replace(result, faults=(empty, empty)),))
    assert "1 of 2" not in epaudit.render(twice)


def test_an_upgrade_says_what_it_covers_and_what_it_was_held_to(tmp_path):
    model, baseline = graphs.saved(tmp_path, PRODUCT), tmp_path / "a.epaudit"
    recorded = epaudit.record(model, baseline, targets="cpu", samples=1)
    audit = epaudit.verify(baseline)
    assert audit.conclusion.endswith("That covers 1 generated sample.")
    assert audit.reference == f"the baseline's answers, from {recorded.reference}"
    assert "<small>model.onnx</small>Safe" in epaudit.render(audit, "html")


def test_a_generating_model_has_its_files_hash(tmp_path):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    folder = exports.saved(tmp_path / "lm", model=exports.decoder())
    now = epaudit.compare(folder, targets="cpu", tokens=2, quick=True).model
    assert now.sha256 == hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    assert replace(now, sha256=hashlib.sha256(now.sha256.encode()).hexdigest()).is_same(now)
    assert not replace(now, sha256="0" * 64).is_same(now)


def test_raw_bytes_get_a_shape_that_can_be_read(tmp_path):
    model = graphs.model("(float[a, 3, b] x) => (float[a, 3, b] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "p2o.DynamicDimension.0"
    normal(2, 3, 4).tofile(tmp_path / "x.bin")
    with pytest.raises(epaudit.EpauditError, match=r"--shape x=\?x3x\?, with a size"):
        epaudit.compare(model, tmp_path / "x.bin", targets="cpu")


def test_junit_counts_skipped_cases_only_where_its_schemas_allow():
    root = ElementTree.fromstring(epaudit.render(epaudit.compare(PRODUCT, targets="cpu"), "junit"))
    assert "skipped" not in root.attrib and root[0].get("skipped") == "0"


def test_an_error_that_was_not_followed_along_the_graph_is_not_drawn():
    page = epaudit.render(epaudit.compare(graphs.layers(), targets="cpu:fp16"), "html")
    assert "its own error is" in page and "built up" not in page


def test_nothing_counts_as_tried_where_no_target_ran(layers, standin):
    audit = epaudit.compare(layers, targets="cuda:fp32", env=standin(fault="takes nothing"))
    assert audit.exit_code == 3 and "tried" not in epaudit.render(audit)


def test_an_output_that_is_named_by_a_number_is_called_an_output():
    model = graphs.model('(float[4] x) => (float[4] "16") { "16" = Neg(x) }')
    audit = epaudit.compare(model, {"x": normal(4)}, outputs={"16": normal(4)}, targets="cpu")
    assert audit.results[-1].reason.startswith("output 16: error")
