import json
import os
from types import SimpleNamespace

import pytest

import epaudit
from epaudit.backends import Failure, gpus, machine
from epaudit.backends.gpus import CudaDevice
from epaudit.backends.ort import rules
from epaudit.backends.ort.providers import known_provider
from epaudit.base import replace
from epaudit.records import Gpu, Runtime

CUDA_13 = "libcublasLt.so.13: cannot open shared object file"
NVINFER = "libnvinfer.so.10: cannot open shared object file"


def facts(
    provider="cuda",
    text="",
    version="1.32.0",
    capability="9.0",
    device=0,
    kind="",
    symptom="error",
    packages=None,
    libraries=None,
    **fields,
):
    gpu = Gpu(index=0, name="GPU", compute_capability=capability, memory=None, cuda_device=device)
    base = machine.describe_machine(gpus.Graphics((gpu,), "580.65.06"), None)
    runtime = Runtime(
        python="3.12",
        package="onnxruntime-gpu",
        version=version,
        numpy="2",
        packages=packages or {},
        libraries=libraries or {},
    )
    return rules.Facts(
        replace(base, **{"variables": {}, "os": "Linux", "platform": "Linux", **fields}),
        runtime,
        known_provider(provider),
        Failure(symptom, "start", text, kind=kind) if text else None,
    )


BOTH = {"onnxruntime": "1.32.0", "onnxruntime-gpu": "1.32.0"}
CASES = [
    (
        "two-packages",
        facts(text="it is not in onnxruntime", kind="Absent", packages=BOTH),
        "pip install onnxruntime-gpu",
    ),
    (
        "not-installed",
        facts("openvino", "it is not in onnxruntime", kind="Absent"),
        "onnxruntime-openvino",
    ),
    ("switched-off", facts(variables={"ORT_CUDA_UNAVAILABLE": "1"}), "unset ORT_CUDA_UNAVAILABLE"),
    ("no-driver", facts(driver=None, gpus=()), "--gpus all"),
    ("hidden-gpus", facts(device=None, variables={"CUDA_VISIBLE_DEVICES": ""}), "unset"),
    ("old-driver", facts(driver="550.54"), "needs 580"),
    ("wheel-lacks-gpu", facts(capability="7.0"), "==1.26.*"),
    ("wheel-lacks-gpu", facts(capability="10.0"), "==1.28.*"),
    ("wheel-lacks-gpu", facts(platform="Windows"), "==1.31.*"),
    (
        "stale-driver",
        facts(
            driver=None, gpus=(), unavailable={"driver": "NVML: Driver/library version mismatch"}
        ),
        "restart",
    ),
    ("error-126", facts(text='LoadLibrary failed with error 126 "" when trying'), "cudnn]"),
    ("dies-on-any-model", facts(text="crashed with SIGILL", symptom="crash"), "SIGILL"),
    (
        "missing-library",
        facts("tensorrt", "Unable to load library: nvinfer_builder_resource_10.dll: 126"),
        "nvinfer_builder_resource_10.dll cannot",
    ),
    (
        "tensorrt-lacks-gpu",
        facts("tensorrt", version="1.20.1", capability="7.0", libraries={"tensorrt": "10.6.0"}),
        "tensorrt<10.5",
    ),
    ("rtx-lacks-gpu", facts("tensorrt-rtx"), "not 9.0"),
    (
        "tensorrt-11",
        facts("tensorrt", NVINFER, packages={"tensorrt-cu13-libs": "11.4.0"}),
        "tensorrt-cu13-libs==10.*",
    ),
    (
        "wrong-major",
        facts(text=CUDA_13, packages={"nvidia-cublas-cu12": "12.8.4"}),
        "needs CUDA 13, but CUDA 12",
    ),
    (
        "wrong-major",
        facts(
            text="libcudnn.so.8: cannot open shared object",
            version="1.18.1",
            packages={"nvidia-cudnn-cu12": "9.1"},
        ),
        "nvidia-cudnn-cu11==8.*",
    ),
    ("missing-library", facts(text=CUDA_13), "libcublasLt.so.13"),
    (
        "missing-library",
        facts(text='which depends on "cudnn64_9.dll" which is missing'),
        "cudnn64_9.dll",
    ),
    (
        "openvino-no-device",
        facts("openvino", "the plugin offers no device"),
        "@onnxruntime-openvino",
    ),
    ("webgpu-no-adapter", facts("webgpu", "No supported adapters"), "Vulkan"),
    ("unknown-release", facts(version="1.99.0", driver="400.1", capability="3.0"), "does not know"),
    (
        "inherited-variables",
        facts(variables={"NVIDIA_TF32_OVERRIDE": "1"}),
        "NVIDIA_TF32_OVERRIDE=1",
    ),
]
RULES = rules.AFTER_FAILED_START + rules.GENERAL


