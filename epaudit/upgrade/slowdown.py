"""Measures a target's latency against that of the recorded release, in turns on this machine."""

import statistics
import time

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.case.case import Case
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, RunFailed
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.records import TargetResult
from epaudit.runtime.executor import Executor
from epaudit.upgrade.baseline import Baseline
from epaudit.upgrade.releases import environment_with

_FEWEST_TURNS, _MOST_TURNS, _SECONDS = 5, 100, 1.0
_WARM_UP, _IN_A_ROW = 2, 3  # calls. The first of a turn finds the processor's caches cold


def slowdown_of(
    case: Case, check: Check, before: TargetResult, baseline: Baseline, options: Options
) -> float:
    """Today's latency over the recorded release's. Raises EpauditError if it cannot be had."""
    executor, now, runtime = case.executor, check.judgement.run.configuration, before.runtime
    if not runtime:
        raise EpauditError("the baseline does not name its release")
    plugins = {n: v for n, v in runtime.packages.items() if n.startswith("onnxruntime-ep-")}
    packages = {runtime.package: runtime.version, **plugins}
    pins = " ".join(f"{name}=={version}" for name, version in packages.items())
    was = before.target.partition("@")[2] or baseline.env or ""
    if not (environment := environment_with(executor, options, (was, pins), packages)):
        raise EpauditError(
            f"{pins} is not to be had here; give a folder that has it as --recorded-env"
        )
    if environment.python == now.environment.python and (baseline.audit.original or not case.copy):
        return 1.0  # the same file on the same release
    progress.say(f"timing {check.target.label} in turns with {pins}")
    try:
        one, call = case.timed()
        recorded = one.tested if baseline.audit.original else one.reference
        sides = (
            recorded.prepared(replace(now, environment=environment, cache=None, lane="recorded")),
            one.tested.prepared(replace(now.uncached, lane="today")),
        )
        try:
            ratio = _in_turns(executor, sides, call, _SECONDS)
            is_over = options.max_slowdown and ratio > options.max_slowdown
            return _in_turns(executor, sides, call, 3 * _SECONDS) if is_over else ratio
        finally:
            for side in sides:
                executor.pool.retire(side)
    except RunFailed as error:
        raise EpauditError(f"{pins} does not run it here: {error}") from error


def _in_turns(
    executor: Executor, sides: tuple[Configuration, Configuration], call: Call, seconds: float
) -> float:
    """The median ratio of neighbouring turns, so that a slow spell of the machine hits both."""

    def best(side: Configuration, calls: int) -> float:
        return min(executor.seconds(side, call) for _ in range(calls))

    for side in sides:
        best(side, _WARM_UP)
    ratios, deadline = list[float](), time.monotonic() + seconds
    while len(ratios) < _FEWEST_TURNS or (
        time.monotonic() < deadline and len(ratios) < _MOST_TURNS
    ):
        order = -1 if len(ratios) % 2 else 1
        old, new = [best(side, _IN_A_ROW) for side in sides[::order]][::order]
        ratios.append(new / old)
    return statistics.median(ratios)
