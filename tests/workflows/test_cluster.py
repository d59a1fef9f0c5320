"""A real Ray cluster of four nodes. The tests share it, and the last one kills its nodes."""

import json
import shutil
import signal
import subprocess
import sys
import time

import graphs
import numpy as np
import psutil
import pytest
from uv import find_uv_bin

import epaudit

pytestmark = pytest.mark.xdist_group("cluster")
SUITE = """
targets = ["cpu"]
[[model]]
path = "a.onnx"
inputs = "x.npy"
[[model]]
path = "b.onnx"
samples = 1
"""


@pytest.fixture(scope="module")
def park():
    pytest.importorskip("ray", reason="needs the cluster extra")
    apart = shutil.which("unshare") and not subprocess.run(["unshare", "-rn", "true"]).returncode
    if not apart:
        pytest.skip("needs a network namespace, so that Ray reaches nothing outside")
    from standins.park import Park

    racks = (
        {
            "labels": {"rack": name, "ray.io/availability-zone": f"zone{n}"},
            "env_vars": {"NODE": str(n)},
        }
        for n, name in enumerate("aab", 1)
    )
    park = Park({"num_cpus": 0}, *racks)
    yield park
    park.close()


@pytest.fixture
def start(park, tmp_path):
    def started(*arguments, address=None, **variables):
        command = [*park.inside, sys.executable, "-m", "epaudit", *map(str, arguments), "-q"]
        return subprocess.Popen(
            [*command, "--cluster", address or park.address],
            cwd=tmp_path,
            env=park.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    graphs.saved(tmp_path, graphs.layers(), "a.onnx")
    external = {"save_as_external_data": True, "location": "b.data", "size_threshold": 0}
    graphs.onnx.save(graphs.layers(1), tmp_path / "b.onnx", **external)
    np.save(tmp_path / "x.npy", graphs.normal(3, 16))
    (tmp_path / "suite.toml").write_text(SUITE)
    return started


def held(tmp_path):
    """A loader that says which process runs it, and then waits for the file `go`."""
    (tmp_path / "held.py").write_text(
        f"""import os, pathlib, time
def load_data():
    home = pathlib.Path({str(tmp_path)!r})
    (home / f"node{{os.environ['NODE']}}").write_text(str(os.getpid()))
    while not (home / "go").exists():
        time.sleep(0.1)
    return [{{"x": [[0.5] * 16]}}]
"""
    )
    return "compare", "a.onnx", "-t", "cpu", "--inputs", "held.py", "--json", "out.json"


def waited(condition):
    deadline = time.monotonic() + 90
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def busy(tmp_path):
    return {int(f.name[4:]): int(text) for f in tmp_path.glob("node*") if (text := f.read_text())}


def test_a_suite_is_recorded_and_verified_on_each_kind_of_machine(start, tmp_path):
    assert start("record", "suite.toml").wait() == 0
    text, _ = (verifying := start("verify", "suite.toml", "--json", "out.json")).communicate()
    audits = json.loads((tmp_path / "out.json").read_text())
    assert (verifying.returncode, "Safe" in text, "env 2: no GPU, rack=b" in text) == (
        0,
        True,
        True,
    )
    kinds = [(name, f"no GPU, rack={rack}") for name in ("a.onnx", "b.onnx") for rack in "ab"]
    assert [(audit["name"], audit["machine"]) for audit in audits] == kinds
    assert epaudit.verify(tmp_path / "suite.baselines").exit_code == 0  # with no cluster too


def test_under_uv_run_the_working_folder_stays_here(park, start, tmp_path):
    (tmp_path / "private.txt").write_text("not for the cluster")
    (tmp_path / "look.py").write_text(
        """import glob, os
def load_data():
    home = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    assert not any(glob.glob(f"{each}/private.txt") for each in home), "it was uploaded"
    return [{"x": [[0.5] * 16]}]
"""
    )
    uv = [find_uv_bin(), "run", "--no-project", "--offline", "--python", sys.executable]
    audit = ["-m", "epaudit", "compare", "a.onnx", "-t", "cpu", "--inputs", "look.py"]
    command = [*park.inside, *uv, "python", *audit, "--cluster", park.address]
    done = subprocess.run(command, cwd=tmp_path, env=park.variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"RAY_AUTH_TOKEN": "guess"}, "refuses the token"),
        ({"address": "127.0.0.1:9"}, "no Ray cluster"),
    ],
)
def test_a_wrong_address_or_token_is_one_message(start, wrong, words):
    _, said = (command := start("compare", "a.onnx", **wrong)).communicate()
    assert (command.returncode, said.count("\n"), words in said) == (2, 1, True)


def test_ctrl_c_cancels_what_is_running(start, tmp_path):
    command = start(*held(tmp_path))
    assert waited(lambda: len(busy(tmp_path)) == 2)
    command.send_signal(signal.SIGINT)
    assert command.wait() == 130
    workers = set(busy(tmp_path).values())
    assert waited(lambda: workers.isdisjoint(p.info["ppid"] for p in psutil.process_iter(["ppid"])))


def test_a_lost_machine_is_replaced_by_its_kind_or_is_not_checked(start, park, tmp_path):
    command = start(*held(tmp_path))
    assert waited(lambda: len(busy(tmp_path)) == 2)
    for node in busy(tmp_path):
        park.kill(node)
    assert waited(lambda: len(busy(tmp_path)) == 3)
    (tmp_path / "go").touch()
    assert command.wait() == 3
    retried, lost = epaudit.load_audits(tmp_path / "out.json")
    assert (retried.exit_code, lost.results[0].verdict) == (0, "skipped")
    assert "no other of its kind" in lost.conclusion
