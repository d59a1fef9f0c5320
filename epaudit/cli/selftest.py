"""Tries epaudit against a real runtime, on small models whose right result is known."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import numpy_helper

from epaudit.backends import Runner
from epaudit.backends.planning import environment_of, name_of_provider, target_named
from epaudit.backends.survey import survey
from epaudit.backends.target import TF32
from epaudit.backends.tensorrt.flags import NAME as _NATIVE
from epaudit.base import EpauditError, progress, replace
from epaudit.base.privacy import redact, shareable
from epaudit.model import graph
from epaudit.model.examples import convolution
from epaudit.model.load import load_model
from epaudit.model.weights import to_array
from epaudit.options import Options
from epaudit.records import Audit, Fingerprint, SelfTest, Trial
from epaudit.workflows.batch.jobs import Job
from epaudit.workflows.subject import plan_subject, sampled

_SIZES = {"height": [64, 256], "width": [64, 256]}
# Left to itself, TensorRT takes fp32 kernels where they are as fast.
_FORCED = {f"{_NATIVE}.precisionConstraints": "obey", f"{_NATIVE}.layerPrecisions": "*:fp16"}


@dataclass
class _Trials:
    """Each public method is one trial. Its docstring says what should hold."""

    runner: Runner  # they share its workers, as the first build in a process is slow
    provider: str
    env: str | None
    folder: Path
    audits: list[Audit] = field(default_factory=list)  # of the current trial

    def precisions(self) -> bool:
        """A healthy model is clean at each precision, with all its nodes on the provider."""
        audit = self._compare(self._model(), "", fp16=True, dims=_SIZES, quick=False)
        shares = {result.placement and result.placement.share for result in audit.results}
        return audit.exit_code == 0 and shares == {1}

    def fp16(self) -> bool:
        """The fp16 target really computes in fp16."""
        forced = _FORCED if self.provider == _NATIVE else {}
        worst = self._compare(self._model(), "fp16", dims=_SIZES, options=forced).results[0].worst
        return bool(worst and 2e-5 < (worst.relative_error or 0) < 1e-2)

    def names(self) -> bool:
        """An input may be called input:0, and change its shape."""
        return self._compare(self._model(name="input:0"), dims=_SIZES).exit_code == 0

    def binding(self) -> bool:
        """IO binding is clean."""
        return self._compare(self._model(), binding=True, dims=_SIZES).exit_code == 0

    def baseline(self) -> bool:
        """A baseline verifies."""
        path, keywords = self.folder / "case.epaudit", self._keywords("fp32")
        Job("record", self._model(), path, keywords | {"samples": 1}).run(self.runner)
        return self._noted(Job("verify", None, path, keywords)).exit_code == 0

    def bundle(self) -> bool:
        """A limit that fp16 cannot meet gives a reproducer that shows it."""
        keywords = {"atol": 1e-9, "bundle": self.folder / "fault.zip", "explain": False}
        audit = self._compare(self._model(), "fp16", samples=1, **keywords)
        return audit.exit_code == 1 and "your whole model" in audit.bundle

    def own_cache(self) -> bool:
        """A second audit reads the engine of the first, from a folder whose name is not ASCII."""
        with _variable("EPAUDIT_CACHE_DIR", str(self.folder / "Zoë Ωμέγα")):
            uses = [self._compare(self._model(), samples=1).results[0].cache for _ in range(2)]
        return [use and use.used for use in uses] == [False, True]

    def healthy_cache(self) -> bool:
        """An application's cache, built with TF32 left alone, is read and is clean."""
        cached = self._on_cache("tf32", self._model()).results[1]
        return cached.verdict.clean and bool(cached.cache and cached.cache.used)

    def stale_cache(self) -> bool:
        """An engine that was built from other weights is called stale."""
        cause = self._on_cache("tf32", self._model(scale=2)).results[1].cause
        return bool(cause and cause.kind == "stale-cache")

    def other_tf32_cache(self) -> bool:
        """An engine that was built with TF32 off is read, or its refusal is named."""
        cached = self._on_cache("fp32", self._model()).results[1]
        return cached.verdict.clean or "refuses the engine" in cached.reason

    def healthy_engine(self) -> bool:
        """An engine's file is clean."""
        return self._on_engine(self._model()).exit_code == 0

    def wrong_engine(self) -> bool:
        """An engine's file that was built from other weights gets the blame."""
        return self._on_engine(self._model(scale=2)).results[0].blame == "engine"

    def _on_cache(self, precision: str, built_from: Path) -> Audit:
        with _variable(TF32, None):
            cache = self._filled_cache(built_from, precision, "user")
            return self._compare(self._model(), "tf32", engine_cache=cache, samples=1)

    def _on_engine(self, built_from: Path) -> Audit:
        with _variable(TF32, None):
            files = self._filled_cache(built_from, "fp32", "warm").glob("*.engine")
            if not (engines := [f"{file}:fp32{self._place}" for file in files]):
                raise EpauditError("TensorRT has built no engine")
            keywords = {"engine": engines, "samples": 1, "quick": True}
            return self._noted(Job("compare", self._model(), keywords=keywords))

    def _filled_cache(self, model: Path, precision: str, caching: Literal["user", "warm"]) -> Path:
        """By a session outside any audit, as an application has."""
        (cache := self.folder / f"engines{len(list(self.folder.iterdir()))}").mkdir()
        options = Options(samples=1, **self._keywords(precision))
        subject = plan_subject(self.runner, load_model(model), None, options)
        application = replace(subject.targets[0], caching=caching, cache=cache)
        self.runner.run(application, sampled(self.runner, subject, options).workload)
        return cache

    def _model(self, name: str = "image", scale: float = 1) -> Path:
        model = convolution()
        graph.rename(model.graph, {"image": name})
        (kernel,) = model.graph.initializer
        kernel.CopyFrom(numpy_helper.from_array(to_array(kernel) * np.float32(scale), kernel.name))
        (path := self.folder / "model.onnx").write_bytes(model.SerializeToString())
        return path

    @property
    def _place(self) -> str:
        """TensorRT's own API may be in an environment that has no reference."""
        return f"@{self.env}" if self.env and self.provider == _NATIVE else ""

    def _keywords(self, precision: str) -> dict[str, Any]:
        target = f"{self.provider}{':' if precision else ''}{precision}{self._place}"
        return {"targets": [target], "env": None if self._place else self.env, "quick": True}

    def _compare(self, model: Path, precision: str = "fp32", **keywords: Any) -> Audit:
        return self._noted(Job("compare", model, keywords=self._keywords(precision) | keywords))

    def _noted(self, job: Job) -> Audit:
        self.audits.append(audit := job.run(self.runner))
        return audit


