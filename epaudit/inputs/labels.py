"""Reads the right answers as the user wrote them: in a column, a file, a list or folders' names."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from epaudit.base import EpauditError, counted, listed
from epaudit.inputs.columns import is_index, is_name_of_labels, looks_like_labels
from epaudit.inputs.formats import is_readable, read_file
from epaudit.inputs.rows import Row
from epaudit.inputs.tables import SUFFIXES, Table, is_table, read_table
from epaudit.options import Options

FOLDERS = "folders"
_ARRAYS = (".npy", ".npz", ".json")


def label_column(options: Options) -> str:
    """The name that --labels gives, if it is that of a column, or of an array among the inputs."""
    given = options.labels
    if not isinstance(given, str) or os.path.isfile(given) or names_folders(options):  # noqa: PTH113
        return ""
    if given.lower().endswith((*SUFFIXES, *_ARRAYS)):
        raise EpauditError(f"--labels: there is no file {given}; check the path")
    return given


def names_folders(options: Options) -> bool:
    """Whether --labels says that each file lies in a folder that is named after its class."""
    paths = (Path(each) for each in options.inputs if isinstance(each, str | os.PathLike))
    folders = [path.resolve() for path in paths if path.is_dir()]
    given = options.labels
    return bool(folders) and (
        isinstance(given, str)
        and (given in (FOLDERS, "folder") or Path(given).resolve() in folders)
    )


def folder_of(row: Row) -> str:
    return PurePosixPath(row.name).parent.name


def labels_for(rows: Sequence[Row], options: Options) -> list[str]:
    """One for each of the rows, which are in their order. It is empty where a row has none."""
    given = options.labels
    if names_folders(options):
        return list(map(folder_of, rows))
    if column := label_column(options):
        if not any(row.label for row in rows):
            raise EpauditError(
                f"--labels: {column!r} is no file, and the inputs have no labels under that name; "
                f"give a file, a column, or `{FOLDERS}` for the names of the files' folders"
            )
        return [row.label for row in rows]
    labels = _in_file(Path(given), rows) if isinstance(given, str) else as_texts(given, "--labels")
    if len(labels) < len(rows) or (len(labels) > len(rows) and not options.samples):
        raise EpauditError(
            f"--labels has {counted(len(labels), 'label')}, and the inputs have "
            f"{counted(len(rows), 'sample')}; give one for each, in the same order"
        )
    return labels[: len(rows)]


def as_texts(labels: Any, source: str) -> list[str]:
    """Of a list or an array. Rows that are all zero but for a one give the place of that."""
    array = np.atleast_1d(np.asarray(labels, object))
    if array.ndim == 2 and array.shape[1] > 1 and ((array == 1).sum(1) == 1).all():
        array = (array == 1).argmax(1)
    if array.size != len(array) or any(isinstance(item, list | dict) for item in array.flat):
        raise EpauditError(f"{source} has several values for a sample; give one class for each")
    items = (item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist())
    return ["" if item is None or item != item else str(item).strip() for item in items]


def _in_file(path: Path, rows: Sequence[Row]) -> list[str]:
    if is_table(path):
        return _in_table(read_table(path), rows)
    if path.suffix.lower() not in _ARRAYS:
        raise EpauditError(f"--labels takes {', '.join((*SUFFIXES, *_ARRAYS))}; convert {path}")
    found = list(read_file(path))
    if len(found) == 1 and (by_file := _by_file(rows, *zip(*found[0].items(), strict=True))):
        return by_file
    labels = []
    for arrays in found:
        names = [name for name in arrays if len(arrays) == 1 or is_name_of_labels(name)]
        if len(names) != 1:
            raise EpauditError(f"{path} holds {listed(arrays)}; save the labels as `labels`")
        labels += as_texts(arrays[names[0]], str(path))
    return labels


def _in_table(table: Table, rows: Sequence[Row]) -> list[str]:
    """By the files' names where a column has those, and else in their order."""
    if len(table.columns) == 1:
        cells = [line.cells[0] for line in table]
        if all(" " in cell for cell in cells):  # as in `cat.jpg 281`
            pairs = zip(*(cell.rsplit(" ", 1) for cell in cells), strict=True)
            if by_file := _by_file(rows, *pairs):
                return by_file
        return _with_top(table, 0, cells, len(rows))
    columns = list(zip(table.columns, *(line.cells for line in table), strict=True))
    files = next((n for n, cells in enumerate(columns) if _by_file(rows, cells, cells)), None)
    others = [n for n in range(len(columns)) if n != files and not is_index(table, n)]
    found = [n for n in others if looks_like_labels(table, n)] or others
    if len(found) != 1:
        raise EpauditError(
            f"--labels: {table.name} has the columns {listed(table.columns)}; call the one with "
            "the labels `label`, and check that another has the name of every file"
        )
    if files is not None:
        return _by_file(rows, columns[files], columns[found[0]])
    for column in (n for n in range(len(columns)) if n != found[0]):
        if any(
            PurePosixPath(row.name).name in columns[column] for row in rows[:20] if _is_file(row)
        ):
            raise EpauditError(
                f"--labels: {table.name} names some of the files, and not all of them once; give "
                "each file one line"
            )
    return list(columns[found[0]][1:])


def _with_top(table: Table, column: int, cells: list[str], count: int) -> list[str]:
    """A lone column may have a header or not, and its first line alone cannot always say which."""
    if table.columns[column] == "1":
        return cells[is_name_of_labels(cells[0]) and cells[0] not in cells[1:] :]
    is_label = len(cells) + 1 == count and not looks_like_labels(table, column)
    return [table.columns[column]] * is_label + cells


def _is_file(row: Row) -> bool:
    return is_readable(Path(row.name))


def _by_file(
    rows: Sequence[Row], files: Sequence[str] = (), labels: Sequence[Any] = ()
) -> list[str]:
    """Nothing, unless each row's file is among the `files`: by its path, name or stem."""
    known = dict(zip((file.strip().replace("\\", "/") for file in files), labels, strict=True))
    paths = [PurePosixPath(row.name) for row in rows]
    for keys in ([*map(str, paths)], [p.name for p in paths], [p.stem for p in paths]):
        if max(Counter(keys).values()) == 1 and known.keys() >= set(keys):
            return as_texts([known[key] for key in keys], "--labels")
    return []
