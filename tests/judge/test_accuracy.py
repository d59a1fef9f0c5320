"""Labels, the interval, and what they decide."""

import json

import classifiers
import graphs
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

import epaudit
from epaudit import EpauditError
from epaudit.judge.answers.classes import Classifier
from epaudit.judge.intervals import Tally

pytest.importorskip("tokenizers", reason="needs the text extra")

TEXTS = ["a a a a good film", "bad", "good good bad", "a film"]
FINE, COARSE = [0.04] * 5, [0.04, 0.04, 1.5, 0.04, 0.04]


def compared(model, inputs=None, **keywords):
    return epaudit.compare(model, inputs, **{"targets": "cpu", "quick": True, **keywords})


def accuracy_of(model, inputs=None, **keywords):
    return compared(model, inputs, **keywords).results[0].accuracy


@pytest.fixture
def model(tmp_path):
    return classifiers.of_text(tmp_path / "model")


def test_the_interval_keeps_its_width_where_nothing_has_changed():
    low, high = Tally(120).interval
    assert (-low, high) == pytest.approx([1.96**2 / (120 + 1.96**2)] * 2, abs=1e-5)
    assert (Tally(120).beside(0.01), Tally(381).beside(0.01)) == ("open", "within")
    assert Tally(10, lost=10).interval[0] == pytest.approx(-1)


@pytest.mark.parametrize(("samples", "gain", "loss"), [(50, 0, 0.02), (400, 0.02, 0.05)])
def test_the_interval_holds_the_truth_19_times_in_20(samples, gain, loss):
    draws = np.random.default_rng(0).multinomial(samples, [gain, loss, 1 - gain - loss], 1000)
    ends = [Tally(samples, gained, lost).interval for gained, lost, _ in draws.tolist()]
    assert np.mean([low <= gain - loss <= high for low, high in ends]) >= 0.93


def test_the_further_samples_would_decide():
    tally = Tally(120, gained=1, lost=1)
    assert tally.scaled_to(120 + tally.needed(0.01)).beside(0.01) == "within"
    assert tally.scaled_to(120 + 0.8 * tally.needed(0.01)).beside(0.01) == "open"
    assert Tally(100, lost=1).needed(0.01) is None


@pytest.mark.parametrize(
    ("names", "labels", "answers"),
    [
        (["NEGATIVE", "POSITIVE"], ["positive", "Negative", "1.0", "FALSE"], "1010"),
        (["tench, Tinca tinca", "sea lion"], ["Sea_Lion", "tench"], "10"),
        (["1", "2"], ["1", "2"], "01"),
        (["1", "2"], ["0", "1"], "01"),
    ],
)
def test_labels_are_names_or_numbers(names, labels, answers):
    known = Classifier(
        outputs=("y",), classes=("0", "1"), names=dict(zip("01", names, strict=True))
    )
    assert "".join(map(known.matched(labels).get, labels)) == answers


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "1\n0\n1\n1\n"),
        ("l.txt", "label\npositive\nnegative\npositive\npositive\n"),
        ("l.csv", "Positive\nNegative\n1\n1\n"),
        ("l.csv", "id,sentiment\n1,1\n2,0\n3,1\n4,1\n"),
        ("l.json", '["POSITIVE", "NEGATIVE", "POSITIVE", "POSITIVE"]'),
        ("l.jsonl", "1\n0\n1\n1\n"),
    ],
)
def test_labels_in_a_file_follow_the_samples(model, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    found = accuracy_of(model, prompt=TEXTS, labels=tmp_path / name, batch=2)
    assert (found.samples, found.reference, found.target) == (4, 0.75, 0.75)


def test_several_files_are_numbered_on_and_a_row_may_lack_its_label(model, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na a a good,1\nbad,\ngood,1\n")
    (tmp_path / "b.jsonl").write_text('{"text": "bad", "label": 1}')
    audit = compared(model, [tmp_path / "a.csv", tmp_path / "b.jsonl"], labels="label", batch=2)
    (result,) = audit.results
    assert (audit.samples, audit.batches, audit.exit_code) == (4, 3, 0)
    assert [sample.rows for sample in result.samples] == [(1, 2), (0,), (3,)]
    assert (result.accuracy.samples, result.accuracy.target) == (3, 2 / 3)
    assert audit.warnings == ("the accuracy leaves out 1 sample without a label",)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"labels": [1, 0]}, "2 labels, and the inputs have 4 samples"),
        ({"labels": [1, 0, 1, "good"]}, "'good', of sample 3 .* 'NEGATIVE', 'POSITIVE'"),
        ({"labels": [1, -1, 1, 1]}, "'-1', of sample 1"),
        ({"labels": "labels.txt"}, "there is no file"),
        ({"labels": "label"}, "has no column 'label'"),
        ({"labels": [1], "prompt": ()}, "give those as --inputs"),
        ({"max_drop": 0.1}, "give them with --labels"),
        ({"max_drop": 2}, "such as 0.01"),
        ({"tokens": 3}, "a model that generates"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(model, keywords, words):
    with pytest.raises(EpauditError, match=words):
        compared(model, **{"prompt": TEXTS, **keywords})


def test_a_prompt_is_an_input_to_a_classifier(model):
    audit = compared(model.parent, prompt="good film")
    assert (audit.exit_code, audit.continuations, audit.inputs[0].shape) == (0, (), (1, 4))


@pytest.mark.parametrize("classes", [("no", "yes"), (-1, 1)])
def test_a_zipmap_model_has_its_own_labels(tmp_path, classes):
    no, yes = classes
    (tmp_path / "a.csv").write_text(f"a,b,kind\n2,1,{yes}\n1,2,{no}\n3,1,{no}\n0,1,{no}\n".upper())
    model = classifiers.of_features(tmp_path, classes)
    assert accuracy_of(model, tmp_path / "a.csv", labels="kind").reference == 0.75


@pytest.mark.parametrize(
    ("shape", "op"), [("n, 1", "Sigmoid"), ("n", "Sigmoid"), ("n", "Identity")]
)
def test_one_score_stands_for_two_classes(tmp_path, shape, op):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = {op}(x) }}"
    arrays = {
        "x": np.float32([-1, 0.2, 3]).reshape(3, *[1] * shape.count(",")),
        "truth": np.array([0, 1, 0]),
    }
    found = accuracy_of(graphs.saved(tmp_path, graphs.model(text)), arrays, labels="truth")
    assert found.reference == 2 / 3


