"""Reads a table or a list of texts, a row at a time. Knows nothing of the model."""

import csv
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from epaudit.base import EpauditError, counted, listed, suggestion

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
MAX_ROWS = 1_000_000
_HEAD = 200  # rows, from which the kind of each column is told
_LONGEST_CELL, _LONGEST_NAME = 1 << 24, 4  # characters, and words
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0?,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?")
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none", "?"), math.nan)
_WORDS |= {"true": 1, "false": 0, "inf": math.inf, "-inf": -math.inf}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Line(NamedTuple):
    """One row, and where it stands in its file."""

    number: int
    cells: Sequence[str]


class Table:
    """`lines` gives the rows anew each time. Without a header, the columns are 1, 2 and so on."""

    def __init__(self, name: str, columns: Sequence[str], lines: Callable[[], Iterable[Line]]):
        self.name, self.columns, self._lines = name, list(columns), lines
        self.head = list(itertools.islice(self, _HEAD))
        if not self.head:
            raise EpauditError(f"{name} holds no rows; check the file")

    def __iter__(self) -> Iterator[Line]:
        width = len(self.columns)
        for count, (number, cells) in enumerate(self._lines(), 1):
            if len(cells) < width or any(cells[width:]):
                raise EpauditError(
                    f"{self.name}, line {number}: it has {counted(len(cells), 'cell')}, and the "
                    f"first line has {width}; remove any title above the header or note below the "
                    "rows, and put a cell that holds the separator in quotes"
                )
            if count > MAX_ROWS:
                raise EpauditError(f"{self.name} has over {MAX_ROWS:,} rows; give --samples N")
            yield Line(number, cells[:width])

    def find(self, name: str) -> int | None:
        """The position of a column. Case and punctuation only count where two are alike."""
        for spelt in (str, plain_name):
            found = [n for n, column in enumerate(self.columns) if spelt(column) == spelt(name)]
            if found[1:]:
                raise EpauditError(f"{self.name} has two columns {name!r}; rename one of them")
            if found:
                return found[0]
        return None

    def position(self, name: str, flag: str) -> int:
        """Of a column that the user has named with this flag."""
        if (found := self.find(name)) is None:
            advice = suggestion(name, self.columns) or f"it has {listed(self.columns)}"
            raise EpauditError(f"{flag}: {self.name} has no column {name!r}; {advice}")
        return found

    def share(self, column: int, test: Callable[[str], object]) -> float:
        """Of the filled cells at the top of a column, those that pass."""
        cells = [line.cells[column] for line in self.head if line.cells[column]]
        return sum(bool(test(cell)) for cell in cells) / max(1, len(cells))

    def number(self, line: Line, column: int) -> float:
        """NaN where it is missing."""
        cell = line.cells[column]
        mark, other = (",", ".") if self._has_decimal_commas else (".", ",")
        if _NUMBER.fullmatch(cell) and other not in cell:
            return int(cell) if cell.lstrip("+-").isdigit() else float(cell.replace(mark, "."))
        if cell.lower() in _WORDS:
            return _WORDS[cell.lower()]
        raise EpauditError(
            f"{self.name}, line {line.number}: {cell[:40]!r} in the column "
            f"{self.columns[column]!r} is no plain number; write it as in 1234{mark}5"
        )

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """1,234 alone does not say so."""
        return any(_DECIMAL_COMMA.fullmatch(cell) for line in self.head for cell in line.cells)


def plain_name(name: str) -> str:
    """Converters put underscores for the spaces and brackets in a column's name."""
    return re.sub(r"[\W_]", "", name).casefold()


def is_number(cell: str) -> bool:
    """Or a word that stands for one, or for its absence."""
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _WORDS


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def table_of(name: str, texts: Sequence[str]) -> Table:
    valid = (text.encode(errors="replace").decode() for text in texts)
    lines = [Line(number, [text]) for number, text in enumerate(valid, 1)]
    return Table(name, ["1"], lambda: lines)


