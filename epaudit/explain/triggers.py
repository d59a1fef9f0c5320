"""Shrinks the variation that shows a fault, and says in the user's terms what it takes."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from epaudit.backends import Call, OutOfTime, Runner
from epaudit.base import progress, replace
from epaudit.explain.finding import Finding
from epaudit.inputs.variations import Variation
from epaudit.judge import Case, Judgement, check
from epaudit.judge.varier import Answered, Varier

At = Callable[[int], bool | None]

_TO_SHRINK = 0.3  # of the time that is left
_MULTIPLES = (4, 8, 16, 32, 64)
_WORTH_SAYING = 16  # a smallest size from which on it is part of the trigger


def shrunk(runner: Runner, known: Finding) -> Finding:
    """On the smallest input that shows it, where one of epaudit's own has provoked it."""
    fault, varier = known.first, known.case.varier
    if known.trigger or not varier:
        return known
    seen: dict[Call, Judgement] = {}

    def shows(one: Case) -> bool | None:
        seen[one.workload.calls[0]] = again = check(runner, one, known.target)
        if again.against(known.judgement) == "same":
            return True
        return None if again.verdict.fault else False

    scores = zip(fault.run.workload.calls, fault.scores, strict=False)
    clean = (varier.made[c] for c, score in scores if c in varier.made and score.verdict.clean)
    usual = None if varier.first.call in fault.run.workload.calls else varier.first.variation
    named = with_trigger(runner, known, next((v for v in clean if not v.change), usual), shows)
    return replace(named, judgement=seen.get(named.case.workload.calls[0], known.judgement))


def with_trigger(
    runner: Runner, known: Finding, right: Variation | None, shows: Callable[[Case], bool | None]
) -> Finding:
    """`right` is a variation that is clean. `shows` is None where a run says neither."""
    case = known.case
    if not case.varier or not (wrong := case.varier.made.get(case.workload.calls[0])):
        return known
    if not wrong.name and right in (None, wrong):  # nothing sets the usual sample apart
        return known
    progress.say("  shrinking the input")
    with suppress(OutOfTime), runner.within(_TO_SHRINK * runner.seconds_left):
        shrinking = Shrinking(runner, case.varier, wrong, lambda each: shows(case.only([each])))
        least, words, nearby = shrinking.trigger(right)
        if least and words:
            smaller = known.shown_by(case.only([least]), known.judgement, words)
            return replace(smaller, nearby=nearby, provoked_by=least)
    return known


class Shrinking:
    """Of one variation that shows a fault. `sizes` and `change` show it at every step."""

    def __init__(
        self,
        runner: Runner,
        varier: Varier,
        wrong: Variation,
        shows: Callable[[Answered], bool | None],
    ) -> None:
        self.runner, self.varier, self.wrong, self._shows = runner, varier, wrong, shows
        self.sizes, self.change = varier.sizes(wrong), wrong.change
        self._seen: dict[Call, bool | None] = {}

    def trigger(self, right: Variation | None) -> tuple[Answered | None, str, str]:
        """The smallest input that was found, what it takes, and an input like it that is clean."""
        words, nearby, clean = [], [], self.varier.sizes(right) if right else {}
        if self.change and self._fails({}, ""):
            self.change = ""
        for name in [] if self.change else [n for n in clean if clean[n] != self.sizes[n]]:
            if self._at(name, clean[name]):
                self.sizes[name] = clean.pop(name)
        named = [n for n in clean if clean[n] != self.sizes[n] and not self.change]
        for name in named:
            rule, self.sizes[name], near = _rule(
                name, self.sizes[name], clean[name], partial(self._at, name)
            )
            words.append(rule)
            nearby.append((name, near))
        for name in (each for each in self.sizes if each not in named):
            if (least := self._least(name, nearby[:1])) > _WORTH_SAYING and self._at(
                name, least - 1
            ) is False:
                words.append(f"{name} over {least - 1}")
                nearby.append((name, least - 1))
        shown = [f"{name}={size}" for name, size in nearby if self._at(name, size) is False]
        if self.change:
            words.insert(0, self.change)
            shown = ["the usual values"] if self._fails({}, "") is False else shown
        text = ", with ".join(words) or self.wrong.name
        return self._answer({}, self.change), text, shown[0] if shown else ""

    def _least(self, name: str, nearby: list[tuple[str, int]]) -> int:
        """One at which what was `nearby` is still clean, so that no second trigger comes in."""

        def shows(size: int) -> bool:
            is_near = not nearby or self._fails({name: size, **dict(nearby)}, self.change) is False
            return is_near and bool(self._at(name, size))

        sizes = range(1, self.sizes[name])
        first = next(filter(shows, sizes[:3]), None)
        self.sizes[name] = first or 1 + bisect_left(sizes, True, key=shows)
        return self.sizes[name]

    def _at(self, name: str, size: int) -> bool | None:
        return self._fails({name: size}, self.change)

    def _answer(self, sizes: Mapping[str, int], change: str) -> Answered | None:
        name = self.wrong.name or "other sizes"
        return self.varier.answer(self.runner, Variation(name, {**self.sizes, **sizes}, change))

    def _fails(self, sizes: Mapping[str, int], change: str) -> bool | None:
        if (answered := self._answer(sizes, change)) is None:
            return None
        if answered.call not in self._seen:
            self._seen[answered.call] = self._shows(answered)
        return self._seen[answered.call]


def _rule(name: str, wrong: int, right: int, at: At) -> tuple[str, int, int]:
    """Which sizes show it; the smallest of them that was tried; and a clean one beside that."""
    if at(wrong + 1) is False and at(wrong + 2) and at(wrong + 3) is False and at(wrong + 4):
        least = next(
            size for size in (*range(4 - wrong % 2, 10, 2), wrong) if size == wrong or at(size)
        )
        return f"any {'odd' if wrong % 2 else 'even'} {name}", least, least + 1
    for step in _MULTIPLES:
        up = -(-wrong // step) * step
        if at(up) is False and at(up + 1) and at(up + step) is False and at(up + 2 * step) is False:
            return f"any {name} that is no multiple of {step}", min(wrong, up + 1), up
    power = 1 << wrong.bit_length()
    if wrong > 4 and at(power) is False and at(power + 1) and at(power * 3 // 4):
        return f"any {name} that is no power of two", wrong, power
    between = range(min(wrong, right), max(wrong, right))
    edge = between.start + bisect_left(between, True, key=lambda n: bool(at(n)) == (wrong > right))
    if wrong > right and at(edge + 1):
        return f"{name} over {edge - 1}", edge, edge - 1
    if wrong < right and (edge == 2 or at(edge - 2)):
        return f"{name} of 1" if edge == 2 else f"{name} under {edge}", wrong, edge
    return f"{name} of {wrong}", wrong, right