def test_pictures_are_labelled_by_their_folders_or_their_names(tmp_path):
    model, photos = classifiers.of_pictures(tmp_path), tmp_path / "photos"
    for name, colour in (("a/1", "red"), ("b/2", "lime"), ("c/3", "blue"), ("c/4", "red")):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(photos / f"{name}.png")
    assert accuracy_of(model, photos) is None
    assert accuracy_of(model, photos, labels="folders").reference == 0.75
    (tmp_path / "l.csv").write_text("file,label\n4.png,0\n2.png,1\n1.png,0\n3.png,2\n")
    assert accuracy_of(model, photos, labels=tmp_path / "l.csv").reference == 1
    (tmp_path / "l.csv").write_text("file,label\n4.png,0\n2.png,1\n1.png,0\n5.png,2\n")
    with pytest.raises(EpauditError, match="not all of them"):
        compared(model, photos, labels=tmp_path / "l.csv")
    (tmp_path / "config.json").write_text('{"id2label": {"0": "C", "1": "B", "2": "A"}}')
    assert accuracy_of(model, photos).reference == 0.5


def test_a_metric_may_take_the_labels_and_counts_each_row_once(tmp_path):
    def metric(expected, got, inputs, labels):
        return {"right": np.mean(got["logits"].argmax(1) == labels)}

    model = classifiers.of_text(tmp_path, batch=3)
    audit = compared(model, prompt=TEXTS, labels=np.array([1, 0, 1, 1]), metric=metric)
    assert audit.results[0].metrics == {"right": 0.75}


@pytest.mark.parametrize(
    ("steps", "keywords", "code", "words"),
    [
        (FINE, {}, 0, "so it loses at most 1 point"),
        (FINE, {"samples": 100}, 3, "about 290 more samples would tell"),
        (COARSE, {}, 1, "so it loses over 1 point"),
        (COARSE, {"max_drop": 0.3}, 0, "so it loses at most 30 points"),
    ],
)
def test_labels_settle_a_loss_to_quantisation(tmp_path, steps, keywords, code, words):
    asked = classifiers.with_a_copy(tmp_path, steps)
    audit = epaudit.compare(tmp_path / "copy.onnx", labels="label", **asked, **keywords)
    assert (audit.exit_code, words in audit.conclusion) == (code, True)
    assert (
        audit.results[0].passes == ("<failure" not in epaudit.render(audit, "junit")) == (not code)
    )


