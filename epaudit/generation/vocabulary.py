"""Between text and tokens, and from logits to the next token, as greedy decoding has it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from epaudit.base import EpauditError
from epaudit.generation.export import Export
from epaudit.inputs.configs import TOKENIZER
from epaudit.inputs.text import load_tokenizer
from epaudit.model.values import Array


class Vocabulary:
    """Of one export. Without a tokenizer.json, tokens are shown as their numbers."""

    def __init__(self, export: Export) -> None:
        self.export = export
        ends = export.setting("eos_token_id")
        self.ends = set(ends if isinstance(ends, list) else [ends]) - {None}
        pad = export.setting("pad_token_id")
        self.pad: int = pad if isinstance(pad, int) and pad >= 0 else min(self.ends, default=0)
        self.languages: list[int] = sorted((export.setting("lang_to_id") or {}).values())

    @cached_property
    def tokenizer(self) -> Any:
        file = self.export.home / TOKENIZER
        return load_tokenizer(file, "a language model") if file.is_file() else None

    def encode(self, text: str) -> tuple[int, ...]:
        """With the special tokens that the tokenizer adds, and no chat template."""
        if self.tokenizer is None:
            raise EpauditError(
                f"--prompt needs a {TOKENIZER} in {self.export.home}; save the model's fast "
                "tokenizer there, or leave the prompt out"
            )
        return tuple(self.tokenizer.encode(text.encode(errors="replace").decode()).ids)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """As they read `after` others, which decides on their leading space."""
        if self.tokenizer is None:
            return "".join(f" {token}" for token in tokens)
        before, whole = (
            self.tokenizer.decode(list(some), skip_special_tokens=False)
            for some in (after, (*after, *tokens))
        )
        return str(whole.removeprefix(before))

    def start(self, language: int | None = None) -> tuple[int, ...]:
        """What the decoder of an encoder is given first. Whisper's holds the `language`."""
        export = self.export
        first = export.setting("decoder_start_token_id", "bos_token_id")
        if first is None:
            raise EpauditError(
                f"{export.home} has no decoder_start_token_id; put the model's config.json there"
            )
        if self.languages and language is None:
            return (first,)
        forced = [token for _, token in export.setting("forced_decoder_ids") or ()]
        if self.languages:
            forced = [language, (export.setting("task_to_id") or {}).get("transcribe")]
        tokens = [first, *forced, export.setting("no_timestamps_token_id")]
        tokens += [export.setting("forced_bos_token_id")]
        return tuple(dict.fromkeys(token for token in tokens if token is not None))

    def scores(self, logits: Array, given: Sequence[int], made: Sequence[int]) -> Array:
        """One row of logits, with what the generation config forbids or penalises."""
        export, scores = self.export, logits.astype(np.float64)
        if (penalty := export.setting("repetition_penalty") or 1) != 1:
            seen = np.unique([*given, *made])
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        banned = [*(export.setting("suppress_tokens") or ())]
        banned += () if made else export.setting("begin_suppress_tokens") or ()
        scores[[token for token in banned if token < scores.size]] = -np.inf
        return scores

    def text_of(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Up to the first that ends a text, and with it."""
        end = next((n for n, token in enumerate(tokens) if token in self.ends), len(tokens))
        return tuple(tokens[: end + 1])