_ALWAYS = (_Trials.precisions, _Trials.fp16, _Trials.names, _Trials.baseline, _Trials.bundle)
_CACHES = (_Trials.own_cache, _Trials.healthy_cache, _Trials.stale_cache, _Trials.other_tf32_cache)
_FURTHER = {  # any other provider has the trial of binding alone
    "tensorrt": (_Trials.binding, *_CACHES),
    _NATIVE: (_Trials.own_cache, _Trials.healthy_engine, _Trials.wrong_engine),
}


def run_trials(provider: str | None = None, env: str | None = None) -> SelfTest:
    """By default on TensorRT: its provider, or else its own API. No start means no trials."""
    name = name_of_provider(provider or "tensorrt")
    if "fp16" not in target_named(name, {}).traits.precisions:
        raise EpauditError(f"there are no trials for {provider!r}; give -t tensorrt or -t cuda")
    with Runner(120) as runner:
        python = env and str(environment_of(runner, Options(targets=[name], env=env)).python)
        machine = survey(runner, python)
        if not (provider or _starts(machine, name)) and _starts(machine, _NATIVE):
            name = _NATIVE
        (folder := runner.folder / "trials").mkdir()
        trials = _Trials(runner, name, python, folder)
        further = _FURTHER.get(name, (_Trials.binding,))
        methods = (*_ALWAYS, *further) if _starts(machine, name) else ()
        results = tuple(_tried(trials, method) for method in methods)
    return SelfTest(provider=name, fingerprint=shareable(machine), trials=results)


def _starts(machine: Fingerprint, name: str) -> bool:
    return any(each.name == name and each.started for each in machine.providers)


def _tried(trials: _Trials, method: Callable[[_Trials], bool]) -> Trial:
    claim, trials.audits = method.__doc__ or method.__name__, []
    progress.say(f"trial: {claim}")
    try:
        holds, error = method(trials), ""
    except EpauditError as problem:
        holds, error = False, redact(str(problem))
    return Trial(claim=claim, holds=holds, error=error, audits=tuple(trials.audits))


@contextmanager
def _variable(name: str, value: str | None) -> Iterator[None]:
    before = os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