def test_the_samples_that_changed_are_listed_and_can_be_withheld(tmp_path, cli):
    classifiers.with_a_copy(tmp_path, COARSE)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("PQRS"))}))
    table = np.loadtxt(tmp_path / "rows.csv", "f", delimiter=",", skiprows=1)
    (logits,) = ort.InferenceSession(tmp_path / "copy.onnx").run(None, {"x": table[:, :-1]})
    changed = np.flatnonzero(logits.argmax(1) != table[:, -1]).tolist()
    line = (
        "compare copy.onnx --against model.onnx -t cpu --inputs rows.csv --html a.html --batch 20"
    )
    done = cli(*line.split(), "--json", "a.json")
    assert (
        f"Inconclusive. {len(changed)} of 600 answers changed on cpu (int8 model)." in done.stdout
    )
    first = f"{'PQRS'[logits[changed[0]].argmax()]}: rows.csv, line {changed[0] + 2}"
    assert first in done.stdout and first in (tmp_path / "a.html").read_text()
    (result,) = json.loads((tmp_path / "a.json").read_text())["results"]
    costs = [cost["error"] for cost in result["culprit"]["costs"]]
    assert (result["agreement"]["changed"], costs) == (changed, sorted(costs, reverse=True))
    done = cli(*line.split(), "--labels", "label", "--anonymize", "--json", "-")
    (result,) = json.loads(done.stdout)["results"]
    assert (result["accuracy"]["changed"], result["accuracy"]["reference"]) == (changed, 1)
    assert "rows.csv" not in done.stdout + done.stderr + (tmp_path / "a.html").read_text()


def test_labels_of_another_model_settle_nothing(tmp_path):
    asked = classifiers.with_a_copy(tmp_path, COARSE)
    audit = epaudit.compare(
        tmp_path / "copy.onnx", labels=[0, 1, 2, 3] * 150, max_drop=0.2, **asked
    )
    assert (audit.exit_code, "no better than chance" in audit.conclusion) == (3, True)


def test_a_fault_stays_a_fault_though_no_answer_changes(model, standin):
    env = standin(fault="is wrong", op="ReduceSum", factor=2)
    asked = {"prompt": TEXTS * 150, "labels": [1, 0, 1, 0] * 150, "explain": False}
    audit = compared(model, targets="cuda:fp32", env=env, **asked)
    assert (audit.exit_code, audit.results[0].accuracy.outcome) == (1, "within")


def test_logits_near_zero_do_not_make_the_headline(tmp_path):
    asked = classifiers.with_a_copy(tmp_path, FINE)
    x = graphs.normal(6, 1, classifiers.WIDTH)
    x[3] /= 200
    audit = compared(tmp_path / "copy.onnx", **asked | {"inputs": [{"x": v} for v in x]})
    assert audit.results[0].worst.relative_error < 0.1
    alone = compared(tmp_path / "copy.onnx", **asked | {"inputs": {"x": x[3]}}).results[0]
    assert alone.verdict == "unstable"


@pytest.mark.parametrize(("node", "code"), [("Softmax(logits)", 0), ("Neg(logits)", 3)])
def test_labels_vouch_only_for_the_outputs_that_give_their_answers(tmp_path, node, code):
    asked = classifiers.with_a_copy(tmp_path, COARSE)
    more = graphs.model(f"(float[n, 4] logits) => (float[n, 4] scores) {{ scores = {node} }}")
    for name in ("model.onnx", "copy.onnx"):
        model = onnx.load(tmp_path / name)
        model.graph.node.extend(more.graph.node)
        model.graph.output.extend(more.graph.output)
        graphs.saved(tmp_path, model, name)
    assert compared(tmp_path / "copy.onnx", labels="label", max_drop=0.3, **asked).exit_code == code


def test_the_classes_of_boxes_are_not_those_of_samples(tmp_path):
    text = """(float[1, 5, 3] x) => (int64[5] labels) {
        boxes = Squeeze(x) labels = ArgMax<axis=1, keepdims=0>(boxes) }"""
    model, inputs = graphs.saved(tmp_path, graphs.model(text)), {"x": graphs.normal(1, 5, 3)}
    assert compared(model, inputs).results[0].agreement is None
    with pytest.raises(EpauditError, match="gives each sample one class"):
        compared(model, inputs, labels=[0] * 5)
