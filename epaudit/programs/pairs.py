"""Pairs the sessions and the calls of two programs, and says how the inputs of each pair differ."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from epaudit.backends import read_values
from epaudit.judge.spread import flatten
from epaudit.model.values import Array
from epaudit.programs.kept import KeptCall, KeptSession
from epaudit.programs.mixups.change import Change, is_close, sampled
from epaudit.programs.mixups.search import changes_between

# One call of a program does not turn into its next by these, as it may by a shift or a new token.
_NO_COINCIDENCE = {"channels", "layout", "type", "flip", "swapped"}
_NEIGHBOURS = 4  # calls that are tried for one whose place in the other program is not known

Inputs = dict[str, Array]


class Pair(NamedTuple):
    here: KeptCall
    there: KeptCall
    changes: dict[str, list[Change]]  # for each input that differs


class Pairing:
    """Of one program's sessions, one at a time, with those that were kept of another."""

    def __init__(self, kept: Sequence[KeptSession], models: Collection[str]) -> None:
        """`models` has the hash of each model that this program has opened."""
        self._kept, self._models, self._used = kept, models, set[KeptCall]()

    def counterparts(self, session: KeptSession) -> list[KeptSession]:
        """Those with its model; or else with one that has the same inputs and outputs."""
        ours = session.facts
        if same := [each for each in self._kept if each.facts.model.sha256 == ours.model.sha256]:
            return same
        others = (each for each in self._kept if each.facts.model.sha256 not in self._models)
        alike = [each for each in others if each.facts.names == ours.names]
        named = [each for each in alike if each.facts.model.name == ours.model.name]
        fresh = [each for each in named or alike if self._used.isdisjoint(each.calls)]
        model = next((each.facts.model for each in fresh or named or alike), None)
        return [each for each in alike if each.facts.model == model]

    def pairs(self, session: KeptSession, others: Sequence[KeptSession]) -> list[Pair]:
        """Equal calls go together, in any order. The rest do by a proof, or by their numbers."""
        theirs, twin = [call for each in others for call in each.calls], self._twin(session, others)
        equal = self._equal(session.calls, theirs)
        pairs = [pair for pair in equal if not self._is_stale(pair, equal, twin)]
        is_serial = all(each.facts.threads <= 1 for each in (session, *others))
        is_whole = len(session.calls) == len(twin) == session.facts.total
        paired, offset = {pair.here for pair in pairs}, 0
        for call in (each for each in session.calls if each not in paired):
            free = [each for each in theirs if each not in self._used]
            free.sort(key=lambda each: abs(each.number - call.number - offset))
            in_step = is_serial and all(pair.here.number == pair.there.number for pair in pairs)
            placed = twin.get(call.number)
            if in_step and placed and placed in free:
                pair: Pair | None = _pair(call, placed)
            else:
                pair = next(filter(_is_proved, (_pair(call, e) for e in free[:_NEIGHBOURS])), None)
            if not pair and is_whole and free:  # all calls are known, and this one has no equal
                pair = _pair(call, free[0])
            if pair:
                pairs.append(pair)
                self._used.add(pair.there)
                offset = pair.there.number - call.number
        return sorted(pairs, key=lambda pair: pair.here.number)

    def left_over(self) -> int:
        """How many of the other program's calls have no pair."""
        return sum(call not in self._used for each in self._kept for call in each.calls)

    def _twin(self, session: KeptSession, others: Sequence[KeptSession]) -> dict[int, KeptCall]:
        """The calls of the next of those sessions by their numbers, if it has made as many."""
        for other in (each for each in others if each.calls and self._used.isdisjoint(each.calls)):
            is_alike = other.facts.total == session.facts.total
            return {call.number: call for call in other.calls if is_alike}
        return {}

    def _equal(self, ours: Sequence[KeptCall], theirs: Sequence[KeptCall]) -> list[Pair]:
        """A call that is made again, as in a warm-up, needs no second counterpart."""
        groups, pairs = _by_content(theirs), list[Pair]()
        sketches = [_sketch(group[0]) for group in groups]
        for calls in _by_content(ours):
            sketch, inputs = _sketch(calls[0]), _inputs(calls[0])
            likely = (g for g, s in zip(groups, sketches, strict=True) if _are_close(sketch, s))
            equal = [each for g in likely if _are_close(inputs, _inputs(g[0])) for each in g]
            self._used.update(equal)
            pairs += [Pair(call, _nearest(call, equal), {}) for call in calls if equal]
        return pairs

    def _is_stale(self, pair: Pair, pairs: Sequence[Pair], twin: dict[int, KeptCall]) -> bool:
        """Whether it repeats another call, where the other program went on to something new."""
        own = twin.get(pair.here.number)
        firsts = (each.there for each in pairs if each.here.number == each.there.number)
        return bool(own and own not in self._used and pair.there in firsts)


def _nearest(call: KeptCall, others: Sequence[KeptCall]) -> KeptCall:
    return min(others, key=lambda each: abs(each.number - call.number))


def _by_content(calls: Sequence[KeptCall]) -> list[list[KeptCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[hashlib.sha256(call.inputs.read_bytes()).digest()].append(call)
    return list(groups.values())


def _inputs(call: KeptCall) -> Inputs:
    values = read_values(call.inputs).items()
    return {name: flatten(value).array for name, value in values if value is not None}


def _sketch(call: KeptCall) -> Inputs:
    return {name: array.flat[sampled(array.size)] for name, array in _inputs(call).items()}


def _are_close(first: Inputs, second: Inputs) -> bool:
    return first.keys() == second.keys() and all(is_close(first[n], second[n]) for n in first)


def _pair(here: KeptCall, there: KeptCall) -> Pair:
    ours, theirs = _inputs(here), _inputs(there)
    changes = {
        name: [Change("other", "given there, and not here")] for name in theirs.keys() - ours
    }
    changes |= {
        name: [Change("other", "given here, and not there")] for name in ours.keys() - theirs
    }
    differing = [name for name in ours if name in theirs and not is_close(ours[name], theirs[name])]
    for name in differing:
        others = (each for each in differing if is_close(ours[name], theirs[each]))
        if other := next((each for each in others if is_close(ours[each], theirs[name])), None):
            changes[name] = [Change("swapped", f"it has changed places with {other!r}")]
        else:
            changes[name] = changes_between(ours[name], theirs[name])
    return Pair(here, there, changes)


def _is_proved(pair: Pair) -> bool:
    kinds = [[change.kind for change in changes] for changes in pair.changes.values()]
    return any(each == ["scale"] or _NO_COINCIDENCE.intersection(each) for each in kinds)
