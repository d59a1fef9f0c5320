"""Tells what each column of a table is for, where the user has not said so."""

import re
from collections.abc import Sequence

from epaudit.base import EpauditError, listed
from epaudit.inputs.tables import Table, is_number, plain_name

_TEXTS = ("text", "sentence", "review", "content", "comment", "message", "tweet", "prompt", "input")
_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *(("texta", "textb"), ("sentencea", "sentenceb"), ("text", "textpair")),
    ("premise", "hypothesis"),
    *(
        (first, second)
        for first in ("question", "query")
        for second in ("context", "passage", "document", "sentence", "text")
    ),
)
_LABELS = re.compile(r"(true|gold)?(labels?|class|target)|y|sentiment|category")
_INDEX = re.compile(r"|unnamed\d|id|idx|index")


def text_columns(table: Table, named: Sequence[str], labels: int | None) -> list[int]:
    """One, or the two of a pair. `labels` is the position of that column."""
    if named:
        whole = [[n] if table.find(n) is not None else n.split(",") for n in named]
        if len(names := [name for some in whole for name in some]) > 2:
            raise EpauditError("--text-column takes one column, or the two of a pair")
        return [table.position(name, "--text-column") for name in names]
    worded = [n for n in range(len(table.columns)) if n != labels and table.share(n, _has_words)]
    by_name = {plain_name(table.columns[n]): n for n in worded}
    for pair in _PAIRS:
        if by_name.keys() >= set(pair):
            return [by_name[name] for name in pair]
    usual = [n for name, n in by_name.items() if name in _TEXTS]
    others = [n for n in worded if not (is_index(table, n) or looks_like_labels(table, n))]
    for found in (usual, others, [n for n in others if is_prose(table, n)]):
        if len(found) == 1:
            return found
    if not worded:
        raise EpauditError(
            f"the model takes text, and {table.name} has none in {listed(table.columns)}; give "
            "sentences, or save token ids as .npz"
        )
    raise EpauditError(
        f"{table.name} has text in {listed(table.columns[n] for n in worded)}; pick one with "
        "--text-column NAME, or give that flag twice for a pair"
    )


def _has_words(cell: str) -> bool:
    return not is_number(cell) and any(map(str.isalpha, cell))


def is_prose(table: Table, column: int) -> bool:
    return table.share(column, lambda cell: " " in cell and _has_words(cell)) > 0.5


def is_index(table: Table, column: int) -> bool:
    """Whether it only numbers the rows."""
    return bool(_INDEX.fullmatch(plain_name(table.columns[column])))


def looks_like_labels(table: Table, column: int) -> bool:
    return is_name_of_labels(table.columns[column])


def is_name_of_labels(name: str) -> bool:
    return bool(_LABELS.fullmatch(plain_name(name)))
