"""Lists the variations of a model's sample, the most telling first."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from msgspec import Struct
from onnx import ModelProto

from epaudit.inputs import changes
from epaudit.inputs.changes import Change
from epaudit.inputs.sizes import Knob
from epaudit.model import graph
from epaudit.model.values import Values
from epaudit.model.windows import allows, least_size

# By meaning. The second of each is for a model that refuses the first.
_SMALL = (
    {"sequence": 12, "side": 32, "past": 4, "audio": 1600, "depth": 8},
    {"sequence": 32, "side": 96, "past": 4, "audio": 4000, "depth": 16},
)
_ODD = (
    {"sequence": 13, "side": 33, "past": 5, "audio": 1601, "depth": 9},
    {"sequence": 37, "side": 99, "past": 5, "audio": 4001, "depth": 17},
)
_LARGE = ({"sequence": 1031, "side": 288, "past": 300}, {"sequence": 300})
_GROWING = ({"sequence": 4099}, {"sequence": 40_009})
ODD = "odd sizes"
_MOST_VALUES = 1 << 24
_FIRST = (changes.LEFT_PADDING, changes.BLANK)
_USUAL = (changes.TIES, changes.BELOW, changes.HOLES, changes.UNEVEN)
_SPANS = re.compile("window|block|stride|kernel|chunk|^k$|length|size")
_LONGEST_SPAN = 8192


class Variation(Struct, frozen=True):
    """A sample's sizes, and a change to its values. Sizes that it lacks are the usual ones."""

    name: str
    sizes: Mapping[str, int] = {}
    change: str = ""


Choices = list[Variation]  # for one purpose; the first that the reference accepts is taken


