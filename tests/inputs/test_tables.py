"""Text, tables and sounds as inputs: the arrays that the model is given."""

import json
import sys

import classifiers
import graphs
import numpy as np
import onnx
import pytest

from epaudit import EpauditError
from epaudit.base import replace
from epaudit.inputs.samples import Sampler
from epaudit.inputs.sizes import PLANS
from epaudit.model.load import load_model
from epaudit.model.signature import input_slots
from epaudit.options import options_for

pytest.importorskip("tokenizers", reason="needs the text extra")

TOKENS = [[2, 7, 4, 8, 6, 3], [2, 5, 9, 3, 0, 0]]


def sampler(model, *inputs, **keywords):
    options = replace(options_for("compare", inputs=inputs, **keywords), beside=(model,))
    proto = load_model(model).proto
    return Sampler(proto, input_slots(proto), options)


def samples(model, *inputs, **keywords):
    return list(sampler(model, *inputs, **keywords).samples(PLANS[0]))


def written(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.fixture
def model(tmp_path):
    return classifiers.of_text(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a good , film\nbad é\n"),
        ("a.txt", "\ufeffa good , film\r\n\r\n  \r\nbad é"),
        ("a.txt", "a good , film\t1\nbad é\t0\n"),
        ("a.txt", "text\tlabel\r\na good , film\t1\r\nbad é\t0\r\n".encode("utf-16")),
        ("a.csv", 'id,Review ,label\nx1,"a good , film",pos\n,,\nx2,bad é,neg\n'),
        ("a.csv", ',anything,stars\n0,"a good ,\nfilm",5\n1,bad é,1\n'),
        ("a.csv", "sep=;\nsentence;label;\na good , film;1;\nsentence;label;\nbad é;0;\n"),
        ("a.csv", '"a good , film",1\nbad é,0\n'),
        ("a.CSV", 'words\n"a good , film"\nbad é\n'),
        ("a.tsv", 'sentence\tlabel\n"a good , film"\t1\nbad é\t0\n'),
        ("a.jsonl", '{"n": 1, "text": "a good , film"}\n\n{"text": "bad \\u00e9"}\n'),
        ("a.tsv", 'sentence,label\n"a good , film",1\nbad é,0\n'),
        ("a.csv", 'text,,label\n"a good , film",0,1\nbad é,1,0\n'),
        ("a.jsonl", '"a good , film"\n"bad é"\n'),
    ],
)
def test_text_is_the_same_however_it_is_kept(model, tmp_path, name, text):
    (sample,) = samples(model, written(tmp_path, name, text))
    assert sample.values["input_ids"].tolist() == TOKENS
    assert sample.values["attention_mask"].tolist() == [[1] * 6, [1] * 4 + [0] * 2]
    assert [row.name for row in sample.origin.rows] == ["a good , film", "bad é"]


def test_a_quotation_mark_in_a_tsv_is_part_of_its_sentence(model, tmp_path):
    file = written(tmp_path, "a.tsv", 'text\tlabel\n" good film\t1\nbad film "\t0\n')
    assert [r.name for r in samples(model, file)[0].origin.rows] == ['" good film', 'bad film "']


