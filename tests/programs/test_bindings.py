"""What a model really saw of bound memory, and when its outputs are there."""

import pytest

BY_ADDRESS = """
s = ort.InferenceSession("model.onnx", providers=[CPU])
def bound(array):
    (b := s.io_binding()).bind_input("x", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    b.bind_output("y")
    return b
"""


@pytest.mark.parametrize(
    ("loop", "warns"),
    [
        ("b = bound(held := x(n)); held[:] = x(n + 9)", True),  # as a freed block that is reused
        ("b = b if n else bound(held := x(9)); held[:] = x(n)", False),
        ("b = bound(held := x(n) * 0); held[:] = x(n)", False),
    ],
)
def test_memory_that_changes_under_its_binding_is_warned_of(only, app, loop, warns):
    audit = only(app(f"{BY_ADDRESS}for n in range(3): {loop}; s.run_with_iobinding(b)"), quick=True)
    assert (audit.exit_code, ["it was freed" in w for w in audit.warnings]) == (0, [True] * warns)


def test_an_input_that_a_device_copied_is_judged_as_it_was_bound(only, app, standin):
    text = """
        s = ort.InferenceSession("model.onnx", providers=[CUDA])
        b, held = s.io_binding(), x(0)
        b.bind_output("y")
        for n in range(1, 30):
            b.bind_cpu_input("x", held)
            held[:] = x(n)  # for the next call
            s.run_with_iobinding(b)
    """
    audit = only(app(text, standin()), quick=True, max_calls=16)
    assert (audit.exit_code, audit.application.blame) == (0, "none")
    assert "the model saw the earlier values" in audit.warnings[0]


def test_outputs_are_read_once_the_device_has_finished(only, app, standin, tmp_path):
    (tmp_path / "slow.py").write_text("""
import fake_runtime as fake
pending, compute = [], fake.FakeSession.compute
def begun(self, *arguments, **keywords):
    pending.extend((array * 0, array) for array in compute(self, *arguments, **keywords))
    return [early for early, _ in pending[-1:]]
def finish(self):
    for early, late in pending:
        early[:] = late
fake.FakeSession.compute, fake.FakeBinding.synchronize_outputs = begun, finish
""")
    text = """
        import slow
        s, options = ort.InferenceSession("model.onnx", providers=[CUDA]), ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        (b := s.io_binding()).bind_cpu_input("x", x(0))
        b.bind_output("y")
        s.run_with_iobinding(b, options)
        b.synchronize_outputs()
    """
    audit = only(app(text, standin()), quick=True)
    assert audit.exit_code == 0
    assert "whether the program waits for the device" in audit.coverage.not_checked
