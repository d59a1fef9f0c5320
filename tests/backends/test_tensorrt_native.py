"""TensorRT's own API: on a stand-in module in a real worker and, where there is one, for real."""

import json
import subprocess
import zipfile
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from graphs import normal

import epaudit
from epaudit.backends.backend import SCRIPTS
from epaudit.cli.selftest import run_trials

NATIVE = "tensorrt-native"
IDS = graphs.model(
    "(int64[batch, n] ids) => (float[batch, n, 8] y, int64[batch, n] z)"
    "{ y = Gather(table, ids) z = Neg(ids) }",
    table=normal(50, 8),
)
RESHAPING = graphs.model("(float[24] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
FINDING = graphs.model("(float[n] x) => (int64[1, m] y) { p = Relu(x) y = NonZero(p) }")
BOXES = graphs.model(
    """(float[1, 6400, 4] boxes, float[1, 1, 6400] scores) => (int64[n, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap) }""",
    most=[10_000],
    overlap=np.float32([0.5]),
)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.native)])
def env(request, standin):
    if request.param == "stand-in":
        return standin(tensorrt="8.6.0", misreads=True)
    return request.getfixturevalue("native_env")


def builds(env):
    return list(map(json.loads, Path(env, "builds.jsonl").read_text().splitlines()))


def compared(model, env, precision="fp32", inputs=None, **keywords):
    target = f"{NATIVE}:{precision}@{env}"
    return epaudit.compare(model, inputs, targets=target, **{"fresh": True, **keywords})


def flagged(**flags):
    return {f"{NATIVE}.{key}": value for key, value in flags.items()}


@pytest.mark.parametrize("model", [graphs.layers(), IDS, FINDING], ids=["floats", "int64", "late"])
def test_a_healthy_model_is_clean_at_every_size_in_one_build(env, model):
    (result,) = (audit := compared(model, env)).results
    assert (audit.exit_code, result.builds, "sizes of 1" in audit.coverage.variations) == (0, 1, 1)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.native)])
def test_the_selftest_tries_it_where_the_provider_does_not_start(request, standin, real):
    if real:
        result = run_trials(NATIVE, request.getfixturevalue("native_env"))
    else:
        result = run_trials(env=standin(tensorrt="8.6.0", providers=[], rounds=True))
    assert [(trial.claim, trial.error) for trial in result.trials if not trial.holds] == []
    assert result.trials[-1].audits[0].results[0].blame == "engine"


def test_the_fingerprint_lists_it_where_it_is_installed(standin):
    def listed(env):
        return [p.started for p in epaudit.fingerprint(env).providers if p.name == NATIVE]

    assert (listed(standin(tensorrt="8.6.0")), listed(standin())) == ([True], [])


def test_an_output_may_outgrow_the_memory_that_8_5_asks_for(standin):
    samples = [{"x": np.ones(size, "f")} for size in (2, 5000)]
    assert compared(FINDING, standin(tensorrt="8.5.3.1"), inputs=samples).exit_code == 0


def test_an_input_that_is_a_shape_is_bounded_by_its_values(env):
    samples = [{"x": normal(24), "to": np.array(to)} for to in ([4, 6], [2, 12])]
    assert compared(RESHAPING, env, inputs=samples).results[0].verdict == "identical"


