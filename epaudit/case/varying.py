"""Makes variations of a case's first sample, and has the reference answer them."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct

from epaudit.case.reference import Reference
from epaudit.core.run import Call, Workload
from epaudit.core.stored import read_values, shapes_in
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.inputs.changes import Change
from epaudit.inputs.sizes import Knob
from epaudit.inputs.variations import Choices, Variation, Variations
from epaudit.model.values import Values
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.spread import flatten, identical, is_continuous

_LIGHT_NODES, _LIGHT_VALUES = 200, 1 << 19
_PATIENCE = 20  # seconds. A changed value can be a loop's count


class Answered(Struct, frozen=True):
    """A variation that the reference runs."""

    variation: Variation
    call: Call
    outputs: Path


class Varier:
    """`make` gives the first sample at other sizes of the `knobs`. `first` is its usual answer."""

    def __init__(
        self,
        reference: Reference,
        make: Callable[[Mapping[str, int]], Values],
        knobs: Mapping[str, Knob],
        changes: Mapping[str, Change],
        first: Answered,
        seed: int,
        number: int,
    ) -> None:
        self.reference, self.first, self.seed, self._make = reference, first, seed, make
        is_small = reference.is_small and (reference.nodes or 0) < _LIGHT_NODES
        light = is_small and elements(first.call) < _LIGHT_VALUES
        self.variations = Variations(reference.proto, knobs, changes, light, elements(first.call))
        self.made = {first.call: first.variation}
        self.crashes: dict[str, None] = {}  # the variations that kill the reference
        self._numbers, self._answers = itertools.count(number), dict[object, Answered | None]()
        self._is_finite = _is_finite(first.outputs)

    def of_graph(self, reference: Reference, outputs: Path) -> "Varier":
        """The same variations of another graph, whose usual answer is `outputs`."""
        other = copy.copy(self)
        other.reference, other.first = reference, replace(self.first, outputs=outputs)
        other.crashes, other._answers = {}, {}
        return other

    def sizes(self, variation: Variation) -> dict[str, int]:
        """All of them."""
        return {
            name: variation.sizes.get(name, k.size) for name, k in self.variations.knobs.items()
        }

    def first_of(self, choices: Choices) -> Answered | None:
        """The first that the reference accepts."""
        return next(filter(None, map(self.answer, filter(self.variations.fits, choices))), None)

    def answer(self, variation: Variation) -> Answered | None:
        """None if the reference refuses it, or if its change changes nothing."""
        key = (*self.sizes(variation).values(), variation.change)
        if key == (*self.sizes(self.first.variation).values(), ""):
            return self.first
        if key not in self._answers:
            self._answers[key] = answered = self._answer(variation)
            self.made |= {answered.call: variation} if answered else {}
        return self._answers[key]

    def _answer(self, variation: Variation) -> Answered | None:
        executor, change = self.reference.executor, self.variations.changes.get(variation.change)
        try:
            usual = self._make(self.sizes(variation))
        except EpauditError:  # too large
            return None
        values = change.of(usual, self.seed) if change else usual
        if change and all(
            identical(*(flatten(v[n]).array for v in (usual, values))) for n in usual
        ):
            return None
        call = Call((executor.save(values),), next(self._numbers), variation.name)
        try:
            with executor.within(_PATIENCE):
                run = executor.execute(self.reference.configuration, Workload((call,)))
        except OutOfTime:
            if executor.seconds_left <= 0:
                raise
            return None
        if run.failure:
            self.crashes |= {variation.name: None} if run.failure.symptom == "crash" else {}
            return None
        # An input that makes NaN of a healthy model is no ordinary one.
        is_fit = (change and change.extreme) or not self._is_finite or _is_finite(run.outputs[0])
        return Answered(variation, call, run.outputs[0]) if is_fit else None


def elements(call: Call) -> int:
    """How many values its inputs have."""
    return sum(map(math.prod, shapes_in(call.inputs).values()))


def distinct(answers: Iterable[Answered | None], known: Iterable[Call]) -> list[Answered]:
    """Those that were answered, once each, and that are not among the `known`."""
    old = set(known)
    return list({each.call: each for each in answers if each and each.call not in old}.values())


def _is_finite(outputs: Path) -> bool:
    arrays = (flatten(value).array for value in read_values(outputs).values())
    return all(np.isfinite(array).all() for array in arrays if is_continuous(array))