def read_table(path: Path) -> Table:
    """Empty rows are skipped. A .txt file is one column, unless every line has the same tabs."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _of_objects(path)
    tabs = set() if suffix == ".csv" else {text.count("\t") for _, text in _texts(path)}
    if suffix == ".txt" and (tabs == {0} or len(tabs) > 1):
        return Table(path.name, ["1"], lambda: (Line(n, [t.strip()]) for n, t in _texts(path)))
    is_misnamed = tabs == {0} and re.fullmatch(r"\S+[,;]\S+\n", next(_texts(path))[1])
    marks = ",;\t|" if suffix == ".csv" or is_misnamed else "\t"
    is_plain = len(tabs) == 1 and not is_misnamed
    lines = partial(_split_at_tabs, path) if is_plain else partial(_separated, path, marks)
    first, *below = list(itertools.islice(lines(), _HEAD)) or [Line(1, [])]
    if _is_data(first, below):
        return Table(path.name, [str(n + 1) for n in range(len(first.cells))], lines)
    header = list(first.cells)
    while header and not header[-1] and not any("".join(b.cells[len(header) - 1 :]) for b in below):
        header.pop()
    if "" in header[1:] and (header.count("") > 1 or len(header) == 2):  # one may be an index
        raise EpauditError(
            f"{path.name}, line {first.number}: column {header.index('', 1) + 1} has no name; "
            "name it, or remove any title above the header"
        )
    return Table(path.name, header, lambda: (line for line in lines() if line.cells != first.cells))


def _is_data(first: Line, below: Sequence[Line]) -> bool:
    """Whether the first line is like those below it, and so is no header."""
    names, rows = [c for c in first.cells if c], [b.cells for b in below if b.cells != first.cells]
    if names[1:] and names == [str(number) for number in range(len(names))]:  # as pandas has it
        return False
    columns = list(zip(first.cells, zip(*rows, strict=False), strict=False))
    numeric = [top for top, cells in columns if any(cells) and all(map(is_number, cells))]
    if any(numeric):
        return all(map(is_number, numeric))
    recurs = any(top and top in cells for top, cells in columns)
    return recurs or any(len(name.split()) > _LONGEST_NAME for name in names)


def _read(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding) as file:
            yield from file
    except UnicodeError as error:
        raise EpauditError(f"{path} is not in UTF-8; save it again, in that encoding") from error
    except OSError as error:
        raise EpauditError(f"cannot read {path}: {error.strerror}; check the path") from error


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, text in enumerate(_read(path), 1) if text.strip())


def _split_at_tabs(path: Path) -> Iterator[Line]:
    """In many such files, a quotation mark is only part of a sentence."""

    def unquoted(cell: str) -> str:
        return found[1].replace('""', '"').strip() if (found := _QUOTED.fullmatch(cell)) else cell

    for number, text in _texts(path):
        if any(cells := [unquoted(cell.strip()) for cell in text.split("\t")]):
            yield Line(number, cells)


def _separated(path: Path, marks: str) -> Iterator[Line]:
    """By that of the marks which the first line has most of, even if that is `sep=;`."""
    _, top = next(_texts(path), (0, ""))
    mark, number = max(marks, key=_QUOTED.sub("", top).count), 1
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(_read(path), delimiter=mark, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]) and cells != ["sep=", ""]:
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise EpauditError(
            f"{path.name}, line {number}: its quotes do not match ({error}); put the whole cell "
            "in quotes, and double those inside it"
        ) from error


def _of_objects(path: Path) -> Table:
    """Each line is an object, a list or one text."""

    def objects() -> Iterator[tuple[int, dict[str, object]]]:
        for number, text in _texts(path):
            try:
                item = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise EpauditError(
                    f"{path.name}, line {number} is not JSON ({getattr(error, 'msg', error)}); "
                    "put one whole object on each line"
                ) from error
            if not isinstance(item, dict):
                values = item if isinstance(item, list) else [item]
                item = {str(position): value for position, value in enumerate(values, 1)}
            yield number, item

    def cell(value: object) -> str:
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        return text.strip().encode(errors="replace").decode()

    def lines() -> Iterator[Line]:
        for number, item in objects():
            if any(cells := [cell(item.get(key)) for key in keys]):
                yield Line(number, cells)

    keys = list(dict.fromkeys(key for _, item in objects() for key in item))
    return Table(path.name, keys, lines)
