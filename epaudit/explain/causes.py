"""Finds a cause by changing one thing and running again. A fix is only given if a run was clean."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from epaudit.explain import ranges
from epaudit.explain.lab import Answer, Lab, Observation, Trial
from epaudit.model.cutting import with_fixed_inputs
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.signature import input_slots
from epaudit.model.values import shape_text
from epaudit.records import Cause, Experiment, Outcome, Runtime, Verdict
from epaudit.runtime import providers
from epaudit.runtime.process import Failure
from epaudit.runtime.providers import Offer
from epaudit.runtime.setups import Setup

OPTIMISATION_OFF = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
_OUTCOMES: dict[Answer, Outcome] = {"gone": "cured", "same": "same", "other": "inconclusive"}


def tf32_fix(setup: Setup, runtime: Runtime | None) -> str:
    if runtime and "use_tf32" in setup.controlled(Offer(runtime, (), ())):
        return (
            f'providers=[("{setup.provider.name}", {{"use_tf32": "0"}})], or NVIDIA_TF32_OVERRIDE=0'
        )
    return "NVIDIA_TF32_OVERRIDE=0, set before the process starts"


class Causes:
    def __init__(self, lab: Lab, trial: Trial, setup: Setup, fault: Observation) -> None:
        self.lab, self.trial, self.setup, self.fault = lab, trial, setup, fault
        self.experiments: list[Experiment] = []
        self._ran_with: tuple[str, Verdict] | None = None

    def find(self) -> Cause | None:
        """From the most specific cure to the bluntest, since fp32 cures almost anything."""
        steps: list[Callable[[], Cause | None]] = [
            self._options,
            self._tf32,
            self._range,
            self._optimisation,
            self._shapes,
            self._switches,
            self._version,
            self._precision,
        ]
        if (
            self.fault.verdict is Verdict.UNSTABLE
        ):  # rounding explains it, so precision is the point
            steps = [self._tf32, self._range, self._precision]
        for step in steps:
            try:
                if cause := step():
                    return cause
            except Failure:
                continue  # the reference could not run an edited graph
        return None

    def cures(self, change: str, setup: Setup, model: Path | None = None) -> bool:
        self.lab.bench.say(f"  trying {change}")
        seen = self.lab.observe(self.trial, setup, model=model)
        self._record(change, _OUTCOMES[seen.against(self.fault)])
        if self.fault.failure and seen.verdict in (Verdict.UNSTABLE, Verdict.DIVERGED):
            self._ran_with = self._ran_with or (change, seen.verdict)
        return seen.verdict.clean

    def unknown(self) -> Cause:
        """A change that ends a failure is worth telling, even where its run is not clean."""
        summary = "none of the changes that were tried cures it"
        if self._ran_with:
            change, verdict = self._ran_with
            summary = f'after "{change}" it runs, but is {verdict}; no change gives a clean run'
        return Cause(kind="unknown", summary=summary, fix="")

    def _record(self, change: str, outcome: Outcome) -> None:
        self.experiments.append(Experiment(change=change, outcome=outcome))

    def _runtime(self) -> Runtime:
        return self.lab.runner(self.setup).offer.runtime

    def _options(self) -> Cause | None:
        for key, value in self.setup.options.items():
            rest = {k: v for k, v in self.setup.options.items() if k != key}
            if self.cures(f"without {key}", replace(self.setup, options=rest)):
                summary = f"the option {key}={value}, judged at {self.setup.precision}"
                if key == "use_tf32":
                    return Cause(
                        kind="tf32", summary=summary, fix=tf32_fix(self.setup, self._runtime())
                    )
                return Cause(kind="option", summary=summary, fix=f"leave {key} out")
        return None

    def _tf32(self) -> Cause | None:
        if self.setup.precision == "tf32" and self.cures(
            "TF32 off", replace(self.setup, precision="fp32")
        ):
            return Cause(
                kind="tf32",
                summary="TF32: it goes away with TF32 off",
                fix=tf32_fix(self.setup, self._runtime()),
            )
        return None

    def _range(self) -> Cause | None:
        proto = self.trial.subject.proto
        if proto is None or self.fault.failure:
            return None
        if holds_narrow_floats(proto):
            change, cause = (
                "16-bit floats widened",
                ranges.native_range(self.lab, self.trial, self.setup),
            )
        elif self.setup.precision == "fp16":
            change = "values outside fp16's range kept in fp32"
            self.lab.bench.say(f"  trying {change}")
            cause = ranges.converted_range(self.lab, self.trial, self.setup, self.fault)
        else:
            return None
        self._record(change, "cured" if cause else "inconclusive")
        return cause

    def _optimisation(self) -> Cause | None:
        if self.cures("graph optimisation off", replace(self.setup, level="off")):
            summary = "graph optimisation: it goes away with that off"
            return Cause(kind="optimizer", summary=summary, fix=OPTIMISATION_OFF)
        return None

    def _shapes(self) -> Cause | None:
        subject = self.trial.subject
        shapes = subject.dynamic_shapes(self.trial.inputs)
        if not shapes or subject.proto is None:
            return None
        slots = [slot for slot in input_slots(subject.proto) if slot.name in shapes]
        pairs = [p for s in slots for p in zip(s.dims or (None,), shapes[s.name], strict=False)]
        sizes = {dim: size for dim, size in pairs if isinstance(dim, str)}
        if all(isinstance(dim, int) or (dim and sizes[dim] == size) for dim, size in pairs):
            cured = self.cures("fixed shapes", replace(self.setup, dims=sizes))
            calls = (
                f"options.add_free_dimension_override_by_name({json.dumps(d)}, {n})"
                for d, n in sizes.items()
            )
            fix = "; ".join(calls)
        else:
            source = subject.in_fp16() if self.setup.converts else subject.proto
            model = self.lab.bench.store.save(with_fixed_inputs(source, shapes))
            cured = self.cures("fixed shapes", self.setup, model=model)
            fixed = ", ".join(f"{name!r} at {shape_text(shape)}" for name, shape in shapes.items())
            fix = f"fix {fixed}, as python -m onnxruntime.tools.make_dynamic_shape_fixed does"
        summary = "dynamic shapes: it goes away when the input shapes are fixed"
        return Cause(kind="dynamic-shapes", summary=summary, fix=fix) if cured else None

    def _switches(self) -> Cause | None:
        setup, used = self.setup, self.trial.judge.envelope.operators
        for key, value in setup.provider.switches:
            idle = ("conv" in key or "nhwc" in key) and not any("Conv" in op for op in used)
            if idle or ("fp32_fallback" in key and setup.precision in ("fp32", "tf32")):
                continue
            if self.cures(f"{key}={value}", replace(setup, options={**setup.options, key: value})):
                fix = f'providers=[("{setup.provider.name}", {json.dumps({key: value})})]'
                return Cause(kind="option", summary=f"it goes away with {key}={value}", fix=fix)
        return None

    def _version(self) -> Cause | None:
        reference = self.trial.subject.reference
        other, offer = reference.setup.environment, reference.runner.offer
        if (
            other == self.setup.environment
            or self.setup.provider not in providers.offered_providers(offer)
        ):
            return None
        ours, theirs = (f"{r.package}=={r.version}" for r in (self._runtime(), offer.runtime))
        if not self.cures(f"in {other.label or theirs}", replace(self.setup, environment=other)):
            return None
        if ours == theirs:
            return Cause(
                kind="environment",
                summary="it goes away in the reference's environment",
                fix=f"use {other.label or theirs}",
            )
        return Cause(
            kind="version",
            summary=f"{ours} has it, and {theirs} does not",
            fix=f"pip install {theirs}",
        )

    def _precision(self) -> Cause | None:
        precision = self.setup.precision
        if precision in ("fp32", "tf32") or not self.cures(
            "full precision", full := replace(self.setup, precision="fp32")
        ):
            return None
        options = full.controlled(self.lab.runner(full).offer)
        fix = f'providers=[("{full.provider.name}", {options!r})]'
        return Cause(
            kind="precision",
            summary=f"{precision}: it goes away in fp32",
            fix="run the fp32 model" if self.setup.converts else fix,
        )
