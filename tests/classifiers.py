"""Tiny classifiers of text, of features and of pictures, with copies that lose what a test asks."""

import json

import graphs
import numpy as np
import onnx
from onnx import TensorProto, helper

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "a", ",", "é"]
TEXT = """(int64[{batch}, {length}] input_ids, int64[{batch}, {length}] attention_mask,
    int64[{batch}, {length}] token_type_ids) => (float[{batch}, 2] logits) {{
    word = Gather(words, input_ids)
    kind = Gather(kinds, token_type_ids)
    both = Add(word, kind)
    real = Cast<to=1>(attention_mask)
    wide = Unsqueeze(real, last)
    kept = Mul(both, wide)
    logits = ReduceSum<keepdims=0>(kept, middle) }}"""


def of_text(folder, batch="batch", length="length", **config):
    """It says POSITIVE where a text has more of `good` than of `bad`."""
    folder.mkdir(exist_ok=True)
    words = np.zeros((len(WORDS), 2), np.float32)
    words[WORDS.index("good"), 1], words[WORDS.index("bad"), 0], words[2, 0] = 1, 1, 0.25
    weights = {"words": words, "kinds": np.zeros((2, 2), "f"), "last": [2], "middle": [1]}
    names = {"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}, "max_position_embeddings": 12}
    (folder / "config.json").write_text(json.dumps(names | config))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return graphs.saved(folder, graphs.model(TEXT.format(batch=batch, length=length), **weights))


def of_features(folder, classes=("no", "yes"), named=False):
    """As scikit-learn's converter writes one. It gives the second class where a exceeds b."""
    key, kind = (
        ("strings", TensorProto.STRING) if classes[0] == "no" else ("ints", TensorProto.INT64)
    )
    names = ["a__cm_", "b"] if named else ["X"]
    nodes = [
        helper.make_node("Concat", names, ["all"], axis=1),
        helper.make_node(
            "LinearClassifier",
            ["all"],
            ["output_label", "scores"],
            domain="ai.onnx.ml",
            coefficients=[-1.0, 1.0, 1.0, -1.0],
            intercepts=[0.0, 0.0],
            **{f"classlabels_{key}": classes},
        ),
        helper.make_node(
            "ZipMap",
            ["scores"],
            ["output_probability"],
            domain="ai.onnx.ml",
            **{f"classlabels_{key.replace('ints', 'int64s')}": classes},
        ),
    ]
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    zipped = helper.make_sequence_type_proto(helper.make_map_type_proto(kind, score))
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info(n, 1, [None, 2 // len(names)]) for n in names],
        [
            helper.make_tensor_value_info("output_label", kind, [None]),
            helper.make_value_info("output_probability", zipped),
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return graphs.saved(folder, helper.make_model(graph, opset_imports=opsets, ir_version=8))


def of_pictures(folder):
    """Its class is the brightest channel."""
    text = """(float[1, 3, 4, 4] x) => (float[1, 3] logits) {
        logits = ReduceMean<axes=[2, 3], keepdims=0>(x) }"""
    return graphs.saved(folder, graphs.model(text))


LAYERS, WIDTH = 5, 32


def with_a_copy(folder, steps, rows=600, levels=127):
    """A model, a copy with int8 weights, and samples that are labelled as the model answers.

    The copy rounds the input of each layer to its step, so a large one loses much, as do few
    `levels` for the weights.
    """
    weights = {
        f"w{n}": np.linalg.qr(graphs.normal(WIDTH, WIDTH, seed=n))[0] for n in range(LAYERS - 1)
    }
    weights[f"w{LAYERS - 1}"] = graphs.normal(WIDTH, 4) / 4
    names = ["x", *(f"h{n}" for n in range(1, LAYERS)), "logits"]
    head = f"(float[batch, {WIDTH}] x) => (float[batch, 4] logits)"
    plain, rounded, held = [], [], {"zero": np.uint8(128)}
    for n, step in enumerate(steps):
        scale = np.abs(weights[f"w{n}"]).max() / np.float32(levels)
        held[f"q{n}"] = np.round(weights[f"w{n}"].T / scale + 128).astype(np.uint8)
        held |= {f"step{n}": np.float32(step), f"s{n}": scale}
        plain.append(f"{names[n + 1]} = MatMul({names[n]}, w{n})")
        rounded.append(f"""i{n} = QuantizeLinear({names[n]}, step{n}, zero)
            r{n} = DequantizeLinear(i{n}, step{n}, zero)
            v{n} = DequantizeLinear(q{n}, s{n}, zero)
            {names[n + 1]} = Gemm<transB=1>(r{n}, v{n})""")
    onnx.save(graphs.model(f"{head} {{ {' '.join(plain)} }}", **weights), folder / "model.onnx")
    onnx.save(graphs.model(f"{head} {{ {' '.join(rounded)} }}", **held), folder / "copy.onnx")
    x = graphs.normal(4 * rows, WIDTH)
    scores = np.linalg.multi_dot([x, *weights.values()])
    is_clear = np.diff(np.sort(scores)[:, -2:])[:, 0] > 0.3
    x, labels = x[is_clear][:rows], scores.argmax(1)[is_clear][:rows]
    lines = [",".join([*map(str, row), str(label)]) for row, label in zip(x, labels, strict=True)]
    header = ",".join([*(f"f{n}" for n in range(WIDTH)), "label"])
    (folder / "rows.csv").write_text("\n".join([header, *lines]))
    return {"inputs": folder / "rows.csv", "against": folder / "model.onnx", "targets": "cpu"}
