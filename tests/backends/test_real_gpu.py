"""For a machine with an NVIDIA GPU: pytest -m gpu, and pytest -m tensorrt."""

import subprocess

import graphs
import pytest

import epaudit
from epaudit.cli.selftest import run_trials
from epaudit.model.examples import convolution, variance

CONVOLUTION, VARIANCE = convolution(), variance()
PROVIDERS = [
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("tensorrt", marks=pytest.mark.tensorrt),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_selftest_holds(provider, gpu_env):
    result = run_trials(provider, gpu_env)
    assert {trial.holds for trial in result.trials} == {True}
    assert provider in result.fingerprint.runtime.libraries


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_unknown_option_is_refused(layers, provider, gpu_env):
    with pytest.raises(epaudit.EpauditError, match="refuses"):
        epaudit.compare(layers, targets=provider, env=gpu_env, options={f"{provider}.nonsense": 1})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "used", [{"options": {"cuda.enable_cuda_graph": 1}}, {"binding": True, "concurrency": 4}]
)
def test_a_healthy_model_is_clean_however_it_is_called(used):
    sizes = {"height": [64, 96], "width": [64]}
    audit = epaudit.compare(CONVOLUTION, targets="cuda", dims=sizes, samples=2, **used)
    assert [result.verdict for result in audit.results] == ["noise"] * len(audit.results)


@pytest.mark.gpu
def test_normalising_large_maps_is_noise():
    model = graphs.model(
        """(float[1, 2, 1024, 1024] x) => (float[1, 2, 1024, 1024] y) {
            r = Relu(x) y = InstanceNormalization(r, gain, gain) }""",
        gain=graphs.normal(2),
    )
    audit = epaudit.compare(model, {"x": graphs.normal(1, 2, 1024, 1024)}, targets="cuda:fp32")
    assert audit.results[0].verdict == "noise"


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
    model = graphs.DATA / "awkward/f16_overflow.onnx"
    (result,) = epaudit.compare(model, targets="cuda:fp32").results
    assert (result.verdict, result.cause.kind) == ("diverged", "range")


@pytest.mark.tensorrt
def test_tf32_is_named_for_a_convolution_on_tensorrt(gpu_env):
    """With only a few channels, TensorRT finds a kernel without TF32 to be quicker."""
    model = graphs.model(
        """(float[1, 64, height, width] x) => (float[1, 64, ?, ?] y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(c)
            y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r) }""",
        w=graphs.normal(64, 64, 3, 3) / 24,
    )
    sizes = {"height": [128, 256], "width": [128, 256]}
    audit = epaudit.compare(model, targets="tensorrt", env=gpu_env, dims=sizes, binding=True)
    assert audit.exit_code == 0 and audit.results[-1].cause.kind == "tf32"


@pytest.mark.tensorrt
def test_a_graph_that_is_split_between_tensorrt_and_cuda_is_clean(gpu_env):
    model = graphs.model(
        """(float[batch, 16] x) => (float[batch, 16] y) <float[batch, 16] d> {
            a = Tanh(x) b = Mul(a, x) d = Compress<axis=1>(b, all)
            e = Add(d, a) y = Sigmoid(e) }""",
        all=[True] * 16,
    )
    (result,) = epaudit.compare(model, targets="tensorrt:fp32", env=gpu_env).results
    assert result.verdict.clean and 0 < result.placement.share < 1
    assert result.placement.nodes["CUDAExecutionProvider"]
