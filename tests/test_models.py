"""Models as they come: each ends in a verdict, or in one message that names the cause."""

import os
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest

import epaudit

AWKWARD = Path(__file__).parent / "data/awkward"
REFUSED = {
    "bad_empty": "is empty",
    "bad_html": "HTML page",
    "bad_lfs_pointer": "Git LFS pointer",
    "bad_truncated": "truncated",
    "bf16_add": "--reference",
    "bf16_matmul": "--reference",
    "complex": "no such type",
    "contrib_gpu_only": "BiasAdd.*--reference",
    "custom_op": "EfficientNMS_TRT",
    "duplicate_node_names": "same node name",
    "ext_lfs_pointer": "Git LFS pointer",
    "ext_missing": "is missing",
    "ext_truncated": "is truncated",
    "in_fp4": "no kernel",
    "out_fp4": "no kernel",
    "ir_future": "IR version is too new",
    "onnx_helper_defaults": "opset, 29, is too new",
    "opset_6": "too old",
    "opset_future": "opset, 40, is too new",
    "string_in_bf16_out": "cannot take strings",
}


@pytest.mark.parametrize("path", sorted(AWKWARD.iterdir()), ids=lambda path: path.stem)
def test_an_awkward_model(path):
    model = path / "model.onnx" if path.is_dir() else path
    if path.stem in REFUSED:
        with pytest.raises(epaudit.EpauditError, match=REFUSED[path.stem]):
            epaudit.compare(model, targets="cpu")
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
    from epaudit.model.load import load_model
    from epaudit.model.weights import with_weights

    model = graphs.model(
        "(float[1, 99] x) => (float[1, 99] y) { y = MatMul(x, w) }", w=graphs.normal(99, 99)
    )
    light = load_model(graphs.saved(tmp_path, model)).proto
    assert light.ByteSize() < 1000
    assert with_weights(light) == model
