import json
import shutil
import zipfile
from pathlib import Path

import graphs
import pytest
from packaging.version import Version

import epaudit
from epaudit.backends import Runner
from epaudit.backends import planning as planning
from epaudit.workflows.upgrade.baseline import of_machine

FORMATS = sorted(graphs.DATA.glob("format*"))


@pytest.fixture
def baseline(tmp_path, layers):
    epaudit.record(layers, tmp_path / "b.epaudit", targets="cpu", samples=2)
    return tmp_path / "b.epaudit"


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_files_of_every_released_format_open_whole(folder):
    audit = epaudit.verify(folder / "model.epaudit")
    assert (audit.upgrade.safe, audit.samples, len(audit.results)) == (True, 2, 2)
    (saved,) = epaudit.load_audits(folder / "audit.json")
    assert json.loads(saved.to_json()) == json.loads((folder / "audit.json").read_text())


def test_released_files_of_a_copy_and_of_a_loop_open_whole():
    folder = graphs.DATA / "format2/more"
    saved = [json.loads(audit.to_json()) for audit in epaudit.load_audits(folder / "audits.json")]
    assert saved == json.loads((folder / "audits.json").read_text())
    copy = epaudit.verify(folder / "copy.epaudit")
    assert (copy.upgrade.safe, copy.original.name) == (True, "original.onnx")
    pytest.importorskip("tokenizers", reason="needs the text extra")
    loop = epaudit.verify(folder / "decoder.epaudit")
    assert (loop.upgrade.safe, loop.results[0].generation.tokens) == (True, 4)


def test_released_files_with_labels_open_whole():
    folder = graphs.DATA / "format2/labelled"
    (saved,) = epaudit.load_audits(folder / "audit.json")
    assert json.loads(saved.to_json()) == json.loads((folder / "audit.json").read_text())
    accuracy = (audit := epaudit.verify(folder / "copy.epaudit")).results[0].accuracy
    assert (audit.upgrade.safe, accuracy.samples, accuracy.max_drop) == (True, 40, 0.5)


@pytest.mark.parametrize(
    ("before", "after", "change", "code"),
    [
        (None, None, "none", 0),
        (None, "is wrong", "regression", 1),
        (None, "crashes", "regression", 1),
        ("is wrong", "is wrong", "known", 1),
        ("is wrong", "crashes", "changed", 1),
        ("is wrong", None, "fixed", 0),
        (None, "takes nothing", "lost", 3),
        (None, "takes a quarter", "lost", 3),
    ],
)
def test_each_change_is_told_apart(tmp_path, layers, standin, before, after, change, code):
    env = standin(fault=before, op="Softsign")
    epaudit.record(layers, tmp_path / "b.epaudit", targets="cuda:fp32", env=env)
    audit = epaudit.verify(tmp_path / "b.epaudit", env=env.configure(fault=after, op="Softsign"))
    assert (audit.results[0].history.change, audit.exit_code) == (change, code)
    assert audit.upgrade.safe == (code == 0) == audit.conclusion.startswith("Safe")
    assert (audit.results[0].culprit is not None) == (code == 1)


def test_a_baseline_keeps_how_the_sessions_were_used(tmp_path, layers, standin):
    used = {"session": {"intra_op_num_threads": "1"}, "binding": True, "concurrency": 2}
    epaudit.record(layers, tmp_path / "b.epaudit", targets="cuda:fp32", env=standin(), **used)
    env = standin(fault="is wrong when bound", op="Softsign")
    (result,) = epaudit.verify(tmp_path / "b.epaudit", env=env).results
    assert {name: getattr(result, name) for name in used} == used
    assert result.history.change == "regression"
    assert epaudit.verify(tmp_path / "b.epaudit", env=env, binding=False).upgrade.safe


def test_a_provider_that_never_ran_is_not_missed(tmp_path, layers, standin, nvml):
    nvml()
    epaudit.record(layers, tmp_path / "b.epaudit", env=(env := standin(refuses="no")))
    assert epaudit.verify(tmp_path / "b.epaudit", env=env).exit_code == 0


def test_only_what_changed_in_the_environment_is_listed(baseline, monkeypatch):
    assert epaudit.verify(baseline).upgrade.changes == ()
    monkeypatch.setenv("ORT_SOME_SWITCH", "1")
    (change,) = epaudit.verify(baseline).upgrade.changes
    assert (change.field, change.before, change.after) == ("ORT_SOME_SWITCH", None, "1")


