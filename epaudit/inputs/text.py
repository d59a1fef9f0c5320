"""Turns texts into batches of tokens, with the model's own tokenizer."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from epaudit.base import EpauditError, listed
from epaudit.base.errors import needed
from epaudit.inputs.configs import TOKENIZER, Configs
from epaudit.inputs.roles import Role
from epaudit.inputs.rows import Batch, Row
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of, is_integer
from epaudit.options import Options

# As many as a generated sample has: enough to keep a CPU busy, and few enough to tap every node.
BATCH_TOKENS = 256
_SORTED = 2048  # texts at a time, by their lengths, so that little is padding
_USUAL_LENGTH, _NO_LIMIT = 512, 1 << 20  # configs put a huge number for none
_TYPES = re.compile("type|segment", re.I)

Text = str | tuple[str, ...]  # one, or a pair


class _Encoded(NamedTuple):
    row: Row
    ids: Array
    types: Array


def load_tokenizer(file: Path, purpose: str, longest: int | None = None) -> Any:
    """One that pads nothing, and cuts a text to the `longest`."""
    tokenizers = needed("tokenizers", "text", purpose)
    cut = {"max_length": longest, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    try:
        plain = json.loads(file.read_bytes()) | {"padding": None, "truncation": longest and cut}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    except Exception as error:  # it raises nothing more specific
        raise EpauditError(f"cannot read {file}: {error}; export the model again") from error


def token_input(slots: Sequence[Slot], roles: Mapping[str, Role]) -> Slot | None:
    """The one that is named so, or else that indexes the largest table."""
    rows = [s for s in slots if is_integer(s.dtype) and (s.dims is None or len(s.dims) == 2)]
    named = [slot for slot in rows if re.search("input_?(word_)?ids|^tokens$", slot.name, re.I)]
    found = named or [slot for slot in rows if roles[slot.name].kind == "index"]
    return max(found, key=lambda slot: roles[slot.name].usage.table or 0, default=None)


class Encoder:
    """For the `tokens` of one model, and the inputs that go with them."""

    def __init__(
        self,
        tokens: Slot,
        slots: Sequence[Slot],
        roles: Mapping[str, Role],
        configs: Configs,
        options: Options,
    ) -> None:
        self.configs, self.options, self.table = configs, options, roles[tokens.name].usage.table
        self.uses = {tokens: "tokens"}
        for slot in (s for s in slots if s != tokens and len(s.dims or "??") == 2):
            if (kind := roles[slot.name].kind) in ("mask", "position"):
                self.uses[slot] = kind
            elif is_integer(slot.dtype) and _TYPES.search(slot.name):
                self.uses[slot] = "types"
        self.height, self.width = (d if isinstance(d, int) else 0 for d in tokens.dims or "??")
        self.file = _tokenizer_file(configs, options.tokenizer)
        self._whole = load_tokenizer(self.file, "reading text")
        self.cut: set[tuple[str, int]] = set()  # the texts that were too long

    @cached_property
    def longest(self) -> int:
        """In tokens. RoBERTa and its kin count their positions from past the padding's."""
        setting, kind = self.configs.setting, str(self.configs.setting("model_type"))
        positions = setting("max_position_embeddings", "n_positions") or 0
        positions -= 2 * bool(re.search("roberta|camembert|mpnet|longformer", kind))
        known = [n for n in (positions, setting("model_max_length") or 0) if 0 < n < _NO_LIMIT]
        own = self._described.get("truncation") or {}
        return int(self.width or min(known, default=own.get("max_length", _USUAL_LENGTH)))

    def batches(self, name: str, texts: Iterable[tuple[Row, Text]]) -> Iterator[Batch]:
        """Each has texts of much the same length, unless given outputs must match their order."""
        stream = iter(texts)
        while some := list(itertools.islice(stream, _SORTED)):
            encoded = [self._encoded(name, row, text) for row, text in some]
            if not self.options.outputs:
                encoded.sort(key=lambda each: len(each.ids))
            group: list[_Encoded] = []
            for each in encoded:
                if group and not self._fit_together([*group, each]):
                    yield self._batch(group)
                    group = []
                group.append(each)
            yield self._batch(group)

    @cached_property
    def _described(self) -> dict[str, Any]:
        described = json.loads(self.file.read_bytes())
        return {key: described.get(key) for key in ("padding", "truncation")}

    @cached_property
    def _cutting(self) -> Any:
        return load_tokenizer(self.file, "reading text", self.longest)

    @cached_property
    def _pad(self) -> int | None:
        token = self.configs.setting("pad_token")
        names = [token.get("content") if isinstance(token, dict) else token, "[PAD]", "<pad>"]
        found = [self.configs.setting("pad_token_id")]
        found += [(self._described["padding"] or {}).get("pad_id")]
        found += [self._whole.token_to_id(name) for name in names if name]
        return next((each for each in found if isinstance(each, int) and each >= 0), None)

    def _encoded(self, name: str, row: Row, text: Text) -> _Encoded:
        try:
            (encoding,) = self._whole.encode_batch([text])
            if len(encoding.ids) > self.longest:
                self.cut.add((name, row.number))
                (encoding,) = self._cutting.encode_batch([text])
        except Exception as error:  # as above
            raise EpauditError(
                f"{self.file} cannot encode {row.name[:40]!r} of {name}: {error}; check --tokenizer"
            ) from error
        if not len(ids := np.asarray(encoding.ids)):
            raise EpauditError(f"{name}: sample {row.number} has no tokens; give it some text")
        if self.table and ids.max() >= self.table:
            raise EpauditError(
                f"{self.file} gives the token {ids.max():,}, and the model knows {self.table:,}; "
                "give the model's own with --tokenizer"
            )
        return _Encoded(row, ids, np.asarray(encoding.type_ids))

    def _fit_together(self, group: Sequence[_Encoded]) -> bool:
        """Padding would change the answers of a model that cannot tell it from text."""
        lengths = {self.width or len(each.ids) for each in group}
        if len(lengths) > 1 and ("mask" not in self.uses.values() or self._pad is None):
            return False
        if most := self.height or self.options.batch:
            return len(group) <= most
        return len(group) * max(lengths) <= BATCH_TOKENS

    def _batch(self, group: Sequence[_Encoded]) -> Batch:
        """A batch of fixed size is filled with its last text."""
        group = sorted(group, key=lambda each: each.row.number)
        filled = [*group, *group[-1:] * (self.height - len(group))]
        width = self.width or max(len(each.ids) for each in group)
        mask = np.array([np.arange(width) < len(each.ids) for each in filled])
        is_left = self.configs.setting("padding_side") == "left"
        mask = mask[:, ::-1] if is_left else mask
        tokens, types = np.full(mask.shape, self._pad or 0), np.zeros(mask.shape)
        tokens[mask] = np.concatenate([each.ids for each in filled])
        types[mask] = np.concatenate([each.types for each in filled])
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        made = {"tokens": tokens, "types": types, "mask": mask, "position": positions}
        values = {s.name: made[use].astype(dtype_of(s.dtype)) for s, use in self.uses.items()}
        return Batch(values, tuple(each.row for each in group))


def _tokenizer_file(configs: Configs, given: Path | None) -> Path:
    if given:
        if not (file := given / TOKENIZER if given.is_dir() else given).is_file():
            raise EpauditError(f"--tokenizer: there is no file {file}; check the path")
        return file
    if not (found := configs.find(TOKENIZER)):
        raise EpauditError(
            f"text needs the model's {TOKENIZER}, and there is none in "
            f"{listed(folder.name for folder in configs.folders)}; save it there, or give "
            "--tokenizer PATH"
        )
    return found
