"""A TensorRT engine is replayed as --engine would run it, on calls in the model's types."""

import numpy as np

from epaudit.backends import Runner, read_values
from epaudit.backends.planning import spelt
from epaudit.backends.target import Environment
from epaudit.backends.tensorrt.flags import NAME
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.model.load import Model
from epaudit.model.signature import input_slots, output_slots
from epaudit.model.values import Values, dtype_of, is_known
from epaudit.options import Options
from epaudit.programs.captured import CapturedSession


def engine_replay(
    runner: Runner, session: CapturedSession, environment: Environment, given: Options
) -> Options:
    """The reference runs in epaudit's own environment: the program's may have no ONNX Runtime."""
    engine = session.opening.engine
    assert engine
    if label := environment.label:
        runner.environments[label] = environment
    flags = {k: v for k, v in spelt(given.options).items() if k.startswith(f"{NAME}.")}
    flags |= {f"{NAME}.device": str(engine.device)} if engine.device else {}
    spec = session.opening.model.copy + ":fp16" * given.fp16 + f"@{label}" * bool(label)
    return replace(given, targets=(), engine=(spec,), fp16=False, against=None, options=flags)


def as_the_model_has(model: Model, values: Values, are_inputs: bool) -> Values:
    """TensorRT narrows some types, and drops an input that nothing reads."""
    slots = (input_slots if are_inputs else output_slots)(model.editable_graph())
    converted: Values = {}
    for slot in slots:
        if isinstance(value := values.get(slot.name), np.ndarray) and is_known(slot.dtype):
            with np.errstate(all="ignore"):
                converted[slot.name] = value.astype(dtype_of(slot.dtype))
        elif slot.name in values:
            converted[slot.name] = value
        elif are_inputs and not slot.overridable:
            shape = [size if isinstance(size, int) else 1 for size in slot.dims or ()]
            converted[slot.name] = np.zeros(shape, dtype_of(slot.dtype))
    return converted


def convert_calls(session: CapturedSession, model: Model) -> None:
    """In their files."""
    for call in session.calls:
        for file in (session.inputs(call), *[session.outputs(call)] * bool(call.outputs)):
            values = as_the_model_has(model, read_values(file), file == session.inputs(call))
            wire.write(converted := file.with_suffix(".converted"), values)
            converted.replace(file)
