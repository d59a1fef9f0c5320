"""Gives a target its engine cache, and tells whether the runtime really used it."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from epaudit.backends import caches
from epaudit.backends.machine import describe_machine
from epaudit.backends.run import Call
from epaudit.backends.runner import Runner
from epaudit.backends.target import TF32, Target
from epaudit.base import replace
from epaudit.records import CacheUse, Verdict

J = TypeVar("J")


class Cached(NamedTuple, Generic[J]):
    """A run with a cache, and how it was judged."""

    judged: J
    use: CacheUse | None = None
    notes: tuple[str, ...] = ()


def with_cache(
    runner: Runner,
    target: Target,
    calls: Sequence[Call],
    tried: Callable[[Target], tuple[J, Verdict]],
) -> Cached[J]:
    """`tried` runs a target on the calls. Only an engine that was right is kept."""
    backend, network = target.backend, target.network
    if target.caching != "own" or backend.cache_problem(runner, target):
        return _watched(runner, target, tried)[0]
    facts = [
        network.source.info.sha256,
        network.proto is not network.source.proto and network.graph.SerializeToString(),
        backend.cache_key(runner, target, calls if target.traits.tunes else ()),
        describe_machine(runner.graphics(), None),
    ]
    for _ in range(2):  # a damaged cache of ours must not be blamed on the target
        try:
            own = caches.OwnCache(facts, f"{target.label} of {network.source.path.name}")
        except OSError:  # without a cache, it is only slower
            return Cached(tried(target)[0])
        try:
            had_engine = caches.snapshot(own.folder, target.traits.cache_suffix)
            caches.share_timings(own.folder, runner.timings(target))
            cached, verdict = _watched(runner, replace(target, cache=own.folder), tried)
            caches.share_timings(runner.timings(target), own.folder)
            is_sound = not (verdict.fault or verdict is Verdict.SKIPPED)
            own.finish(
                keep=is_sound and bool(caches.snapshot(own.folder, target.traits.cache_suffix))
            )
        finally:
            own.drop_unfinished()
        if not (had_engine and verdict.fault):
            break
    return cached


def _watched(
    runner: Runner, target: Target, tried: Callable[[Target], tuple[J, Verdict]]
) -> tuple[Cached[J], Verdict]:
    """A runtime that builds an engine writes it, so a folder that stays the same was used."""
    folder, suffix = target.cache, target.traits.cache_suffix
    before = caches.snapshot(folder, suffix) if folder else {}
    judged, verdict = tried(target)
    if not folder or target.caching == "none" or verdict in (Verdict.SKIPPED, Verdict.FAILED):
        return Cached(judged), verdict
    after, notes = caches.snapshot(folder, suffix), []
    if not before.items() <= after.items():
        why = filter(None, [target.backend.cache_problem(runner, target)])
        notes.append("; ".join([REPLACED, *why]))
    elif target.caching == "user" and f":{target.precision}+" not in target.label:
        notes.append(
            f"it ran with {TF32} as your application inherits it, so at {target.precision}"
        )
    use = CacheUse(kind=target.caching, used=bool(before) and after == before)
    return Cached(judged, use, tuple(notes)), verdict


REPLACED = "the cache was not used: the provider replaced its engine with a new build"
