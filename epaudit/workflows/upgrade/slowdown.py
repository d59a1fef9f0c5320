"""Finds the recorded release again, and times a target in turns with it on this machine."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from epaudit.backends import Call, RunFailed, Runner, Target, Workload
from epaudit.backends.planning import environment_of, target_named
from epaudit.backends.target import Environment
from epaudit.base import EpauditError, progress, replace
from epaudit.generation.loop import Loop
from epaudit.judge import Case
from epaudit.judge.checks import case_of_part
from epaudit.options import Options
from epaudit.records import TargetResult
from epaudit.workflows import gate
from epaudit.workflows.upgrade.baseline import Baseline

_FEWEST_TURNS, _MOST_TURNS, _SECONDS = 5, 100, 1.0
_IN_A_ROW = 3  # calls. The first of a turn finds the processor's caches cold


def environment_with(
    runner: Runner, options: Options, candidates: Iterable[str], packages: dict[str, str]
) -> Environment | None:
    """The first that has these versions: the user's, or else of the baseline's `candidates`.

    An empty candidate is epaudit's own environment.
    """
    for env in gate.environments(candidates, options):
        with suppress(EpauditError):
            environment = environment_of(runner, replace(options, env=None), env)
            runtime = runner.runtime(replace(target_named("cpu", {}), environment=environment))
            has = {**runtime.packages, runtime.package: runtime.version, "": runtime.version}
            if packages.items() <= has.items():
                return environment
    return None


def slowdown_of(
    runner: Runner,
    case: Case,
    now: Target,
    before: TargetResult,
    baseline: Baseline,
    options: Options,
) -> float:
    """Today's latency over the recorded release's. Raises EpauditError if it cannot be had."""
    if not (runtime := before.runtime):
        raise EpauditError("the baseline does not name its release")
    plugins = {n: v for n, v in runtime.packages.items() if n.startswith("onnxruntime-ep-")}
    packages = {runtime.package: runtime.version, **plugins}
    pins = " ".join(f"{name}=={version}" for name, version in packages.items())
    was = before.target.partition("@")[2] or baseline.env or ""
    if not (environment := environment_with(runner, options, (was, pins), packages)):
        raise EpauditError(
            f"{pins} is not to be had here; give a folder that has it as --recorded-env"
        )
    if environment.python == now.environment.python and (baseline.audit.original or not case.copy):
        return 1.0  # the same file on the same release
    progress.say(f"timing {now.label} in turns with {pins}")
    kept_open = replace(now.uncached, is_reference=True)
    sides = [
        replace(kept_open, environment=environment, lane="then"),
        replace(kept_open, lane="now"),
    ]
    try:
        if script := case.script:  # a step on the cache stands for a loop
            role, call = Loop(runner, case.model, script.wiring).stored(
                script.calls[: min(2, script.steps)]
            )
            case = case_of_part(runner, case, role, [call])
        models = case.tested if baseline.audit.original else case.model, case.tested
        turns = partial(
            _in_turns, runner, list(map(Target.on, sides, models)), case.workload.calls[0]
        )
        ratio = turns(_SECONDS)
        return turns(3 * _SECONDS) if ratio > (options.max_slowdown or math.inf) else ratio
    except RunFailed as error:
        raise EpauditError(f"{pins} does not run it here: {error}") from error
    finally:
        for side in sides:
            runner.pool.retire(side)


def _in_turns(runner: Runner, sides: Sequence[Target], call: Call, seconds: float) -> float:
    """The median ratio of neighbouring turns, so that a slow spell of the machine hits both."""

    def best(side: Target) -> float:
        runs = [runner.run(side, Workload((call,))).succeeded() for _ in range(_IN_A_ROW)]
        for run in runs:
            run.outputs[0].unlink()
        return min(run.seconds for run in runs)

    for side in sides:  # which builds and warms it
        best(side)
    ratios, deadline = list[float](), time.monotonic() + seconds
    while len(ratios) < _FEWEST_TURNS or (
        time.monotonic() < deadline and len(ratios) < _MOST_TURNS
    ):
        order = -1 if len(ratios) % 2 else 1
        old, new = [best(side) for side in sides[::order]][::order]
        ratios.append(new / old)
    return statistics.median(ratios)
