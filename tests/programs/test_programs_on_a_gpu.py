"""`epaudit run` on a real GPU: pytest -m gpu, and pytest -m native."""

import textwrap

import graphs
import pytest
from graphs import normal

from epaudit.backends.backend import SCRIPTS
from epaudit.backends.environments import find_environment

ON_CUDA = """
ort.preload_dlls()
s = ort.InferenceSession("model.onnx", providers=[CUDA])
b = s.io_binding()
b.bind_output("y", "cuda")
"""
REFILLS = """
b.bind_cpu_input("x", held := x(0))
held[:] = x(1)
s.run_with_iobinding(b)
"""
WAITS_LATER = """
options = ort.RunOptions()
options.add_run_config_entry("disable_synchronize_execution_providers", "1")
for seed in range(3):
    b.bind_ortvalue_input("x", held := ort.OrtValue.ortvalue_from_numpy(x(seed, 100_000), "cuda"))
    s.run_with_iobinding(b, options)
    b.synchronize_outputs()
"""
ON_TENSORRT = f"""
import sys
sys.path.insert(0, {str(SCRIPTS)!r})
import numpy as np, tensorrt as trt, trt_device
trt_device.use(0)
stream, buffers = trt_device.Stream(), []

def upload(array):
    buffers.append(trt_device.Buffer(array.nbytes))
    buffers[-1].write(array)
    return buffers[-1].address

def context_of(name):
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(open(name, "rb").read())
    return engine.create_execution_context()
"""
MODELS = {
    "bert": graphs.model(
        "(int64[5, 8] ids) => (float[5, 8, 4] y) { y = Gather(table, ids) }", table=normal(50, 4)
    ),
    "tracker": graphs.model(
        "(float[1, 3, 12, 16] x) => (float[1, 2, 10, 14] y) { y = Conv(x, w) }",
        w=normal(2, 3, 3, 3),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("calls", [REFILLS, WAITS_LATER], ids=["refills", "waits later"])
def test_a_program_that_binds_rightly_is_not_blamed(only, app, calls):
    audit = only(app(ON_CUDA + calls), quick=True)
    assert (audit.exit_code, audit.application.ran[0]) == (0, "cuda")


@pytest.fixture(scope="session")
def engines(native_env, build_engines, tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("engines"), find_environment(native_env).python
    files = [graphs.saved(folder, model, f"{name}.onnx") for name, model in MODELS.items()]
    build_engines(files)
    return folder, python


@pytest.fixture
def audited(engines, only):
    def run(name, text):
        model = (folder := engines[0]) / f"{name}.onnx"
        head = f"{ON_TENSORRT}\nc = context_of({str(folder / f'{name}.onnx.engine')!r})\n"
        return only([engines[1], "-c", head + textwrap.dedent(text)], model=model, quick=True)

    return run


@pytest.mark.native
def test_ids_of_the_wrong_width_are_named(audited):
    text = """
        own = np.int32 if c.engine.get_tensor_dtype("ids").name == "INT32" else np.int64
        other = np.int64 if own is np.int32 else np.int32
        ids, y = np.arange(1, 41, dtype={}).reshape(5, 8), np.empty((5, 8, 4), "f")
        assert c.execute_v2([upload(ids), upload(y)])
    """
    assert audited("bert", text.format("own")).exit_code == 0
    own, replay = audited("bert", text.format("other")).results
    assert (own.cause.kind, replay.verdict.clean) == ("type", True)


@pytest.mark.native
@pytest.mark.parametrize(("given", "kind"), [("view", "strides"), ("view.copy()", None)])
def test_a_tensor_that_is_not_contiguous_is_named(audited, given, kind):
    text = f"""
        view = np.random.default_rng(0).random((1, 12, 16, 3), "f").transpose(0, 3, 1, 2)
        c.set_tensor_address("x", upload(held := {given}))
        c.set_tensor_address("y", upload(y := np.empty((1, 2, 10, 14), "f")))
        assert c.execute_async_v3(stream.address)
        stream.wait()
    """
    own, replay = audited("tracker", text).results
    assert (own.cause and own.cause.kind, replay.verdict.clean) == (kind, True)
