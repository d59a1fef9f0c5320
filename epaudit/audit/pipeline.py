"""One audit from start to end. Work overlaps where it can, and stops while a target is timed."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import psutil
from msgspec.structs import replace as changed

from epaudit.audit import conclusion
from epaudit.audit.case import Case, sample_case
from epaudit.audit.context import Context
from epaudit.audit.distances import distances
from epaudit.audit.explaining import Explainer
from epaudit.audit.external import judge_external
from epaudit.audit.options import Options
from epaudit.audit.refusals import unloadable
from epaudit.audit.running import TargetRun
from epaudit.audit.targets import Planner, Target, parse_precision
from epaudit.errors import EpauditError
from epaudit.explain.investigation import Investigation
from epaudit.model import graph
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.load import load_model
from epaudit.model.randomness import derandomized, random_nodes
from epaudit.privacy import shareable
from epaudit.records import SCHEMA, Audit, TargetResult, Verdict
from epaudit.runtime import providers
from epaudit.runtime.bench import Bench
from epaudit.runtime.probe import start_failure
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Runner
from epaudit.runtime.subject import Reference, Subject
from epaudit.system import rules
from epaudit.system.gpus import read_graphics
from epaudit.system.machine import describe_machine
from epaudit.verdict.judge import Judge

_WORKER_BYTES = 1 << 30  # a worker's libraries and arena, beside three times its model


class Auditor:
    def __init__(
        self, bench: Bench, path: Path, options: Options, keep_outputs: bool = False
    ) -> None:
        self.bench, self.options = bench, options
        self.notes: list[str] = []
        self.runs: list[TargetRun] = []
        self.investigations: dict[str, Investigation] = {}
        graphics = bench.start(read_graphics)
        self.planner = Planner(bench, options, graphics.result)
        self.model = load_model(path)
        self.info = bench.start(self.model.describe)
        setup = self.planner.reference()
        self.subject = self.subject_on(
            Reference(Runner(bench, setup.environment, setup.variables), setup)
        )
        self.judge = Judge(self.subject, options.limits)
        self.machine = cache(lambda: describe_machine(graphics.result(), None))
        self.context = Context(
            bench,
            path.name,
            self.subject,
            self.judge,
            self.machine,
            lambda: (
                self.info.result().sha256,
                bool(self._random) and options.inputs.seed,
                bench.custom_ops,
            ),
            keep_outputs,
            options.pictures,
        )
        self._waves: list[list[Target]] = []
        self._early: list[tuple[TargetRun, Future[None]]] = []

    def subject_on(self, reference: Reference) -> Subject:
        proto = self.model.proto
        self._random = random_nodes(proto) if proto else []
        if proto and self._random:
            return Subject(reference, derandomized(proto, self.options.inputs.seed))
        return Subject(reference, proto, self.model.path)

    def plan(self) -> list[Target]:
        return self.planner.targets(lambda: self.subject.reference.runner.offer)

    def begin(self, targets: Sequence[Target]) -> None:
        """Start the first targets' sessions, which need no inputs, while the reference works."""
        self._waves = _waves(targets, self.model.size)
        if self._waves and not _runs_alone(self._waves[0][0]) and self._has_room_for_reference():
            runs = [TargetRun(self.context, target) for target in self._waves.pop(0)]
            self._early = [(run, self.bench.start(run.open, None)) for run in runs]

    def sample(self) -> Case:
        reference = self.subject.reference
        self.bench.say("running the reference")
        try:
            session = reference.open(self.subject.path)
        except Failure as failure:
            raise self._unusable(failure) from failure
        with session:
            if not session.placement(self.subject.nodes).share:
                raise EpauditError(
                    f"--reference {self.options.reference} takes no node of this model; pick "
                    "another"
                )
            self.options.limits.check([slot.name for slot in session.outputs])
            return sample_case(self.subject, session, self.options.inputs)

    def run(self, case: Case) -> list[TargetResult]:
        """In the order of `self.runs`."""
        results: list[TargetResult] = []
        waves = itertools.chain([self._early], (self._open(wave, case) for wave in self._waves))
        for wave in filter(None, waves):
            self.bench.say(f"running {', '.join(run.target.label for run, _ in wave)}")
            jobs = [self.bench.start(self._run, run, opened, case) for run, opened in wave]
            reduced = {r.setup.rounding for r, _ in wave if r.setup.provider.nvidia} - {"fp32"}
            for precision in sorted(reduced) if reduced and self.machine().gpus else ():
                self.judge.envelope.draws(case.samples[0].inputs, precision, 1)  # while CUDA loads
            finished = [job.result() for job in jobs]
            again = [
                run for run in finished if run.deserves_retry and (len(wave) > 1 or run.setup.cache)
            ]
            done = {run: (run, run.finish()) for run in finished if run not in again}
            for run in again:
                run.close()
                alone = self._run(*self._open([run.target], case)[0], case)
                done[run] = alone, alone.finish()
            self.runs += [done[run][0] for run in finished]
            results += [done[run][1] for run in finished]
        return _cache_checked(results)

    def explain(
        self, case: Case, results: list[TargetResult], subject: Subject | None = None
    ) -> list[TargetResult]:
        """`subject` has the reference that made the case's expected values, if that is another."""
        judge = Judge(subject, self.options.limits) if subject else self.judge
        budget = self.options.explain_budget if self.options.explain else None
        explainer = Explainer(subject or self.subject, judge, case, budget)
        explained = explainer.explain(self.runs, results)
        self.investigations = explainer.found
        return explained

    def audit(self, case: Case, results: Sequence[TargetResult], named: bool) -> Audit:
        reference = self.subject.reference
        runtime, setup = reference.runner.offer.runtime, reference.setup
        default = self.planner.environment()
        beside = [
            r.runtime
            for run, r in zip(self.runs, results, strict=False)
            if r.runtime and run.setup.environment == default
        ]
        libraries = {name: version for some in beside for name, version in some.libraries.items()}
        machine = changed(
            self.machine(), runtime=changed(beside[0] if beside else runtime, libraries=libraries)
        )
        assert machine.runtime
        machine = changed(
            machine,
            findings=tuple(rules.diagnose(rules.GENERAL, rules.Facts(machine, machine.runtime))),
        )
        gpu_idle = not named and conclusion.gpu_left_idle(results, machine)
        code, words = conclusion.conclude(results, gpu_idle, warned=bool(case.warnings))
        audit = Audit(
            schema=SCHEMA,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=self.info.result(),
            reference=(
                f"{setup.provider.key} without graph optimisation, {runtime.package} "
                f"{runtime.version}"
            ),
            fingerprint=machine,
            inputs=case.inputs,
            samples=len(case.samples),
            results=tuple(results),
            exit_code=code,
            conclusion=words,
            command=self.options.command,
            notes=(*self._model_notes(), *self.notes),
            warnings=tuple(case.warnings),
            distances=distances(self.runs),
        )
        return shareable(audit)

    def _has_room_for_reference(self) -> bool:
        return _width(self.model.size) > len(self._waves[0])

    def _open(self, wave: list[Target], case: Case) -> list[tuple[TargetRun, Future[None]]]:
        runs = [TargetRun(self.context, target) for target in wave]
        return [(run, self.bench.start(run.open, case)) for run in runs]

    def _run(self, run: TargetRun, opened: Future[None], case: Case) -> TargetRun:
        opened.result()
        run.run(case)
        return run

    def _unusable(self, failure: Failure) -> EpauditError:
        reference = self.subject.reference
        if failure.symptom == "error" and (
            broken := start_failure(reference.runner, reference.setup)
        ):
            text = f"{broken.message}\n{broken.log}"
            facts = rules.Facts(
                self.machine(), reference.runner.offer.runtime, reference.setup.provider, text
            )
            reason, fix = rules.why_not_started(facts, broken.message)
            fix = "check the --custom-ops library" if self.bench.custom_ops else fix
            return EpauditError(f"the reference does not start: {reason}; {fix}")
        proto = self.model.proto
        return unloadable(self.model.path.name, graph.opset(proto) if proto else None, failure)

    def _model_notes(self) -> list[str]:
        notes = []
        if self._random:
            kinds = ", ".join(sorted({node.op_type for node in self._random}))
            notes.append(
                f"{kinds} read fixed, seeded values, so the providers' own random kernels were "
                "not checked"
            )
        on_cpu = self.subject.reference.setup.provider is providers.CPU
        if self.model.proto and on_cpu and holds_narrow_floats(self.model.proto):
            notes.append(
                "the model holds 16-bit floats, which the CPU provider computes in fp32: it "
                "hides overflow"
            )
        return notes


