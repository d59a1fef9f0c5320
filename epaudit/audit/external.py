"""Judges outputs that were made elsewhere: by a native engine, an application or PyTorch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from epaudit.audit.case import Case
from epaudit.audit.context import Context
from epaudit.audit.tally import Tally
from epaudit.errors import EpauditError
from epaudit.model.inputs import images
from epaudit.model.inputs.adapt import fit_type, to_array
from epaudit.model.inputs.request import Source, listed
from epaudit.model.inputs.sources import Gatherer, Given, read_declared
from epaudit.model.signature import Slot
from epaudit.model.values import Value, name_of
from epaudit.records import Precision, TargetResult
from epaudit.runtime import wire
from epaudit.runtime.transport import read_values

EXTERNAL = "external"


def judge_external(
    context: Context, case: Case, sources: Sequence[Source], precision: Precision
) -> TargetResult:
    if case.generated:
        raise EpauditError(
            "--outputs can only be judged on the inputs that made them; give them all with --inputs"
        )
    names = list(wire.manifest(case.samples[0].expected))
    gatherer = Gatherer([Slot(name, "undefined", None) for name in names], "output")
    tally, changes = Tally(case, context.judge, precision, keep_all=False), dict[str, None]()
    count, unchecked = 0, dict[str, None]()
    for count, gathered in enumerate(gatherer.samples(sources), 1):
        if count <= len(case.samples):
            expected = read_values(case.samples[count - 1].expected, gathered)
            values = {
                name: _fitted(name, given, expected[name]) for name, given in gathered.items()
            }
            tally.add(count - 1, context.bench.save(values), set(values))
            changes.update({f"{n!r}: {c}": None for n, g in gathered.items() for c in g.changes})
            unchecked.update({name: None for name in names if name not in values})
    if count != len(case.samples):
        raise EpauditError(
            f"--outputs holds {count} samples, but --inputs holds {len(case.samples)}; give one "
            "set of outputs for each"
        )
    notes = [*tally.notes(), *changes]
    if unchecked:
        notes.append(f"not given, and so not checked: {listed(unchecked)}")
    if gatherer.ignored:
        notes.append(f"the model has no output for {listed(gatherer.ignored)}, which was left out")
    return TargetResult(
        target=EXTERNAL,
        verdict=tally.worst.verdict,
        reason=tally.reason(),
        outputs=tally.outputs(context.pictures),
        precision=precision,
        required=True,
        symptom=tally.worst.symptom,
        sample=tally.worst_sample,
        samples=tuple(tally.samples) if count > 1 else (),
        notes=tuple(notes),
    )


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
