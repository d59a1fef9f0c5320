import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import graphs
from standins import forking
from standins.fake_nvml import fake_nvml

import epaudit
from epaudit.backends.backend import SCRIPTS
from epaudit.backends.environments import find_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["EPAUDIT_CACHE_DIR"] = str(shared / "cache")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes would compile anew


@pytest.fixture(autouse=True)
def forked_workers(request, monkeypatch):
    marks = {mark.name for mark in request.node.iter_markers()}
    if sys.platform == "linux" and marks.isdisjoint({"unforked", "gpu", "tensorrt", "native"}):
        monkeypatch.setattr("epaudit.backends.process.subprocess", forking.SUBPROCESS)


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, variables=None):
        done = subprocess.run(
            [sys.executable, "-X", "utf8", "-m", "epaudit", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | (variables or {}),
            capture_output=True,
            encoding="utf-8",
        )
        assert "Traceback" not in done.stderr and "internal error" not in done.stderr
        return done

    return run


@pytest.fixture
def layers(tmp_path):
    return graphs.saved(tmp_path, graphs.layers())


class StandIn(str):
    """An environment's folder, whose onnxruntime is standins/fake_runtime.py.

    With `tensorrt`, a version, it also has standins/fake_tensorrt.py under that name.
    """

    def configure(self, **config):
        providers = ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
        Path(self, "standin.json").write_text(json.dumps({"providers": providers, **config}))
        return self

    @property
    def python(self):
        return find_environment(self, []).python

    @property
    def sessions(self):
        return list(map(json.loads, Path(self, "sessions.jsonl").read_text().splitlines()))


@pytest.fixture
def standin(tmp_path_factory):
    def make(**config):
        folder = tmp_path_factory.mktemp("env")
        venv.create(folder, symlinks=os.name != "nt")
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        tests = Path(__file__).parent
        paths = [*site.getsitepackages(), str(tests / "standins"), str(tests.parent)]
        (packages / "standin.pth").write_text("\n".join([*paths, "import fake_runtime\n"]))
        if version := config.get("tensorrt"):
            (packages / f"tensorrt-{version}.dist-info").mkdir()
            (packages / "tensorrt.py").write_text("from fake_tensorrt import *\n")
        return StandIn(folder).configure(**config)

    return make


@pytest.fixture
def nvml(monkeypatch):
    """Gives this process GPUs; with none, NVML fails as it does without a driver."""

    def install(*gpus, cuda=(), **quirks):
        monkeypatch.setattr("epaudit.backends.gpus.cuda_devices", lambda *_: list(cuda))
        quirks = quirks if gpus else {"unsupported": ["Init"]}
        monkeypatch.setattr("epaudit.backends.gpus.pynvml", fake_nvml(gpus, **quirks))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture(scope="session")
def release():
    def installed(requirements):
        if "openvino" in requirements and "WINEPREFIX" in os.environ and os.name == "nt":
            pytest.skip("under Wine, OpenVINO divides by zero as it starts")
        try:
            return find_environment(requirements, []).python
        except epaudit.EpauditError as error:
            pytest.skip(f"needs a package index with wheels for this platform: {error}")

    return installed


@pytest.fixture(scope="session")
def gpu_env():
    """Where the tests of a real GPU run their providers, if not in this environment."""
    return os.environ.get("EPAUDIT_TEST_ENV")


@pytest.fixture(scope="session")
def native_env(gpu_env):
    """Where TensorRT's own API really runs."""
    env, model = gpu_env or sys.executable, graphs.identity(graphs.normal(2))
    (result,) = epaudit.compare(model, targets=f"tensorrt-native:fp32@{env}", quick=True).results
    if result.verdict == "skipped":
        pytest.skip(f"tensorrt-native does not start: {result.reason}")
    return env


BUILD = """
import sys
sys.path.insert(0, sys.argv[1])
import trt_device
from trt_builder import Parsed
trt_device.use(0)
for model in sys.argv[2:]:
    open(model + ".engine", "wb").write(Parsed(model, {}).build({}, {}, ""))
"""


@pytest.fixture(scope="session")
def build_engines(native_env):
    """Has the real TensorRT write FILE.engine beside each of these files."""
    command = [find_environment(native_env).python, "-c", BUILD, SCRIPTS]
    return lambda files: subprocess.run([*command, *files], check=True)


@pytest.fixture(scope="session")
def real_machine(gpu_env):
    return epaudit.fingerprint(gpu_env)


@pytest.fixture(autouse=True)
def needs_real_provider(request):
    for marker, name in (("gpu", "cuda"), ("tensorrt", "tensorrt")):
        if request.node.get_closest_marker(marker):
            found = {p.name: p for p in request.getfixturevalue("real_machine").providers}
            if name not in found or not found[name].started:
                pytest.skip(
                    f"{name} does not start: {found[name].reason if name in found else 'absent'}"
                )
