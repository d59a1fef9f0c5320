"""Real worker processes that crash, hang, raise and fall back."""

import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import graphs
import numpy as np
import psutil
import pytest
from standins.targets import target_of

import epaudit
from epaudit.backends import Call, Runner, Workload
from epaudit.backends.environments import find_environment
from epaudit.base import replace
from epaudit.base.scratch import remove_abandoned

pytestmark = pytest.mark.unforked
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def on_cuda(model, env, **keywords):
    return epaudit.compare(model, targets=["cuda:fp32", "cpu"], env=env, explain=False, **keywords)


@pytest.mark.parametrize(
    ("fault", "symptom", "words"),
    [
        ("crashes", "crash", "SIGABRT" if os.name == "posix" else "an abort"),
        pytest.param("is killed", "crash", "memory", marks=posix),
        ("hangs", "hang", "no answer in 3 s"),
        ("raises", "error", "CUDA failure 700"),
        ("cannot load", "error", "no kernel"),
        ("falls back", "error", "fell back"),
        ("falls back late", "error", "fell back"),
    ],
)
def test_a_broken_target_is_a_result_and_the_audit_goes_on(layers, standin, fault, symptom, words):
    audit = on_cuda(
        layers, standin(fault=fault, op="Softsign"), timeout=3 if fault == "hangs" else 60
    )
    broken, cpu = audit.results
    assert (broken.verdict, broken.symptom, audit.exit_code) == ("failed", symptom, 1)
    assert words in broken.reason
    assert cpu.verdict.clean


def test_a_flooded_log_keeps_its_useful_end(layers, standin):
    (result, _) = on_cuda(layers, standin(fault="crashes")).results
    assert result.log.endswith("last words")
    assert "Skipping tactic" not in result.log


@pytest.mark.parametrize(
    "config",
    [
        {"fault": "falls back"},
        {"fault": "falls back late"},
        {"fault": "takes nothing"},
        {"refuses": "no"},
        {"providers": []},
    ],
)
def test_a_provider_that_runs_nothing_is_never_a_pass(layers, standin, config):
    audit = on_cuda(layers, standin(**config))
    assert (audit.results[0].verdict, audit.exit_code) == ("skipped", 3)
    assert "Not checked: cuda:fp32" in audit.conclusion


def test_the_share_of_nodes_is_shown(layers, standin):
    audit = on_cuda(layers, standin(fault="takes a quarter"))
    assert audit.results[0].placement.share == 0.25
    assert "25%" in epaudit.render(audit)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("jitters", "noise"),
        ("is wrong later", "diverged"),
        ("jitters, and is wrong once", "diverged"),
    ],
)
def test_a_target_that_does_not_repeat_itself_is_judged_by_its_worst_run(
    layers, standin, fault, verdict
):
    result = on_cuda(layers, standin(fault=fault)).results[0]
    assert (result.verdict, result.repeatable) == (verdict, False)


def test_costs_are_recorded(layers):
    cost = epaudit.compare(layers, targets="cpu").results[0].cost
    assert min(cost.build_seconds, cost.latency_ms, cost.host_memory) > 0


def test_a_provider_without_an_entry_runs_with_its_defaults(layers, standin, nvml):
    nvml()
    env = standin(providers=["NovelExecutionProvider", "AzureExecutionProvider"])
    audit = epaudit.compare(layers, env=env)
    assert [(r.target, r.verdict.clean) for r in audit.results] == [
        ("cpu:fp32", True),
        ("novel:fp32", True),
    ]
    assert env.sessions[0]["providers"][0] == ["NovelExecutionProvider", {}]


def test_an_idle_gpu_makes_the_audit_inconclusive(layers, standin, nvml):
    nvml(("H100", (9, 0)))
    env = standin(refuses="no libraries")
    assert epaudit.compare(layers, env=env).exit_code == 3
    assert epaudit.compare(layers, env=env, targets="cpu").exit_code == 0


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_without_a_gpu_the_real_reason_is_given(cli, layers, real_machine, provider):
    if real_machine.gpus:
        pytest.skip("needs a machine without a GPU")
    done = cli("compare", layers, "-t", provider)
    assert done.returncode == 3
    assert "no NVIDIA driver" in done.stdout or "is not in onnxruntime" in done.stdout


