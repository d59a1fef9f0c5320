"""Gives one target its engine cache, and tells whether the provider really used it."""

import re
from collections.abc import Callable

from epaudit.audit.skips import skip
from epaudit.audit.targets import Target
from epaudit.core import providers
from epaudit.core.configuration import Configuration
from epaudit.core.providers import TF32
from epaudit.core.run import Workload
from epaudit.frozen import replace
from epaudit.records import CacheUse
from epaudit.runtime import caches
from epaudit.runtime.executor import Executor
from epaudit.runtime.settings import settings_of
from epaudit.system.machine import describe_machine
from epaudit.verdict.judge import Judgement

Checked = tuple[Judgement, CacheUse | None, tuple[str, ...]]  # with notes about the cache
Checker = Callable[[Configuration], Judgement]

_OTHER_TF32 = re.compile(rf"Inconsistent setting of {TF32}\D*?(-?\d+)\D*?(-?\d+)")


def check_with_cache(
    executor: Executor,
    target: Target,
    check: Checker,
    graph: Callable[[], tuple[str, object]],
    workload: Callable[[], Workload],
) -> Checked:
    """`graph` gives the model's name, and all that sets its graph apart from another."""
    configuration = target.configuration
    if target.cache == "user":  # its engines have profiles, and other ones would have them rebuilt
        return _watched(executor, target, replace(configuration, dynamic=()), check)
    has_theirs = any("cache" in key for key in configuration.own_options)
    if target.cache != "own" or has_theirs or _cannot_read(executor, configuration):
        return _watched(executor, target, configuration, check)
    (name, identity), profiled = (
        graph(),
        workload().samples if configuration.traits.profiles else (),
    )
    facts = [
        identity,
        settings_of(configuration, executor.installed(configuration), profiled),
        configuration.variables,
        executor.libraries(configuration),
        describe_machine(executor.graphics(), None),
    ]
    for _ in range(2):  # a damaged cache of ours must not be blamed on the target
        try:
            own = caches.OwnCache(facts, f"{target.label} of {name}")
        except OSError:  # without a cache, it is only slower
            return check(configuration), None, ()
        try:
            had_engine = bool(caches.snapshot(own.folder, configuration.traits.cache_suffix))
            checked = _watched(executor, target, replace(configuration, cache=own.folder), check)
            verdict, built = (
                checked[0].verdict,
                caches.snapshot(own.folder, configuration.traits.cache_suffix),
            )
            own.finish(keep=bool(built) and not verdict.fault and not checked[0].failure)
        finally:
            own.drop_unfinished()
        if not (had_engine and verdict.fault):
            break
    return checked


def _watched(
    executor: Executor, target: Target, configuration: Configuration, check: Checker
) -> Checked:
    """A provider that builds an engine writes it, so a folder that stays the same was used."""
    if target.cache == "none" or (folder := configuration.cache) is None:
        return check(configuration), None, ()
    before = caches.snapshot(folder, configuration.traits.cache_suffix)
    judgement = check(configuration)
    after = caches.snapshot(folder, configuration.traits.cache_suffix)
    if judgement.failure:
        return _unless_refused(judgement), None, ()
    use = CacheUse(kind=target.cache, used=bool(before) and after == before)
    if not before.items() <= after.items():
        why = "; this wheel lacks OpenVINO's IR frontend, so it never reads one"
        note = "the cache was not used: the provider replaced its engine with a new build"
        return judgement, use, (note + why * _cannot_read(executor, configuration),)
    if use.kind != "own" and not use.used and judgement.verdict.clean:  # it has not been audited
        unchecked = skip(
            "the cache was not used: it holds no engine for this model and these options",
            "give the precision and -O options that the cache was built with",
        )
        judgement = Judgement(replace(judgement.run, failure=unchecked))
    is_other = target.label.partition("+")[0] != configuration.spec.partition("@")[0]
    note = f"it ran with {TF32} as your application inherits it, so at {configuration.precision}"
    return judgement, use, (note,) * (use.kind == "user" and is_other)


def _unless_refused(judgement: Judgement) -> Judgement:
    """An engine holds the variable that it was built with. That is no fault of the cache."""
    failure = judgement.failure
    if not (failure and (found := _OTHER_TF32.search(f"{failure.message}\n{failure.log}"))):
        return judgement
    built, now = (f"{TF32} unset" if n == "-1" else f"{TF32}={n}" for n in found.groups())
    unchecked = skip(
        f"TensorRT refuses the engine: it was built with {built}, and this run has {now}",
        f"run epaudit, and your application too, with {built}",
    )
    return Judgement(replace(judgement.run, failure=unchecked))


def _cannot_read(executor: Executor, configuration: Configuration) -> bool:
    on_cpu = providers.openvino_device(configuration.own_options) == "CPU"
    is_openvino = configuration.traits.key == "openvino"
    return is_openvino and on_cpu and executor.installed(configuration).lacks_ir
