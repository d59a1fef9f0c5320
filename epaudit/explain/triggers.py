"""Finds the fewest calls that show a fault on a new session, and says what is special in them."""

import math
from collections.abc import Sequence

from msgspec import Struct

from epaudit.case.case import Case
from epaudit.core.run import Call
from epaudit.explain.experiments import Experiments, minimise
from epaudit.frozen import replace
from epaudit.verdict.judge import Judgement

_CERTAIN = 3  # replays in a row that tell a fault of the call's position from a race
_RACE_CALLS, _RACE_MILLISECONDS = (20, 200), 2000
_RACES_SEEN = 8  # in one run, so that a later run without any is no accident


class Shown(Struct, frozen=True):
    """A case whose workload shows a fault, and its run that did."""

    case: Case
    fault: Judgement
    trigger: str = ""


def narrow(tests: Experiments) -> Shown | None:
    """None if no new session shows the fault again."""
    case, fault, run = tests.case, tests.fault, tests.fault.run
    calls, threads = run.workload.calls[: fault.worst_call + 1], run.workload.concurrency

    def shown(some: Sequence[Call], trigger: str = "", threads: int = 1) -> Shown | None:
        smaller = case.on(some, threads)
        seen = smaller.check(tests.configuration)
        return Shown(smaller, seen, trigger) if seen.against(fault) == "same" else None

    def certainly(some: Sequence[Call], trigger: str = "") -> Shown | None:
        for _ in range(_CERTAIN):
            if not (found := shown(some, trigger)) or found.fault.worst_call != len(some) - 1:
                return None
        return found

    def racing() -> Shown | None:
        if not (found := shown([last] * count, "some of many calls with the same inputs")):
            return None
        wrong = sum(not score.verdict.clean for score in found.fault.scores)
        if wrong == count and not found.fault.run.repeatable:
            return replace(found, trigger="calls that are wrong by varying amounts")
        if found.fault.failure or wrong >= _RACES_SEEN:
            return found
        return shown([last] * count * -(-_RACES_SEEN // wrong), found.trigger) or found

    last = calls[-1]
    latency = (run.cost and run.cost.latency_ms) or _RACE_MILLISECONDS / 50
    count = min(max(int(_RACE_MILLISECONDS / latency), _RACE_CALLS[0]), _RACE_CALLS[1])
    scores = zip(run.workload.calls, fault.scores, strict=False)
    steady = not any(call == last and score.verdict.clean for call, score in scores)
    if steady and len(calls) == threads == 1 and run.repeatable and not run.configuration.cache:
        return Shown(case.on(calls), replace(fault, scores=fault.scores[:1]))
    if alone := shown([last]) if steady else certainly([last]):
        # One call of a race is wrong by chance, and so would any change seem to cure it.
        many = racing() if _differ(fault, alone.fault) else None
        return many if many and not many.fault.run.repeatable else alone
    if calls[1:] and threads == 1 and certainly(calls):
        before = minimise(calls[:-1], lambda some: bool(shown([*some, last])))
        position = "the second call" if len(before) == 1 else f"call {len(before) + 1}"
        others = ", after other inputs" if set(before) != {last} else ""
        if found := certainly([*before, last], f"{position} on a session{others}"):
            return found
    if many := racing():
        return many
    round_of_calls = run.workload.calls[fault.worst_call // threads * threads :][:threads]
    together = [*round_of_calls] * max(count // threads, 8)
    return (
        shown(together, f"calls from {threads} threads at once", threads) if threads > 1 else None
    )


def _differ(first: Judgement, second: Judgement) -> bool:
    """Whether two runs of one call are wrong by different amounts."""
    if first.failure or second.failure or not first.verdict.fault:
        return False
    one, other = (each.scores[each.worst_call].error for each in (first, second))
    return bool(one and other and not math.isclose(one, other, rel_tol=0.01))