def hanging(model, env, scratch):
    """An epaudit whose worker is busy, and all its descendants."""
    scratch.mkdir()
    main = subprocess.Popen(
        [sys.executable, "-m", "epaudit", "compare", model, "--env", env, "-t", "cuda:fp32"],
        env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
        stderr=subprocess.PIPE,
        creationflags=getattr(subprocess, "CREATE_NEW_CONSOLE", 0),
    )
    while not Path(env, "hanging").exists():
        assert main.poll() is None
        time.sleep(0.05)
    return main, [psutil.Process(session["pid"]) for session in env.sessions]


# Windows sends Ctrl-C to a console, so a process has to join that one first.
CTRL_C = """import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole(), kernel.AttachConsole(int(sys.argv[1])), kernel.SetConsoleCtrlHandler(None, 1)
sys.exit(not kernel.GenerateConsoleCtrlEvent(0, 0))"""


@pytest.mark.parametrize("name", ["SIGINT", pytest.param("SIGTERM", marks=posix)])
def test_an_interrupt_leaves_no_process_or_file(tmp_path, layers, standin, name):
    main, workers = hanging(layers, standin(fault="hangs"), scratch := tmp_path / "scratch")
    if os.name == "nt":
        subprocess.run([sys.executable, "-c", CTRL_C, str(main.pid)], check=True)
    else:
        main.send_signal(getattr(signal, name))
    assert b"Traceback" not in main.communicate(timeout=60)[1]
    assert main.returncode == 130
    assert workers and not psutil.wait_procs(workers, 5)[1]
    assert not list(scratch.iterdir())


def test_after_a_kill_the_workers_end_and_the_next_run_clears_up(
    tmp_path, layers, standin, monkeypatch
):
    main, workers = hanging(layers, standin(fault="hangs"), scratch := tmp_path / "scratch")
    (scratch / "epaudit-mine").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    remove_abandoned()
    assert len(list(scratch.iterdir())) == 2
    main.kill()
    main.communicate()
    left = psutil.wait_procs(workers, 5)[1]
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    epaudit.compare(layers, targets="cpu", samples=1)
    assert [path.name for path in scratch.iterdir()] == ["epaudit-mine"]


def test_an_environment_without_onnxruntime_is_one_message(cli, layers, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = cli("compare", layers, "--env", "bare", "-q")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No module named" in done.stderr


def test_a_mistyped_folder_installs_nothing(layers):
    with pytest.raises(epaudit.EpauditError, match="no Python executable, no folder"):
        epaudit.compare(layers, env="myenv")


def test_a_model_that_the_reference_rejects_names_the_flag(tmp_path):
    model = graphs.model("(float[n] x) => (float[1] y) { y = Gather(x, far) }", far=[200_000])
    with pytest.raises(epaudit.EpauditError, match="--dim n=N"):
        epaudit.compare(model, targets="cpu")
    assert epaudit.compare(model, targets="cpu", dims={"n": 200_001}).exit_code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's processor sets")
@pytest.mark.parametrize(("given", "lanes"), [(2, 1), (8, 2)])
def test_lanes_follow_the_processors_that_the_job_was_given(monkeypatch, given, lanes):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(given)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 40))
    with Runner(1) as runner:
        assert runner.lanes(0) == lanes


@glibc
def test_the_peak_of_an_earlier_session_is_not_a_measured_ones(tmp_path):
    model = graphs.model("""(float[1] x, int64[1] shape) => (float[1] y) {
        wide = Expand(x, shape) y = ReduceMax(wide) }""")
    path = Path(graphs.saved(tmp_path, model))
    with Runner(60) as runner:

        def run(size, measure):
            inputs = runner.save({"x": np.ones(1, "f4"), "shape": np.array([size])})
            workload = Workload((Call((inputs,), 0),))
            target = target_of(path)
            return (
                runner.measure(target, workload, 1, True)
                if measure
                else runner.run(target, workload)
            )

        first = run(1, True).cost.host_memory
        run(20 << 20, False)  # 80 MB
        assert run(1, True).cost.host_memory < first + (30 << 20)


@glibc
def test_another_providers_libraries_are_not_counted_for_the_cpu(layers, standin):
    env = standin(providers=[other := "OpenVINOExecutionProvider"], library_bytes=100 << 20)
    with Runner(60) as runner:
        cpu = target_of(layers, environment=find_environment(str(env.python)))
        workload = Workload((Call((runner.save({"x": graphs.normal(2, 16)}),), 0),))
        first, loaded, again = (
            runner.measure(each, workload, 1, True).succeeded().cost.host_memory
            for each in (cpu, replace(cpu, provider=other), cpu)
        )
    assert loaded > first + (90 << 20)
    assert abs(again - first) < 30 << 20
