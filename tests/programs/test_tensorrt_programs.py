"""Python programs on TensorRT's own API, with the stand-ins for that and for the driver."""

import textwrap

import graphs
import pytest
from graphs import normal
from standins.engine_files import engine_file

import epaudit

BERT = graphs.model(
    """(int64[5, 8] input_ids, int64[5, 8] attention_mask) => (float[5, 8, 4] y) {
        e = Gather(table, input_ids) m = Cast<to = 1>(attention_mask)
        u = Unsqueeze(m, last) y = Mul(e, u) }""",
    table=normal(50, 4),
    last=[2],
)
IDS = "ids, mask = np.arange(1, 41).reshape(5, 8), np.ones((5, 8), np.int64)"
TRACKER = graphs.model(
    "(float[1, 3, 12, 16] x) => (float[1, 2, 10, 14] y) { y = Conv(x, w) }", w=normal(2, 3, 3, 3)
)
FRAME = "frame = np.random.default_rng(0).random((1, 12, 16, 3), 'f')"
HALVED = graphs.model("(float[2, 16] x) => (float16[2, 16] y) { y = Cast<to = 10>(x) }")


@pytest.fixture
def program(app, standin, tmp_path):
    env = standin(tensorrt="8.5.3", op="Conv")

    def write(model, text, **notes):
        graphs.saved(tmp_path, model)
        engine_file(tmp_path / "a.engine", model, version="8.5.3", **notes)
        head = "from trt_program import *\nc = context_of('a.engine')\n"
        return app(head + textwrap.dedent(text), env)

    return write


def test_each_way_of_calling_is_judged_and_replayed_on_the_same_engine(only, program):
    text = """
        for rows in (2, 3):
            c.set_input_shape("x", (rows, 16))
            assert execute(c, x=upload(x(0, rows)), y=allocate(512))
        address = upload(x(1, 3))
        QUEUED.pop()()
        assert c.execute_v2([address, allocate(512)])
    """
    command = program(graphs.layers(), text, shapes={"x": [[1, 16], [4, 16], [8, 16]]})
    audit = only(command, model="model.onnx", keep="kept", output="kept")
    assert (audit.exit_code, audit.samples, audit.warnings) == (0, 3, ())
    assert audit.application.ways == ("execute_async_v3", "execute_v2")
    assert [r.target for r in audit.results] == ["application", "model.engine"]
    assert not audit.fingerprint.findings
    engine = f"kept/model/model.engine@{command[0]}"
    assert epaudit.verify("kept/model.epaudit", engine=engine, quick=True).exit_code == 0
    assert only(command, model="model.onnx", against="kept", quick=True).exit_code == 0
    found = epaudit.run(command)
    assert (found.exit_code, "with --model" in found.conclusion) == (3, True)


@pytest.mark.parametrize(
    "call",
    [
        "execute(c, input_ids=upload(ids), attention_mask=upload(mask), y=allocate(640))",
        "execute(c, input_ids=upload(ids + 1), attention_mask=upload(mask * 1), y=allocate(640))",
        "execute(c, input_ids=upload(ids + 1, 160), attention_mask=upload(mask * 1, 160), y=allocate(640))",  # noqa: E501
        "a, b = map(Tensor, (ids, mask)); execute(c, input_ids=a.data_ptr(), attention_mask=b.data_ptr(), y=allocate(640))",  # noqa: E501
    ],
    ids=["arrays", "temporaries", "cut short", "on the GPU"],
)
def test_int64_ids_in_an_int32_binding_are_named(only, program, call):
    audit = only(program(BERT, f"{IDS}\n{call}"), model="model.onnx", quick=True)
    own, replay = audit.results
    assert (audit.exit_code, audit.application.blame, replay.verdict.clean) == (1, "calling", True)
    assert "'input_ids' is int64 in the program, and int32 in the engine" in own.cause.summary
    assert "read each value as two" in own.cause.summary


