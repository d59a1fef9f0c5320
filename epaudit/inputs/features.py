"""Gives the columns of a table to the inputs of a model, as scikit-learn's converters name them."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto

from epaudit.base import EpauditError, counted, listed
from epaudit.inputs.columns import is_index, looks_like_labels
from epaudit.inputs.rows import Batch, Row
from epaudit.inputs.tables import Line, Table, is_number
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of, is_float

BATCH_ROWS = 256

Feeds = Mapping[Slot, Sequence[int]]  # the positions of the columns that each input takes


def width_of(slot: Slot) -> int | None:
    """The values that it takes of each row, where that is fixed."""
    sizes = [size for size in (slot.dims or "??")[1:] if isinstance(size, int)]
    return math.prod(sizes) if slot.dims and len(sizes) == len(slot.dims) - 1 else None


def named_columns(table: Table, slots: Sequence[Slot]) -> Feeds:
    """Of the inputs that each take one value of a row, those that have a column of their name."""
    single = (slot for slot in slots if slot.kind == "tensor" and width_of(slot) == 1)
    return {slot: [found] for slot in single if (found := table.find(slot.name)) is not None}


def feature_names(model: ModelProto | None) -> list[str]:
    """Those in its metadata, as a JSON list or between commas. No converter writes them unasked."""
    entries = model.metadata_props if model else ()
    text = next((entry.value for entry in entries if entry.key == "feature_names"), "")
    with suppress(ValueError, TypeError):
        return [str(name) for name in json.loads(text)]
    return [name.strip() for name in text.split(",") if name]


def matrix_columns(table: Table, slot: Slot, labels: int | None, names: Sequence[str]) -> list[int]:
    """For a model's only input: by the `names` of its features, or else in the table's order."""
    width = width_of(slot)
    if len(names) == width and table.columns[0] != "1":
        return [table.position(name, "the model names its features") for name in names]
    every = [n for n, name in enumerate(table.columns) if n != labels and name]
    numeric = [n for n in every if slot.dtype == "string" or table.share(n, _is_text) < 0.5]
    unlabelled = [n for n in numeric if labels is not None or not looks_like_labels(table, n)]
    plain = [n for n in unlabelled if not is_index(table, n)]
    for found in (plain, unlabelled, numeric):
        if found and width in (None, len(found)):
            return found
    raise EpauditError(
        f"{slot.name!r} takes {slot}, and {table.name} has {counted(len(plain), 'column')} of "
        f"numbers: {listed(table.columns[n] for n in plain)}; keep the model's features alone, in "
        "its order, and name a column of labels with --labels"
    )


def _is_text(cell: str) -> bool:
    return not is_number(cell) and not any(map(str.isdigit, cell))


def batches(
    table: Table, feeds: Feeds, lines: Iterable[tuple[Row, Line]], size: int | None
) -> Iterator[Batch]:
    """A batch of fixed size is filled with its last row."""
    heights = (slot.dims[0] for slot in feeds if slot.dims)
    height, stream = next((each for each in heights if isinstance(each, int)), 0), iter(lines)
    while some := list(itertools.islice(stream, height or size or BATCH_ROWS)):
        filled = [line for _, line in (*some, *some[-1:] * (height - len(some)))]
        values = {slot.name: _array(table, filled, slot, feeds[slot]) for slot in feeds}
        yield Batch(values, tuple(row for row, _ in some))


def _array(table: Table, lines: Sequence[Line], slot: Slot, columns: Sequence[int]) -> Array:
    cells = [[_value(table, line, column, slot) for column in columns] for line in lines]
    array = np.array(cells, object if slot.dtype == "string" else dtype_of(slot.dtype))
    return array.reshape(len(lines), *slot.dims[1:]) if slot.dims and width_of(slot) else array


def _value(table: Table, line: Line, column: int, slot: Slot) -> str | float:
    if slot.dtype == "string":
        return line.cells[column]
    number = table.number(line, column)
    if is_float(slot.dtype):
        return number
    limits = np.iinfo(np.uint8 if slot.dtype == "bool" else dtype_of(slot.dtype))
    if not (limits.min <= number <= limits.max and number == int(number)):
        raise EpauditError(
            f"{table.name}, line {line.number}: {slot.name!r} takes {slot.dtype}, and the column "
            f"{table.columns[column]!r} has {line.cells[column][:40]!r}; give a whole number"
        )
    return int(number)