def test_weights_in_another_file_are_found(env, tmp_path):
    onnx.save(graphs.layers(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (result,) = compared(tmp_path / "m.onnx", env, "fp16", samples=1, deep=True).results
    assert (result.verdict.clean, result.nodes_checked) == (True, 1)


@pytest.mark.parametrize(("version", "precision"), [("8.6.0", "fp32"), ("11.0.0", "fp16")])
@pytest.mark.parametrize(("lacks", "code"), [("Bernoulli", 3), ("CastLike", 0)])
def test_a_random_model_is_held_to_its_own_operators(standin, version, precision, lacks, code):
    model = graphs.model("(float[64] x) => (float[64] y) { p = Sigmoid(x) y = Bernoulli(p) }", 15)
    audit = compared(model, standin(tensorrt=version, lacks=[lacks]), precision, quick=True)
    assert audit.exit_code == code
    assert ("refuses the node y (Bernoulli)" in audit.results[0].reason) == bool(code)


def test_a_random_model_that_fails_on_another_node_is_still_a_fault(standin):
    model = graphs.model(
        "(float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Softsign(r) }"
    )
    env = standin(tensorrt="8.6.0", cannot_build="no implementation", op="Softsign")
    assert compared(model, env, quick=True).results[0].verdict == "failed"


def test_the_limit_on_boxes_is_named(env):
    corners = 4 * np.indices((80, 80), np.float32).reshape(2, -1).T
    inputs = {
        "boxes": np.hstack([corners, corners + 2])[None],
        "scores": np.random.default_rng(0).permutation(6400).astype("f").reshape(1, 1, -1) + 1,
    }
    (result,) = compared(BOXES, env, inputs=inputs).results
    assert result.cause.kind == "limit" and "the best 5,000 boxes" in result.cause.summary
    assert result.culprit.wrong_side == "target"


def test_an_overflows_remedy_names_no_flag_that_stays(standin):
    model = graphs.model(
        "(float[8] x) => (float[8] y) { d = Add(x, far) sq = Mul(d, d) y = Sqrt(sq) }",
        far=np.float32(300),
    )
    (result,) = compared(model, standin(tensorrt="8.6.0"), "fp16", samples=1).results
    assert result.cause.fix.startswith("scale 'sq' down") and "trtexec" not in result.cause.fix


def test_the_order_of_the_boxes_of_several_classes_is_named(env):
    model = graphs.model(
        """(float[1, 6, 4] boxes, float[1, 2, 6] scores) => (int64[n, 3] y) {
            y = NonMaxSuppression(boxes, scores, most) }""",
        most=[3],
    )
    corners = 4 * np.arange(12, dtype="f").reshape(1, 6, 2)
    scores = np.random.default_rng(0).random((1, 2, 6), "f")
    inputs = {"boxes": np.dstack([corners, corners + 2]), "scores": scores}
    (result,) = compared(model, env, inputs=inputs).results
    assert result.cause.kind == "order" and "by score" in result.cause.summary


def test_a_constants_bare_integer_that_is_read_as_zero_is_named_and_repaired(env, tmp_path):
    model = graphs.model(
        """(float[4, 8] x) => (float[8] y) {
            e = Tanh(x) last = Constant<value_int=3>() row = Gather(e, last) y = Neg(row) }"""
    )
    (result,) = compared(model, env, samples=1).results
    assert result.cause.kind == "ignored" and "a Constant's 'value_int'" in result.cause.summary
    assert "as a tensor" in result.cause.fix and result.builds <= 4
    repair = epaudit.fix(model, tmp_path / "fixed.onnx", targets=f"{NATIVE}:fp32@{env}")
    assert (repair.exit_code, [edit.kind for edit in repair.edits]) == (0, ["rewrite"])


@pytest.mark.parametrize(
    ("version", "precision", "flags", "typed"),
    [
        ("8.5.3", "fp32", [], False),
        ("8.6.0", "tf32", ["TF32"], False),
        ("8.6.0", "fp16", ["FP16", "TF32"], False),
        ("10.3.0", "bf16", ["BF16", "TF32"], False),
        ("11.0.0", "fp16", ["TF32"], True),
    ],
)
def test_each_precision_is_asked_for_as_that_version_takes_it(
    standin, version, precision, flags, typed
):
    audit = compared(graphs.layers(), env := standin(tensorrt=version), precision, quick=True)
    assert (builds(env)[0]["flags"], builds(env)[0]["typed"], audit.exit_code) == (flags, typed, 0)
    assert (audit.results[0].verdict == "noise") == typed  # only there is the model converted


@pytest.mark.parametrize(
    ("config", "precision", "words"),
    [
        ({"tensorrt": "8.6.0"}, "bf16", "from version 9"),
        ({"tensorrt": "11.0.0"}, "bf16", "own types"),
        ({"tensorrt": "8.6.0", "lacks": ["Softsign"]}, "fp32", "d (Softsign): Softsign is not"),
        ({}, "fp32", "cannot be imported"),
    ],
)
def test_what_cannot_be_built_is_not_checked_and_says_why(standin, config, precision, words):
    audit = compared(graphs.layers(), standin(**config), precision)
    assert (audit.exit_code, audit.results[0].verdict) == (3, "skipped")
    assert words in audit.results[0].reason


def test_a_tensorrt_that_builds_nothing_is_no_fault_of_the_model(standin):
    said = "Target GPU SM 70 is not supported by this TensorRT release."
    audit = compared(graphs.layers(), standin(tensorrt="10.7.0", cannot_build=said))
    (result,) = audit.results
    assert (audit.exit_code, said in result.reason, result.culprit) == (3, True, None)
    assert result.fix == "install a TensorRT that supports this GPU"


def test_a_call_that_a_release_does_not_take_is_no_fault_of_its(standin):
    audit = compared(FINDING, standin(tensorrt="11.0.0", other_api=True))
    assert (audit.exit_code, "incompatible function" in audit.results[0].reason) == (3, True)


def test_a_library_that_one_operator_needs_is_no_fault_of_its_node(standin):
    said = "Unable to open library: libnvinfer_vc_plugin.so.8 due to: No such file or directory"
    audit = compared(graphs.layers(), standin(tensorrt="8.6.0", cannot_build=said, op="Softsign"))
    assert audit.exit_code == 3 and "needs libnvinfer_vc_plugin.so.8" in audit.results[0].reason


def test_a_build_that_fails_on_one_node_is_a_fault(standin):
    env = standin(tensorrt="8.6.0", cannot_build="no implementation", op="Softsign")
    (result,) = compared(graphs.layers(), env).results
    assert (result.verdict, result.culprit.nodes) == ("failed", ("d",))


NO_PLUGIN = 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        (NO_PLUGIN, "it does not have this operator"),
        ("false", "it does not have this operator"),
        ('mode == "none": ScatterND has no reduction.', "ScatterND has no reduction."),
        (
            "Invalid Node - d Error Code 4: API Usage Error (No UInt8. In check at /a.cpp:7) [b]",
            "No UInt8.",
        ),
        ('(dilations[i] == 1) && "No dilations other than 1."', "No dilations other than 1."),
        ('!"Only half_pixel and " "align_corners!"', "Only half_pixel and align_corners!"),
        (
            "Invalid Node - d\n[a.cpp::f::1247] Error Code 4: Internal Error (s: must be Int32)\n",
            "s: must be Int32",
        ),
        ("Invalid Node - d\nIts inputs must have one shape.", "Its inputs must have one shape."),
    ],
)
def test_a_refusal_is_told_without_the_parsers_source_code(standin, said, reason):
    env = standin(tensorrt="8.6.0", lacks=["Softsign"], says=f"Assertion failed: {said}")
    (result,) = compared(graphs.layers(), env).results
    assert result.reason.endswith(f"(Softsign): {reason}") and "plugin" not in result.fix


