"""Audits on an NVIDIA GPU."""

from collections.abc import Iterator

from benchmarks.bench import Bench, Row

CUDA = ("-t", "cuda", "--fp16")
WORK = (
    ("resnet50.onnx",),
    ("resnet50.onnx", "--quick"),
    ("minilm.onnx", *CUDA),
    ("minilm.onnx", *CUDA, "--quick"),
    ("distilgpt2.onnx", *CUDA, "--samples", "3"),
    ("minilm-int8.onnx", "-t", "cuda:fp32"),
    ("minilm-int8.onnx", "-t", "cuda:fp32", "--quick"),
    ("smollm2", *CUDA, "--tokens", "64", "--no-explain"),
    ("smollm2", *CUDA, "--tokens", "64"),  # it overflows at fp16
)


def gpu(bench: Bench) -> Iterator[Row]:
    for name, *flags in WORK:
        command = bench.compare(bench.models / name, *flags)
        yield bench.row(" ".join([name, *flags]), command, bench.repeats) | bench.found()