def compare_model(
    bench: Bench, path: Path, options: Options, keep_outputs: bool = False
) -> tuple[Audit, Auditor, Case]:
    precision = parse_precision(options.outputs_precision)
    auditor = Auditor(bench, path, options, keep_outputs)
    auditor.begin(auditor.plan())
    case = auditor.sample()
    external = (
        [judge_external(auditor.context, case, options.outputs, precision)]
        if options.outputs
        else []
    )
    results = auditor.explain(case, auditor.run(case))
    return auditor.audit(case, results + external, bool(options.targets)), auditor, case


def _runs_alone(target: Target) -> bool:
    """TensorRT picks kernels by timing them, and a warm run must follow its cold one."""
    return bool(target.setup.provider.profiles) or target.cache == "warm"


def _width(model_bytes: int) -> int:
    return int(psutil.virtual_memory().available // (3 * model_bytes + _WORKER_BYTES))


def _waves(targets: Sequence[Target], model_bytes: int) -> list[list[Target]]:
    """The targets that run side by side, as far as memory and processors allow."""
    width = max(1, min(_width(model_bytes) - 1, max(3, os.cpu_count() or 1), 8))
    waves: list[list[Target]] = []
    for target in targets:
        if (
            waves
            and len(waves[-1]) < width
            and not _runs_alone(target)
            and not _runs_alone(waves[-1][0])
        ):
            waves[-1].append(target)
        else:
            waves.append([target])
    return waves


def _cache_checked(results: list[TargetResult]) -> list[TargetResult]:
    """A user's cache is for one precision. Once one target has used it, it has been checked."""
    if not any(r.cache and r.cache.kind == "user" and r.cache.used for r in results):
        return results
    return [
        changed(r, required=False) if r.cache and r.verdict is Verdict.SKIPPED else r
        for r in results
    ]
