"""Engines that the user has built, given with --engine."""

import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import classifiers
import graphs
import numpy as np
import onnx
import pytest
from graphs import normal
from standins.engine_files import engine_file

import epaudit

BATCHES = {"x": [[1, 16], [4, 16], [8, 16]]}
# The first bytes of engines that TensorRT 8.6.0 and 8.5.3 have built, and their sizes.
REAL = {
    "8.6.0": ("6674727400000000 0100000000000000 4c3e000000000000 0806000c00000000", 15_948),
    "8.5": ("7074727400000000 e800000000000000 982b000000000000 0280010008028001", 11_184),
}
NO_PLUGIN = (  # in the words of TensorRT 8.5.3
    "1: [a.cpp::load::1] Error Code 1: Serialization (Serialization assertion creator failed."
    "Cannot deserialize plugin since corresponding IPluginCreator not found in Plugin Registry) "
    "4: [b.cpp::read::1] Error Code 4: Internal Error (Engine deserialization failed.)"
)


def masks(shift=0):
    return graphs.model(
        """(float[1, 1, 64, 64] x) => (float[1, 1, 64, 64] y) {
            p = Pad(x, pads) s = Slice(p, starts, ends, axes)
            c = Conv<pads=[1, 1, 1, 1]>(s, w) y = Sigmoid(c) }""",
        pads=[0, 0, shift, shift, 0, 0, 0, 0],
        starts=[0, 0],
        ends=[64, 64],
        axes=[2, 3],
        w=normal(1, 1, 3, 3),
    )


@pytest.fixture
def env(standin):
    return standin(tensorrt="8.6.0")


@pytest.fixture
def engine(tmp_path):
    def made(model=None, shapes=BATCHES, name="a.engine", **notes):
        shapes = shapes if model is None or shapes is not BATCHES else None
        return engine_file(tmp_path / name, model or graphs.layers(), shapes, **notes)

    return made


def test_inputs_are_made_within_its_profile(env, engine):
    audit = epaudit.compare(graphs.layers(), engine=f"{engine()}@{env}")
    assert [(r.target, r.verdict) for r in audit.results] == [("a.engine", "identical")]
    assert (audit.exit_code, audit.inputs[0].shape) == (0, (4, 16))
    assert {"the profile's least shapes", "the profile's largest shapes"} <= {
        *audit.coverage.variations
    }
    assert "single nodes of a.engine" in audit.coverage.not_checked


def test_a_second_profile_is_run_too(env, engine):
    profiles = [{"shapes": {"x": [[n, 16]] * 3}, "values": {}} for n in (1, 32)]
    file = engine(profiles=profiles)
    audit = epaudit.compare(graphs.layers(), engine=f"{file}@{env}")
    assert (audit.exit_code, "the profile's usual shapes" in audit.coverage.variations) == (0, True)
    assert epaudit.compare(graphs.layers(), {"x": normal(32, 16)}, engine=f"{file}@{env}").samples


