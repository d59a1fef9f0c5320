"""compare --against: is a converted copy still the same model, and who is to blame?"""

import subprocess
import sys
import zipfile

import graphs
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

import epaudit
from epaudit.explain.copies import twins

COPIES = graphs.DATA / "copies"


def against(copy, original, target="cpu", **keywords):
    return epaudit.compare(copy, against=original, targets=target, **keywords)


def real(name, inputs="inputs.npz"):
    case = COPIES / name
    audit = against(case / "copy.onnx", case / "model.onnx", inputs=inputs and case / inputs)
    (result,) = audit.results
    return result


def renamed(model):
    """With no name of the original's left, as some converters leave it."""
    weights = {tensor.name for tensor in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
        node.input[:] = [name if name in weights else f"{name}_" for name in node.input]
        node.output[:] = [f"{name}_" for name in node.output]
    for value in (*model.graph.input, *model.graph.output):
        value.name += "_"
    return model


def scaled(model, name, factor):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * factor, name))
    return model


def test_a_wrong_rewrite_is_named_in_both_graphs():
    result = real("slim-slice-chain")
    assert (result.verdict, result.faults[0].blame) == ("diverged", "converter")
    assert "Slice" in {node.op for node in result.culprit.graph}
    assert result.culprit.original


def test_a_fusion_that_assumes_right_padding_is_found_unaided():
    result = real("bert-fused-left-pad", None)
    assert result.verdict == "diverged"
    assert "left padding" in result.faults[0].trigger
    assert {"Attention", "EmbedLayerNormalization"} & {node.op for node in result.culprit.graph}


def test_quantisation_is_rounding_until_it_costs_too_much():
    assert real("int8-dynamic-padding", "unpadded.npz").verdict == "noise"
    result = real("int8-dynamic-padding")
    assert (result.verdict, result.cause.kind) == ("unstable", "quantisation")
    errors = [layer.error for layer in result.culprit.costs]
    assert errors == sorted(errors, reverse=True)
    assert "DynamicQuantizeLinear" in {node.op for node in result.culprit.graph}


def test_small_columns_that_a_shared_scale_wipes_out_are_no_pass():
    result = real("int8-scores-zero")
    assert not result.verdict.clean
    assert "QuantizeLinear" in {node.op for node in result.culprit.graph}


def test_a_healthy_fp16_copy_is_noise_with_its_size_and_latency(layers, tmp_path):
    epaudit.convert_to_fp16(layers, copy := tmp_path / "half.onnx")
    audit = against(copy, layers, deep=True, deep_budget=10, metric=lambda *_: {"one": 1})
    (result,) = audit.results
    assert (result.verdict, audit.exit_code, result.metrics) == ("noise", 0, {"one": 1})
    assert audit.original.size == layers.stat().st_size
    assert result.original_cost.latency_ms > 0


def test_a_changed_weight_is_found_by_values_and_its_bundle_shows_it(layers, tmp_path):
    copy, bundle = renamed(scaled(graphs.layers(), "second", 1.01)), tmp_path / "fault.zip"
    (result,) = against(copy, layers, bundle=bundle).results
    assert (result.verdict, result.cause.kind) == ("diverged", "converter")
    assert (result.culprit.nodes, result.culprit.original) == (("n4",), ("e",))
    zipfile.ZipFile(bundle).extractall(tmp_path / "bundle")
    done = subprocess.run([sys.executable, tmp_path / "bundle/reproduce.py"], capture_output=True)
    assert done.returncode == 1


def test_the_provider_is_blamed_for_its_own_fault(layers, standin):
    env = standin(fault="is wrong", op="Softsign", factor=1.5)
    (result,) = against(renamed(graphs.layers()), layers, "cuda:fp32", env=env).results
    assert (result.verdict, result.faults[0].blame) == ("diverged", "provider")
    assert result.culprit.nodes == ("n3",)


