"""Finds the fewest calls that show a fault on a new session, and says what is special in them."""

import math
from collections.abc import Sequence

from epaudit.backends import Call, Cure, Runner
from epaudit.base import replace
from epaudit.base.subsets import minimise
from epaudit.explain.experiments import Experiments
from epaudit.explain.finding import Finding
from epaudit.judge import Judgement, check

_CERTAIN = 3  # replays in a row that tell a fault of the call's position from a race
_RACE_CALLS, _FEW_RACE_CALLS = 200, 40  # of a small model, and of any other
_RACES_SEEN = 8  # in one run, so that a later run without any is no accident


def narrowed(runner: Runner, known: Finding) -> Finding:
    """It is no longer `reproducible` if no new session shows it again."""
    tests = Experiments(runner, known)
    if known.judgement.run.target.cache and tests.cures("a fresh build", tests.target):
        summary = "the engine cache is stale: a fresh build of this model is right"
        cure = Cure("stale-cache", summary, tests.target)
    elif shown := _fewest_calls(runner, known):
        return replace(shown, experiments=tuple(tests.made))
    else:
        tests.note("the same calls again", "cured")
        cure = Cure("intermittent", "a new session did not show it again")
    return replace(known, cure=cure, reproducible=False, experiments=tuple(tests.made))


def _fewest_calls(runner: Runner, known: Finding) -> Finding | None:
    case, fault, run = known.case, known.judgement, known.judgement.run
    calls, threads = run.workload.calls[: fault.worst_call + 1], run.workload.concurrency
    last, count = calls[-1], _RACE_CALLS if case.model.is_small else _FEW_RACE_CALLS

    def shown(some: Sequence[Call], trigger: str = "", threads: int = 1) -> Finding | None:
        seen = check(runner, smaller := case.on(some, threads), known.target)
        return known.shown_by(smaller, seen, trigger) if seen.against(fault) == "same" else None

    def certainly(some: Sequence[Call], trigger: str = "") -> Finding | None:
        for _ in range(_CERTAIN):
            if not (found := shown(some, trigger)) or found.judgement.worst_call != len(some) - 1:
                return None
        return found

    def racing() -> Finding | None:
        if not (found := shown([last] * count, "some of many calls with the same inputs")):
            return None
        wrong = sum(not score.verdict.clean for score in found.judgement.scores)
        if wrong == count and not found.judgement.run.repeatable:
            return replace(found, trigger="calls that are wrong by varying amounts")
        if found.judgement.failure or wrong >= _RACES_SEEN:
            return found
        return shown([last] * count * -(-_RACES_SEEN // wrong), found.trigger) or found

    scores = zip(run.workload.calls, fault.scores, strict=False)
    steady = not any(call == last and score.verdict.clean for call, score in scores)
    # A build is too slow to spend on a fault that each of several calls has shown.
    is_sure = run.repeatable or (run.target.traits.tunes and run.repeatable is False)
    if steady and len(calls) == threads == 1 and is_sure and not run.target.cache:
        return known.shown_by(case.on(calls), replace(fault, scores=fault.scores[:1]))
    if alone := shown([last]) if steady else certainly([last]):
        # One call of a race is wrong by chance, and so would any change seem to cure it.
        many = racing() if _differ(fault, alone.judgement) else None
        return many if many and not many.judgement.run.repeatable else alone
    if calls[1:] and threads == 1 and certainly(calls):
        before = minimise(calls[:-1], lambda some: bool(shown([*some, last])))
        position = "the second call" if len(before) == 1 else f"call {len(before) + 1}"
        others = ", after other inputs" if set(before) != {last} else ""
        if found := certainly([*before, last], f"{position} on a session{others}"):
            return found
    if (many := racing()) or threads == 1:
        return many
    round_of_calls = run.workload.calls[fault.worst_call // threads * threads :][:threads]
    together = round_of_calls * max(count // threads, 8)
    return shown(together, f"calls from {threads} threads at once", threads)


def _differ(first: Judgement, second: Judgement) -> bool:
    """Whether two runs of one call are wrong by different amounts."""
    if first.failure or second.failure or not first.verdict.fault:
        return False
    one, other = (each.scores[each.worst_call].error for each in (first, second))
    return bool(one and other and not math.isclose(one, other, rel_tol=0.01))
