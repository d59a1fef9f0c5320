import base64
import io
import json
import pickle

import graphs
import numpy as np
import pytest
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import save_file

import epaudit
from epaudit.base.parsing import parse_shapes
from epaudit.inputs.samples import Sampler
from epaudit.inputs.sizes import PLANS
from epaudit.model.signature import input_slots
from epaudit.options import options_for

X = graphs.normal(1, 3, 4, 4)
PICTURES = graphs.model("(float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y) { y = Neg(x) }")
TOKENS = graphs.model(
    """(int64[batch, seq] ids, int64[batch, total] attention_mask,
        int64[batch, seq] position_ids, float[batch, 2, past, 4] past_key)
    => (float[batch, seq, 4] y) { y = Gather(table, ids) }""",
    table=graphs.normal(50, 4),
)


def samples(model, *sources, **request):
    sampler = Sampler(model, input_slots(model), options_for("compare", inputs=sources, **request))
    return list(sampler.samples(PLANS[0]))


def polygraphy(array):
    np.save(buffer := io.BytesIO(), array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def write_test_data(path):
    (path / "test_data_set_0").mkdir(parents=True)
    (path / "test_data_set_0/input_0.pb").write_bytes(
        numpy_helper.from_array(X).SerializeToString()
    )
    (path / "test_data_set_0/output_0.pb").write_bytes(
        numpy_helper.from_array(-X).SerializeToString()
    )


WRITERS = {
    "a.npz": lambda path: np.savez(path, x=X),
    "a.npy": lambda path: np.save(path, X),
    "a.bin": X.tofile,
    "a.json": lambda path: path.write_text(json.dumps({"x": X.tolist()}), encoding="utf-8-sig"),
    "utf16.json": lambda path: path.write_text(json.dumps(X.tolist()), encoding="utf-16"),
    "polygraphy.json": lambda path: path.write_text(json.dumps([{"x": polygraphy(X)}])),
    "a.safetensors": lambda path: save_file({"x": X}, path),
    "a.py": lambda path: path.write_text(f"def load_data():\n    yield {{'x': {X.tolist()}}}"),
    "folder": write_test_data,
}


def test_the_pictures_that_regions_are_from_are_in_the_batch():
    model = graphs.model(
        """(float[2, 1, 8, 8] x, float[16, 4] regions, int64[16] which) => (float[16, 1, 1, 1] y) {
            y = RoiAlign(x, regions, which) }"""
    )
    assert set(samples(model)[0].values["which"]) == {0, 1}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_array(tmp_path, name):
    WRITERS[name](tmp_path / name)
    for source in (tmp_path / name, f"x={tmp_path / name}"):
        (sample,) = samples(PICTURES, source)
        np.testing.assert_array_equal(sample.values["x"], X, strict=True)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "folder"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(epaudit.EpauditError, match=name):
        samples(PICTURES, path)


@pytest.mark.parametrize(
    ("given", "note"),
    [
        ({"x": X[0]}, "batch axis added"),
        ({"x": X.astype(np.float64)}, "float64 converted to float32"),
        ({"x": X.astype(">f4")}, "byte order swapped"),
        ({"other": X}, "'other' renamed"),
    ],
)
def test_what_is_adapted_is_said(given, note):
    (sample,) = samples(PICTURES, given)
    assert np.array_equal(sample.values["x"], X)
    assert note in sample.inputs[0].origin


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (
            PICTURES,
            {"x": X.transpose(0, 2, 3, 1)},
            "takes float32 nx3x4x4, but the array has the shape 1x4x4x3",
        ),
        (PICTURES, {"x": X.astype(float) * 1e300}, "would change"),
        (PICTURES, {"a": X, "b": X}, "holds 'a', 'b'"),
        (TOKENS, {"ids": np.full((1, 4), 1.5)}, "1.5, which would change"),
        (TOKENS, {"tokens": np.ones((1, 4), int)}, "holds 'tokens'"),
    ],
)
def test_what_is_ambiguous_or_lossy_is_refused(model, given, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        samples(model, given)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.savez(tmp_path / "a.npz", x=np.array([Trap()]))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npz", "a.pkl"):
        with pytest.raises(epaudit.EpauditError, match="pickle"):
            samples(PICTURES, tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_sizes_past_the_limits_are_refused_before_any_allocation(tmp_path):
    with pytest.raises(epaudit.EpauditError, match="limit of 2 GiB"):
        samples(PICTURES, dims={"n": [10**12]})
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        )
    with pytest.raises(epaudit.EpauditError, match="limit of 4 GiB"):
        samples(PICTURES, tmp_path / "a.npy")


def test_a_folder_of_pictures_states_what_was_done(tmp_path):
    for name, red in (("10.png", 255), ("9.png", 0)):
        Image.new("RGB", (20, 10), (red, 0, 51)).save(tmp_path / name)
    first, second = samples(PICTURES, tmp_path, image_scale="-1:1", image_channels="bgr")
    assert (first.values["x"][0, 2, 0, 0], second.values["x"][0, :, 0, 0].tolist()) == (
        -1,
        pytest.approx([-0.6, -1, 1]),
    )
    assert "stretched to 4x4, BGR, NCHW, scaled to -1..1" in first.inputs[0].origin


def test_generated_tokens_exercise_a_decoder():
    values = samples(TOKENS)[0].values
    (batch, length), past = values["ids"].shape, values["past_key"].shape[2]
    assert min(length, past) > 1
    assert set(values["ids"].flat) == set(range(50))
    assert values["attention_mask"].shape == (batch, past + length)
    assert values["position_ids"][0].tolist() == list(range(past, past + length))


def test_what_is_left_out_is_generated_to_match():
    values = samples(TOKENS, {"ids": np.ones((5, 7), np.int32)})[0].values
    assert (values["ids"].dtype, values["position_ids"].shape, len(values["past_key"])) == (
        np.int64,
        (5, 7),
        5,
    )


def test_generation_is_seeded_and_obeys_its_flags():
    request = {"shapes": {"x": (5, 3, 4, 4)}, "ranges": {"x": (7, 8)}, "samples": 2}
    first, second, again, _, other, _ = (
        s.values["x"] for seed in (1, 1, 2) for s in samples(PICTURES, seed=seed, **request)
    )
    assert (first.shape, first.min() >= 7, first.max() <= 8) == ((5, 3, 4, 4), True, True)
    assert [np.array_equal(first, array) for array in (again, second, other)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x=1x3", {"x": (1, 3)}),
        ("x:1x3,y:2", {"x": (1, 3), "y": (2,)}),
        ("x:[1,3,224,224]", {"x": (1, 3, 224, 224)}),
        ("'input:0':1x3", {"input:0": (1, 3)}),
        ("input:0:1x3", {"input:0": (1, 3)}),
        ("input:0=[]", {"input:0": ()}),
    ],
)
def test_shapes_in_every_spelling(text, shapes):
    assert parse_shapes([text]) == shapes


