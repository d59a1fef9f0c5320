"""No command loses a file of the user's, leaves one of its own, or prints a private value."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import graphs
import numpy as np
import onnx
import pytest

import epaudit
from epaudit.base.files import replacing

LOADER = "import numpy\ndef load_data():\n    return [dict(numpy.load('data.npz'))]\n"
SECRET = "it's-s3cret"


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(graphs.layers(), "model.onnx", **external)
    graphs.saved(tmp_path, graphs.layers(), "copy.onnx")
    np.savez("data.npz", x=graphs.normal(2, 16))
    (tmp_path / "loader.py").write_text(LOADER)
    (tmp_path / "s.toml").write_text('[[model]]\npath = "copy.onnx"\ninputs = "data.npz"')
    epaudit.record("copy.onnx", "b.epaudit", targets="cpu", samples=1, against="model.onnx")
    os.link("copy.onnx", "hard")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "verify b.epaudit --json copy.onnx",
        "verify b.epaudit --markdown model.onnx",
        "verify b.epaudit --bundle weights",
        "verify b.epaudit --html hard",
        "verify . --junit weights",
        "compare s.toml --json data.npz",
        "compare model.onnx --inputs loader.py --save-inputs data.npz",
        "compare model.onnx --inputs loader.py --json loader.py",
        "compare copy.onnx --against model.onnx --json weights",
        "fix model.onnx -o weights",
        "record model.onnx -o b.epaudit --inputs data.npz --json data.npz",
    ],
)
def test_no_output_replaces_a_file_that_is_read(work, cli, line):
    before = {file: file.read_bytes() for file in work.iterdir() if file.is_file()}
    done = cli(*line.split(), "-t", "cpu", "-q")
    assert (done.returncode, "is read by this command" in done.stderr) == (2, True)
    assert {file: file.read_bytes() for file in work.iterdir() if file.is_file()} == before


def test_the_library_spares_them_too(work):
    with pytest.raises(epaudit.EpauditError, match="is read by"):
        epaudit.verify("b.epaudit", bundle="weights")
    with pytest.raises(epaudit.EpauditError, match="is read by"):
        epaudit.convert_to_fp16("model.onnx", "weights")
    epaudit.convert_to_fp16("model.onnx", "half.onnx")
    epaudit.convert_to_fp32("half.onnx", "copy.onnx")  # what one call read, the next may write
    assert epaudit.record("copy.onnx", "b.epaudit", targets="cpu").exit_code == 0


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('bundle = "../../b.zip"', "outside"),
        ('save_inputs = "../../x.npz"', "outside"),
        ('baseline = "../../b.epaudit"', "outside"),
        ('options = {openvino.cache_dir = "../engines"}', "outside"),
        ('bundle = "../loader.py"', "another kind of file"),
        ('save_inputs = "../notes.json"', "another kind of file"),
    ],
)
def test_a_suite_writes_only_its_own_files_in_its_own_places(work, entry, words):
    (work / "notes.json").write_text('{"precious": 1}')
    (suite := work / "team/s.toml").parent.mkdir()
    suite.write_text(f'[[model]]\npath = "../copy.onnx"\n{entry}')
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.record(suite, targets="cpu")


def test_a_suite_replaces_what_it_wrote_before(work):
    (work / "s.toml").write_text(
        '[[model]]\npath = "copy.onnx"\nbundle = "b.zip"\nsave_inputs = "x.json"\nsamples = 1'
    )
    assert [epaudit.record("s.toml", targets="cpu").exit_code for _ in range(2)] == [0, 0]


def test_a_record_that_ran_no_target_writes_nothing(work):
    before = sorted(work.iterdir()), (work / "b.epaudit").read_bytes()
    audit = epaudit.record("copy.onnx", "b.epaudit", targets="coreml")
    assert (audit.exit_code, "nothing was recorded" in audit.conclusion) == (3, True)
    assert epaudit.record("s.toml", targets="coreml").exit_code == 3
    assert (sorted(work.iterdir()), (work / "b.epaudit").read_bytes()) == before


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_the_next_run_removes_what_a_kill_left_and_spares_a_live_one(work):
    (elsewhere := work / "elsewhere").mkdir()
    dying = f"""import os, pathlib, epaudit.base.files
with epaudit.base.files.replacing(pathlib.Path("elsewhere/a.json")) as part:
    part.write_text("half")
    os.kill(os.getpid(), {int(signal.SIGKILL)})"""
    assert subprocess.run([sys.executable, "-c", dying]).returncode == -signal.SIGKILL
    (work / ".epaudit-0123abcd.part").write_text("from an earlier release")
    with replacing(elsewhere / "live.json") as part:
        part.write_text("whole")
        epaudit.compare("copy.onnx", targets="cpu", samples=1, bundle="b.zip")
    assert [file.name for file in elsewhere.iterdir()] == ["live.json"]
    assert not list(work.glob(".epaudit-*"))


def everything_in(folder):
    texts = []
    for file in folder.rglob("*.*"):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                texts += map(archive.read, archive.namelist())
        else:
            texts.append(file.read_bytes())
    return b"".join(texts).decode(errors="replace")


def test_the_value_of_an_unknown_config_entry_is_in_no_report(cli, tmp_path, layers, standin):
    (tmp_path / "out").mkdir()
    (tmp_path / "app.py").write_text(
        f"""import numpy, onnxruntime as ort
options = ort.SessionOptions()
for key in ("my.license", "session.my_token"):
    options.add_session_config_entry(key, {SECRET!r})
options.add_session_config_entry("session.disable_prepacking", "1")
session = ort.InferenceSession("model.onnx", options, ["CUDAExecutionProvider"])
session.run(None, {{"x": numpy.ones((2, 16), "f")}})
"""
    )
    env = standin(fault="is wrong", op="Softsign")
    forms = "--json out/a.json --markdown out/a.md --html out/a.html --bundle out/a.zip -v".split()  # noqa: SIM905
    ran = cli("run", *forms, "-o", "out/baselines", "--", env.python, "app.py")
    text = ran.stdout + ran.stderr + everything_in(tmp_path / "out")
    assert (ran.returncode, "s3cret" in text) == (1, False)
    assert json.loads((tmp_path / "out/a.json").read_text())[0]["results"][1]["session"] == {
        "my.license": "<hidden>",
        "session.my_token": "<hidden>",
        "session.disable_prepacking": "1",
    }
    (again,) = epaudit.verify(tmp_path / "out/baselines", env=env, explain=False)
    assert "'my.license'" in again.notes[-1]
    given = cli("compare", layers, "-t", "cuda", "--env", env, "-S", f"my.license={SECRET}", *forms)
    assert "s3cret" not in given.stdout + given.stderr + everything_in(tmp_path / "out")
