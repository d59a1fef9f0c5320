"""Models as they come: each ends in a verdict, or in one message that names the cause."""

import os
import subprocess
import sys

import graphs
import numpy as np
import onnx
import pytest

import epaudit
from epaudit.model.load import load_model
from epaudit.model.weights import with_weights

AWKWARD = graphs.DATA / "awkward"
REFUSED = {
    "bad_empty": "is empty",
    "bad_html": "HTML page",
    "bad_lfs_pointer": "Git LFS pointer",
    "bad_truncated": "truncated",
    "complex": "no such type",
    "custom_op": "EfficientNMS_TRT",
    "duplicate_node_names": "same node name",
    "ext_lfs_pointer": "Git LFS pointer",
    "ext_missing": "is missing",
    "ext_truncated": "is truncated",
    "ir_future": "IR version is too new",
    "onnx_helper_defaults": "opset, 29, is too new",
    "opset_6": "too old",
    "opset_future": "opset, 40, is too new",
    "string_in_bf16_out": "cannot take strings",
}
LACKING = ("bf16_add", "bf16_matmul", "contrib_gpu_only", "in_fp4", "out_fp4")
FAULTY = {"dropout_train": "random on the reference", "f16_overflow": "real range"}


@pytest.mark.parametrize("path", sorted(AWKWARD.iterdir()), ids=lambda path: path.stem)
def test_an_awkward_model(path):
    model = path / "model.onnx" if path.is_dir() else path
    if path.stem in REFUSED:
        with pytest.raises(epaudit.EpauditError, match=REFUSED[path.stem]):
            epaudit.compare(model, targets="cpu")
    elif path.stem in LACKING:
        audit = epaudit.compare(model, targets="cpu")
        assert (audit.exit_code, "CPU provider lacks" in audit.to_json()) == (3, True)
    elif path.stem in FAULTY:
        result = epaudit.compare(model, targets="cpu", fp16=True, explain=False).results[1]
        assert (result.verdict, FAULTY[path.stem] in result.reason) == ("diverged", True)
    else:
        audit = epaudit.compare(model, targets="cpu", fp16=True, explain=False)
        assert audit.results[0].verdict.clean
        assert not audit.results[1].verdict.fault


def test_a_model_without_an_envelope_says_what_was_used(tmp_path):
    model = AWKWARD / "ort_format.ort"
    audit = epaudit.compare(model, targets="cpu", save_inputs=tmp_path / "x.npz")
    (output,) = audit.results[0].outputs
    wrong = {output.name: np.ones(output.shape, np.float32)}
    result = epaudit.compare(model, tmp_path / "x.npz", targets="cpu", outputs=wrong).results[-1]
    assert (result.verdict, result.outputs[0].basis) == ("diverged", "fallback")
    assert "fixed tolerance" in result.notes[0]


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need privileges")
def test_the_hugging_face_cache_layout_is_edited_too(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    for number, file in enumerate((AWKWARD / "ext_ok").iterdir()):
        (blobs / str(number)).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert (
        epaudit.compare(snapshot / "model.onnx", targets="cpu:fp16").results[0].verdict == "noise"
    )


def test_random_operators_read_fixed_values():
    audit = epaudit.compare(AWKWARD / "random_unseeded.onnx", targets="cpu")
    assert (audit.results[0].verdict, audit.results[0].repeatable) == ("identical", True)
    assert "RandomNormalLike" in audit.notes[0]


def test_another_reference_can_be_picked(layers, standin):
    audit = epaudit.compare(layers, targets="cpu", env=standin(), reference="cuda")
    assert (audit.reference.split()[0], audit.exit_code) == ("cuda", 0)
    with pytest.raises(epaudit.EpauditError, match="reference does not start"):
        epaudit.compare(layers, targets="cpu", env=standin(fault="falls back"), reference="cuda")


def test_a_custom_op_library_that_is_none_is_one_message(layers):
    with pytest.raises(epaudit.EpauditError, match="--custom-ops"):
        epaudit.compare(layers, targets="cpu", custom_ops=[layers])


def test_an_endless_loop_ends_at_the_timeout():
    with pytest.raises(epaudit.EpauditError, match="no answer in 2 s"):
        (name,) = (
            i.name
            for i in onnx.load(AWKWARD / "loop_trip_count.onnx").graph.input
            if i.type.tensor_type.elem_type == 7
        )
        epaudit.compare(
            AWKWARD / "loop_trip_count.onnx", {name: np.array(2**62)}, targets="cpu", timeout=2
        )


def test_weights_stay_on_disk_and_come_back_whole(tmp_path):

    model = graphs.model(
        "(float[1, 99] x) => (float[1, 99] y) { y = MatMul(x, w) }", w=graphs.normal(99, 99)
    )
    light = load_model(graphs.saved(tmp_path, model)).proto
    assert light.ByteSize() < 1000
    assert with_weights(light) == model


def test_a_dynamically_quantised_model_has_an_envelope(tmp_path):
    if sys.platform == "win32" and not str(tmp_path).isascii():
        pytest.skip("on Windows, ONNX Runtime's quantiser needs a path in ASCII")
    quantise = "import sys, onnxruntime.quantization as q; q.quantize_dynamic(*sys.argv[1:])"
    model = graphs.model(
        "(float[8, 256] x) => (float[8, 256] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }",
        v=graphs.normal(256, 256) / 16,
        w=graphs.normal(256, 256, seed=1),
    )
    paths = graphs.saved(tmp_path, model), tmp_path / "int8.onnx"
    subprocess.run([sys.executable, "-c", quantise, *paths], check=True, capture_output=True)
    x, y = graphs.normal(8, 256), np.zeros((8, 256), np.float32)
    cpu, wrong = epaudit.compare(paths[1], {"x": x}, targets="cpu", outputs={"y": y}).results
    assert (cpu.verdict.clean, wrong.outputs[0].basis) == (True, "envelope")


def test_both_branches_of_a_merged_model_convert_to_fp16(tmp_path):
    """As in Optimum's decoders: the branches share names and weights, and pass an input through."""
    model = graphs.model(
        """(bool[1] later, float[2, 8] x, float[2, 8] past) => (float[2, 8] y, float[2, 8] kept) {
            y, kept = If<
                then_branch = a () => (float[2, 8] y, float[2, 8] kept) {
                    m = MatMul(x, w) n = Cast<to=1>(m) y = Add(n, past) kept = Identity(past) },
                else_branch = b () => (float[2, 8] y, float[2, 8] kept) {
                    m = Shape(x) kept = ConstantOfShape(m) y = MatMul(x, w) }>(later) }""",
        w=graphs.normal(8, 8),
    )
    samples = [{"later": np.array([later])} for later in (True, False)]
    (result,) = epaudit.compare(model, samples, targets="cpu:fp16").results
    assert [sample.verdict for sample in result.samples] == ["noise", "noise"]
    assert min(sample.relative_error for sample in result.samples) > 1e-5


def test_a_weight_that_is_also_an_input_is_widened(tmp_path):
    model = graphs.model(
        "(float16[4] x, float16[4] w) => (float16[4] y) { y = Add(x, w) }", w=np.ones(4, "f2")
    )
    epaudit.convert_to_fp32(model, tmp_path / "wide.onnx")
    x, y = np.arange(4, dtype="f2"), np.arange(1, 5, dtype="f2")
    audit = epaudit.compare(tmp_path / "wide.onnx", {"x": x}, targets="cpu", outputs={"y": y})
    assert [result.verdict for result in audit.results] == ["identical"] * 2


def test_onnx_is_whole_when_it_is_imported_after_an_audit(layers):
    program = (
        "import sys, epaudit; epaudit.compare(sys.argv[1], targets='cpu'); import onnx; "
        "print(onnx.onnx_ml_pb2.ModelProto is onnx.ModelProto)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, layers]).strip() == b"True"


def test_weights_beyond_float16_are_held_at_its_ends(tmp_path):
    given = np.array([0, 1e-12, -1e-12, 0.5, 1e9, -1e9, np.inf, np.nan], np.float32)
    model = graphs.model("(float[8] x) => (float[8] y) { y = Mul(x, w) }", w=given)
    epaudit.convert_to_fp16(model, tmp_path / "half.onnx")
    (weight,) = onnx.load(tmp_path / "half.onnx").graph.initializer
    held = [0, 2.0**-24, -(2.0**-24), 0.5, 65504, -65504, np.inf, np.nan]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), np.float16(held))


