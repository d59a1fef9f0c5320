"""A graph beside the model that it was exported from: a function of arrays, or a PyTorch module."""

import json
import linecache
import subprocess
import sys
import zipfile

import classifiers
import exports
import graphs
import numpy as np
import pytest
from graphs import normal
from sources import FOLDER, exported

import epaudit

HALVED = graphs.model(
    "(float[n, 8] x) => (float[n, 8] y) { y = Mul(x, half) }", half=np.float32(0.5)
)
BROKEN = sorted({file.stem for file in FOLDER.glob("*.py")} - {"healthy"})


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture
def source(tmp_path):
    def written(*lines, body=None):
        text = ["import numpy as np", *lines]
        text += (
            [
                "def load_model():",
                "    def model(x):",
                *(f"        {b}" for b in body),
                "    return model",
            ]
            if body
            else []
        )
        (path := tmp_path / "source.py").write_text("\n".join(text) + "\n", encoding="utf-8-sig")
        return path

    return written


def test_a_function_that_agrees_is_the_reference(source):
    audit = epaudit.compare(HALVED, against=source(body=["return x / 3 * 1.5"]), targets="cpu")
    assert (audit.exit_code, audit.results[0].verdict) == (0, "noise")
    assert "values 10 times larger" in audit.coverage.variations


def test_a_branch_that_only_large_values_take_is_found_with_its_line(source, tmp_path):
    path = source(body=["if np.abs(x).max() > 7:", "    return x / 4", "return x / 2"])
    audit = epaudit.compare(HALVED, against=path, targets="cpu", bundle=tmp_path / "a.zip")
    (result,) = json.loads(audit.to_json())["results"]
    assert (audit.exit_code, result["blame"], result["source"]["line"]) == (1, "export", 4)
    (fault,) = audit.results[0].faults
    assert audit.results[0].worst.relative_error == pytest.approx(1)  # not the clean sample's
    assert fault.trigger == "values 10 times larger" and "--against" in fault.command
    zipfile.ZipFile(tmp_path / "a.zip").extractall(out := tmp_path / "out")
    assert subprocess.run([sys.executable, out / "reproduce.py"]).returncode == 1


def test_the_source_decides_which_inputs_are_valid(source):
    path = source(body=["assert len(x) == 1 and np.abs(x).max() < 20", "return x / 2"])
    audit = epaudit.compare(HALVED, against=path, targets="cpu")
    assert (audit.exit_code, audit.inputs[0].shape) == (0, (1, 8))
    assert "values 1,000 times larger" not in audit.coverage.variations


def test_given_inputs_that_only_the_graph_refuses_are_a_fault_of_the_export(source):
    baked = graphs.model("(float[n, 8] x) => (float[n, 8] y) { y = Reshape(x, to) }", to=[1, 8])
    path = source(body=["return x"])
    (result,) = epaudit.compare(baked, {"x": normal(3, 8)}, against=path, targets="cpu").results
    assert (result.verdict, [fault.blame for fault in result.faults]) == ("failed", ["export"])


def test_a_providers_fault_is_kept_apart_from_the_exports(source, standin):
    env = standin(fault="is wrong", op="Mul", factor=1.5)
    targets = ["cpu", f"cuda:fp32@{env}"]
    right = epaudit.compare(HALVED, against=lambda x: x / 2, targets=targets)
    wrong = epaudit.compare(HALVED, against=lambda x: x / 3, targets=targets)
    blamed = [[[f.blame for f in r.faults] for r in audit.results] for audit in (right, wrong)]
    assert blamed == [[[], ["provider"]], [["export"], ["export", "provider"]]]


def test_the_export_is_judged_where_no_target_runs():
    audit = epaudit.compare(HALVED, against=lambda x: x, targets="tensorrt-native:fp32")
    assert [(r.target, r.blame) for r in audit.results][1:] == [("export", "export")]
    assert audit.exit_code == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda second, first: {"difference": first - second, "total": first + second},
        lambda a, b: (a + b, [a - b]),
        lambda *both: {"p": both[0] + both[1], "none": None, "q": both[0] - both[1]},
        lambda both: (sum(both), both[0] - both[1]),
        lambda **named: {
            "difference": named["first"] - named["second"],
            "total": sum(named.values()),
            "more": 1,
        },
    ],
    ids=["names", "positions", "any", "a list", "keywords"],
)
def test_inputs_and_outputs_go_by_name_or_else_by_position(function):
    model = graphs.model(
        """(float[4] first, float[4] second) => (float[4] total, float[4] difference) {
            total = Add(first, second) difference = Sub(first, second) }"""
    )
    assert epaudit.compare(model, against=function, targets="cpu", samples=1).exit_code == 0


