"""An int8 text classifier on many sentences, beside bare sessions on the very same batches."""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.bench import Bench, Row
from benchmarks.measuring import Command

_WORDS = {
    0: ["dull", "tedious", "clumsy", "lifeless", "predictable", "hollow", "silly"],
    1: ["moving", "witty", "gripping", "warm", "inventive", "graceful", "honest"],
}
_PARTS = ["the plot", "its cast", "the score", "every scene", "the ending", "the script"]
QUANTISE = """
import sys
from onnxruntime.quantization import QuantType, quantize_dynamic
quantize_dynamic(sys.argv[1], "int8.onnx", weight_type=QuantType.QUInt8)
"""
# As epaudit does, it sorts the texts by their lengths, and puts up to 256 tokens in a call.
BARE = """
import csv, sys, numpy, onnxruntime, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2])
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
texts = [row["text"] for row in csv.DictReader(open("sentences.csv"))]
batches = [[]]
for ids in sorted((list(each.ids) for each in tokenizer.encode_batch(texts)), key=len):
    batches += [[]] * ((len(batches[-1]) + 1) * len(ids) > 256)
    batches[-1].append(ids)
for model in (sys.argv[1], "int8.onnx"):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for rows in batches:
        ids = numpy.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        session.run(None, {"input_ids": ids, "attention_mask": (ids > 0).astype("int64")})
"""


def sentences(bench: Bench) -> Iterator[Row]:
    original, tokenizer = (bench.models / "sst2" / n for n in ("model.onnx", "tokenizer.json"))
    bench.once([sys.executable, "-c", QUANTISE, original])
    flags = ["-t", "cpu", "--inputs", "sentences.csv", "--labels", "label"]
    tools: dict[str, list[Command]] = {
        "bare sessions": [[sys.executable, "-c", BARE, original, tokenizer]],
        "epaudit": [bench.compare(bench.folder / "int8.onnx", "--against", original, *flags)],
    }
    for count in (1_000, 10_000):
        lines = ["text,label", *_made_up(count)]
        (bench.folder / "sentences.csv").write_text("\n".join(lines), encoding="utf-8")
        yield from bench.rows(f"{count:,} sentences", tools, 1)


def _made_up(count: int) -> Iterator[str]:
    """Of one to seven clauses, most of which agree with the label."""
    random = np.random.default_rng(0)
    for label in random.integers(2, size=count).tolist():
        moods = [
            label if random.random() < 0.8 else 1 - label for _ in range(random.integers(1, 8))
        ]
        clauses = (f"{random.choice(_PARTS)} is {random.choice(_WORDS[mood])}" for mood in moods)
        yield f"{' and '.join(clauses)} .,{label}"