@pytest.mark.parametrize(
    ("header", "named"), [("sentence1,sentence2", ()), ("x,z", ("X", "z")), ("x,z", "x,z")]
)
def test_a_pair_has_its_token_types(model, tmp_path, header, named):
    file = written(tmp_path, "a.csv", f"{header}\ngood film,bad a\n")
    (sample,) = samples(model, file, text_column=named)
    assert sample.values["input_ids"].tolist() == [[2, 4, 6, 3, 5, 7, 3]]
    assert sample.values["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1]]


def test_a_long_text_is_cut_before_its_last_mark_and_counted(model):
    made = sampler(model, prompt=["good " * 10, "bad " * 40])
    (sample,) = made.samples(PLANS[0])
    assert sample.values["input_ids"].tolist() == [[2, *[4] * 10, 3], [2, *[5] * 10, 3]]
    assert made.gatherer.left_out == ["1 text was cut to the model's 12 tokens"]


def test_fixed_sizes_are_filled(tmp_path):
    model = classifiers.of_text(tmp_path, batch=2, length=5)
    first, second = samples(model, prompt=["good", "bad", "a film"])
    assert first.values["input_ids"].tolist() == [[2, 4, 3, 0, 0], [2, 5, 3, 0, 0]]
    assert (second.values["input_ids"].shape, len(second.origin.rows)) == ((2, 5), 1)


def test_padding_is_on_the_side_that_the_tokenizer_says(model):
    (model.parent / "tokenizer_config.json").write_text('{"padding_side": "left"}')
    assert samples(model, prompt=["good film", "bad"])[0].values["input_ids"][1, 0] == 0


def test_a_model_without_a_mask_gets_no_padding(model):
    text = "(int64[n, m] input_ids) => (float[n, m] y) { y = Cast<to=1>(input_ids) }"
    found = samples(graphs.saved(model.parent, graphs.model(text)), prompt=["a", "a a", "bad"])
    assert [each.values["input_ids"].shape for each in found] == [(2, 3), (1, 4)]


def test_every_row_is_in_one_batch_with_others_of_its_length(model, tmp_path):
    file = written(tmp_path, "a.txt", "\n".join("good " * (1 + n % 9) for n in range(3000)))
    found = samples(model, file)
    assert sorted(row.number for each in found for row in each.origin.rows) == list(range(3000))
    masks = np.concatenate([each.values["attention_mask"].ravel() for each in found])
    assert len(found) < 100 and masks.mean() > 0.98
    assert [len(s.origin.rows) for s in samples(model, file, batch=4, samples=6)] == [4, 2]


@pytest.mark.parametrize(
    ("name", "text", "keywords", "words"),
    [
        ("a.csv", "text\ngood, film\n", {}, "line 2: it has 2 cells"),
        ("a.csv", "My reviews,,\ntext,label,n\ngood,1,1\n", {}, "title above the header"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', {}, "line 2: its quotes"),
        ("a.csv", "text\né\n".encode("cp1252"), {}, "not in UTF-8"),
        ("a.csv", "text\n", {}, "holds no rows"),
        ("a.csv", "x,z\ngood film,bad film\n", {}, "pick one with --text-column"),
        ("a.csv", "x,z\n1,2\n", {}, "takes text"),
        ("a.csv", "text\ngood\n", {"text_column": "txt"}, "did you mean text"),
        ("a.jsonl", '{"text": "good"}\n{"text": \n', {}, "line 2 is not JSON"),
        ("a.txt", "good", {"tokenizer": "absent"}, "--tokenizer: there is no file"),
    ],
)
def test_what_is_unclear_is_named(model, tmp_path, name, text, keywords, words):
    with pytest.raises(EpauditError, match=words):
        samples(model, written(tmp_path, name, text), **keywords)


def test_a_missing_tokenizer_or_package_is_named(model, tmp_path, monkeypatch):
    moved = (model.parent / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    with pytest.raises(EpauditError, match="give --tokenizer"):
        samples(model, prompt="good")
    assert samples(model, prompt="good", tokenizer=tmp_path)[0].values["input_ids"][0, 1] == 4
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(EpauditError, match=r"epaudit\[text\]"):
        samples(model, prompt="good", tokenizer=moved)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n-3,\n",
        ",a,name,b,label\n0,1.5,x,2,1\n1,-3,y,NA,0\n",
        "id;a;b\n7;1,5;2\n8;-3;\n",
        "1.5,2\n-3,nan\n",
        "0,1\n1.5,2\n-3,nan\n",
    ],
)
def test_a_matrix_takes_the_columns_of_numbers(tmp_path, text):
    (sample,) = samples(classifiers.of_features(tmp_path), written(tmp_path, "a.csv", text))
    np.testing.assert_array_equal(sample.values["X"], np.float32([[1.5, 2], [-3, np.nan]]))


def test_a_matrix_follows_the_names_in_the_models_metadata(tmp_path):
    model = onnx.load(classifiers.of_features(tmp_path))
    model.metadata_props.add(key="feature_names", value='["a", "b"]')
    (sample,) = samples(graphs.saved(tmp_path, model), written(tmp_path, "a.csv", "b,c,a\n1,2,3"))
    assert sample.values["X"].tolist() == [[3, 1]]


def test_inputs_take_the_columns_of_their_names(tmp_path):
    model = classifiers.of_features(tmp_path, named=True)
    (sample,) = samples(model, written(tmp_path, "a.csv", "B,other,a (cm)\n1,2,3\n"))
    assert {name: v.tolist() for name, v in sample.values.items()} == {"a__cm_": [[3]], "b": [[1]]}
    with pytest.raises(EpauditError, match="no column for 'b'"):
        samples(model, written(tmp_path, "a.csv", "a (cm),c\n1,2\n"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('a,b\n1,2\n"1,234",2\n', "line 3: '1,234' in the column 'a'"),
        ("a;b\n1,5;2\n1.234;2\n", "line 3: '1.234'"),
        ("a,b,c\n1,2,3\n", "3 columns of numbers"),
    ],
)
def test_no_number_is_guessed(tmp_path, text, words):
    with pytest.raises(EpauditError, match=words):
        samples(classifiers.of_features(tmp_path), written(tmp_path, "a.csv", text))


def test_a_sound_becomes_samples_or_a_spectrogram(tmp_path):
    soundfile = pytest.importorskip("soundfile", reason="needs the text extra")
    tone = np.sin(np.arange(8000) / 5)[:, None].repeat(2, 1) / 4
    soundfile.write(sound := tmp_path / "a.flac", tone, 8000)
    config = tmp_path / "preprocessor_config.json"
    config.write_text(json.dumps({"do_normalize": True, "sampling_rate": 16000}))
    model = graphs.saved(tmp_path, graphs.model("(float[n, m] x) => (float[n, m] y) {y = Neg(x)}"))
    heard = samples(model, sound)[0].values["x"]
    assert (heard.shape, heard.std()) == ((1, 16000), pytest.approx(1, abs=1e-3))
    text = "(float[n, 80, 3000] input_features) => (float[n, 80, 3000] y) {y = Neg(input_features)}"
    model = graphs.saved(tmp_path, graphs.model(text))
    assert samples(model, prompt=sound)[0].values["input_features"].shape == (1, 80, 3000)
    config.write_text('{"feature_extractor_type": "ASTFeatureExtractor"}')
    with pytest.raises(EpauditError, match="save its features"):
        samples(model, sound)