@pytest.mark.parametrize(("rule", "given", "words"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_gives_its_cause_and_fix(rule, given, words):
    first = rules.diagnose(RULES, given)[0]
    assert first.rule == rule
    assert words in f"{first.cause} {first.fix}"


def test_every_rule_has_evidence_and_a_test():
    assert {rule.name for rule in RULES if rule.evidence} == {case[0] for case in CASES}


def test_a_healthy_machine_meets_no_rule():
    assert rules.diagnose(RULES, facts("tensorrt", "Skipping tactic 0x01", capability="8.7")) == []


def test_real_missing_libraries_are_named(real_machine):
    failed = [p for p in real_machine.providers if "cannot open shared object" in p.log]
    if not failed:
        pytest.skip("needs onnxruntime-gpu without all of its libraries")
    assert all("cannot be found" in provider.reason for provider in failed)


def test_cuda_numbers_gpus_in_its_own_way(nvml):
    cuda = [CudaDevice("0000:03:00", "H100", "9.0", 1), CudaDevice("0000:01:00", "T4", "7.5", 1)]
    nvml(("T4", (7, 5)), ("A10", (8, 6)), ("H100", (9, 0)), cuda=cuda)
    found = gpus.read_graphics()
    assert [gpu.cuda_device for gpu in found.gpus] == [1, None, 0]
    assert (found.capability("0"), found.driver, found.driver_cuda) == (90, "580.65.06", "13.0")


def test_mig_gives_the_memory_of_the_slice_that_cuda_sees(nvml):
    nvml(("A100", (8, 0), "mig"), cuda=[CudaDevice("0000:01:00", "A100 MIG", "8.0", 10 << 30)])
    (gpu,) = gpus.read_graphics().gpus
    assert (gpu.mig, gpu.memory) == (True, 10 << 30)


def test_a_field_that_cannot_be_read_holds_the_reason(nvml):
    nvml(("Orin", (8, 7)), unsupported=["DeviceGetMemoryInfo"])
    found = gpus.read_graphics()
    assert (found.gpus[0].name, found.unavailable) == (
        "Orin",
        {"gpus[0].memory": "NVML: Not Supported"},
    )


@pytest.mark.parametrize("listed", [[("Orin", (8, 7))], []], ids=["with NVML", "without"])
def test_a_jetson_is_described_by_cuda(nvml, monkeypatch, listed):
    lacks = ["DeviceGetMemoryInfo", "DeviceGetPciInfo"]
    nvml(*listed, cuda=[CudaDevice("0000:00:00", "Orin", "8.7", 8 << 30)], unsupported=lacks)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    found = gpus.read_graphics()
    assert (found.capability(), found.gpus[0].memory) == (87, 8 << 30)


def test_wsl_and_jetson_are_named(monkeypatch):
    monkeypatch.setattr(machine.sys, "platform", "linux")
    monkeypatch.setattr(machine.platform, "release", lambda: "5.15.0-microsoft-standard-WSL2")
    monkeypatch.setattr(machine, "_text", lambda path: "# R36 (release), REVISION: 4.3, GCID: 1")
    assert machine.describe_machine(gpus.Graphics(), None).os.endswith("WSL, Jetson Linux 36.4.3")


def test_env_starts_providers_and_does_not_trust_their_list(standin, nvml):
    nvml(("H100", (9, 0)))
    found = epaudit.fingerprint(standin(fault="falls back", log=CUDA_13))
    assert [(p.name, p.started) for p in found.providers] == [
        ("cpu", True),
        ("cuda", False),
        ("tensorrt", False),
    ]
    assert "libcublasLt.so.13" in found.providers[1].reason


def test_env_does_not_fail_on_a_broken_environment(cli, standin):
    done = cli("env", "--env", standin(version="1.10.0"), "--json")
    assert done.returncode == 0
    assert "1.10.0" in json.loads(done.stdout)["unavailable"]["runtime"]


def test_env_diff_shows_only_what_differs(cli):
    cli("env", "--json", "a.json")
    cli("env", "--json", "b.json", variables={"ORT_SOME_SWITCH": "1"})
    assert cli("env", "--diff", "a.json", "b.json").stdout.split() == [
        "ORT_SOME_SWITCH",
        "none",
        "->",
        "1",
    ]
    assert cli("env", "--markdown").stdout.startswith("| Environment")


def test_only_the_targets_own_gpu_counts_for_its_memory(nvml):
    nvml(("A", (9, 0)), ("B", (9, 0)), ("C", (9, 0)))
    used = {0: 5000, 1: 1000}

    def handle(index):
        if index not in used:
            raise gpus.pynvml.NVMLError("Insufficient Permissions")
        return index

    gpus.pynvml.nvmlDeviceGetHandleByIndex = handle
    gpus.pynvml.nvmlDeviceGetMemoryInfo = lambda index: SimpleNamespace(used=used[index])
    assert gpus.gpu_memory_freed(1, 1, lambda: used.update({0: 1000, 1: 400})) == 600


@pytest.mark.skipif(os.name == "nt", reason="its variables are text")
def test_a_variable_that_is_not_utf8_can_be_written():
    shown = machine.relevant_variables({"ORT_TENSORRT_CACHE_PATH": os.fsdecode(b"caf\xe9")})
    assert json.dumps(shown, ensure_ascii=False).encode().endswith('caf\ufffd"}'.encode())
