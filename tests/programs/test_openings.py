"""The capture takes a session for what it really is: its weights, its device and its precision."""

import json
import os
import shutil
import sys
import venv
from pathlib import Path

import graphs
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import epaudit
from epaudit.backends import Runner
from epaudit.backends.environments import find_environment
from epaudit.backends.gpus import CudaDevice, Graphics
from epaudit.backends.target import OWN
from epaudit.options import Options
from epaudit.programs.captured import CapturedModel, CapturedSession, Opening
from epaudit.programs.replay import replay_of

PRODUCT = "(float[n, 16] x) => (float[n, 16] y) { y = MatMul(x, w) }"
FOLDER = "session.model_external_initializers_file_folder_path"


def test_sessions_that_differ_in_their_given_weights_are_each_audited(app, tmp_path):
    graphs.saved(tmp_path, graphs.model(PRODUCT, w=graphs.normal(16, 16)))
    command = app("""
        for seed in (0, 1, 2, 3, 4, 0, 0, 0, 0):
            options, w = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(x(seed, 16))
            options.add_initializer("w", w)
            ort.InferenceSession("model.onnx", options).run(None, {"x": x(0)})
    """)
    found = epaudit.run(command, quick=True)
    assert (found.exit_code, len({audit.model.sha256 for audit in found.audits})) == (0, 5)
    assert "1 more of the same" in found.conclusion


def test_given_weights_reach_a_model_that_is_too_large_to_copy(only, app, tmp_path):
    model = graphs.model(
        "(float[n, 16] x) => (float[n, 20000] y) { a = MatMul(x, v) y = MatMul(a, w) }",
        v=graphs.normal(16, 16),
        w=graphs.normal(16, 20000),
    )
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    command = app("""
        import tempfile
        sys.modules["_epaudit.capture.models"]._COPIED_BYTES, tempfile.tempdir = 0, "/elsewhere"
        options = ort.SessionOptions()
        options.add_initializer("w", w := ort.OrtValue.ortvalue_from_numpy(x(0, 20000).T.copy()))
        ort.InferenceSession("model.onnx", options).run(None, {"x": x(0)})
    """)
    assert only(command, quick=True).exit_code == 0


def test_external_weights_are_taken_from_where_the_runtime_takes_them(app):
    for seed, folder in enumerate("ab"):
        Path(folder).mkdir()
        model = graphs.model(PRODUCT, w=graphs.normal(16, 16, seed=seed))
        onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, location="w")
    command = app(f"""
        content, data = open("a/m.onnx", "rb").read(), open("b/w", "rb").read()
        for model, folder in [("a/m.onnx", "b"), (content, "a"), (content, "b"), ("a/m.onnx", "")]:
            options = ort.SessionOptions()
            if folder:
                options.add_session_config_entry({FOLDER!r}, os.path.abspath(folder))
            else:
                options.add_external_initializers_from_files_in_memory(["w"], [data], [len(data)])
            ort.InferenceSession(model, options).run(None, {{"x": x(0)}})
    """)
    found = epaudit.run(command, quick=True)
    assert (found.exit_code, len(found.audits)) == (0, 4)


@pytest.mark.parametrize(("policy", "code"), [("PREFER_NPU", 3), ("PREFER_CPU", 0)])
def test_a_policy_whose_device_did_not_run_is_no_pass(only, app, policy, code):
    command = app(f"""
        options = ort.SessionOptions()
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.{policy})
        ort.InferenceSession("model.onnx", options).run(None, {{"x": x(0)}})
    """)
    audit = only(command, quick=True)
    assert (audit.exit_code, audit.application.asked) == (code, (policy,))
    assert (audit.application.blame == "fallback") == (policy in audit.results[-1].reason)


def test_a_plugin_is_replayed_on_the_device_that_the_program_picked(only, app, standin):
    env = standin(providers=[])
    (packages,) = Path(env).rglob("site-packages")
    (packages / "onnxruntime_ep_acme.py").write_text("""
from types import SimpleNamespace as Thing
import onnxruntime as ort
get_ep_name, get_library_path = lambda: "AcmeExecutionProvider", str
hardware = Thing(type=Thing(name="GPU"))
devices = [Thing(ep_name=get_ep_name(), ep_metadata={"n": n}, ep_options={}, device=hardware) for n in "01"]
ort.get_ep_devices, add = lambda: devices, ort.SessionOptions.add_provider_for_devices
def noted(self, chosen, options):
    print(chosen[0].ep_metadata["n"], file=open(__file__ + ".txt", "a"))
    add(self, chosen, options)
ort.SessionOptions.add_provider_for_devices = noted
""")  # noqa: E501
    text = """
        import onnxruntime_ep_acme
        (options := ort.SessionOptions()).add_provider_for_devices(ort.get_ep_devices()[1:], {})
        ort.InferenceSession("model.onnx", options).run(None, {"x": x(0)})
    """
    assert only(app(text, env), quick=True).exit_code == 0
    opened = (packages / "onnxruntime_ep_acme.py.txt").read_text().split()
    assert len(opened) > 1 and set(opened) == {"1"}


def test_a_programs_own_visible_devices_decide_which_gpu_it_has(monkeypatch):
    cards = [CudaDevice("a", "A100", "8.0", 1), CudaDevice("b", "T4", "7.5", 1)]
    monkeypatch.setattr(
        "epaudit.backends.gpus.cuda_devices",
        lambda variables: [cards[int(n)] for n in variables["CUDA_VISIBLE_DEVICES"].split(",")],
    )
    variables = (("CUDA_VISIBLE_DEVICES", "1,0"), ("PATH", None))
    assert [Graphics().capability(device, variables) for device in "012"] == [75, 80, None]


