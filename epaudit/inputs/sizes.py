"""Chooses the sizes of dynamic dimensions: realistic, and the same wherever a name recurs."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from epaudit.inputs.roles import Role, channels_last
from epaudit.model.signature import Slot

Plan = Mapping[str, int]  # by meaning, or by a dimension's own name


class Knob(NamedTuple):
    """A size that epaudit chose, and that nothing else depends on being so."""

    meaning: str
    size: int


# Two batch items show faults that mix items up. 224 is a multiple of 32, as most CNNs need.
_USUAL = {"batch": 2, "sequence": 128, "side": 224, "past": 16, "audio": 16000, "depth": 32}

# Tried in turn until the reference accepts one. Models often constrain sizes they do not declare.
PLANS: tuple[Plan, ...] = (
    _USUAL,
    {**_USUAL, "batch": 1},
    {**_USUAL, "sequence": 512, "side": 256, "audio": 512},
    {**_USUAL, "batch": 1, "sequence": 32, "side": 640, "past": 0},
    {**_USUAL, "batch": 1, "sequence": 8, "side": 64, "depth": 64},
    {**_USUAL, "batch": 1, "sequence": 3000, "side": 384},  # 30 s of spectrogram frames
)
_UNKNOWN_RANK = (4, 16)
_MEANINGS = {
    "batch": r"batch|^(n|b|bs)$",
    "past": r"past|cache",
    "audio": r"samples|audio|wav",
    "side": r"height|width|^(h|w)$",
}


class Sizes:
    def __init__(
        self, slots: list[Slot], roles: Mapping[str, Role], plan: Plan, named: Mapping[str, int]
    ) -> None:
        self.roles, self.plan = roles, dict(plan)
        self.named = dict(named)
        self.has_past = any(role.kind == "past" for role in roles.values())
        self.knobs: dict[str, Knob] = {}  # by name, or by meaning for the dimensions without one
        self._learnt: set[str] = set()
        for slot in slots:  # the lengths must follow a dimension that the plan names
            for axis, dim in enumerate(slot.dims or ()):
                if isinstance(dim, str) and dim in plan and dim not in _USUAL:
                    self._follow(self._meaning(slot, axis), plan[dim])
        for slot in slots:
            if slot.dims and len(slot.dims) > 1 and slot.dims[0] == 1:
                self.plan["batch"] = 1  # the other inputs' batch has to match it
                self._learnt.add("batch")
        for slot in slots:
            self.learn(
                slot, [named.get(d) if isinstance(d, str) else None for d in slot.dims or ()]
            )

    def _follow(self, meaning: str, size: int) -> None:
        if meaning in ("batch", "sequence", "past"):
            self.plan[meaning] = size

    def learn(self, slot: Slot, shape: Sequence[int | None]) -> None:
        """Make the other inputs consistent with one whose shape is given."""
        for axis, (dim, size) in enumerate(zip(slot.dims or (), shape, strict=False)):
            if isinstance(dim, int) or size is None:
                continue
            if dim:
                self.named.setdefault(dim, size)
            self._follow(meaning := self._meaning(slot, axis), size)
            self._learnt.add(meaning)

    def shape(self, slot: Slot) -> tuple[int, ...]:
        if slot.dims is None:
            return _UNKNOWN_RANK
        return tuple(self._size(slot, axis, dim) for axis, dim in enumerate(slot.dims))

    @property
    def past(self) -> int:
        if self.has_past and not {"past"} & {
            *self._learnt,
            *(k.meaning for k in self.knobs.values()),
        }:
            self.knobs["past"] = Knob("past", self.plan["past"])  # of a cache with a fixed size
        return self.plan["past"] if self.has_past else 0

    def _size(self, slot: Slot, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        if dim in self.named:
            return self.named[dim]
        meaning, usage = self._meaning(slot, axis), self.roles[slot.name].usage
        if meaning == "total":
            size = self.plan["past"] + self.plan["sequence"]
        elif dim and "+" in dim:
            size = sum(self._term(term.strip()) for term in dim.split("+"))
        elif meaning == "channels" and usage.channels:
            size = usage.channels
        elif meaning != "channels" and usage.width and axis == len(slot.dims or ()) - 1:
            size = usage.width
        else:
            key = dim or meaning
            size = self.plan.get(key, self.plan.get(meaning, 3))
            if meaning not in self._learnt or meaning == "side":
                self.knobs[key] = Knob(meaning, size)
        if dim:
            self.named[dim] = size
        return size

    def _term(self, term: str) -> int:
        if term.isdigit():
            return int(term)
        return self.named.get(term, self.plan[_meaning_of_name(term) or "sequence"])

    def _meaning(self, slot: Slot, axis: int) -> str:
        dims, role = slot.dims or (), self.roles[slot.name]
        name = str(dims[axis] or "").lower()
        is_last = axis == len(dims) - 1
        if role.kind == "mask" and is_last and self.has_past and "encoder" not in slot.name:
            return "total"  # exporters call it anything, "past_sequence_length + 1" included
        if meaning := _meaning_of_name(name):
            return meaning
        if axis == 0 and not re.search(r"seq|len|time|token", name):
            return "batch" if len(dims) > 1 or role.kind == "length" else "sequence"
        if role.kind == "past":
            return "sequence" if "encoder" in name else "past"
        if axis == 1 and role.usage.channels:
            return "channels"
        if len(dims) == 4:
            return "channels" if axis == 1 and not channels_last(slot) else "side"
        if len(dims) == 5:
            return "channels" if axis == 1 else "depth"
        if len(dims) == 3 and axis == 1 and isinstance(dims[0], int) and dims[0] > 1 and not name:
            return "batch"  # a recurrent state: layers, batch, features
        return "audio" if re.search(r"audio|wav|input_values", slot.name) else "sequence"


def _meaning_of_name(name: str) -> str | None:
    return next((key for key, words in _MEANINGS.items() if re.search(words, name.lower())), None)