def test_an_fp16_file_keeps_its_fp32_nodes_where_there_is_no_strong_typing(standin, tmp_path):
    epaudit.convert_to_fp16(graphs.layers(), path := tmp_path / "half.onnx", keep=["d"])
    for version, wide, typed in (("8.6.0", ["d"], False), ("10.3.0", [], True)):
        env = standin(tensorrt=version)
        assert compared(path, env, quick=True).exit_code == 0
        names = [name.removeprefix("node_of_") for name in builds(env)[0]["wide"]]
        assert (names, builds(env)[0]["typed"]) == (wide, typed)


def test_a_quantised_model_gets_the_int8_flag(standin):
    model = graphs.model(
        "(float[4] x) => (float[4] y){ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }",
        s=np.float32(0.1),
        z=np.int8(0),
    )
    compared(model, env := standin(tensorrt="8.6.0"), quick=True)
    assert builds(env)[0]["flags"] == ["INT8"]


def test_settings_go_by_trtexecs_names(standin):
    options = flagged(
        builderOptimizationLevel=1,
        memPoolSize="workspace:2G",
        tacticSources="-CUDNN,-CUBLAS_LT",
        preview="+fasterDynamicShapes0805",
        minShapes="x:2x16",
        optShapes="x:3x16",
        maxShapes="x:5x16",
    )
    audit = compared(graphs.layers(), env := standin(tensorrt="8.6.0"), options=options)
    (built,) = builds(env)
    assert (built["level"], built["WORKSPACE"], built["tactics"]) == (1, 2 << 30, 0b1001)
    assert built["profiles"][0]["shapes"] == {"x": [[2, 16], [3, 16], [5, 16]]}
    assert (audit.inputs[0].shape, audit.exit_code) == ((3, 16), 0)
    assert "the profile's largest shapes" in audit.coverage.variations


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"optShape": "x:1x16"}, "did you mean optShapes"),
        ({"fp16": 1}, "give -t tensorrt-native:fp16"),
        ({"builderOptimizationLevel": "high"}, "write it as 3"),
        ({"stronglyTyped": 1}, "this release of TensorRT lacks it"),
        ({"optShapes": "z:1x16"}, "no input 'z'"),
        ({"minShapes": "x:4x16", "optShapes": "x:2x16"}, "minShapes <= optShapes"),
        ({"staticPlugins": "none.so"}, "there is no library none.so"),
        ({"staticPlugins": __file__}, "refuses -O staticPlugins"),
        ({"tacticSources": "-CUDA"}, "this TensorRT has no CUDA; it has CUBLAS"),
    ],
)
def test_a_setting_that_cannot_be_made_is_an_error(standin, flags, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        compared(graphs.layers(), standin(tensorrt="8.6.0"), options=flagged(**flags))


def test_sizes_that_share_no_engine_get_one_each(standin):
    (result,) = compared(graphs.layers(), standin(tensorrt="8.6.0", one_shape=True)).results
    assert result.verdict == "identical" and "each had its own" in result.notes[0]


def test_it_is_a_default_target_only_where_the_provider_does_not_start(standin):
    for providers, wanted in (([], True), (["TensorrtExecutionProvider"], False)):
        env = standin(tensorrt="11.0.0", providers=providers)
        results = epaudit.compare(graphs.layers(), env=env, quick=True, fresh=True).results
        assert (f"{NATIVE}:fp32" in [result.target for result in results]) == wanted


def test_a_second_audit_loads_the_engine_from_the_cache(standin):
    env = standin(tensorrt="8.6.0")
    used = [compared(graphs.layers(7), env, fresh=False).results[0].cache.used for _ in range(2)]
    assert (used, len(builds(env))) == ([False, True], 1)


def test_a_fault_has_its_flags_and_a_script_that_needs_only_tensorrt(standin, tmp_path):
    env = standin(tensorrt="8.6.0", op="Softsign", cure={"level": 2})
    (result,) = compared(graphs.layers(), env, bundle=tmp_path / "a.zip").results
    assert (result.culprit.nodes, result.cause.kind) == (("d",), "option")
    assert result.cause.fix == "build with trtexec --noTF32 --builderOptimizationLevel=2"
    zipfile.ZipFile(tmp_path / "a.zip").extractall(out := tmp_path / "out")
    assert not (out / "session.py").exists()
    assert (out / "trtexec.txt").read_text().startswith("trtexec --onnx=model.onnx --noTF32")
    assert subprocess.run([env.python, out / "reproduce.py"]).returncode == 1
    env.configure(tensorrt="8.6.0")
    assert subprocess.run([env.python, out / "reproduce.py"]).returncode == 0


def test_a_layer_that_is_wrong_in_fp16_is_held_to_fp32(standin):
    env = standin(tensorrt="8.6.0", op="Softsign", at="FP16", factor=1.2)
    (result,) = compared(graphs.layers(), env, "fp16", samples=1).results
    assert "--precisionConstraints=obey --layerPrecisions=node_of_d:fp32" in result.cause.fix


def test_a_baseline_of_one_version_shows_the_fault_of_the_next(standin, tmp_path):
    old, new = standin(tensorrt="8.5.3"), standin(tensorrt="8.6.0", op="Softsign")
    model, baseline = graphs.saved(tmp_path, graphs.layers()), tmp_path / "a.epaudit"
    epaudit.record(model, baseline, targets=f"{NATIVE}:fp32@{old}", fresh=True)
    audit = epaudit.verify(baseline, targets=f"{NATIVE}:fp32@{new}", fresh=True)
    assert (audit.results[0].history.change, audit.upgrade.safe) == ("regression", False)
    (change,) = audit.upgrade.changes
    assert (change.field, change.before, change.after) == (
        f"TensorRT of {NATIVE}:fp32",
        "8.5.3",
        "8.6.0",
    )


BUILDS = """
import sys
sys.path.insert(0, sys.argv[1])
from trt_builder import Parsed, Refused
flags = {"stronglyTyped": "1", "noTF32": "1", "builderOptimizationLevel": "1",
         "memPoolSize": "workspace:1G", "maxAuxStreams": "0", "tacticSources": "-JIT_CONVOLUTIONS"}
for model in sys.argv[3:]:
    try:
        parsed = Parsed(model, flags)
    except Refused as error:
        print("refused", error)
        continue
    shapes, values = {"x": [[1, 16], [2, 16], [9, 16]]}, {"to": [[4, 6]] * 3}
    print(*parsed.varying, bytes(parsed.build(shapes, values, sys.argv[2]))[:4].decode())
"""


@pytest.mark.packages
def test_the_newer_calls_build_with_tensorrt_rtx(release, tmp_path):
    odd = graphs.model("(float[3, 3] x) => (float y) { a = Neg(x) y = Det(a) }")
    models = [graphs.layers(), RESHAPING, odd]
    files = [graphs.saved(tmp_path, model, f"{n}.onnx") for n, model in enumerate(models)]
    command = [release("tensorrt-rtx==1.7.1.116"), "-c", BUILDS, SCRIPTS, tmp_path / "t", *files]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert (lines[:2], lines[2].split()[:2]) == (["x vtrt", "to vtrt"], ["refused", "1"])


def test_a_report_tells_tensorrts_version_from_onnx_runtimes(standin):
    audit = compared(graphs.layers(), standin(tensorrt="8.6.0"))
    beside = epaudit.compare(graphs.layers(), targets=NATIVE, env=standin(tensorrt="8.6.0"))
    for each in (audit, beside):
        text = epaudit.render(each, "markdown")
        assert "**TensorRT Version**: 8.6.0" in text and "only numpy and tensorrt." in text
        assert "### Urgency" in epaudit.render(each, "markdown", template="onnxruntime")
        assert f"**ONNX Runtime Version**: {each.reference_runtime.version} (onnxruntime" in text
        assert each.fingerprint.runtime.package.startswith("onnxruntime")


@pytest.mark.parametrize(("precision", "flags"), [("fp32", "--noTF32"), ("fp16", "--fp16")])
def test_a_repair_says_how_to_build_it(standin, cli, tmp_path, precision, flags):
    model = graphs.model(
        "(float[4, 8] x) => (float[4, 1] y) { y = ReduceMean(x, axes) }", opset=18, axes=[1]
    )
    env = standin(tensorrt="8.6.0", misreads=True)
    target = f"{NATIVE}:{precision}@{env}"
    done = cli("fix", graphs.saved(tmp_path, model), "-t", target, "-o", "fixed.onnx")
    assert done.returncode == 0 and f"Build it with trtexec and\n  {flags}\n" in done.stdout
    assert "C#" not in done.stdout
