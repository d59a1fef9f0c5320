"""The user's own samples, of which one call may hold many: sentences, rows of a table, pictures."""

from collections.abc import Mapping

from msgspec import Struct

from epaudit.model.values import Array
from epaudit.records import Record

_LONGEST_NAME = 200  # characters


class Row(Record, frozen=True):
    """Reports call it a sample."""

    number: int  # from 0, in the order in which they were given
    name: str  # its text, or its file
    label: str = ""  # the right answer


class Origin(Struct, frozen=True):
    """Where the values of one call came from: a file of their own, or some `rows` of a table."""

    place: str = ""  # the file, from the folder that was given
    labels: tuple[str, ...] = ()  # that the file has beside its arrays
    is_single: bool = False  # a picture or a sound, even if it is repeated to fill a batch
    rows: tuple[Row, ...] = ()  # numbered within their table
    before: int = 0  # the rows of that table in earlier calls


class Batch(Struct, frozen=True):
    """Some rows of a table, as a model's inputs."""

    values: Mapping[str, Array]
    rows: tuple[Row, ...]


def name_of_row(*texts: str) -> str:
    """Short, so that memory does not grow with the texts."""
    most = _LONGEST_NAME // len(texts)
    return " | ".join(" ".join(t[:most].split()) + "..." * (len(t) > most) for t in texts)
