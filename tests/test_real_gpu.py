"""For a machine with an NVIDIA GPU: pytest -m gpu, and pytest -m tensorrt."""

import subprocess
from pathlib import Path

import graphs
import pytest

import epaudit
from epaudit.demo import examples

CONVOLUTION, _, VARIANCE = (example.model for example in examples())
PROVIDERS = [
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("tensorrt", marks=pytest.mark.tensorrt),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_healthy_model_is_clean_at_every_precision(provider):
    sizes = {"height": [64, 256], "width": [64, 256]}
    audit = epaudit.compare(CONVOLUTION, targets=provider, fp16=True, dims=sizes)
    assert audit.exit_code == 0
    assert all(result.placement.share == 1 for result in audit.results)
    assert provider in audit.fingerprint.runtime.libraries


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_baseline_verifies_and_an_unknown_option_is_refused(tmp_path, layers, provider):
    epaudit.record(layers, tmp_path / "b.epaudit", targets=provider)
    assert epaudit.verify(tmp_path / "b.epaudit").upgrade.safe
    with pytest.raises(epaudit.EpauditError, match="refuses"):
        epaudit.compare(layers, targets=provider, options={f"{provider}.nonsense": 1})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "used", [{"options": {"cuda.enable_cuda_graph": 1}}, {"binding": True, "concurrency": 4}]
)
def test_a_healthy_model_is_clean_however_it_is_called(used):
    sizes = {"height": [64, 96], "width": [64]}
    audit = epaudit.compare(CONVOLUTION, targets="cuda", dims=sizes, samples=2, **used)
    assert [result.verdict for result in audit.results] == ["noise"] * len(audit.results)


@pytest.mark.gpu
def test_the_fingerprint_agrees_with_nvidia_smi(real_machine):
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [
        f"{g.name}, {real_machine.driver}, {g.compute_capability}" for g in real_machine.gpus
    ] == lines


@pytest.mark.gpu
def test_a_weight_out_of_range_is_named():
    (result,) = epaudit.compare(VARIANCE, targets="cuda:fp16").results
    assert (result.verdict, result.cause.tensor) == ("diverged", "running_variance")


@pytest.mark.gpu
def test_overflow_that_the_cpu_hides_is_named():
    model = Path(__file__).parent / "data/awkward/f16_overflow.onnx"
    (result,) = epaudit.compare(model, targets="cuda:fp32").results
    assert (result.verdict, result.cause.kind) == ("diverged", "range")


@pytest.mark.tensorrt
def test_an_engine_for_other_weights_is_found_stale(tmp_path):
    (cache := tmp_path / "engines").mkdir()
    options = {"tensorrt.trt_engine_cache_enable": True, "tensorrt.trt_engine_cache_path": cache}
    epaudit.compare(
        graphs.saved(tmp_path, graphs.layers(5)), targets="tensorrt:fp32", options=options
    )
    model = graphs.saved(tmp_path, graphs.layers())
    audit = epaudit.compare(model, targets="tensorrt:fp32", engine_cache=cache)
    assert audit.results[1].cause.kind == "stale-cache"