def test_padded_positions_are_not_held_against_an_export():
    model = graphs.model(
        """(float[2, 9, 4] x, int64[2, 9] attention_mask) => (float[2, 9, 4] y) {
            m = Cast<to=1>(attention_mask) u = Unsqueeze(m, last) y = Mul(x, u) }""",
        last=[-1],
    )
    for scale, code in ((1, 0), (1.1, 1)):
        audit = epaudit.compare(
            model, against=lambda x, attention_mask, by=scale: x * by, targets="cpu"
        )
        assert audit.exit_code == code


@pytest.mark.parametrize(
    ("lines", "body", "words"),
    [
        (["x = 1"], None, "has no load_model()"),
        (["def load_model(): return {}"], None, "returns a dict"),
        (["import nothing_so_named"], None, r"source.py@ENV:\n.*line 2.*\n.*\nModuleNotFoundError"),
        (["import sys; sys.exit(3)"], None, "while loading(.|\n)*SystemExit"),
        ([], ["return 1 / 0"], r"generated inputs.*\n.*line 4, in model\n.*1 / 0\nZeroDivision"),
        ([], ["return 'cat'"], "returns a str"),
        ([], ["return x, x"], "returns 2 arrays, and the graph has the outputs y"),
        (
            ["def load_model(): return lambda a, b: a"],
            None,
            "takes a, b, and the graph has the inputs x",
        ),
        (["import time"], ["time.sleep(60)"], r"hung.*\n.*line 5, in model"),
    ],
)
def test_a_source_that_cannot_be_used_gets_one_message(source, lines, body, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.compare(HALVED, against=source(*lines, body=body), targets="cpu", timeout=2.5)


def test_a_pickle_is_never_opened(tmp_path):
    (path := tmp_path / "model.pth").write_bytes(b"cos\nsystem\n(S'exit 1'\ntR.")
    with pytest.raises(
        epaudit.EpauditError, match=r"import torch\ndef load_model\(\):\n    return"
    ):
        epaudit.compare(HALVED, against=path)


@pytest.mark.parametrize(("factor", "change"), [(0.5, "none"), (0.4, "known")])
def test_a_baseline_holds_the_sources_answers_and_never_runs_it(source, tmp_path, factor, change):
    model, path = graphs.saved(tmp_path, HALVED), source(body=[f"return x * np.float32({factor})"])
    epaudit.record(model, baseline := tmp_path / "a.epaudit", against=path, targets="cpu")
    path.unlink()
    (result,) = epaudit.verify(baseline).results
    assert (result.history.change, result.worst.relative_error > 0.1) == (change, factor != 0.5)
    with pytest.raises(epaudit.EpauditError, match="never runs a source"):
        epaudit.verify(baseline, against=path)


def test_an_anonymous_report_names_nothing_of_the_source(source):
    path = source(body=["return x"])
    text = epaudit.compare(HALVED, against=path, targets="cpu", anonymize=True).to_json()
    assert '"blame": "export"' in text and "source.py" not in text


def test_outputs_that_nothing_here_gives_make_the_export_a_suspect():
    x = normal(2, 8)
    audit = epaudit.compare(HALVED, {"x": x}, outputs={"y": x}, targets="cpu")
    assert "suspect the export" in audit.results[1].cause.fix


def test_a_graph_in_training_mode_gets_a_warning():
    model = graphs.model(
        """(float[4, 2] x) => (float[4, 2] y) {
            y, mean, spread = BatchNormalization<training_mode=1>(x, ones, ones, ones, ones) }""",
        ones=np.ones(2, "f"),
    )
    assert "training mode" in epaudit.compare(model, targets="cpu", quick=True).warnings[0]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_export_has_its_module_its_line_and_its_cause(torch, tmp_path, name):
    path, case = exported(name, tmp_path)
    (result,) = epaudit.compare(path, against=case["load_model"](), targets="cpu").results
    module, code, words = case["EXPECTED"]
    assert (result.blame, result.source.module) == ("export", module)
    assert code in linecache.getline(result.source.file, result.source.line)
    assert words in result.cause.summary and result.culprit.nodes and result.cause.fix


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_healthy_export_is_clean(torch, tmp_path, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript", reason="the newer exporter needs onnxscript")
    path, _ = exported("healthy", tmp_path, dynamo)
    assert epaudit.compare(path, against=FOLDER / "healthy.py", targets="cpu").exit_code == 0


def test_the_users_module_is_left_as_it_was(torch, tmp_path):
    path, case = exported("source_trains", tmp_path)
    epaudit.compare(path, against=(net := case["load_model"]()), targets="cpu")
    assert net[1].training and not net[1].running_mean.any() and not net[1].num_batches_tracked


def test_a_function_around_a_module_gets_tensors(torch, tmp_path):
    path, case = exported("other_weights", tmp_path)
    net = case["load_model"]()
    (result,) = epaudit.compare(path, against=lambda x: net(x)["y"], targets="cpu").results
    assert result.source.module == "Net.key"


def test_an_exported_program_works_as_it_is(torch, tmp_path):
    path, case = exported("other_weights", tmp_path)
    for name, verdict in (("exported", None), ("load_model", "key")):
        program = torch.export.export(case[name](), (), case["EXAMPLE"])
        torch.export.save(program, file := tmp_path / f"{name}.pt2")
        (result,) = epaudit.compare(path, against=file, targets="cpu").results
        assert (result.verdict.fault, result.source and result.source.module) == (
            bool(verdict),
            verdict,
        )


def test_the_report_names_the_source_and_does_not_claim_that_its_advice_was_run(source):
    clean = epaudit.compare(HALVED, against=source(body=["return x / 2"]), targets="cpu")
    assert clean.conclusion.endswith("The export matches source.py.")
    path = source(body=["if np.abs(x).max() > 7:", "    return x / 4", "return x / 2"])
    audit = epaudit.compare(HALVED, against=path, targets="cpu")
    assert audit.reference.endswith("against source.py") and not audit.next_command
    assert "diverged  export" in epaudit.render(audit)
    assert "was run, and works" not in epaudit.render(audit, "markdown")
    hidden = epaudit.compare(HALVED, against=path, targets="cpu", anonymize=True)
    assert "source.py" not in hidden.to_json()


def test_no_report_replaces_the_source(source, cli, tmp_path):
    before = (path := source(body=["return x / 2"])).read_bytes()
    done = cli("compare", graphs.saved(tmp_path, HALVED), "--against", path, "--json", path)
    assert done.returncode == 2 and path.read_bytes() == before


@pytest.mark.parametrize(("sign", "code"), [(1, 0), (-1, 1)])
def test_labelled_texts_reach_the_source_as_tokens(tmp_path, sign, code):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    (texts := tmp_path / "a.csv").write_text("text,label\n" + "good film,1\na bad film,0\n" * 4)

    def counted(input_ids, attention_mask, token_type_ids):
        bad, good = ((input_ids == word).sum(1) for word in (5, 4))
        return sign * np.stack([bad + 0.25, good], 1).astype(np.float32)

    model = classifiers.of_text(tmp_path / "model")
    audit = epaudit.compare(model, texts, labels="label", against=counted, targets="cpu")
    assert (audit.exit_code, audit.samples, audit.results[0].accuracy.target) == (code, 8, 1)


def test_a_generating_model_shows_its_distance_from_the_source(tmp_path):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    folder = exports.saved(tmp_path / "lm", model=exports.decoder())

    def flat(input_ids, attention_mask, position_ids):
        return np.ones((*input_ids.shape, len(exports.WORDS)), np.float32)

    audit = epaudit.compare(folder, against=flat, targets="cpu", tokens=2, prompt="w1 w2")
    (result,) = audit.results
    assert result.blame == "export" and result.worst.relative_error > 0.5
    assert result.answers[0].summary.startswith("against the graph on the CPU, ")
