"""Makes calls of a table's rows: as text where the model takes that, and else as features."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from onnx import ModelProto

from epaudit.base import EpauditError, counted, listed, some_of
from epaudit.inputs import features
from epaudit.inputs.columns import is_prose, looks_like_labels, text_columns
from epaudit.inputs.configs import Configs
from epaudit.inputs.labels import label_column
from epaudit.inputs.roles import Role, roles
from epaudit.inputs.rows import Batch, Row, name_of_row
from epaudit.inputs.tables import Line, Table
from epaudit.inputs.text import Encoder, token_input
from epaudit.model.signature import Slot
from epaudit.options import Options


class Batcher:
    """For one model. `slots` have the sizes that the user has fixed."""

    def __init__(
        self, model: ModelProto | None, slots: list[Slot], configs: Configs, options: Options
    ) -> None:
        self.model, self.slots = model, [slot for slot in slots if not slot.overridable]
        self.configs, self.options = configs, options
        self._warnings: dict[str, None] = {}
        self._has_encoded = False

    @property
    def warnings(self) -> list[str]:
        """On what was given and not used."""
        if not (self._has_encoded and (cut := len(self._encoder.cut))):
            return list(self._warnings)
        words = f"{counted(cut, 'text')} {'were' if cut > 1 else 'was'} cut"
        return [*self._warnings, f"{words} to the model's {self._encoder.longest:,} tokens"]

    def batches(self, table: Table) -> Iterator[tuple[Batch, str]]:
        """Each with words on the columns that it was made of."""
        column = label_column(self.options)
        labels = table.position(column, "--labels names no file") if column else None
        feeds = features.named_columns(table, self.slots)
        if self.tokens and len(feeds) < len(self.slots):
            used = text_columns(table, self.options.text_column, labels)
            rows = self._rows(table, labels, used)
            texts = ((row, _text(line, used)) for row, line in rows)
            made, self._has_encoded = self._encoder.batches(table.name, texts), True
            words = f"tokens of {_columns(table, used)}" if table.columns[1:] else "tokens"
        else:
            feeds = feeds if len(feeds) == len(self.slots) else self._unnamed(table, feeds, labels)
            used = [n for columns in feeds.values() for n in columns]
            rows = self._rows(table, labels, [n for n in used if is_prose(table, n)][:1])
            made = features.batches(table, feeds, rows, self.options.batch)
            words = _columns(table, used) if len(feeds) == 1 else "the column of its name"
        self._note_unused(table, {*used, labels})
        return ((batch, words) for batch in made)

    @cached_property
    def roles(self) -> Mapping[str, Role]:
        return roles(self.model, self.slots)

    @cached_property
    def tokens(self) -> Slot | None:
        return token_input(self.slots, self.roles)

    @cached_property
    def _encoder(self) -> Encoder:
        assert self.tokens
        return Encoder(self.tokens, self.slots, self.roles, self.configs, self.options)

    def _rows(
        self, table: Table, labels: int | None, texts: Sequence[int]
    ) -> Iterator[tuple[Row, Line]]:
        """A row goes by its texts, or else by its line."""
        for number, line in enumerate(itertools.islice(table, self.options.samples)):
            name = name_of_row(*(line.cells[n] for n in texts)) if texts else ""
            label = "" if labels is None else line.cells[labels]
            yield Row(number, name or f"{table.name}, line {line.number}", label), line

    def _unnamed(self, table: Table, named: features.Feeds, labels: int | None) -> features.Feeds:
        slot, *others = self.slots
        if others or slot.kind != "tensor":
            missing = (each.name for each in self.slots if each not in named)
            raise EpauditError(
                f"{table.name} has no column for {listed(missing)}; it has "
                f"{listed(table.columns)}. Name a column after each input, or give arrays as .npz"
            )
        if slot.dtype == "string" and features.width_of(slot) == 1:
            return {slot: text_columns(table, self.options.text_column, labels)[:1]}
        names = features.feature_names(self.model)
        return {slot: features.matrix_columns(table, slot, labels, names)}

    def _note_unused(self, table: Table, used: set[int | None]) -> None:
        for column in (n for n in range(len(table.columns)) if n not in used):
            name = table.columns[column]
            if looks_like_labels(table, column) and self.options.labels is None:
                advice = f"for the accuracy, give --labels {name}"
            elif self._has_encoded and is_prose(table, column) and not self.options.text_column:
                advice = "for a pair of texts, give --text-column twice"
            else:
                continue
            self._warnings[f"the column {name!r} of {table.name} was left out; {advice}"] = None


def _text(line: Line, columns: Sequence[int]) -> str | tuple[str, ...]:
    return tuple(line.cells[n] for n in columns) if columns[1:] else line.cells[columns[0]]


def _columns(table: Table, used: Sequence[int]) -> str:
    names = [repr(table.columns[n]) for n in used]
    return f"the column{'s' * bool(names[1:])} {some_of(names, 4)}"
