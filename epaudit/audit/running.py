"""Runs one target over a case, proves where it ran, and turns whatever happens into a result."""

from epaudit.audit.case import Case
from epaudit.audit.context import Context, Skip
from epaudit.audit.engines import Engines
from epaudit.audit.tally import Tally
from epaudit.audit.targets import Target
from epaudit.explain.lab import Observation, failed
from epaudit.records import Cost, Placement, Runtime, TargetResult, Verdict
from epaudit.runtime import providers
from epaudit.runtime.probe import start_failure, try_provider
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Runner, Session
from epaudit.system import rules
from epaudit.system.gpus import Graphics, gpu_memory_freed


class TargetRun:
    """Call `open`, `run` and `finish`, in that order. None of them raises for a target's fault."""

    def __init__(self, context: Context, target: Target) -> None:
        self.context, self.target, self.setup = context, target, target.setup
        self.runner = Runner(context.bench, self.setup.environment, self.setup.variables)
        self._provider_key = self.setup.environment, self.setup.provider.key
        self.tally: Tally | None = None
        self.failure: Failure | None = None
        self.failed_sample = 0
        self._skip: Skip | None = None
        self._session: Session | None = None
        self._placement: Placement | None = None
        self._engines = Engines(context, target, self.runner)

    @property
    def observation(self) -> Observation:
        if self.failure or self.tally is None:
            return failed(self.failure) if self.failure else Observation(Verdict.SKIPPED)
        return self.tally.worst

    @property
    def worst_sample(self) -> int:
        return self.failed_sample if self.failure or not self.tally else self.tally.worst_sample

    @property
    def deserves_retry(self) -> bool:
        """Neither a neighbour's memory nor a damaged cache of ours may be blamed on the target."""
        from_cache = self._engines.had_our_own and self.observation.verdict.fault
        return from_cache or bool(self.failure and self.failure.out_of_memory)

    def open(self, case: Case | None) -> None:
        """Only a provider with shape profiles needs the `case` already."""
        subject = self.context.subject
        # A user's engine has profiles of its own, and other ones would have it rebuilt.
        samples = [s.inputs for s in case.samples] if case and self.target.cache != "user" else []
        self.failure = self.context.cannot_start.get(self._provider_key)
        if self.failure:
            return
        try:
            self._check_precision()
            self.setup = self._engines.prepare(
                [subject.dynamic_shapes(inputs) for inputs in samples]
            )
            self._session = subject.open(self.runner, self.setup, samples)
            self._placement = self._session.placement(subject.nodes)
            if not self._placement.share:
                if self.setup.options:  # some providers refuse a value by taking nothing
                    start_failure(self.runner, self.setup)
                left = ", ".join(self._placement.elsewhere[:5]) or "all of them"
                raise Skip(f"it took no node, and left {left} to other providers", "")
        except Skip as skip:
            self._skip = skip
        except Failure as failure:
            self._fail(failure)

    def run(self, case: Case) -> None:
        if self._session is None or self._skip:
            return
        self.tally = Tally(case, self.context.judge, self.setup.rounding, self.context.keep_outputs)
        try:
            for self.failed_sample, sample in enumerate(case.samples):
                self.tally.add(self.failed_sample, self._session.run(sample.inputs))
        except Failure as failure:
            self._fail(failure)

    def finish(self) -> TargetResult:
        """Times the target, so nothing else should be running."""
        latency = repeatable = None
        if self._session and self.tally and not self.failure:
            try:
                seconds, others = self._session.repeat(
                    self.tally.case.samples[0].inputs, self.tally.files[0]
                )
                latency, repeatable = 1000 * seconds, not others
                for other in others:
                    self.tally.add(0, other)
            except Failure as failure:
                self.failed_sample = 0
                self._fail(failure)
        runtime, host_memory = self.runner.usage()
        gpu_memory = self.close()
        cost = Cost(
            build_seconds=self._session.build_seconds if self._session else 0.0,
            latency_ms=latency,
            host_memory=host_memory,
            gpu_memory=gpu_memory,
        )
        return self._result(runtime, cost if latency is not None else None, repeatable)

    def close(self) -> int | None:
        """Returns the GPU memory that the worker held. One with a fault stays for the probes."""
        gpu_memory, verdict = None, self.observation.verdict
        if self.setup.provider.nvidia and self.tally and not self.failure:
            gpu_memory = gpu_memory_freed(self.runner.pid, self.runner.stop)
        elif not verdict.needs_explaining:
            self.runner.stop()
        elif self._session:
            self._session.close()
        self._engines.finish(keep=self.tally is not None and not verdict.fault)
        return gpu_memory

    def _check_precision(self) -> None:
        """A target that quietly ran at another precision would pass for the wrong reason."""
        setup, precision = self.setup, self.setup.precision
        if precision == "fp32":
            return
        if setup.provider.nvidia and precision != "fp16":
            capability = Graphics(self.context.machine().gpus).capability(
                setup.options.get("device_id", "0")
            )
            if capability and capability < 80:
                raise Skip(
                    f"{precision} needs compute capability 8.0, and this GPU has {capability / 10}",
                    f"use {setup.provider.key}:fp32",
                )
            if precision == "bf16" and self.runner.offer.release < (1, 23):
                raise Skip(
                    "TensorRT's bf16 option needs ONNX Runtime 1.23", "upgrade onnxruntime-gpu"
                )
        if setup.provider.hinted and (real := try_provider(self.runner, setup)) != precision:
            raise Skip(
                f"asked for {precision}, this device computes in {real}",
                f"use {setup.provider.key}:{real} here",
            )

    def _fail(self, failure: Failure) -> None:
        """An error on this model is a fault only if the provider runs anything at all."""
        self.failure = failure
        if failure.symptom != "error":
            failure.stage = "open" if failure.stage == "start" else failure.stage
        elif broken := start_failure(self.runner, self.setup):
            self.failure = Failure("error", "start", broken.message, failure.log or broken.log)
            if self.setup.precision == "fp32":  # then no other precision will start either
                self.context.cannot_start[self._provider_key] = self.failure
        elif self.setup.converts and (problem := self.context.subject.conversion_problem()):
            reason = f"epaudit cannot convert this model to fp16: {problem}"
            self.failure, self._skip = None, Skip(reason, "audit an fp16 .onnx file of your own")
        elif failure.stage == "start":
            self.failure = Failure("error", "open", failure.message, failure.log)

    def _result(self, runtime: Runtime, cost: Cost | None, repeatable: bool | None) -> TargetResult:
        setup, tally, failure, skip = self.setup, self.tally, self.failure, self._skip
        verdict, fix, notes = self.observation.verdict, "", self._notes(repeatable)
        ran = tally is not None and not failure
        if ran:
            notes += self._engines.notes()
            skip = self._engines.unchecked() if verdict.clean else None
        if skip:
            verdict, reason, fix = Verdict.SKIPPED, skip.reason, skip.fix
        elif failure and failure.stage == "start":
            text, device = f"{failure.message}\n{failure.log}", setup.options.get("device_id", "0")
            facts = rules.Facts(self.context.machine(), runtime, setup.provider, text, device)
            reason, fix = rules.why_not_started(facts, failure.message)
        elif failure:
            doing = "running" if failure.stage == "run" else "loading"
            reason = f"{failure.message} while {doing} the model"
            if failure.symptom == "error":
                reason = f"raised while {doing} the model: {failure.message}"
            fix = "raise --timeout, if it is only slow" if failure.symptom == "hang" else ""
        else:
            assert tally
            reason = tally.reason()
        options = self._session.settings["providers"][0][1] if self._session else {}
        return TargetResult(
            target=self.target.label,
            verdict=verdict,
            reason=reason,
            outputs=tally.outputs(self.context.pictures) if tally and not skip else (),
            provider=setup.provider.name,
            precision=setup.precision,
            required=self.target.required,
            symptom=None if verdict is Verdict.SKIPPED else self.observation.symptom,
            sample=self.worst_sample,
            fix=fix,
            log=failure.log if failure else "",
            options={key: _without(value, setup.cache) for key, value in options.items()},
            variables=setup.variables,
            runtime=runtime,
            placement=self._placement,
            cost=cost,
            repeatable=repeatable,
            cache=self._engines.use() if ran else None,
            samples=tuple(tally.samples) if tally and len(tally.case.samples) > 1 else (),
            notes=tuple(notes),
        )

    def _notes(self, repeatable: bool | None) -> list[str]:
        if not self.tally:
            return []
        setup, offer, notes = self.setup, self.runner.offer, self.tally.notes()
        if repeatable is False:
            notes.append(
                "it does not repeat itself: the same inputs gave other bits; the worst run is "
                "judged"
            )
        if setup.converts and setup.provider is providers.CPU:
            notes.append(
                "the CPU provider computes most fp16 operators in fp32, so a GPU can be worse"
            )
        controlled = setup.controlled(offer)
        if overridden := [
            key for key, value in setup.options.items() if controlled.get(key, value) != value
        ]:
            notes.append(
                f"-O replaces epaudit's {', '.join(overridden)}; it is still judged at "
                f"{setup.precision}"
            )
        checks = setup.provider.rejects_unknown and setup.provider.name in offer.providers
        if setup.options and not checks:
            notes.append(
                "this provider ignores options that it does not know, so -O may have had no effect"
            )
        return notes


def _without(text: str, folder: object) -> str:
    return text.replace(str(folder), "<cache>") if folder else text
