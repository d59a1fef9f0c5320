"""The calls of a generation: each prompt alone, and then some of them as one padded batch.

prompt 1   the keeper climbed | the | stairs | ...      a sample is one step of one chain
batch      the keeper climbed | the | stairs | ...
           ___ ______ in 1969 | two | people | ...
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct

from epaudit.backends import Call
from epaudit.backends.run import Link
from epaudit.backends.values import save_values, shapes_in
from epaudit.base import replace
from epaudit.generation.prompts import Prompt, Prompts
from epaudit.generation.vocabulary import Vocabulary
from epaudit.generation.wiring import Block, Wiring
from epaudit.model.values import Array
from epaudit.model.weights import Store

BATCH = "the batch"
ROWS = 4  # of a batch, at most
_EXTRA = 3  # pads, where the prompts are equally long


class Chain(Struct, frozen=True):
    """Rows that go through the loop together, on one cache."""

    label: str
    rows: tuple[Prompt, ...]
    pad: int  # the token
    width: int = 0  # that each row is padded to, at least


class Writer:
    """Makes the call for any step of a chain, whose rows have their tokens until then."""

    def __init__(self, store: Store, wiring: Wiring, vocabulary: Vocabulary, pads: str) -> None:
        self.wiring, self.vocabulary, self.pads = wiring, vocabulary, pads
        self.save = partial(save_values, store)

    def alone(self, prompt: Prompt) -> Chain:
        return Chain(prompt.label, (prompt,), self.vocabulary.pad)

    def call(self, chain: Chain, step: int, sample: int) -> Call:
        """An encoder's inputs are the second file of step 0."""
        wiring, (block, positions) = self.wiring, self._block(chain, step)
        source = self._source(chain)
        files = [self.save(wiring.feed(block, source.get("mask")))]
        files += [self.save(wiring.source_feed(source))] if source and not step else []
        heard = source["mask"].shape[1] if "mask" in source else 0
        heard = heard or (wiring.export.setting("max_source_positions") or 0)
        shapes = wiring.cache_shapes(len(chain.rows), block.past, heard) if block.past else {}
        link = Link(
            step,
            fresh=not block.past,
            carries=wiring.carries(step),
            kept=wiring.logits,
            positions=positions,
            shapes=tuple(shapes.items()),
        )
        return Call(tuple(files), sample, link=link)

    def whole(self, prompts: Sequence[Prompt], steps: int) -> tuple[Path, ...]:
        """Inputs that hold the first steps at once. What pads a row comes after it, unmasked."""
        rows = [(*prompt.given, *prompt.tokens[: steps - 1]) for prompt in prompts]
        tokens = _padded(rows, 0, self.vocabulary.pad, "right")
        block = Block(tokens, np.ones_like(tokens), np.indices(tokens.shape)[1])
        source = self._source(Chain("", tuple(prompts), self.vocabulary.pad))
        feeds = [self.wiring.feed(block, source.get("mask"))]
        feeds += [self.wiring.source_feed(source)] if source else []
        return tuple(map(self.save, feeds))

    def _block(self, chain: Chain, step: int) -> tuple[Block, tuple[int, ...]]:
        """And where each row's last token stands in it."""
        given = [row.given for row in chain.rows]
        width = chain.width * (not self.wiring.has_encoder)
        made = np.array([row.tokens[:step] for row in chain.rows], np.int64).reshape(len(given), -1)
        tokens = np.hstack([_padded(given, width, chain.pad, self.pads), made])
        mask = np.hstack([_padded([[1] * len(g) for g in given], width, 0, self.pads), made >= 0])
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        past = tokens.shape[1] - 1 if step and self.wiring.caches else 0
        last = tuple(int(np.flatnonzero(row)[-1]) - past for row in mask)
        return Block(tokens[:, past:], mask, positions[:, past:], past), last

    def _source(self, chain: Chain) -> dict[str, Array]:
        sources = [row.source for row in chain.rows if row.source is not None]
        if not sources or self.wiring.hears:
            return {"sound": np.stack(sources)} if sources else {}
        rows = [source.tolist() for source in sources]
        return {
            "tokens": _padded(rows, chain.width, chain.pad, self.pads),
            "mask": _padded([[1] * len(row) for row in rows], chain.width, 0, self.pads),
        }


def _padded(rows: Sequence[Sequence[int]], width: int, pad: int, side: str) -> Array:
    width = max(width, *map(len, rows))
    pads = ([pad] * (width - len(row)) for row in rows)
    return np.array(
        [[*p, *r] if side == "left" else [*r, *p] for r, p in zip(rows, pads, strict=True)]
    )


class Script:
    """All the steps of an audit, once the prompts have their tokens. `logits` are of any step."""

    def __init__(self, writer: Writer, prompts: Prompts, logits: Path) -> None:
        self.writer, self.prompts, self.steps = writer, prompts, prompts.steps
        self.wiring, self.width = writer.wiring, shapes_in([logits])[writer.wiring.logits][-1]
        self.chains = [*map(writer.alone, prompts.each), *self._batch()]
        self.calls = tuple(
            writer.call(chain, step, number * self.steps + step)
            for number, chain in enumerate(self.chains)
            for step in range(self.steps)
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """Of the samples. People count steps from 1."""
        return tuple(f"{c.label}, step {n + 1}" for c in self.chains for n in range(self.steps))

    def place(self, sample: int) -> tuple[Chain, int]:
        return self.chains[sample // self.steps], sample % self.steps

    def lateness(self, sample: int) -> tuple[bool, bool, int]:
        """A key that sorts by step, with the batch and the long prompts after all others."""
        chain, step = self.place(sample)
        return len(chain.rows) > 1, chain.rows[0].long, step

    def leading_to(self, sample: int) -> tuple[Call, ...]:
        """The calls of its chain, up to its own."""
        return self.calls[sample - sample % self.steps : sample + 1]

    def again(self, chain: Chain, sample: int) -> tuple[Call, ...]:
        """As `leading_to`, for a changed chain."""
        first = sample - sample % self.steps
        return tuple(self.writer.call(chain, n - first, n) for n in range(first, sample + 1))

    def _batch(self) -> list[Chain]:
        """The row with the most padding comes last."""

        def length(prompt: Prompt) -> int:
            return len(prompt.given if prompt.source is None else prompt.source)

        writer, short = self.writer, [prompt for prompt in self.prompts.each if not prompt.long]
        if not (writer.pads and writer.wiring.takes_batches):
            return []
        rows = sorted(short[:ROWS] if short[1:] else short * 2, key=length, reverse=True)
        width = length(rows[0]) + _EXTRA * (length(rows[0]) == length(rows[-1]))
        return [replace(writer.alone(rows[0]), label=BATCH, rows=tuple(rows), width=width)]