@pytest.mark.parametrize(
    ("provider", "options", "variables", "precision", "replayed"),
    [
        ("VitisAI", {}, {}, "bf16", {}),
        ("MIGraphX", {}, {"ORT_MIGRAPHX_FP16_ENABLE": "1"}, "fp16", {}),
        ("MIGraphX", {"migraphx_fp16_enable": "1"}, {"ORT_MIGRAPHX_FP16_ENABLE": "0"}, "fp32", {}),
        ("CoreML", {}, {}, "fp16", {}),
        ("CoreML", {"MLComputeUnits": "CPUOnly"}, {}, "fp32", {"ModelFormat": "NeuralNetwork"}),
    ],
)
def test_a_session_is_judged_at_the_precision_that_it_computes_in(
    provider, options, variables, precision, replayed
):
    name = f"{provider}ExecutionProvider"
    opening = Opening(
        CapturedModel(None, {}, "", ()),
        *([(name, options)], {}, [], "1.32.0", "", "", variables, [], 1),
        ran=(name,),
    )
    session = CapturedSession(Path(), opening, (), 0, 0, 0, 0)
    with Runner(60) as runner:
        model = epaudit.model.load.Model(Path(), None)
        replay = replay_of(runner, session, model, OWN, Options())
    assert replay.targets == [f"{name}:{precision}"]
    assert all(replay.options[f"{provider.lower()}.{k}"] == v for k, v in replayed.items())


def test_an_environment_that_is_gone_after_the_program_is_replaced(only, app, tmp_path):
    venv.create(tmp_path / "brief", symlinks=os.name != "nt")
    (packages,) = (tmp_path / "brief").rglob("site-packages")
    (packages / "ours.pth").write_text(str(Path(np.__file__).parents[1]))
    command = app("""
        import shutil
        ort.InferenceSession("model.onnx").run(None, {"x": x(0)})
        shutil.rmtree(sys.prefix, ignore_errors=True)
    """)
    audit = only([find_environment("brief").python, command[1]], quick=True)
    assert (audit.exit_code, audit.warnings) == (0, ())


def test_a_compiled_model_is_judged_against_the_one_that_model_names(app, tmp_path):
    compiled = graphs.model("""(float[n, 16] x) => (float[n, 16] y) {
        y = com.microsoft.EPContext<source = "AcmeExecutionProvider", ep_cache_context = "-">(x) }""")  # noqa: E501
    compiled.opset_import.add(domain="com.microsoft", version=1)
    graphs.saved(tmp_path, compiled, "compiled.onnx")
    command = app("""
        create = ort.InferenceSession._create_inference_session
        def as_its_provider_would(self, *arguments):
            self._model_path = "model.onnx"
            create(self, *arguments)
        ort.InferenceSession._create_inference_session = as_its_provider_would
        ort.InferenceSession("compiled.onnx").run(None, {"x": x(0)})
    """)
    found = epaudit.run(command)
    assert (found.exit_code, "--model" in found.conclusion) == (3, True)
    assert epaudit.run(command, model="model.onnx", quick=True).exit_code == 0
    other = graphs.saved(tmp_path, graphs.layers(7), "other.onnx")
    assert epaudit.run(command, model=other, quick=True).exit_code == 1
    with pytest.raises(epaudit.EpauditError, match="the model that it was compiled from"):
        epaudit.compare("compiled.onnx")


@pytest.mark.skipif(not hasattr(ort, "ModelPackage"), reason="needs a release with model packages")
def test_a_session_from_a_model_package_is_audited(only, app):
    variant = {"ep": "CPUExecutionProvider", "executor_info": {"ort": {"model_file": "model.onnx"}}}
    manifest = {"schema_version": "1.0", "components": {"c": {"variants": {"v": variant}}}}
    Path("package/v").mkdir(parents=True)
    Path("package/manifest.json").write_text(json.dumps(manifest))
    shutil.move("model.onnx", "package/v")
    command = app("""
        wishes = ort.ModelPackageOptions(ort.SessionOptions())
        part = ort.ModelPackageContext("package").select_component("c", wishes)
        part.create_session().run(None, {"x": x(0)})
    """)
    audit = only(command, quick=True)
    assert (audit.exit_code, audit.application.calls) == (0, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(("waits", "code", "sessions"), [(0.3, 0, 2), (60, 3, 1)])
def test_what_a_daemon_opens_later_is_audited_or_no_pass(app, monkeypatch, waits, code, sessions):
    monkeypatch.setattr("epaudit.programs.survivors._GRACE_SECONDS", 0.2 if code else 50)
    command = app(f"""
        import time
        if not os.fork():
            os.setsid()
            if not (pid := os.fork()):
                os.closerange(0, 100)
                time.sleep({waits})
                ort.InferenceSession("model.onnx").run(None, {{"x": x(1)}})
            else:
                open("pid", "w").write(str(pid))
            os._exit(0)
        os.wait()
        ort.InferenceSession("model.onnx").run(None, {{"x": x(0)}})
    """)
    found = epaudit.run(command, quick=True)
    if code:
        os.kill(pid := int(Path("pid").read_text()), 9)
        assert f"({pid}) running" in found.audits[0].conclusion
    assert (found.exit_code, len(found.audits)) == (code, sessions)