def test_the_values_of_a_shape_are_asked_for_where_tensorrt_does_not_tell_them(standin, engine):
    model = graphs.model("(float[24] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
    profiles = [{"shapes": {}, "values": {"to": [[4, 6]] * 3}}]
    old, new = (
        f"{engine(model, name=f'{v}.engine', version=v, profiles=profiles)}@{standin(tensorrt=v)}"
        for v in ("8.6.0", "10.3.0")
    )
    assert epaudit.compare(model, engine=new).exit_code == 0
    with pytest.raises(epaudit.EpauditError, match="which values the engine takes for 'to'"):
        epaudit.compare(model, engine=old)
    assert epaudit.compare(model, {"x": normal(24), "to": [4, 6]}, engine=old).exit_code == 0
    with pytest.raises(epaudit.EpauditError, match="outside the profile"):
        epaudit.compare(model, {"x": normal(24), "to": [2, 12]}, engine=old)


def test_int64_goes_into_an_int32_binding_as_numbers(env, engine):
    model = graphs.model(
        "(int64[2, 5] ids) => (float[2, 5, 4] y, int64[2, 5] z){ y = Gather(t, ids) z = Neg(ids) }",
        t=normal(30, 4),
    )
    assert epaudit.compare(model, engine=f"{engine(model)}@{env}").exit_code == 0


def test_of_two_engines_the_shifted_one_is_blamed(env, engine, tmp_path):
    files = [engine(masks(), name="good.engine"), engine(masks(6), name="bad.engine")]
    given, bundle = [f"{file}@{env}" for file in files], tmp_path / "a.zip"
    good, bad = (audit := epaudit.compare(masks(), engine=given, bundle=bundle)).results
    assert (good.verdict.clean, bad.verdict, bad.blame) == (True, "diverged", "engine")
    assert bad.worst.patterns[0].offset == (6, 6) and "trtexec" in bad.cause.fix
    assert audit.distances[0].relative_error > 0.1
    assert json.loads(audit.to_json())["results"][1]["blame"] == "engine"
    zipfile.ZipFile(bundle).extractall(out := tmp_path / "out")
    assert "--loadEngine=model.engine" in (out / "trtexec.txt").read_text()
    assert subprocess.run([env.python, out / "reproduce.py"]).returncode == 1


def test_a_fault_that_a_fresh_build_has_too_is_explained_there(standin, engine):
    env = standin(tensorrt="8.6.0", op="Softsign", factor=1.2)
    (result,) = epaudit.compare(graphs.layers(), engine=f"{engine(factor=1.2)}@{env}").results
    assert ([f.blame for f in result.faults], result.culprit.nodes) == (["provider"], ("d",))


def test_an_engine_that_is_wrong_in_another_way_than_a_fresh_build_has_both_faults(standin, engine):
    env = standin(tensorrt="8.6.0", op="Softsign", factor=1.2)
    file = engine(graphs.layers(1), dict(BATCHES))
    (result,) = epaudit.compare(graphs.layers(), engine=f"{file}@{env}").results
    assert [fault.blame for fault in result.faults] == ["engine", "provider"]


def test_one_that_is_only_clean_at_fp16_is_inconclusive_until_that_is_said(env, engine):
    model = graphs.model("(float[64] x) => (float[64] y) { y = Exp(x) }")
    file = engine(model, rounds=True)
    audit = epaudit.compare(model, engine=f"{file}@{env}")
    assert (audit.exit_code, "FILE:fp16" in audit.results[0].fix) == (3, True)
    assert epaudit.compare(model, engine=f"{file}:fp16@{env}").exit_code == 0
    assert epaudit.compare(model, engine=f"{file}:tf32@{env}").exit_code == 1
    engine(
        model, rounds=True, details=[{"Outputs": [{"Format/Datatype": "Row major linear FP16"}]}]
    )
    assert epaudit.compare(model, engine=f"{file}@{env}").results[0].precision == "fp16"


def test_an_overflow_in_the_users_build_is_named_though_a_fresh_one_escapes_it(env, engine):
    text = "(float[8] x) => (float[8] y) {{ d = Mul(x, gain) sq = Mul(d, d) {} y = Sqrt({}) }}"
    model = graphs.model(text.format("", "sq"), gain=np.float32(3000))
    narrowed = graphs.model(
        text.format("up = Mul(sq, far) back = Div(up, far)", "back"),
        gain=np.float32(3000),
        far=np.float32(2.0**112),
    )
    (result,) = epaudit.compare(model, engine=f"{engine(narrowed)}@{env}", samples=1).results
    assert (result.cause.kind, result.cause.tensor, len(result.faults)) == ("range", "sq", 1)


def test_ultralytics_prefix_is_skipped_and_read(env, engine):
    notes, file = json.dumps({"task": "detect", "args": {"half": True}}).encode(), engine()
    file.write_bytes(struct.pack("<i", len(notes)) + notes + file.read_bytes())
    (result,) = epaudit.compare(graphs.layers(), engine=f"{file}@{env}").results
    assert (result.verdict, result.precision) == ("identical", "fp16")


def test_a_file_may_have_any_name_and_an_anonymous_report_has_none(env, engine):
    file = engine(name="secret@v2.engine")
    audit = epaudit.compare(graphs.layers(), engine=f"{file}:fp16@{env}", anonymize=True)
    assert audit.exit_code == 0 and "secret" not in audit.to_json()


@pytest.mark.parametrize("version", REAL)
def test_its_version_is_told_without_tensorrt_or_a_gpu(tmp_path, version):
    head, size = REAL[version]
    (file := tmp_path / "a.engine").write_bytes(bytes.fromhex(head).ljust(size, b"\0"))
    with pytest.raises(epaudit.EpauditError, match=f"built with TensorRT {version}.*no TensorRT"):
        epaudit.compare(graphs.layers(), engine=file)
    with pytest.raises(epaudit.EpauditError, match=r"is a TensorRT engine.*--engine"):
        epaudit.compare(file)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(epaudit.EpauditError, match=f"truncated: it has {size - 1:,} of {size:,}"):
        epaudit.compare(graphs.layers(), engine=file)


@pytest.mark.parametrize(
    ("notes", "keywords", "words"),
    [
        ({"version": "10.3.0"}, {}, "TensorRT 10.3.0, and this environment has TensorRT 8.6.0"),
        (
            {"refusal": "The engine plan file is generated on an incompatible device"},
            {},
            "Run it on the GPU it was built for",
        ),
        ({"refusal": "Unexpected exception vector<bool>::_M_range_check"}, {}, "even an empty one"),
        (
            {"refusal": "1: [a.cpp::scan::86] Error Code 1: Serialization (The hash is wrong.)"},
            {},
            "a.engine: The hash is wrong. Copy the file again",
        ),
        ({"plugin": "libwarp"}, {}, "could not find plugin: Warp.*staticPlugins"),
        ({"refusal": NO_PLUGIN}, {}, "a.engine: Cannot deserialize plugin.*Registry. It needs a"),
        ({"format": "CHW16"}, {}, "in the format CHW16"),
        ({"model": masks()}, {}, "not built from model.onnx: its 'x' is float32 1x1x64x64"),
        ({}, {"inputs": {"x": normal(9, 16)}}, "'x' is 9x16, and it takes 1x16 to 8x16"),
        ({}, {"dims": {"batch": 12}}, "outside the profile of a.engine"),
    ],
)
def test_one_that_cannot_be_used_gets_the_cause_and_the_fix(env, engine, notes, keywords, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.compare(graphs.layers(), engine=f"{engine(**notes)}@{env}", **keywords)


def test_other_names_and_other_files_are_told_apart(env, engine, tmp_path):
    other = graphs.model("(float[2] a) => (float[2] y) { y = Neg(a) }")
    with pytest.raises(epaudit.EpauditError, match="its inputs are 'a', and the model has 'x'"):
        epaudit.compare(graphs.layers(), engine=f"{engine(other)}@{env}")
    onnx.save(other, tmp_path / "b.onnx")
    with pytest.raises(epaudit.EpauditError, match="is not a TensorRT engine"):
        epaudit.compare(graphs.layers(), engine=tmp_path / "b.onnx")
    files = [engine(shapes={"x": [[n, 16]] * 3}, name=f"{n}.engine") for n in (1, 2)]
    with pytest.raises(epaudit.EpauditError, match="no input in common"):
        epaudit.compare(graphs.layers(), engine=[f"{file}@{env}" for file in files])


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")
def test_a_plugin_library_is_loaded_for_it(env, engine):
    library = next(Path(onnx.__file__).parents[1].glob("soxr/*.so"))
    options = {"tensorrt-native.staticPlugins": library}
    file = engine(plugin=library.name)
    assert epaudit.compare(graphs.layers(), engine=f"{file}@{env}", options=options).exit_code == 0


def test_a_baseline_alone_never_loads_an_engine(env, engine, tmp_path):
    model, baseline = graphs.saved(tmp_path, graphs.layers()), tmp_path / "a.epaudit"
    epaudit.record(model, baseline, engine=f"{engine()}@{env}")
    (loaded := Path(env, "loaded.txt")).unlink()
    with pytest.raises(epaudit.EpauditError, match="Give each as --engine FILE"):
        epaudit.verify(baseline)
    assert not loaded.exists()
    assert epaudit.verify(baseline, engine=f"{tmp_path / 'a.engine'}@{env}").upgrade.safe
    rebuilt = engine(graphs.layers(1), dict(BATCHES), "b.engine")
    (result,) = epaudit.verify(baseline, engine=f"{rebuilt}@{env}").results
    assert (result.history.change, result.blame) == ("regression", "engine")


def test_a_suite_names_an_engine_beside_itself(env, engine, tmp_path):
    engine(), graphs.saved(tmp_path, graphs.layers())
    (suite := tmp_path / "s.toml").write_text(
        f"env = '{env}'\n[[model]]\npath = 'model.onnx'\nengine = 'a.engine:fp16'\n"
    )
    assert [(r.target, r.precision) for r in epaudit.compare(suite).results] == [
        ("a.engine", "fp16")
    ]


@pytest.mark.native
def test_of_two_real_engines_the_shifted_one_is_blamed(native_env, build_engines, tmp_path):
    files = [graphs.saved(tmp_path, masks(shift), f"{shift}.onnx") for shift in (0, 6)]
    build_engines(files)
    audit = epaudit.compare(files[0], engine=[f"{file}.engine@{native_env}" for file in files])
    good, bad = audit.results
    assert (good.verdict.clean, bad.blame, bad.worst.patterns[0].offset) == (True, "engine", (6, 6))


def test_one_that_was_calibrated_is_judged_by_the_size_of_its_error(env, engine):
    def judged(factor, name, given="", **notes):
        scaled = "(float[batch, 16] x) => (float[batch, 16] y) { y = Mul(x, k) }"
        file = engine(graphs.model(scaled, k=np.float32(factor)), dict(BATCHES), name, **notes)
        return epaudit.compare(graphs.model(scaled, k=np.float32(1)), engine=f"{file}{given}@{env}")

    near = judged(1.02, "a.engine", details=[{"Format/Datatype": "Int8"}])
    assert near.exit_code == 0 and "only the size of the error" in near.results[0].notes[0]
    far = judged(1.2, "b.engine", ":int8")
    assert (far.exit_code, far.results[0].verdict) == (3, "unstable")
    assert "calibration to int8" in far.results[0].cause.summary
    assert judged(1.02, "c.engine", ":fp32").exit_code == 1


def test_no_report_replaces_it(env, engine, cli, tmp_path):
    model, before = graphs.saved(tmp_path, graphs.layers()), (file := engine()).read_bytes()
    done = cli("compare", model, "--engine", f"{file}@{env}", "--json", file)
    assert done.returncode == 2 and file.read_bytes() == before


@pytest.mark.parametrize(
    "bounds", [[[1, 1], [2, 4], [4, 12]], [[1, 10], [2, 10], [4, 10]]], ids=["any length", "one"]
)
def test_labelled_texts_are_batched_within_its_profile(env, engine, tmp_path, bounds):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    model = classifiers.of_text(tmp_path / "model")
    rows = ["a film a film good,1", "bad film,0", "good,1"] * 5
    (texts := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    names = ("input_ids", "attention_mask", "token_type_ids")
    file = engine(onnx.load(model), dict.fromkeys(names, bounds))
    audit = epaudit.compare(model, texts, labels="label", engine=f"{file}@{env}")
    (result,) = audit.results
    assert (result.verdict, result.accuracy.target, audit.samples) == ("identical", 1, 15)
    assert not audit.warnings
    assert epaudit.compare(model, prompt="good film", engine=f"{file}@{env}").exit_code == 0
