"""The part of a remedy that changes the model, on any backend."""

from collections.abc import Iterator

from epaudit.backends.target import Target
from epaudit.base import shape_text


def model_changes(before: Target, after: Target, how: str) -> Iterator[str]:
    """`how` says how a model that holds its own precisions is run, unless a later step does."""
    if words := [each.words for each in after.rewrites if each not in before.rewrites]:
        yield f"{', and '.join(words)}, as `epaudit fix` does"
    if after.keep is not None:
        then = f", and run that {how}" if how and not before.converts else ""
        yield f"epaudit.convert_to_fp16(model, 'fp16.onnx', keep={list(after.keep)}){then}"
    if after.widened:
        yield "epaudit.convert_to_fp32(model, 'fp32.onnx')"
    if after.shapes:
        fixed = ", ".join(
            f"{name!r} at {shape_text(shape)}" for name, shape in after.shapes.items()
        )
        yield f"fix {fixed}, as python -m onnxruntime.tools.make_dynamic_shape_fixed does"
