"""The reference may lack a node or have it wrong, and so may onnx.reference."""

import graphs
import numpy as np
import pytest
from graphs import normal

import epaudit
from epaudit.backends.spec.backend import is_same_gap
from epaudit.backends.spec.corrections import by_the_book

DILATED = graphs.model(
    """(float[1, 2, 10, 10] x) => (float[1, 4, 10, 10] y) {
        r = Relu(x) wide = Conv<auto_pad="SAME_UPPER", dilations=[2, 2]>(r, w) y = Tanh(wide) }""",
    w=normal(4, 2, 3, 3) / 4,
)
PADDED = graphs.model(
    """(float[1, 2, 10, 10] x) => (float[1, 4, 10, 10] y) {
        r = Relu(x) wide = Conv<pads=[2, 2, 2, 2], dilations=[2, 2]>(r, w) y = Tanh(wide) }""",
    w=normal(4, 2, 3, 3) / 4,
)
TIES = graphs.model(
    """(float[1, 2, 30, 40] x) => (float[1, 2, 9, 12] y) {
        y = Resize<nearest_mode="round_prefer_ceil">(x, , , sizes) }""",
    sizes=np.array([1, 2, 9, 12]),
)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "noise"), (1.01, "diverged")])
def test_a_node_that_the_cpu_lacks_is_answered_by_the_specification(factor, verdict):
    inputs = {"x": normal(1, 2, 10, 10)}
    (y,) = by_the_book(PADDED, inputs)
    audit = epaudit.compare(DILATED, inputs, outputs={"y": y * np.float32(factor)}, targets="cpu")
    assert [result.verdict for result in audit.results] == ["skipped", verdict]
    assert "the model is valid, but the CPU provider lacks wide (Conv)" in audit.warnings[0]
    assert audit.warnings[0].endswith("Give it explicit pads")


def test_a_node_that_the_cpu_cannot_load_is_named():
    model = graphs.model(
        """(float[2, 5, 3] x) => (float[2, 5, 1, 4] y) {
            y = LSTM<hidden_size=4, layout=1>(x, w, r) }""",
        w=normal(1, 16, 3),
        r=normal(1, 16, 4),
    )
    audit = epaudit.compare(model, targets="cpu")
    assert (audit.exit_code, "lacks y (LSTM)" in audit.warnings[0]) == (3, True)


LEAST = graphs.model("(uint16[4] a, uint16[4] b) => (uint16[4] y) { y = Min(a, b) }")


@pytest.mark.parametrize(
    ("said", "is_fault"),
    [
        ("Provider type for Min node with name '' is not set.", False),
        ("Failed to find kernel for Min(13) (node:'' ep:'CPUExecutionProvider').", False),
        ("Provider type for Max node with name '' is not set.", True),
    ],
)
def test_what_no_provider_has_is_no_fault_in_cudas_words_either(said, is_fault):
    assert is_same_gap("Could not find an implementation for Min(13)", said) != is_fault


@pytest.mark.gpu
def test_what_neither_cuda_nor_the_cpu_has_is_not_checked():
    assert epaudit.compare(LEAST, targets="cuda:fp32").exit_code == 3


def test_what_one_model_lacks_is_not_laid_to_the_next(tmp_path):
    for name, model in (("a", LEAST), ("b", DILATED)):
        graphs.saved(tmp_path, model, f"{name}.onnx")
    first, second = epaudit.compare(tmp_path, targets="cpu", quick=True).audits
    assert ["(Min)" in each for each in first.warnings] == [True]
    assert ["(Conv)" in each for each in second.warnings] == [True]


def test_a_valid_model_that_nothing_runs_is_inconclusive():
    model = graphs.model(
        """(double[1, 1, 8, 8] x, double[1, 5] rois) => (double[1, 1, 2, 2] y) {
            y = MaxRoiPool<pooled_shape=[2, 2]>(x, rois) }"""
    )
    audit = epaudit.compare(model, targets="cpu")
    assert (audit.exit_code, "the model is valid" in audit.conclusion) == (3, True)


def test_the_reference_is_questioned_with_no_flags():
    (result,) = epaudit.compare(TIES, targets="cpu").results
    assert (result.verdict, result.cause.kind) == ("diverged", "shared")
    assert "exact ties" in result.culprit.arbiter
    assert epaudit.compare(TIES, targets="cpu", quick=True).exit_code == 0


@pytest.mark.parametrize("quick", [False, True])
def test_the_rows_say_which_side_is_wrong(quick):
    inputs = {"x": normal(1, 2, 30, 40)}
    right = {"y": by_the_book(TIES, inputs)[0]}
    audit = epaudit.compare(TIES, inputs, outputs=right, targets="cpu", quick=quick)
    assert [result.verdict for result in audit.results] == ["diverged", "identical"]
    assert "The reference is wrong, and external is right" in audit.conclusion


def test_a_right_target_is_clean_beside_a_wrong_reference_even_with_no_explanation():
    inputs = {"x": normal(1, 2, 30, 40)}
    right = {"y": by_the_book(TIES, inputs)[0]}
    audit = epaudit.compare(TIES, inputs, outputs=right, targets="cpu", explain=False)
    assert [result.verdict for result in audit.results] == ["diverged", "identical"]
    assert "The reference is wrong, and external is right" in audit.conclusion


def test_a_pool_at_the_edge_is_as_pytorch_has_it():
    model = graphs.model(
        """(float[1, 1, 3, 3] x) => (float[1, 1, 2, 2] y) {
            y = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1,
                count_include_pad=1>(x) }""",
        opset=19,
    )
    inputs = {"x": np.arange(9, dtype="f4").reshape(1, 1, 3, 3)}
    assert by_the_book(model, inputs)[0].ravel().tolist() == [2, 3.5, 6.5, 8]
    divided_by_four = {"y": np.float32([[[[2, 1.75], [3.25, 2]]]])}
    cpu, given = epaudit.compare(model, inputs, outputs=divided_by_four, targets="cpu").results
    assert (cpu.verdict.clean, given.cause.kind) == (True, "outside")


@pytest.mark.parametrize(
    ("op", "right"), [("AveragePool", [3, 4, 5]), ("MaxPool", [4, 6, 6]), ("MaxPool", [2])]
)
def test_a_dilated_pool_must_keep_the_length_that_same_promises(op, right):
    """The CPU provider gives one value too few: none at all, for the last of these."""
    model = graphs.model(
        f"""(float[1, 1, n] x) => (float[1, 1, m] y) {{
            y = {op}<auto_pad="SAME_UPPER", kernel_shape=[3], dilations=[2], strides=[2]>(x) }}""",
        opset=19,
    )
    inputs = {"x": np.arange(1, 2 * len(right) + 1, dtype="f4")[None, None]}
    given = {"y": np.float32([[right]])}
    cpu, external = epaudit.compare(model, inputs, outputs=given, targets="cpu").results
    assert (cpu.verdict, cpu.cause.kind, external.verdict.clean) == ("diverged", "shared", True)


def test_it_decides_nothing_on_a_form_that_is_unproven(standin):
    model = graphs.model(
        """(float[1, 1, 6, 6] x) => (float[1, 1, 3, 3] y) {
            y = LpPool<kernel_shape=[2, 2], strides=[2, 2]>(x) }""",
        opset=18,
    )
    (result,) = epaudit.compare(model, targets="cuda", env=standin(fault="is wrong")).results
    assert (result.verdict, result.culprit.wrong_side) == ("diverged", "unknown")
    assert result.culprit.arbiter.startswith("the two disagree")
