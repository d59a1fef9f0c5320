"""Finds the fewest calls that show a fault on a new session, and says what is special in them."""

from collections.abc import Sequence

from msgspec import Struct

from epaudit.case.case import Case
from epaudit.core.run import Call
from epaudit.explain.experiments import Experiments, minimise
from epaudit.frozen import replace
from epaudit.verdict.judge import Judgement

_CERTAIN = 3  # replays in a row that tell a fault of the call's position from a race
_RACE_CALLS, _RACE_MILLISECONDS = (20, 200), 2000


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

    last = calls[-1]
    scores = zip(run.workload.calls, fault.scores, strict=False)
    steady = not any(call == last and score.verdict.clean for call, score in scores)
    if steady and len(calls) == threads == 1 and run.repeatable and not run.configuration.cache:
        return Shown(case.on(calls), replace(fault, scores=fault.scores[:1]))
    if alone := shown([last]) if steady else certainly([last]):
        return alone
    if calls[1:] and threads == 1 and certainly(calls):
        before = minimise(calls[:-1], lambda some: bool(shown([*some, last])))
        position = "the second call" if len(before) == 1 else f"call {len(before) + 1}"
        others = ", after other inputs" if set(before) != {last} else ""
        if found := certainly([*before, last], f"{position} on a session{others}"):
            return found
    latency = (run.cost and run.cost.latency_ms) or _RACE_MILLISECONDS / 50
    count = min(max(int(_RACE_MILLISECONDS / latency), _RACE_CALLS[0]), _RACE_CALLS[1])
    if racing := shown([last] * count, "some of many calls with the same inputs"):
        return racing
    round_of_calls = run.workload.calls[fault.worst_call // threads * threads :][:threads]
    together = [*round_of_calls] * max(count // threads, 8)
    return (
        shown(together, f"calls from {threads} threads at once", threads) if threads > 1 else None
    )
