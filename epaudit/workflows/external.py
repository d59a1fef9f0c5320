"""Judges outputs that were made elsewhere: by a native engine, an application or PyTorch."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from epaudit.backends import Run, Runner, Workload, read_values
from epaudit.backends.planning import parse_precision, target_named
from epaudit.backends.worker import wire
from epaudit.base import EpauditError, listed, replace
from epaudit.inputs import images
from epaudit.inputs.adapt import fit_type, to_array
from epaudit.inputs.sources import Gatherer, Given, read_declared
from epaudit.judge import Case
from epaudit.model.signature import Slot
from epaudit.model.values import Value, name_of
from epaudit.options import Options

EXTERNAL = "external"


def external_runs(runner: Runner, case: Case, options: Options) -> tuple[Run, ...]:
    """The outputs that the user gave, as a run that epaudit did not make; or nothing."""
    is_int8 = options.outputs_precision.lower() == "int8"
    precision = "fp32" if is_int8 else parse_precision(options.outputs_precision)
    made_at = replace(target_named("cpu", {}), precision=precision, is_int8=is_int8)
    made_at = replace(made_at, label=EXTERNAL, required=True)
    if not options.outputs:
        return ()
    if case.generated:
        raise EpauditError(
            "--outputs can only be judged on the inputs that made them; give them all with --inputs"
        )
    answers = case.answers.outputs
    names = list(wire.manifest(answers[0]))
    gatherer = Gatherer([Slot(name, "undefined", None) for name in names], "output")
    files, count, changes, unchecked = [], 0, dict[str, None](), dict[str, None]()
    for count, gathered in enumerate(gatherer.samples(options.outputs), 1):
        if count <= len(answers):
            expected = read_values(answers[count - 1], gathered)
            values = {n: _fitted(n, given, expected[n]) for n, given in gathered.items()}
            files.append(runner.save(values))
            changes.update({f"{n!r}: {c}": None for n, g in gathered.items() for c in g.changes})
            unchecked.update({name: None for name in names if name not in values})
    if count != len(answers):
        raise EpauditError(
            f"--outputs holds {count} samples, but --inputs holds {len(answers)}; give one "
            "set of outputs for each"
        )
    notes = list(changes)
    if unchecked:
        notes.append(f"not given, and so not checked: {listed(unchecked)}")
    notes += gatherer.left_out
    return (Run(made_at, Workload(case.workload.samples), tuple(files), notes=tuple(notes)),)


def _fitted(name: str, given: Given, expected: Value) -> Value:
    """A file format's own loss of type or batch axis is undone. Any other mismatch is a verdict."""
    value = given.value
    if isinstance(value, Path) and value.suffix.lower() == ".pb" and isinstance(expected, list):
        value = read_declared(value, Slot(name, "undefined", None, "sequence"))
    if isinstance(expected, list) and isinstance(value, list) and len(value) == len(expected):
        items = (Given(item, given.source, given.changes) for item in value)
        return [_fitted(name, item, like) for item, like in zip(items, expected, strict=True)]
    if not isinstance(expected, np.ndarray):
        raise EpauditError(
            f"{given.source}: {name!r} is not a tensor or a list of them, as the model's is; "
            "leave it out"
        )
    slot = Slot(name, name_of(expected), expected.shape)
    if isinstance(value, Path):
        if value.suffix.lower() in images.SUFFIXES:
            raise EpauditError(
                f"{given.source}: a picture has lost the output's values; save it as .npy"
            )
        value = read_declared(value, slot)
    array = to_array(value, slot)
    if array.dtype.kind in "OVmM" and name_of(expected) != "string" and array.dtype.isbuiltin != 2:
        array = fit_type(array, slot, given.changes)
    with suppress(EpauditError):
        array = fit_type(array, slot, given.changes if hasattr(value, "dtype") else [])
    only_axes_are_lost = array.ndim <= 1 or (1, *array.shape) == expected.shape
    if array.shape != expected.shape and array.size == expected.size and only_axes_are_lost:
        given.changes.append("batch axis added" if array.ndim > 1 else "reshaped from a flat array")
        return array.reshape(expected.shape)
    return array
