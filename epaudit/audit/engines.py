"""Gives one target its engine cache, and tells whether the provider really used it."""

from contextlib import suppress
from dataclasses import replace

from epaudit.audit.context import Context, Skip
from epaudit.audit.targets import Target
from epaudit.records import CacheUse
from epaudit.runtime import caches, providers
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup


class Engines:
    def __init__(self, context: Context, target: Target, runner: Runner) -> None:
        self.context, self.target, self.runner = context, target, runner
        self.setup = target.setup
        self._own: caches.OwnCache | None = None
        self._before: caches.Snapshot = {}
        self._after: caches.Snapshot = {}

    @property
    def had_our_own(self) -> bool:
        return bool(self._own and self._before)

    def prepare(self, shapes: object) -> Setup:
        """Call before the session is opened, with whatever its shape profiles come from."""
        has_theirs = any("cache" in key for key in self.setup.options)
        if self.target.cache == "own" and not has_theirs and not self._cannot_read():
            self._use_own(shapes)
        self._before = self._snapshot()
        return self.setup

    def finish(self, keep: bool) -> None:
        """Call once the samples have run, since some engines are only built then."""
        self._after = self._snapshot()
        if self._own:
            self._own.finish(keep and bool(self._after))

    def use(self) -> CacheUse | None:
        if self.target.cache == "none" or not self.setup.cache:
            return None
        return CacheUse(
            kind=self.target.cache, used=bool(self._before) and self._after == self._before
        )

    def notes(self) -> list[str]:
        if not self._replaced():
            return []
        why = "; this wheel lacks OpenVINO's IR frontend, so it never reads one"
        return [
            "the cache was not used: the provider replaced its engine with a new "
            f"build{why * self._cannot_read()}"
        ]

    def unchecked(self) -> Skip | None:
        """A cache that the provider did not even look into has not been audited."""
        use = self.use()
        if use is None or use.kind == "own" or use.used or self._replaced():
            return None
        return Skip(
            "the cache was not used: it holds no engine for this model and these options",
            "give the precision and -O options that the cache was built with",
        )

    def _replaced(self) -> bool:
        return not self._before.items() <= self._after.items()

    def _cannot_read(self) -> bool:
        on_cpu = providers.openvino_device(self.setup.options) == "CPU"
        return self.setup.provider.key == "openvino" and on_cpu and self.runner.offer.lacks_ir

    def _use_own(self, shapes: object) -> None:
        context, setup = self.context, self.setup
        self.runner.preload(setup)  # so that the versions of its libraries are known
        runtime, settings = self.runner.usage()[0], setup.settings(self.runner.offer)
        facts = [context.identity(), settings, setup.variables, shapes, runtime, context.machine()]
        with suppress(OSError):  # without a cache, it is only slower
            self._own = caches.OwnCache(facts, f"{self.target.label} of {context.name}")
            context.bench.at_end.callback(self._own.drop_unfinished)
            self.setup = replace(setup, cache=self._own.folder)

    def _snapshot(self) -> caches.Snapshot:
        cache = self.setup.cache
        return caches.snapshot(cache, self.setup.provider.cache_suffix) if cache else {}
