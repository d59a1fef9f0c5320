"""A rewrite that is offered as a remedy computes what the model did."""

import graphs
import numpy as np
import onnxruntime as ort
import pytest
from graphs import normal

from epaudit.model import forms
from epaudit.model.cutting import Cutter, tapped
from epaudit.model.scaling import scalable, scaled_down

X = {"x": normal(2, 4, 8)}


def values_of(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip((v.name for v in session.get_outputs()), session.run(None, X), strict=True))


def model_of(nodes, opset=17, **weights):
    model = graphs.model(f"(float[2, 4, 8] x) => (float y) {{ {nodes} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def edited(rewrite, model):
    names = [*values_of(tapped(model)), "x", *(each.name for each in model.graph.initializer)]
    return rewrite.edit(model, dict.fromkeys(names, "float32"))


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("op", ["Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"])
def test_a_reduction_in_its_other_form(op, opset, keepdims):
    axes = ">(e, axes)" if opset >= 18 else ", axes=[0, -1]>(e)"
    model = model_of(f"e = Exp(x) y = Reduce{op}<keepdims={keepdims}{axes}", opset, axes=[0, -1])
    other = edited(forms.equal(f"Reduce{op}"), model)
    assert f"Reduce{op}" not in {node.op_type for node in other.graph.node}
    np.testing.assert_allclose(values_of(other)["y"], values_of(model)["y"], 1e-5, strict=True)


@pytest.mark.parametrize("op", ["Softplus", "ReduceLogSumExp"])
def test_only_the_naive_form_overflows(op):
    model = model_of(f"e = Mul(x, gain) y = {op}(e)", gain=np.float32(100))
    naive, equal = (values_of(edited(form(op), model))["y"] for form in (forms.naive, forms.equal))
    np.testing.assert_allclose(equal, values_of(model)["y"], 1e-5, 1e-6)
    assert np.isinf(naive).any()


WEIGHTS = {
    "big": np.float32(3e4),
    "w": 300 * normal(8, 8),
    "bias": 100 * normal(8),
    "ones": np.ones(8, "f"),
    "two": np.float32(2),
    "kernel": 300 * normal(4, 4, 1),
    "four": 100 * normal(4),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "a = MatMul(x, w) s = Pow(a, two) v = ReduceMean<axes=[-1]>(s) d = Sqrt(v) y = Div(a, d)",
        "a = MatMul(x, w) s = Mul(a, a) t = Add(s, bias) y = Div(t, big)",
        "a=MatMul(x, w) b=MatMul(a, w) c=Add(b, a) y=LayerNormalization<epsilon=1e9>(c, ones)",
        "a = MatMul(x, w) b = Conv(a, kernel, four) c = Relu(b) d = Div(c, big) y = Softmax(d)",
        "a = MatMul(x, w) b = Mul(a, big) c = Mul(b, b) d = Sqrt(c) y = Div(d, big)",
    ],
)
def test_scaling_keeps_the_outputs_and_leaves_nothing_beyond_fp16(nodes):
    model = model_of(nodes, **WEIGHTS)
    before = values_of(tapped(model))
    peaks = scalable(Cutter(model), {n: float(np.abs(v).max()) for n, v in before.items()})
    after = values_of(tapped(edited(scaled_down(peaks), model)))
    assert peaks and max(np.abs(value).max() for value in after.values()) < 65504
    np.testing.assert_allclose(after["y"], before["y"], 1e-5)


@pytest.mark.parametrize("last", ["y = Softmax(b)", "y = Neg(b)"])
def test_a_value_that_must_be_handed_on_whole_is_not_scaled(last):
    model = model_of(f"a = MatMul(x, w) b = Mul(a, big) {last}", **WEIGHTS)
    peaks = {name: float(np.abs(value).max()) for name, value in values_of(tapped(model)).items()}
    assert scalable(Cutter(model), peaks) == {}


def test_a_mean_of_no_rows_divides_by_nothing():
    model = model_of("e = Slice(x, none, none) y = ReduceMean(e, axes)", 18, none=[0], axes=[-1])
    assert values_of(edited(forms.equal("ReduceMean"), model))["y"].shape == (0, 4, 1)