@pytest.mark.parametrize("name", ["saved.npz", "saved.json"])
def test_saved_inputs_are_what_was_used(tmp_path, name):
    epaudit.compare(TOKENS, targets="cpu", samples=2, save_inputs=tmp_path / name)
    for made, read in zip(
        samples(TOKENS, samples=2), samples(TOKENS, tmp_path / name), strict=True
    ):
        np.testing.assert_equal(made.values, read.values)


def test_a_sequence_comes_from_test_data(tmp_path):
    model = graphs.model("(seq(float[2]) x) => (float[n] y) { y = ConcatFromSequence<axis=0>(x) }")
    (tmp_path / "input_0.pb").write_bytes(
        numpy_helper.from_list(
            [X[0, 0, 0, :2]] * 3, "x", helper.SequenceProto.TENSOR
        ).SerializeToString()
    )
    assert epaudit.compare(model, tmp_path, targets="cpu").results[0].outputs[0].shape == (6,)


OUTPUTS = {
    "trtexec.json": [
        {"name": "y", "dimensions": "1x3x4x4", "values": [float(f"{v:.6g}") for v in -X.ravel()]}
    ],
    "polygraphy.json": {
        "lst": [
            [
                "trt",
                [
                    {
                        "outputs": {
                            "y": {"values": polygraphy(-X), "polygraphy_class": "LazyArray"}
                        },
                        "polygraphy_class": "IterationResult",
                    }
                ],
            ]
        ],
        "polygraphy_class": "RunResults",
    },
}


@pytest.mark.parametrize("name", [*OUTPUTS, "y.bin", "folder"])
def test_outputs_from_other_tools_are_judged(tmp_path, name):
    writers = {"y.bin": (-X).tofile, "folder": write_test_data}
    writers.get(name, lambda path: path.write_text(json.dumps(OUTPUTS[name])))(tmp_path / name)
    for x, clean in ((X, True), (X * 1.001, False)):
        audit = epaudit.compare(PICTURES, {"x": x}, outputs=tmp_path / name, targets="cpu")
        assert (audit.results[-1].target, audit.results[-1].verdict.clean) == ("external", clean)


def test_every_ordinary_picture_in_a_folder_is_a_sample(tmp_path):
    (folder := tmp_path / "pictures" / "cats").mkdir(parents=True)
    for name in ("../_DSC1.jpg", "../b.jfif", "../c.avif", "d.png"):
        Image.new("RGB", (8, 8)).save(folder / name)
    for name in ("labels.csv", ".DS_Store", "Thumbs.db"):
        (folder / name).write_text("no picture")
    audit = epaudit.compare(PICTURES, folder.parent, targets="cpu")
    assert audit.samples == 4
    assert (
        "1 file among the inputs gave no sample, and was left out: 'labels.csv'" in audit.warnings
    )


@pytest.mark.parametrize(
    ("data", "like"),
    [
        (np.random.default_rng(0).standard_normal(48).tobytes(), "float64"),
        (X.astype(float).tobytes(), "float64"),
        (np.arange(1.0, 49).tobytes(), "float64"),
        (np.arange(48).tobytes(), "int64"),
        (np.arange(48, dtype="i4").tobytes(), "int32"),
        (b"0.25, -1.5e-3\r\n " * 12, "text"),
        (("0.25 1.5 " * 20).encode("utf-16")[:192], "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_bytes_of_another_type_are_named(tmp_path, data, like):
    (tmp_path / "x.bin").write_bytes(data)
    with pytest.raises(epaudit.EpauditError, match=f"not look like float32.*like {like}"):
        samples(PICTURES, tmp_path / "x.bin")


@pytest.mark.parametrize("scale", [0, 1, 255, 1e-20, 1e30])
def test_raw_float32_of_any_size_is_read(tmp_path, scale):
    (x := X * np.float32(scale)).tofile(tmp_path / "x.bin")
    assert (samples(PICTURES, tmp_path / "x.bin")[0].values["x"] == x).all()


def test_too_many_samples_are_refused_before_any_is_converted(tmp_path, monkeypatch):
    (tmp_path / "x.json").write_text(json.dumps([{"x": [1.0]}] * 10_001))
    monkeypatch.delattr(Sampler, "_sample")
    with pytest.raises(epaudit.EpauditError, match="more than 10000 samples"):
        samples(PICTURES, tmp_path / "x.json")