@pytest.mark.parametrize("blanks", ["", "ids[:, 1::2] = 0"])
def test_ids_that_are_converted_pass_even_with_blanks_between_them(only, program, blanks):
    given = "input_ids=upload(ids.astype('i')), attention_mask=upload(mask.astype('i'))"
    command = program(BERT, f"{IDS}\n{blanks}\nexecute(c, {given}, y=allocate(640))")
    audit = only(command, model="model.onnx", quick=True)
    assert (audit.exit_code, audit.warnings) == (0, ())


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ("upload(view)", "strides"),
        ("(held := Tensor(view)).data_ptr()", "strides"),
        ("upload(np.ascontiguousarray(view))", None),
        ("(held := Tensor(view.copy())).data_ptr()", None),
        ("upload(held := view.astype(float, 'C'))", "type"),
    ],
)
def test_a_tensor_that_is_not_as_the_engine_takes_it_is_named(only, program, given, kind):
    text = f"{FRAME}\nview = frame.transpose(0, 3, 1, 2)\nexecute(c, x={given}, y=allocate(1120))"
    own, replay = only(program(TRACKER, text), model="model.onnx", quick=True).results
    assert (own.cause and own.cause.kind, own.verdict.fault) == (kind, bool(kind))
    assert replay.verdict.clean


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ("(y := Tensor(np.zeros((2, 16), 'f'))).data_ptr()", 1),
        ("allocate((y := np.empty((2, 16), 'f')).nbytes)", 1),
        ("(y := Tensor(np.zeros((2, 16), 'e'))).data_ptr()", 0),
        ("allocate((y := np.empty((2, 16), 'e')).nbytes)", 0),
        ("allocate(128)", 0),  # with room to spare
    ],
)
def test_an_output_buffer_of_the_wrong_type_is_named(only, program, output, code):
    command = program(HALVED, f"execute(c, x=upload(held := x(0)), y={output})")
    audit = only(command, model="model.onnx", quick=True)
    assert audit.exit_code == code
    assert (
        not code or "'y' is float32 in the program, and float16" in audit.results[0].cause.summary
    )


def test_a_wrong_engine_is_blamed_and_the_right_model_is_picked(only, program, tmp_path):
    text = f"{FRAME}\nexecute(c, x=upload(frame.reshape(1, 3, 12, 16)), y=allocate(1120))"
    command = program(TRACKER, text, factor=1.5)
    other = graphs.model("(float[1, 3, 12, 16] x) => (float[1, 3, 12, 16] y) { y = Neg(x) }")
    audit = only(command, model=[graphs.saved(tmp_path, other, "b.onnx"), "model.onnx"], quick=True)
    assert (audit.exit_code, audit.model.name) == (1, "model.onnx")
    assert "The engine is at fault" in audit.conclusion


def test_an_engine_of_unknown_precision_is_inconclusive_until_fp16_is_given(only, program):
    model = graphs.model("(float[2, 16] x) => (float[2, 16] y) { y = Neg(x) }")
    command = program(model, "execute(c, x=upload(x(0)), y=allocate(128))", rounds=True)
    audit = only(command, model="model.onnx", quick=True)
    assert (audit.exit_code, {r.fix[-11:] for r in audit.results}) == (3, {"give --fp16"})
    assert only(command, model="model.onnx", quick=True, fp16=True).exit_code == 0


def test_an_output_of_unknown_size_is_found_through_the_programs_allocator(only, program):
    text = """
        class Allocator(trt.IOutputAllocator):
            def reallocate_output(self, name, memory, size, alignment):
                return allocate(size)
            def notify_shape(self, name, shape):
                pass
        c.set_output_allocator("y", Allocator())
        assert execute(c, x=upload(x(0).clip(0)))
    """
    model = graphs.model("(float[2, 16] x) => (int64[2, n] y) { y = NonZero(x) }")
    audit = only(program(model, text), model="model.onnx", quick=True)
    assert (audit.exit_code, audit.results[0].verdict) == (0, "identical")


def test_a_cuda_graph_is_left_alone_and_is_no_pass(only, program):
    text = "for stream in (STREAM, RECORDING): execute(c, stream, x=upload(x(0)), y=allocate(64))"
    audit = only(program(HALVED, text), model="model.onnx", quick=True)
    assert audit.exit_code == 3 and "through a CUDA graph were not captured" in audit.warnings[0]
    assert audit.conclusion.startswith("Inconclusive. application and model.engine match")
