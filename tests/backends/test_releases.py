"""Real faults of released runtimes, in environments that are installed for the test."""

import json
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import graphs
import pytest

import epaudit
from epaudit.backends.environments import find_environment
from epaudit.base import progress

pytestmark = pytest.mark.packages
FAULTS = graphs.DATA / "faults"
CASES = {
    folder.name: json.loads((folder / "case.json").read_text())
    for folder in sorted(FAULTS.iterdir())
}
UPGRADES = [name for name, case in CASES.items() if case["good_env"] != case["bad_env"]]


def files(name):
    return FAULTS / name / "model.onnx", FAULTS / name / "inputs.npz"


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["provider"] != "cuda"])
def test_a_real_fault_is_caught_located_and_reproduced(tmp_path, release, real_machine, name):
    case = CASES[name]
    if "AVX-512" in case["summary"] and "avx512f" not in (real_machine.cpu or ""):
        pytest.skip("this fault needs a processor with AVX-512")
    good, bad = release(case["good_env"]), release(case["bad_env"])
    audit = epaudit.compare(
        *files(name), env=good, targets=f"{case['provider']}@{bad}", bundle=tmp_path / "b.zip"
    )
    assert audit.exit_code == 1
    culprit, recorded = audit.results[0].culprit, case["culprit_nodes"]
    assert set(culprit.nodes) & set(recorded)
    assert len(culprit.nodes) <= 2 * len(recorded) + 1
    assert bool(culprit.optimizers) == bool(case["cured_by_disabling"])
    assert set(culprit.optimizers) <= set(case["cured_by_disabling"])
    assert culprit.wrong_side == "target"
    assert len(audit.results[0].faults) == 1
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    assert subprocess.run([bad, tmp_path / "reproduce.py"], capture_output=True).returncode == 1


def test_a_failed_repair_names_only_the_models_own_nodes(tmp_path, release):
    (model, inputs), env = files("ov-int32-div"), release(CASES["ov-int32-div"]["bad_env"])
    repair = epaudit.fix(model, tmp_path / "out.onnx", inputs, targets="openvino:fp32", env=env)
    assert [edit.kind for edit in repair.edits] == ["wider"]
    assert "no remedy cures the fault in n0" in repair.left


@pytest.mark.gpu
def test_cudas_reduction_is_located(real_machine):
    if real_machine.runtime.version != "1.32.0":
        pytest.skip("this fault is known in 1.32.0")
    (result,) = epaudit.compare(*files("cuda-reduce-noop"), targets="cuda:fp32").results
    assert result.culprit.nodes == ("n8",)


def test_the_reference_can_be_the_wrong_side(release):
    new, old = release("onnxruntime==1.32.0"), release("onnxruntime==1.26.0")
    (result,) = epaudit.compare(
        *files("int64-reducesum-hash"), env=new, targets=f"cpu@{old}"
    ).results
    assert result.verdict.clean
    assert (result.culprit.wrong_side, result.cause.kind, result.cause.fix) == (
        "reference",
        "reference",
        "",
    )


@pytest.mark.parametrize("name", UPGRADES)
def test_an_upgrade_into_a_fault_is_not_safe(tmp_path, release, name):
    (model, inputs), baseline = files(name), tmp_path / "b.epaudit"
    good, bad = release(CASES[name]["good_env"]), release(CASES[name]["bad_env"])
    assert epaudit.record(model, baseline, inputs, env=good, targets="cpu").exit_code == 0
    assert epaudit.verify(baseline, env=good).exit_code == 0
    audit = epaudit.verify(baseline, env=bad)
    assert (audit.exit_code, audit.results[0].history.change) == (1, "regression")
    assert audit.upgrade.changes[0].field == "ONNX Runtime"


def test_a_fix_is_told_from_a_regression(tmp_path, release):
    (model, inputs), baseline = files("cast-int-bool"), tmp_path / "b.epaudit"
    epaudit.record(model, baseline, inputs, env=release("onnxruntime==1.25.1"), targets="cpu")
    audit = epaudit.verify(baseline, env=release("onnxruntime==1.32.0"))
    assert audit.results[0].history.change == "fixed"
    assert "that is a fix" in audit.conclusion


def test_bisect_names_the_release(cli, release, tmp_path):
    release("onnxruntime==1.17.3")
    model, inputs = files("pad-maxpool")
    flags = ["--good", "1.17.3", "--bad", "1.31.1", "--json", "-", "--bundle", "b.zip"]
    done = cli("bisect", model, "--inputs", inputs, *flags)
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert {"reproduce.py", "bisection.json"} <= set(bundle.namelist())
        assert "1.19.2 is the last good release, and 1.20" in bundle.read("report.md").decode()
    found = json.loads(done.stdout)
    assert (done.returncode, found["last_good"][:4], found["first_bad"][:4]) == (0, "1.19", "1.20")
    done = cli("bisect", model, "--inputs", inputs, "--good", "1.17.3", "--bad", "1.19.2")
    assert (done.returncode, "is not bad" in done.stderr) == (2, True)


def test_the_oldest_release_runs_and_cannot_fall_back(layers, release):
    audit = epaudit.compare(
        layers, env=release("onnxruntime==1.16.3"), targets=["cpu", "dml"], fp16=True
    )
    assert [result.verdict.clean for result in audit.results] == [True, True, False, False]
    assert audit.fingerprint.runtime.numpy.startswith("1.")


@pytest.mark.parametrize("version", ["1.20.0", "1.24.1"])
def test_openvino_is_clean_and_refuses_a_bad_option(tmp_path, layers, release, version):
    env = release(f"onnxruntime-openvino=={version}")
    (cache := tmp_path / "cache").mkdir()
    cold, warm = epaudit.compare(layers, env=env, targets="openvino", engine_cache=cache).results
    assert (cold.verdict.clean, cold.placement.share, warm.verdict.clean) == (True, 1, True)
    assert warm.cache.used or "the cache was not used" in warm.notes[0]
    with pytest.raises(epaudit.EpauditError, match="openvino refuses"):
        epaudit.compare(
            layers, env=env, targets="openvino", options={"openvino.device_type": "NONE"}
        )


def test_a_plugin_is_found_and_really_started(release):
    machine = epaudit.fingerprint(release("onnxruntime==1.32.0 onnxruntime-ep-webgpu"))
    (webgpu,) = (provider for provider in machine.providers if provider.name == "webgpu")
    assert webgpu.started or webgpu.reason == "WebGPU finds no adapter"


def test_two_packages_at_once_are_diagnosed(release):
    machine = epaudit.fingerprint(release("onnxruntime==1.24.1 onnxruntime-openvino==1.24.1"))
    assert machine.findings[0].rule == "two-packages"


def test_two_audits_can_ask_for_one_environment_at_once(cli, tmp_path, release, monkeypatch):
    release("onnxruntime==1.32.0")
    monkeypatch.setenv("EPAUDIT_CACHE_DIR", str(tmp_path))
    (tmp_path / "mine.txt").touch()
    builds = []
    with progress.heard_by(builds.append), ThreadPoolExecutor() as pool:
        asking = (find_environment, "onnxruntime==1.32.0", [])
        jobs = [pool.submit(copy_context().run, *asking) for _ in range(3)]
        pythons = {job.result().python for job in jobs}
    assert len(builds) == len(pythons) == 1
    assert "onnxruntime==1.32.0" in cli("cache", "list").stdout
    assert cli("cache", "clear").returncode == 0
    assert not pythons.pop().exists()
    assert (tmp_path / "mine.txt").exists()