def test_inputs_without_a_plain_match_are_refused(layers):
    other = graphs.model("(float[2] p, float[2] q) => (float[2] y) { y = Add(p, q) }")
    with pytest.raises(epaudit.EpauditError, match="no plain match"):
        against(other, layers)


def test_a_baseline_holds_a_copy_to_its_original(layers, tmp_path):
    epaudit.convert_to_fp16(layers, copy := tmp_path / "half.onnx")
    epaudit.record(copy, baseline := tmp_path / "half.epaudit", against=layers, targets="cpu")
    assert epaudit.verify(baseline).upgrade.safe
    onnx.save(
        scaled(onnx.load(copy), onnx.load(copy).graph.initializer[1].name, np.float16(2)), copy
    )
    audit = epaudit.verify(baseline, allow_model_change=True)
    assert (audit.exit_code, audit.results[0].cause.kind) == (1, "converter")


def test_verify_explains_a_changed_model_beside_the_recorded_one(layers, tmp_path):
    epaudit.record(layers, baseline := tmp_path / "model.epaudit", targets="cpu")
    changed = graphs.saved(tmp_path, scaled(graphs.layers(), "first", 1.1), "new.onnx")
    (result,) = epaudit.verify(baseline, changed, allow_model_change=True).results
    assert (result.verdict, result.culprit.nodes) == ("diverged", ("a",))


def test_without_an_explanation_a_copy_is_not_matched_with_its_original(tmp_path, monkeypatch):
    text = "(float[8] x) => (float[8] y) {{ a = Neg(x) y = {}(a) }}"
    original = graphs.saved(tmp_path, graphs.model(text.format("Tanh")))
    monkeypatch.setattr("epaudit.explain.copies.survey.anchors_of", None)
    copy = graphs.model(text.format("Softsign"))
    (result,) = epaudit.compare(copy, against=original, targets="cpu", explain=False).results
    assert (result.verdict, result.faults[0].blame, result.culprit) == (
        "diverged",
        "converter",
        None,
    )


def test_matching_compares_each_value_with_a_bounded_number_of_others(tmp_path, monkeypatch):
    def chain(wrong):
        steps = (f"v{i + 1} = Add(v{i}, {'b' if i == wrong else 'a'})" for i in range(900))
        text = f"(float[8] v0) => (float[8] v900) {{ {' '.join(steps)} }}"
        return graphs.model(text, a=graphs.normal(8) / 100, b=graphs.normal(8, seed=1))

    compared, distances = [], twins._distances
    monkeypatch.setattr(
        twins, "_distances", lambda a, b: compared.append(len(b)) or distances(a, b)
    )
    original = graphs.saved(tmp_path, chain(None))
    (result,) = epaudit.compare(chain(600), against=original, targets="cpu", samples=1).results
    assert result.culprit.nodes == ("v601",)
    assert max(compared) < 300


def quantised(model, folder):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    source, copy = graphs.saved(folder, model, "source.onnx"), folder / "int8.onnx"
    quantize_dynamic(source, copy, weight_type=QuantType.QUInt8)
    return copy


@pytest.mark.parametrize("is_swapped", [False, True])
def test_two_classes_of_thousands_that_an_int8_copy_has_swapped(tmp_path, is_swapped):
    text, w = (
        "(float[4, 64] x) => (float[4, 5000] logits) { logits = MatMul(x, w) }",
        graphs.normal(64, 5000),
    )
    original = graphs.saved(tmp_path, graphs.model(text, w=w))
    w[:, [17, 4000]] = w[:, [4000, 17] if is_swapped else [17, 4000]]
    audit = epaudit.compare(
        quantised(graphs.model(text, w=w), tmp_path), against=original, targets="cpu"
    )
    assert audit.exit_code == is_swapped