class Variations:
    """`light` is for a model that costs next to nothing to run. Its usual inputs have `values`."""

    def __init__(
        self,
        model: ModelProto | None,
        knobs: Mapping[str, Knob],
        changes: Mapping[str, Change],
        light: bool,
        values: int,
    ) -> None:
        self.model, self.changes, self.light, self._values = model, changes, light, values
        self.knobs = {name: knob for name, knob in knobs.items() if knob.meaning != "channels"}
        self._spread = [name for name, knob in self.knobs.items() if knob.meaning != "batch"]

    def fits(self, variation: Variation, values: Values) -> bool:
        """Whether the graph allows the sizes of these, which are the variation's."""
        sizes = variation.sizes.items()
        smaller = [n for name, n in sizes if name in self._spread and n < self.knobs[name].size]
        if not (smaller and self.model):
            return True
        shapes = {name: v.shape for name, v in values.items() if isinstance(v, np.ndarray)}
        allowed = allows(self.model, shapes)
        return min(smaller) >= least_size(self.model) if allowed is None else allowed

    def branches(self) -> list[Choices]:
        """Each is only worth a run if it takes a branch that no other has."""
        steering = (name for name, change in self.changes.items() if change.steers)
        halved = {name: max(1, self.knobs[name].size // 2) for name in self._spread}
        return [[*self._changed(name, past=0), Variation(name, halved, name)] for name in steering]

    def ordinary(self) -> Iterator[Choices]:
        """Those of every audit, as far as their cost allows."""
        batch = 3 if self.light else 1
        for name in (each for each in self.changes if each.startswith(changes.THRESHOLDS)):
            rows = dict.fromkeys(self.knobs, self.changes[name].rows)
            yield [Variation(changes.THRESHOLDS, sizes, name) for sizes in (rows, {})]
        if self._spread:
            yield [Variation(ODD, self._sizes(odd, batch=batch)) for odd in _ODD]
        yield from (self._changed(name) for name in _FIRST if name in self.changes)
        if self.knobs:
            ones = dict.fromkeys(self.knobs, 1)
            but_sides = ones | self._sizes({"side": 32, "audio": 1600, "depth": 8})
            yield [Variation("sizes of 1", sizes) for sizes in (ones, but_sides)]
        for name in self._spread if self._spread[1:] else ():  # as one query has, with many keys
            for others in (self._sizes(_LARGE[0]), {})[not self.light :]:
                sizes = {**others, **self._sizes({"batch": 1}), name: 1}
                yield [Variation("one size of 1", sizes)]
        for span in self._spans() if self._spread else ():
            if span > 2:
                sizes = dict.fromkeys(self._spread, span - 1) | self._sizes({"batch": 1})
                is_smaller = all(span <= self.knobs[name].size for name in self._spread)
                yield from [[Variation("sizes below a window", sizes)]] * is_smaller
            if any(span >= self.knobs[name].size for name in self._spread):
                yield self._past(span)
        for name in filter(self.changes.__contains__, _USUAL):
            yield self._changed(name, **({"past": 0, "batch": 2} if name == changes.UNEVEN else {}))
        if self.light and (large := self._large(_LARGE)):
            yield large

    def further(self) -> Iterator[Choices]:
        """The ordinary ones that only a search has time for."""
        done = (*_FIRST, *_USUAL)
        for name, change in self.changes.items():
            if (
                name not in done
                and not change.rows
                and not (change.extreme or change.scales)
                and (not change.steers or name == changes.NEGATED)
            ):
                yield self._changed(name)
        for name, knob in self.knobs.items():
            for size in (1, 3) if knob.meaning == "batch" else (1, 7):
                sizes = (self._sizes(small) | {name: size} for small in _SMALL)
                yield [Variation("each size alone", each) for each in sizes]
        yield from map(self._past, self._spans() if self._spread else ())
        if self._spread and (large := self._large(_LARGE)):
            yield large

    def for_an_export(self, lengths: Iterable[int], may_branch: bool) -> Iterator[Choices]:
        """Tracing keeps one way through the code, and one example's sizes.

        At the `lengths`, the source says that it changes its ways. Unless it `may_branch` on
        values, only a light model gets other ones.
        """
        telling = (changes.NEGATED, changes.BELOW, changes.ABOVE, changes.LEFT_PADDING)
        for name, change in self.changes.items():
            is_telling = change.scales or change.steers or name in telling
            if not (change.extreme or change.rows) and (self.light or (may_branch and is_telling)):
                yield self._changed(name)
        yield from (self.ordinary() if self.light else ())
        for name in self.knobs if self.light else self._spread:
            for size in (1, 7) if name in self._spread else (1, 3):
                sizes = (self._sizes(small, batch=1) | {name: size} for small in (*_SMALL, {}))
                yield [Variation("each size alone", each) for each in sizes]
        for length in lengths:
            past = self._sizes({"sequence": length + 2, "batch": 1, "past": 0})
            yield [Variation("lengths past a switch of the source", past)]
        if self.light or self._spread:
            yield from filter(None, [self._large(_LARGE), self.growing()[:1]])

    def growing(self) -> list[Variation]:
        """Each is only for a model whose work at the one before is in proportion."""
        return self._large(_GROWING) if self.light else []

    def extreme(self) -> list[Choices]:
        """Those whose faults leave the verdict alone."""
        return [self._changed(name) for name, change in self.changes.items() if change.extreme]

    def _sizes(self, by_meaning: Mapping[str, int], **more: int) -> dict[str, int]:
        wanted = {**by_meaning, **more}
        return {name: wanted[k.meaning] for name, k in self.knobs.items() if k.meaning in wanted}

    def _changed(self, name: str, **more: int) -> Choices:
        small = [self._sizes(each, **more) for each in _SMALL]
        plain = [self._sizes(each) for each in _SMALL] if more else []
        if not self._spread and not self.light:
            small = [self._sizes({"batch": 1})]
        return [Variation(name, sizes, name) for sizes in (*small, *plain, {})]

    def _large(self, plans: Iterable[Mapping[str, int]]) -> Choices:
        """A batch is what grows where nothing else can: its items may be points or boxes."""
        found = []
        for plan in plans:
            sizes = self._sizes(plan, batch=1 if self._spread else plan["sequence"])
            growth = math.prod(size / max(1, self.knobs[name].size) for name, size in sizes.items())
            if growth > 1 and growth * self._values < _MOST_VALUES:
                found.append(Variation("large sizes", sizes))
        return found

    def _spans(self) -> list[int]:
        """Windows, blocks and strides, the longest first."""
        nodes = graph.all_nodes(self.model.graph) if self.model else ()
        spanning = (a for node in nodes for a in node.attribute if _SPANS.search(a.name))
        sizes = {size for each in spanning for size in (each.i, *each.ints)}
        return sorted((size for size in sizes if 1 < size <= _LONGEST_SPAN), reverse=True)[:3]

    def _past(self, span: int) -> Choices:
        meanings = ("sequence", "audio", *(["side", "depth"] if span <= 256 else []))
        sizes = self._sizes(dict.fromkeys(meanings, span + 2), batch=1)
        return [Variation("sizes past a window or stride", sizes)]
