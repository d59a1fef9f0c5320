"""Moves a graph to another opset, so that its nodes can stand among those of another graph."""

from contextlib import suppress

from onnx import ModelProto, version_converter

from epaudit.model import graph


def at_opset(model: ModelProto, opset: int) -> ModelProto:
    """Itself, if it has that opset or onnx cannot convert it."""
    if opset and graph.opset(model) not in (0, opset):
        with suppress(RuntimeError, version_converter.ConvertError):
            return version_converter.convert_version(model, opset)
    return model
