"""The workloads of a search for inputs that provoke a fault. The seed fixes them."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from epaudit.case.branches import along_branches
from epaudit.case.case import Case
from epaudit.case.cuts import Cuts
from epaudit.case.varying import Answered, Varier, distinct, elements
from epaudit.core.run import Call, RunFailed
from epaudit.deep.taps import sizes_of

_AT_ONCE = 8  # variations for one session
_LINEAR = 1 << 20  # values in one tensor
_REPEATS, _THREADS = 24, 4


class Attempt(NamedTuple):
    """A case to check every target on, and what it covers."""

    covers: tuple[str, ...]
    case: Case


def ordinary_attempts(case: Case, varier: Varier) -> Iterator[Attempt]:
    """Inputs that an application may well have, and ways in which it may call."""
    variations, known = varier.variations, list(case.workload.samples)
    choices = itertools.chain(variations.ordinary(), variations.further())
    answers = itertools.chain(
        map(varier.first_of, choices), _growing(case, varier) if case.reference.proto else ()
    )
    while some := list(itertools.islice(answers, _AT_ONCE)):
        if new := distinct(some, known):
            known += [each.call for each in new]
            case = case.plus(new)
            yield Attempt(tuple(each.call.variation for each in new), case.only(new))
    if not variations.light:  # the usual sample is what takes the time
        known = sorted(known, key=elements)[: _AT_ONCE // 2]
    rising = sorted(known[: 8 * _AT_ONCE], key=elements)
    mixed = random.Random(varier.seed).sample(rising, len(rising))
    if rising[1:]:
        yield Attempt(("calls in other orders",), case.on([*rising, *reversed(rising), *mixed]))
    repeats = _REPEATS if variations.light else _THREADS
    yield Attempt(("repeated calls",), case.on(rising[-1:] * repeats))
    together: list[Call] = [*itertools.islice(itertools.cycle(mixed), repeats * 2)]
    yield Attempt(("concurrent calls",), case.on(together, _THREADS))


def extreme_attempts(case: Case, varier: Varier) -> Iterator[Attempt]:
    """One for each, as any of them may end the session."""
    for answered in filter(None, map(varier.first_of, varier.variations.extreme())):
        yield Attempt((answered.call.variation,), case.only([answered]))


def _growing(case: Case, varier: Varier) -> Iterator[Answered]:
    """Work that grows with the square of a length would fill the memory at the next one."""
    has_attention = any("Attention" in op or "Suppression" in op for op in case.envelope.operators)
    for variation in varier.variations.growing():
        if (answered := varier.answer(variation)) is None:
            return
        yield answered
        with suppress(RunFailed):
            sizes = sizes_of(Cuts(along_branches(case.only([answered])))).values()
            if not has_attention and max(sizes, default=0) < _LINEAR:
                continue
        return
