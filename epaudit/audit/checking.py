"""Runs the targets side by side and judges them. Nothing that a target does wrong is raised."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from msgspec import Struct

from epaudit import ledger, progress
from epaudit.audit.engines import check_with_cache
from epaudit.audit.skips import diagnosed, prepare
from epaudit.audit.targets import Target
from epaudit.case.case import Case
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.providers import CPU
from epaudit.core.run import Workload
from epaudit.deep.findings import NodeCheck
from epaudit.errors import EpauditError
from epaudit.explain.faults import Faults, Lead
from epaudit.frozen import replace
from epaudit.inputs.samples import dimension_names
from epaudit.model.load import Model
from epaudit.model.rounding import Step
from epaudit.model.signature import input_slots
from epaudit.model.values import in_numpy
from epaudit.records import CacheUse, Cause, Verdict
from epaudit.runtime.vetting import vet_session
from epaudit.threads import mapped, outcome
from epaudit.verdict.judge import Judgement

Announce = Callable[[Workload], None]  # lets the targets begin before all the answers are known
MakeCase = Callable[[Announce], Case]


class Check(Struct, frozen=True):
    """One target, with all that is known of it so far."""

    target: Target
    judgement: Judgement
    cache: CacheUse | None = None
    notes: tuple[str, ...] = ()
    faults: Faults | None = None  # None until it is explained
    cause: Cause | None = None  # of an error that is no fault of a provider
    nodes: NodeCheck | None = None
    leads: tuple[Lead, ...] = ()  # from a search

    @property
    def verdict(self) -> Verdict:
        """A wrong node is a fault, even where the outputs hide it. So is an ordinary find."""
        found = [lead.judgement.verdict for lead in self.leads if not lead.extreme]
        found += [Verdict.DIVERGED] if self.nodes and self.nodes.wrong else []
        return max([self.judgement.verdict, *found], key=lambda verdict: verdict.severity)


def start_checks(
    model: Model, reference: Reference, targets: Sequence[Target], make_case: MakeCase
) -> tuple[Case, Iterator[Check]]:
    """The targets build their sessions while the case is made. Their checks come in order."""
    executor, warnings = reference.executor, _vetted(reference, targets)
    calls, pending = Future[Workload](), Future[Case]()
    has_others = any(target.configuration.traits is not CPU for target in targets)
    executor.cpu_waits = has_others or not reference.configuration.is_heavy
    try:
        jobs = [
            None
            if target.cache == "warm"
            else executor.start(_check, model, reference, target, calls, pending)
            for target in targets
        ]
        case = make_case(calls.set_result)
        ledger.check()  # by now, all that the audit reads has been opened
        _check_bindable(case, targets)
        pending.set_result(case := replace(case, warnings=(*case.warnings, *warnings)))
        if not calls.done():
            calls.set_result(case.workload)
    finally:
        calls.cancel()
        pending.cancel()

    def finished() -> Iterator[Check]:
        progress.say(f"running {', '.join(target.label for target in targets)}")
        executor.start(lambda: model.info)  # the report needs both, and nothing else waits now
        executor.start(executor.graphics)
        building = (t for t, job in zip(targets, jobs, strict=True) if job and not job.done())
        _draw_ahead(case, [target.configuration for target in building])
        for target, job in zip(targets, jobs, strict=True):  # a warm run follows its cold one
            yield outcome(job) if job else _check(model, reference, target, calls, pending)

    return case, finished()


def _draw_ahead(case: Case, building: Sequence[Configuration]) -> None:
    """While providers load and compile, the idle reference begins on the envelopes they need."""
    case.envelope.prepare(sorted({each.rounding for each in building if each.traits is not CPU}))
    coarse = {each.rounding for each in building if each.traits.nvidia} - {"fp32"}
    if coarse and case.executor.graphics().gpus:
        wanted = list(itertools.product(case.samples[: case.threads], sorted(coarse)))
        threads = len(wanted) if case.threads > 1 else 1
        list(mapped(lambda each: case.envelope.draw(*each, Step(0)), wanted, threads))


def _check(
    model: Model, reference: Reference, target: Target, calls: Future[Workload], case: Future[Case]
) -> Check:
    def check(configuration: Configuration) -> Judgement:
        run = reference.run(configuration, calls.result, measure=True)
        return case.result().judge(diagnosed(reference, run))

    def graph() -> tuple[str, object]:
        edited = reference.proto is not model.proto and reference.proto
        return model.path.name, (model.info.sha256, edited and edited.SerializeToString())

    with progress.task(target.label):
        progress.count("starting", 0, None)
        if (run := prepare(reference, target.configuration)).failure:
            found = Check(target, Judgement(diagnosed(reference, run)))
        else:
            ready = replace(target, configuration=run.configuration)
            found = Check(
                target, *check_with_cache(reference.executor, ready, check, graph, calls.result)
            )
        progress.end(found.judgement.verdict)
        return found


def _vetted(reference: Reference, targets: Sequence[Target]) -> list[str]:
    """Warnings about the session settings, from each environment."""
    dimensions = dimension_names(input_slots(reference.proto)) if reference.proto else None
    given = (t.configuration for t in targets if t.configuration.session)
    each = {configuration.environment: configuration for configuration in given}.values()
    warnings = (w for one in each for w in vet_session(reference.executor, one, dimensions))
    return list(dict.fromkeys(warnings))


def _check_bindable(case: Case, targets: Sequence[Target]) -> None:
    if any(target.configuration.binding for target in targets):
        for slot in (*case.expected.takes, *case.expected.gives):
            if slot.kind != "tensor" or slot.dtype == "string" or not in_numpy(slot.dtype):
                what = slot.dtype if slot.kind == "tensor" else f"a {slot.kind}"
                raise EpauditError(
                    f"{slot.name!r} is {what}, which cannot be bound to a buffer; leave out "
                    "--binding and CUDA graphs"
                )