@pytest.mark.parametrize("shift", [0, 1])
def test_labels_that_an_int8_copy_has_shifted(tmp_path, shift):
    def detector(ids):
        return graphs.model(
            """(float[50, 64] x, float[50, 40] c) => (float[50, 5] y) {
                m = MatMul(x, w) s = Sigmoid(m) boxes = Mul(s, side) best = ArgMax<axis=1>(c)
                label = Gather(ids, best) y = Concat<axis=1>(boxes, label) }""",
            w=graphs.normal(64, 4) / 8,
            side=np.float32(640),
            ids=ids,
        )

    original = graphs.saved(tmp_path, detector(ids := np.arange(40, dtype="f4")))
    copy = quantised(detector(ids + shift), tmp_path)
    assert epaudit.compare(copy, against=original, targets="cpu").exit_code == shift


def test_a_clip_that_a_quantiser_has_taken_over_is_no_fault(tmp_path):
    """The quantiser gives the Clip's name to the value before it, and rounds a constant."""
    text = "(float[4, 64] x) => (float[4, 64] y) {{ b = Neg(bias) {} y = MatMul({}, w) }}"
    weights = {
        "bias": graphs.normal(64),
        "w": graphs.normal(64, 64),
        "low": np.float32(0),
        "top": np.float32(2),
    }
    original = graphs.model(text.format("s = Add(x, b) c = Clip(s, low, top)", "c"), **weights)
    rounded = """q = QuantizeLinear(b, fine, middle) r = DequantizeLinear(q, fine, middle)
        c = Add(x, r) n = QuantizeLinear(c, step, zero) d = DequantizeLinear(n, step, zero)"""
    grids = {
        "fine": np.float32(0.03),
        "middle": np.uint8(128),
        "step": np.float32(2 / 255),
        "zero": np.uint8(0),
    }
    copy = graphs.model(text.format(rounded, "d"), **weights, **grids)
    assert (
        epaudit.compare(copy, against=graphs.saved(tmp_path, original), targets="cpu").exit_code
        == 0
    )


def test_a_kernel_that_saturates_in_a_few_values_is_blamed_where_it_runs(tmp_path):
    weights, x = graphs.normal(256, 512) / 40, graphs.normal(32, 256)
    weights[:2, 7], x[3, :2] = 1, 6  # two large products, side by side
    text = "(float[n, 256] x) => (float[n, 512] y) { y = MatMul(x, w) }"
    original, copy = graphs.saved(tmp_path, graphs.model(text, w=weights)), tmp_path / "copy.onnx"
    quantize_dynamic(original, copy, weight_type=QuantType.QInt8)
    if abs(ort.InferenceSession(copy).run(None, {"x": x})[0] - x @ weights)[3, 7] < 1:
        pytest.skip("this processor does not saturate")
    asked = {"against": original, "targets": "cpu"}
    (fault,) = epaudit.compare(copy, {"x": x}, **asked).results[0].faults
    assert (fault.blame, fault.cause.kind) == ("provider", "kernel")
    precise = epaudit.compare(copy, {"x": x}, session={"session.x64quantprecision": 1}, **asked)
    assert not precise.results[0].verdict.fault


@pytest.mark.parametrize("step", [0.3, 0.004], ids=["coarse", "cut off"])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "unstable"), (1.1, "diverged")])
def test_a_fixed_grid_before_an_integer_product_is_rounding(tmp_path, step, factor, verdict):
    w = graphs.normal(64, 32)
    unit = abs(w).max() / 127
    head = "(float[16, 64] x) => (float[16, 32] y) { r = Tanh(x) "
    original = graphs.saved(tmp_path, graphs.model(head + "y = MatMul(r, w) }", w=w))
    copy = graphs.model(
        head + "q = QuantizeLinear(r, s, z) i = MatMulInteger(q, w, z, z) c = Cast<to=1>(i) "
        "y = Mul(c, both) }",
        w=(np.round(w / unit) + 128).astype(np.uint8),
        s=np.float32(step),
        z=np.uint8(128),
        both=np.float32(step * unit * factor),
    )
    assert against(copy, original).results[0].verdict == verdict