def test_the_model_is_found_beside_a_moved_baseline(tmp_path, layers, baseline):
    (moved := tmp_path / "elsewhere").mkdir()
    baseline = Path(shutil.move(baseline, moved))
    kept = layers.rename(tmp_path / "renamed.onnx")
    with pytest.raises(epaudit.EpauditError, match="--model"):
        epaudit.verify(baseline)
    assert epaudit.verify(baseline, kept).upgrade.safe
    kept.rename(moved / "model.onnx")
    assert epaudit.verify(baseline).upgrade.safe


def test_another_model_is_refused_unless_it_is_intended(tmp_path, baseline):
    graphs.saved(tmp_path, graphs.layers(seed=5))
    with pytest.raises(epaudit.EpauditError, match="hash differs"):
        epaudit.verify(baseline)
    audit = epaudit.verify(baseline, allow_model_change=True)
    assert (audit.exit_code, audit.upgrade.reference, audit.upgrade.changes[0].field) == (
        1,
        "diverged",
        "model",
    )


def test_the_hash_covers_external_weights(tmp_path):
    folder = Path(shutil.copytree(graphs.DATA / "awkward/ext_ok", tmp_path / "m"))
    epaudit.record(folder / "model.onnx", tmp_path / "b.epaudit", targets="cpu")
    with (folder / "model.onnx_data").open("r+b") as weights:
        weights.write(b"\1")
    with pytest.raises(epaudit.EpauditError, match="hash differs"):
        epaudit.verify(tmp_path / "b.epaudit")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-30],
        lambda data: data.replace(b'"offset"', b'"offsex"'),
        lambda data: data[:99] + bytes(9) + data[108:],
    ],
)
def test_a_damaged_baseline_gets_a_clear_error(baseline, damage):
    baseline.write_bytes(damage(baseline.read_bytes()))
    with pytest.raises(epaudit.EpauditError, match="damaged"):
        epaudit.verify(baseline)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 99}, "newer epaudit"),
        ({"targets": {}}, "no target"),
    ],
)
def test_a_baseline_is_not_followed_blindly(baseline, change, words):
    with zipfile.ZipFile(baseline) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["baseline.json"] = json.dumps(json.loads(members["baseline.json"]) | change)
    with zipfile.ZipFile(baseline, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.verify(baseline)


def test_one_bad_file_does_not_stop_the_rest(cli, tmp_path):
    for name in ("a", "b", "c"):
        (tmp_path / "models" / name).mkdir(parents=True)
        model = graphs.saved(tmp_path / "models" / name, graphs.layers())
    model.write_text("<html>")
    assert cli("record", "models", "-o", "baselines", "-t", "cpu").returncode == 2
    assert cli("verify", "baselines").returncode == 0
    (tmp_path / "baselines/a/model.epaudit").write_text("")
    done = cli("verify", "baselines", "--json", "-", "--junit", "junit.xml")
    assert (done.returncode, [audit["exit_code"] for audit in json.loads(done.stdout)]) == (2, [0])
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()


def test_bisect_steps_over_releases_that_say_nothing(layers, standin, monkeypatch):
    faults = {1: None, 2: None, 3: "cannot load", 5: "is wrong", 6: "is wrong"}
    find = planning.find_environment

    def pretend(spec, libraries):
        if (number := int(spec[-1])) not in faults:
            raise epaudit.EpauditError("cannot install")
        return find(standin(fault=faults[number], op="Softsign"), libraries)

    monkeypatch.setattr(planning, "find_environment", pretend)
    monkeypatch.setattr(
        "epaudit.workflows.upgrade.bisect.released_versions",
        lambda _: [Version(f"2.{n}") for n in range(8)],
    )
    found = epaudit.bisect(layers, "2.1", "2.6", package="onnxruntime-gpu")
    assert (found.last_good, found.first_bad, found.untested) == ("2.2", "2.5", ("2.3", "2.4"))
    with pytest.raises(epaudit.EpauditError, match=r"2\.5 is not good"):
        epaudit.bisect(layers, "2.5", "2.6", package="onnxruntime-gpu")


@pytest.mark.parametrize("labels", ["", "-team=ocr"])
def test_a_kind_of_machine_that_was_recorded_with_its_zone_is_found(tmp_path, labels):
    zone = "-ray.io-availability-region=eu-1-ray.io-availability-zone=eu-1a"
    with zipfile.ZipFile(path := tmp_path / "a.epaudit", "w") as archive:
        for kind in (f"H100{zone}{labels}-tier=2", f"T4{zone}{labels}", f"H100{zone}{labels}"):
            archive.writestr(f"machines/{kind}.epaudit", kind)
    with Runner(60) as runner:
        assert of_machine(path, f"H100{labels}", runner.store).read_text() == f"H100{zone}{labels}"
        assert of_machine(path, f"A10{labels}", runner.store) == path
