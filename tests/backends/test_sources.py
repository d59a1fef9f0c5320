"""Facts from the providers' sources and libraries. The stand-ins act on each."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import graphs
import pytest
from standins import nvidia_stubs
from standins.targets import CPU, target_of

import epaudit
from epaudit.backends import Run, Runner, Workload
from epaudit.backends.ort.providers import Request, known_provider
from epaudit.backends.ort.sessions import placement_of
from epaudit.backends.probe import probe
from epaudit.base import replace
from epaudit.cli.selftest import run_trials

H100 = ("H100", (9, 0))


def packages_of(env):
    return Path(sysconfig.get_path("purelib", "venv", {"base": env}))


def add_plugin(env, module, name):
    text = f"get_ep_name = lambda: {name!r}\nget_library_path = lambda: __file__\n"
    (packages_of(env) / f"{module}.py").write_text(text)
    return env


def test_the_selftest_holds_on_the_stand_in(standin, nvml):
    """That covers colons in names, a cache path that is not ASCII, and the engine's TF32."""
    nvml(H100)
    result = run_trials("tensorrt", standin(rounds=True))
    assert [trial.claim for trial in result.trials if not trial.holds] == []
    assert "built with NVIDIA_TF32_OVERRIDE=0" in result.trials[-1].audits[-1].results[1].reason


def test_a_selftest_without_the_provider_is_no_pass(cli, tmp_path, standin):
    done = cli("selftest", "--env", standin(refuses="libnvinfer.so.10: cannot open shared object"))
    assert done.returncode == 3
    assert "libnvinfer.so.10" in (tmp_path / "epaudit-selftest.md").read_text(encoding="utf-8")


def test_a_users_cache_runs_with_the_variable_that_their_application_has(
    tmp_path, layers, standin, nvml, monkeypatch
):
    nvml(H100)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    (cache := tmp_path / "engines").mkdir()
    graphs.saved(cache, graphs.layers(), "model.engine")
    audit = epaudit.compare(layers, targets="tensorrt:fp32", env=standin(), engine_cache=cache)
    assert (audit.exit_code, audit.results[1].precision) == (0, "tf32")


def test_the_rtx_plugin_is_found_under_its_own_name_in_the_reproducer_too(
    tmp_path, layers, standin
):
    env = standin(providers=[], fault="is wrong", op="Softsign")
    add_plugin(env, "onnxruntime_ep_nv_tensorrt_rtx", "NvTensorRTRTXExecutionProvider")
    keywords = {"env": env, "samples": 1, "explain": False, "bundle": tmp_path / "b.zip"}
    audit = epaudit.compare(layers, targets="tensorrt-rtx:fp32", **keywords)
    assert audit.results[0].verdict == "diverged"
    assert "reproduce.py" in zipfile.ZipFile(tmp_path / "b.zip").namelist()


def test_qnn_is_a_plugin_that_computes_in_fp16(layers, standin):
    env = add_plugin(standin(providers=[], rounds=True), "onnxruntime_qnn", "QNNExecutionProvider")
    (packages_of(env) / "onnxruntime_qnn-2.7.0.dist-info").mkdir()
    audit = epaudit.compare(layers, targets=["qnn", "qnn:fp32"], env=env, samples=1)
    assert [(r.target, r.verdict) for r in audit.results] == [
        ("qnn:fp16", "noise"),
        ("qnn:fp32", "skipped"),
    ]
    assert "computes in fp16" in audit.results[1].reason
    assert not audit.fingerprint.findings


def test_tensorrt_11_gets_fp16_in_the_model(tmp_path, layers, standin, nvml):
    nvml(H100)
    env = standin(rounds=True, libraries={"tensorrt": "11.4.0"})
    keywords = {"samples": 1, "explain": False, "atol": 1e-6, "bundle": tmp_path / "b.zip"}
    half, brain = epaudit.compare(
        layers, targets=["tensorrt:fp16", "tensorrt:bf16"], env=env, **keywords
    ).results
    assert half.worst.relative_error > 1e-5
    assert (brain.verdict, "no bf16 flag" in brain.reason) == ("skipped", True)
    line = zipfile.ZipFile(tmp_path / "b.zip").read("trtexec.txt").decode()
    assert ("--stronglyTyped" in line, "--fp16" in line) == (True, False)


