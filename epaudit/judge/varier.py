"""Makes variations of a case's first sample, and has the reference answer them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import Struct

from epaudit.backends import Call, Network, OutOfTime, RunFailed, Runner, read_values
from epaudit.backends.values import elements
from epaudit.base import EpauditError, replace
from epaudit.inputs.variations import Choices, Variation, Variations
from epaudit.judge.spread import flatten, identical, is_continuous
from epaudit.model.values import Values

_LIGHT_NODES, _LIGHT_VALUES = 200, 1 << 19
_PATIENCE = 20  # seconds, or times the usual sample's. A changed value can be a loop's count


class Answered(Struct, frozen=True):
    """A variation that the reference runs."""

    variation: Variation
    call: Call
    outputs: Path


def is_light(network: Network, call: Call) -> bool:
    """Whether the call costs next to nothing."""
    is_small = network.is_small and (network.nodes or 0) < _LIGHT_NODES
    return is_small and elements(call) < _LIGHT_VALUES


class Varier(Struct, frozen=True, eq=False):
    """The variations that a case may have, and those that have been made."""

    network: Network
    make: Callable[[Mapping[str, int]], Values]  # the first sample, at other sizes
    variations: Variations
    first: Answered  # its usual answer
    seed: int
    numbers: Iterator[int]  # for new samples
    seconds: float = 0  # that the usual one took
    made: dict[Call, Variation] = {}
    left_out: dict[str, str] = {}  # the variations that the reference "crashes" or "hangs" on
    _answers: dict[object, Answered | None] = {}

    def of_graph(self, network: Network, outputs: Path) -> Self:
        """The same variations of another graph, whose usual answer is `outputs`."""
        first = replace(self.first, outputs=outputs)
        return replace(self, network=network, first=first, left_out={}, _answers={})

    def sizes(self, variation: Variation) -> dict[str, int]:
        return {n: variation.sizes.get(n, knob.size) for n, knob in self.variations.knobs.items()}

    def first_of(self, runner: Runner, choices: Choices) -> Answered | None:
        """The first that the reference accepts."""
        return next(filter(None, (self.answer(runner, each) for each in choices)), None)

    def answer(self, runner: Runner, variation: Variation) -> Answered | None:
        """None if the reference refuses it, or if its change changes nothing."""
        key = (*self.sizes(variation).values(), variation.change)
        if key == (*self.sizes(self.first.variation).values(), ""):
            return self.first
        if key not in self._answers:
            self._answers[key] = answered = self._answer(runner, variation)
            self.made.update({answered.call: variation} if answered else {})
        return self._answers[key]

    def _answer(self, runner: Runner, variation: Variation) -> Answered | None:
        change = self.variations.changes.get(variation.change)
        try:
            usual = self.make(self.sizes(variation))
        except EpauditError:  # too large
            return None
        if not self.variations.fits(variation, usual):
            return None
        values = change.of(usual, self.seed) if change else usual
        if change and all(
            identical(flatten(usual[n]).array, flatten(values[n]).array) for n in usual
        ):
            return None
        call = Call((runner.save(values),), next(self.numbers), variation.name)
        try:
            with runner.within(_PATIENCE * max(1, self.seconds)):
                outputs = runner.values(self.network.reference, call)
        except OutOfTime:
            if runner.seconds_left <= 0:
                raise
            self.left_out[variation.name] = "hangs"
            return None
        except RunFailed as error:
            self.left_out.update(
                {variation.name: "crashes"} if error.failure.symptom == "crash" else {}
            )
            return None
        # An input that makes NaN of a healthy model is no ordinary one.
        is_fit = (
            (change and change.extreme) or _is_finite(outputs) or not _is_finite(self.first.outputs)
        )
        return Answered(variation, call, outputs) if is_fit else None


def distinct(answers: Iterable[Answered | None], known: Iterable[Call]) -> list[Answered]:
    """Those that were answered, once each, and that are not among the `known`."""
    old = set(known)
    return list({each.call: each for each in answers if each and each.call not in old}.values())


def _is_finite(outputs: Path) -> bool:
    arrays = (flatten(value).array for value in read_values(outputs).values())
    return all(np.isfinite(array).all() for array in arrays if is_continuous(array))
