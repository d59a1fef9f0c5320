"""The model that a session really ran: with the weights that it was given, or uncompiled."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from onnx import ModelProto, numpy_helper

from epaudit.backends import Runner, read_values
from epaudit.backends.planning import plan_network
from epaudit.backends.worker.capture.models import stamp_of
from epaudit.base import EpauditError, listed
from epaudit.judge.spread import flatten
from epaudit.model import graph
from epaudit.model.load import Model, data_names, load_model
from epaudit.model.signature import input_slots
from epaudit.model.skeleton import point_at
from epaudit.options import Options
from epaudit.programs.captured import CapturedModel, CapturedSession
from epaudit.programs.engines import as_the_model_has
from epaudit.programs.refills import distance_from

_GIVEN = "given-weights.bin"
_INLINE_BYTES = 1 << 20  # larger ones go in that file, since a graph holds 2 GB at most


class Unchecked(EpauditError):
    """Nothing is wrong with a session, and yet it cannot be audited."""


def model_of(runner: Runner, session: CapturedSession, options: Options) -> Model:
    """Only its own runtime can run what was compiled, so a file of --model stands for that."""
    if engine := session.opening.engine:
        what = "it is a TensorRT engine"
        return _behind(runner, session, what, engine.inputs, engine.outputs, options)
    model = _opened(runner, session.opening.model)
    if not (model.proto and any(node.op_type == "EPContext" for node in model.proto.graph.node)):
        return model
    inputs = [slot.name for slot in input_slots(model.proto)]
    outputs = [value.name for value in model.proto.graph.output]
    what = f"{model.path.name} was compiled for one provider"
    return _behind(runner, session, what, inputs, outputs, options)


def _opened(runner: Runner, model: CapturedModel) -> Model:
    """The user's own file while that is unchanged, and otherwise the copy."""
    stamps = ((Path(file), stamp) for file, stamp in model.stamps.items())
    is_same = model.path and all(file.exists() and stamp_of(file) == was for file, was in stamps)
    is_usable = is_same and (str(model.path).isprintable() or not Path(model.copy).exists())
    path = Path(model.path if model.path and is_usable else model.copy)  # Python's API needs UTF-8
    if not path.exists():
        raise EpauditError(
            f"{model.path} changed after it was opened, and was too large to copy; leave it in "
            "place until the program ends"
        )
    return load_model(_with_weights(runner, path, model.weights) if model.weights else path)


def _behind(
    runner: Runner,
    session: CapturedSession,
    what: str,
    inputs: Collection[str],
    outputs: Collection[str],
    options: Options,
) -> Model:
    """Of several with those inputs and outputs, the one that answers most like the program."""
    if not options.model:
        raise Unchecked(f"{what}; name the ONNX file behind it with --model")

    def fits(model: Model) -> bool:
        graph = model.editable_graph().graph
        has_inputs = set(inputs) <= {value.name for value in graph.input}
        return has_inputs and set(outputs) <= {value.name for value in graph.output}

    def distance(model: Model) -> float:
        if not (call := next((each for each in session.calls if each.outputs), None)):
            return 0
        given = runner.save(as_the_model_has(model, read_values(session.inputs(call)), True))
        got = as_the_model_has(model, read_values(session.outputs(call)), False)
        return distance_from(runner, plan_network(runner, model, options), given, got)

    if not (fitting := list(filter(fits, map(load_model, dict.fromkeys(options.model))))):
        raise Unchecked(
            f"{what}, and no file of --model takes {listed(inputs)} and gives "
            f"{listed(outputs)}; name the one that does"
        )
    return min(fitting, key=distance) if fitting[1:] else fitting[0]


def _with_weights(runner: Runner, path: Path, weights: Sequence[str]) -> Path:
    if (content := path.read_bytes())[4:8] == b"ORTM":
        raise EpauditError(
            f"{path.name} is in the .ort format, so the weights that the program added cannot be "
            "put into it; have the program open the .onnx file"
        )
    proto, given = ModelProto.FromString(content), read_values(map(Path, weights))
    (folder := runner.store.new_path("")).mkdir()
    for tensor in (each for each in graph.all_tensors(proto) if each.name in given):
        tensor.CopyFrom(numpy_helper.from_array(flatten(given[tensor.name]).array, tensor.name))
        if len(data := tensor.raw_data) > _INLINE_BYTES:
            with (folder / _GIVEN).open("ab") as store:
                point_at(tensor, _GIVEN, store.tell(), store.write(data))
    (whole := folder / path.name).write_bytes(proto.SerializeToString())
    for name in data_names(whole) - {_GIVEN}:
        if (file := path.parent / name).is_file() and ".." not in Path(name).parts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    return whole
