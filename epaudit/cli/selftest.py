"""Tries epaudit against a real provider, on small models whose right result is known."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from epaudit.backends import Runner
from epaudit.backends.ort.providers import Provider, known_provider
from epaudit.backends.planning import environment_of
from epaudit.backends.survey import survey
from epaudit.backends.target import TF32
from epaudit.base import EpauditError, progress, replace
from epaudit.base.privacy import redact, shareable
from epaudit.model import graph
from epaudit.model.examples import convolution
from epaudit.model.load import load_model
from epaudit.model.weights import to_array
from epaudit.options import Options
from epaudit.records import Audit, SelfTest, Trial
from epaudit.workflows.batch.jobs import Job
from epaudit.workflows.subject import plan_subject, sampled

_SIZES = {"height": [64, 256], "width": [64, 256]}


@dataclass
class _Trials:
    """Each public method is one trial. Its docstring says what should hold."""

    runner: Runner  # they share its workers, as the first build in a process is slow
    provider: Provider
    env: str | None
    folder: Path
    audits: list[Audit] = field(default_factory=list)  # of the current trial

    def precisions(self) -> bool:
        """A healthy model is clean at each precision, with all its nodes on the provider."""
        audit = self._compare(self._model(), self.provider.key, fp16=True, dims=_SIZES, quick=False)
        shares = {result.placement and result.placement.share for result in audit.results}
        return audit.exit_code == 0 and shares == {1}

    def fp16(self) -> bool:
        """The fp16 target really computes in fp16."""
        worst = self._compare(self._model(), "fp16", dims=_SIZES).results[0].worst
        return bool(worst and 2e-5 < (worst.relative_error or 0) < 1e-2)

    def names(self) -> bool:
        """An input may be called input:0, and change its shape."""
        return self._compare(self._model(name="input:0"), dims=_SIZES).exit_code == 0

    def binding(self) -> bool:
        """IO binding is clean."""
        return self._compare(self._model(), binding=True, dims=_SIZES).exit_code == 0

    def baseline(self) -> bool:
        """A baseline verifies."""
        path, target = self.folder / "case.epaudit", f"{self.provider.key}:fp32"
        keywords = {"env": self.env, "quick": True}
        Job("record", self._model(), path, keywords | {"targets": target, "samples": 1}).run(
            self.runner
        )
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
        cached = self._on_cache("tf32", self._model).results[1]
        return cached.verdict.clean and bool(cached.cache and cached.cache.used)

    def stale_cache(self) -> bool:
        """An engine that was built from other weights is called stale."""
        cause = self._on_cache("tf32", lambda: self._model(scale=2)).results[1].cause
        return bool(cause and cause.kind == "stale-cache")

    def other_tf32_cache(self) -> bool:
        """An engine that was built with TF32 off is read, or its refusal is named."""
        cached = self._on_cache("fp32", self._model).results[1]
        return cached.verdict.clean or "refuses the engine" in cached.reason

    def _on_cache(self, precision: str, built_from: Callable[[], Path]) -> Audit:
        """The audit of a cache that another session has filled, as an application does."""
        (cache := self.folder / f"engines{len(list(self.folder.iterdir()))}").mkdir()
        runner, spec = self.runner, f"{self.provider.key}:{precision}"
        options = Options(targets=[spec], env=self.env, samples=1, quick=True)
        with _variable(TF32, None):
            subject = plan_subject(runner, load_model(built_from()), None, options)
            application = replace(subject.targets[0], caching="user", cache=cache)
            runner.run(application, sampled(runner, subject, options).workload)
            return self._compare(self._model(), "tf32", engine_cache=cache, samples=1)

    def _model(self, name: str = "image", scale: float = 1) -> Path:
        model = convolution()
        graph.rename(model.graph, {"image": name})
        (kernel,) = model.graph.initializer
        kernel.CopyFrom(numpy_helper.from_array(to_array(kernel) * np.float32(scale), kernel.name))
        (path := self.folder / "model.onnx").write_bytes(model.SerializeToString())
        return path

    def _compare(self, model: Path, target: str = "fp32", **keywords: Any) -> Audit:
        spec = target if target == self.provider.key else f"{self.provider.key}:{target}"
        keywords = {"targets": spec, "env": self.env, "quick": True, **keywords}
        return self._noted(Job("compare", model, keywords=keywords))

    def _noted(self, job: Job) -> Audit:
        self.audits.append(audit := job.run(self.runner))
        return audit


def run_trials(provider: str = "tensorrt", env: str | None = None) -> SelfTest:
    """No trial is made if the provider does not start."""
    if (traits := known_provider(provider)) is None or "fp16" not in traits.precisions:
        raise EpauditError(f"there are no trials for {provider!r}; give -t tensorrt or -t cuda")
    with Runner(120) as runner:
        python = env and str(environment_of(runner, Options(targets=[provider], env=env)).python)
        machine = shareable(survey(runner, python))
        (folder := runner.folder / "trials").mkdir()
        trials, results = _Trials(runner, traits, python, folder), []
        if any(each.name == traits.key and each.started for each in machine.providers):
            for name, method in vars(_Trials).items():
                is_trial = callable(method) and not name.startswith("_")
                if is_trial and ("cache" not in name or traits.key == "tensorrt"):
                    results.append(_tried(trials, method))
    return SelfTest(provider=traits.key, fingerprint=machine, trials=tuple(results))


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