FUNCTIONS = """<ir_version: 9, opset_import: ["": 17, "local": 1]>
g (float[3] x) => (float[3] a, float[3] b, float[3] c, float[3] d, float[3] e) {
    a = local.Leaky(x)
    b = local.Leaky<alpha = 0.25>(x)
    c = local.Plain(x)
    d = local.Handing(x)
    e = local.Handing<slope = 0.125>(x)
}
<domain: "local", opset_import: ["": 17]>
Leaky <alpha: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @alpha>(p) }
<domain: "local", opset_import: ["local": 1]>
Plain (p) => (q) { q = local.Leaky(p) }
<domain: "local", opset_import: ["local": 1]>
Handing <slope> (p) => (q) { q = local.Leaky<alpha: float = @slope>(p) }
"""


def test_the_defaults_of_local_functions_survive_a_conversion(tmp_path):
    path = graphs.saved(tmp_path, onnx.parser.parse_model(FUNCTIONS))
    epaudit.convert_to_fp16(path, tmp_path / "half.onnx")
    half = onnx.load(tmp_path / "half.onnx")
    slopes = [n.attribute[0].f for n in half.graph.node if n.op_type == "LeakyRelu"]
    assert slopes == [0.5, 0.25, 0.5, 0.5, 0.125]
    assert epaudit.compare(path, targets="cpu:fp16").exit_code == 0


def with_external_data(folder, model, change):
    onnx.save(model, path := folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    saved = onnx.load(path, load_external_data=False)
    for tensor in saved.graph.initializer:
        change(tensor, next(entry for entry in tensor.external_data if entry.key == "length"))
    path.write_bytes(saved.SerializeToString())
    return path


def test_a_length_of_zero_is_one_that_is_not_given(tmp_path):
    path = with_external_data(tmp_path, graphs.layers(), lambda _, at: setattr(at, "value", "0"))
    (result,) = epaudit.compare(path, targets="cpu:fp16").results
    assert (result.verdict, result.nodes_checked) == ("noise", 1)


def test_a_weight_of_six_bits_has_its_size(tmp_path):
    def narrowed(tensor, length):
        tensor.data_type = 27
        tensor.external_data.remove(length)

    model = graphs.model("(float[2] x) => (float[2] y) { y = Neg(x) }", idle=np.ones(8, "u1"))
    (weight,) = load_model(with_external_data(tmp_path, model, narrowed)).proto.graph.initializer
    assert len(weight.raw_data) == 6