def test_a_flag_that_had_no_effect_is_noted(layers, standin):
    (result,) = epaudit.compare(layers, targets="tensorrt:fp16", env=standin(), samples=1).results
    assert any("may not have used fp16" in note for note in result.notes)


def test_a_provider_that_crashes_as_it_loads_is_no_fault_of_the_model(layers, standin):
    audit = epaudit.compare(layers, targets="cuda:fp32", env=standin(fault="crashes loading"))
    (result,) = audit.results
    assert (result.verdict, result.culprit, audit.exit_code) == ("skipped", None, 3)
    assert "on a one-node model too" in result.reason


def test_old_releases_are_spoken_to_in_their_own_way(layers, standin):
    options = known_provider("migraphx").options
    assert options(Request("fp16", (1, 22), False, {})) == {"migraphx_fp16_enable": "True"}
    assert options(Request("fp16", (1, 23), False, {})) == {"migraphx_fp16_enable": "1"}
    nodes = [("DmlExecutionProvider", "DmlFusedNode_0_3", "DmlFusedNode_0_3")]
    assert placement_of(nodes, "DmlExecutionProvider", from_log=True).estimated
    env = standin(providers=["CoreMLExecutionProvider"], version="1.20.1")
    (result,) = epaudit.compare(layers, targets="coreml", env=env, samples=1).results
    assert (result.verdict, "1.21" in result.reason) == ("skipped", True)


@pytest.mark.skipif(os.name != "nt", reason="loads DLLs")
def test_every_dll_of_tensorrt_is_loaded(tmp_path):
    (folder := tmp_path / "tensorrt_libs").mkdir()
    for name in ("nvinfer_10.dll", "nvinfer_builder_resource_sm89_10.dll"):
        shutil.copyfile(Path(sys.base_prefix, "vcruntime140.dll"), folder / name)
    code = (
        "import ctypes, onnxruntime; from epaudit.backends.worker import libraries;"
        "libraries.preload(onnxruntime, ['tensorrt']);"
        "exit(not ctypes.windll.kernel32.GetModuleHandleW('nvinfer_builder_resource_sm89_10.dll'))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("system")
    for library, functions in nvidia_stubs.wanted().items():
        nvidia_stubs.build(folder, library, functions)
    return folder


@pytest.mark.skipif(
    not (nvidia_stubs.PROVIDERS[0].exists() and shutil.which("cc")),
    reason="needs onnxruntime-gpu on Linux, and a C compiler",
)
@pytest.mark.unforked
class TestTheRealTensorrtProvider:
    def test_it_takes_the_options_that_epaudit_sends(self, system, layers, monkeypatch):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(system))
        plain = target_of(layers, "TensorrtExecutionProvider")
        # The stubs end the first session, which must be the one with the options.
        monkeypatch.setattr(
            "epaudit.backends.ort.sessions.start_provider",
            lambda _, target: Run(target, Workload()),
        )
        with Runner(60) as runner:

            def log_of(**changes):
                failure = runner.run(replace(plain, **changes), Workload()).failure
                return json.dumps([failure.message, failure.log])

            for precision in ("fp32", "fp16", "bf16"):
                assert "STUB" in log_of(precision=precision, cache=layers.parent)
            assert "STUB" not in log_of(options={"tensorrt.trt_fp16_enable": "1"})

    def test_pips_tensorrt_11_does_not_take_the_place_of_the_systems_10(
        self, system, tmp_path, monkeypatch
    ):
        functions = nvidia_stubs.wanted()["libnvinfer.so.10"]
        nvidia_stubs.build(tmp_path / "tensorrt_libs", "libnvinfer.so.11", functions, 110400)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(system))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        with Runner(60) as runner:
            run = probe(runner, replace(CPU, provider="TensorrtExecutionProvider"))
        assert "STUB 101401" in run.failure.log

    @pytest.mark.parametrize("package", ["tensorrt_libs", "tensorrt"])
    def test_pips_tensorrt_is_found_off_the_search_path(self, tmp_path, monkeypatch, package):
        for library, functions in nvidia_stubs.wanted().items():
            folder = package if re.search("nvinfer|nvonnx", library) else "system"
            nvidia_stubs.build(tmp_path / folder, library, functions, 100902)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "system"))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        with Runner(60) as runner:
            run = probe(runner, replace(CPU, provider="TensorrtExecutionProvider"))
        assert "STUB 100902" in run.failure.log
