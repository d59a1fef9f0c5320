"""Text and labels in a suite, a baseline, a metric's file and a job for another machine."""

import shutil
import zipfile

import classifiers
import pytest

import epaudit
from epaudit.backends import Runner
from epaudit.workflows.batch.jobs import Job
from epaudit.workflows.cluster.packing import packed

pytest.importorskip("tokenizers", reason="needs the text extra")
SUITE = """
targets = "cpu"
[[model]]
path = "model/model.onnx"
inputs = "a.csv"
text_column = "one"
tokenizer = "words.json"
labels = "labels.txt"
metric = "metric.py"
"""


@pytest.fixture
def model(tmp_path):
    model = classifiers.of_text(tmp_path / "model")
    (model.parent / "tokenizer.json").rename(tmp_path / "words.json")
    (tmp_path / "a.csv").write_text("one,two\ngood film,a film\nbad film,a film\n")
    (tmp_path / "labels.txt").write_text("positive\npositive\n")
    return model


def test_a_suite_finds_its_files_beside_it(model, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    (tmp_path / "metric.py").write_text("def metric(a, b, c, labels): return {'n': labels.sum()}")
    (result,) = epaudit.compare(tmp_path / "suite.toml").results
    assert (result.accuracy.reference, result.metrics) == (0.5, {"n": 2})


def test_a_job_takes_them_to_another_machine(model, tmp_path, monkeypatch):
    files = {"inputs": "a.csv", "tokenizer": "words.json", "labels": "labels.txt"}
    keywords = {key: tmp_path / name for key, name in files.items()}
    job = Job("compare", model, keywords=keywords | {"targets": "cpu", "text_column": "one"})
    parcel, _, _ = packed(job, model)
    for name, file in parcel.files.items():
        (tmp_path / "there" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, tmp_path / "there" / name)
    monkeypatch.chdir(tmp_path / "there")
    with Runner(60) as runner:
        assert parcel.job.run(runner).results[0].accuracy.reference == 0.5


def test_a_baseline_keeps_the_labels_and_their_limit(tmp_path):
    asked = classifiers.with_a_copy(tmp_path, [0.04, 0.04, 1.5, 0.04, 0.04])
    baseline = tmp_path / "b.epaudit"
    recorded = epaudit.record(
        tmp_path / "copy.onnx", baseline, labels="label", max_drop=0.3, **asked
    )
    (tmp_path / "rows.csv").unlink()
    audit = epaudit.verify(baseline)
    assert (audit.upgrade.safe, audit.samples) == (True, 600)
    assert audit.results[0].accuracy == recorded.results[0].accuracy
    stricter = epaudit.verify(baseline, max_drop=0.01)
    assert (stricter.exit_code, "loses over 1 point" in stricter.conclusion) == (1, True)
    page, changed = epaudit.render(audit, "html"), audit.results[0].agreement.listed
    assert f"<td>{changed[-1].name}</td>" in page


@pytest.mark.parametrize("anonymize", [False, True])
def test_a_bundle_says_if_it_names_samples(tmp_path, anonymize):
    asked = classifiers.with_a_copy(tmp_path, [0.04, 0.04, 1.5, 0.04, 0.04], rows=50)
    bundle = tmp_path / "a.zip"
    audit = epaudit.compare(tmp_path / "copy.onnx", bundle=bundle, anonymize=anonymize, **asked)
    with zipfile.ZipFile(bundle) as archive:
        is_named = any(b"rows.csv" in archive.read(name) for name in archive.namelist())
    assert is_named == ("whose answer changed" in audit.bundle) == (not anonymize)
