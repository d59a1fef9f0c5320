"""Audits one captured session: what the application got, its replay, and any further targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epaudit import progress
from epaudit.application.calling import cause_of_calling
from epaudit.application.captured import CapturedCall, CapturedSession
from epaudit.application.fallbacks import fallbacks
from epaudit.application.findings import with_finding
from epaudit.application.launching import is_crash, status_text
from epaudit.application.settings import model_of, replay_of
from epaudit.audit.checking import Check
from epaudit.audit.pipeline import Audited, Pipeline
from epaudit.audit.skips import skip
from epaudit.audit.subject import Subject
from epaudit.audit.targets import Target, parse_target, plan_reference, plan_targets
from epaudit.case.case import Case
from epaudit.case.reference import Reference
from epaudit.case.sampling import sample_case
from epaudit.case.stored import stored_case
from epaudit.core.configuration import Configuration
from epaudit.core.providers import key_of
from epaudit.core.run import Call, Failure, Run, Workload
from epaudit.core.stored import manifest_inputs
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.model.load import Model
from epaudit.model.randomness import random_nodes
from epaudit.options import Options
from epaudit.records import APPLICATION, Verdict
from epaudit.runtime import logs
from epaudit.runtime.executor import Executor
from epaudit.verdict.judge import Judgement


@dataclass
class _Calls:
    """A session's calls, as the reference sorts them."""

    usable: list[CapturedCall]  # by their samples' numbers
    refused: dict[CapturedCall, Failure]


def audit_session(
    executor: Executor, session: CapturedSession, status: int | None, given: Options
) -> tuple[Audited, Options]:
    """Also gives the options that a baseline of it needs. `status` is the program's."""
    model = model_of(session, executor)
    options = replay_of(session, model, executor, given)
    reference = plan_reference(executor, model, options)
    replays = plan_targets(reference, options)
    added = [t for t in _added(reference, options, given) if t.label != replays[0].label]
    calls = _Calls([], {})
    pipeline = Pipeline(Subject(model, reference, reference), options)
    case, running = pipeline.started(
        [*replays, *added], lambda _: _case(reference, session, calls, options)
    )
    checks = [c for c in running if not (c.cache and c.verdict is Verdict.SKIPPED)]
    checks, search = pipeline.looked_into(case, checks)
    twin = [check for check in checks if check.target in replays][-1]
    own = _application(case, model, session, calls, twin, status)
    missed = (
        fallbacks(session.opening, reference, twin.target.configuration)
        if session.opening.ran
        else ()
    )
    labels = {check.target.label for check in checks}
    checks = [own, *checks, *(_apart(check, labels) for check in missed)]
    audited = pipeline.finished(case, checks, search)
    refused = {call.number: failure for call, failure in calls.refused.items() if not call.error}
    audit = with_finding(audited.audit, session, case, twin.target.label, refused, options.pictures)
    settings = {k: v for check in checks for k, v in check.target.configuration.options.items()}
    return replace(audited, audit=audit), replace(options, options=settings)


def _added(reference: Reference, replay: Options, given: Options) -> list[Target]:
    """The targets of -t get the application's settings and way of calling."""
    own = parse_target(replay.targets[0]).provider
    targets = given.targets or [own] * given.fp16
    keys = {key_of(parse_target(spec).provider) for spec in targets}
    kept = {name: value for name, value in replay.options.items() if name.split(".")[0] in keys}
    if given.options and not targets:
        raise EpauditError("-O is for the targets that -t adds; the application keeps its own")
    asked = replace(
        replay,
        targets=targets,
        fp16=given.fp16,
        options={**kept, **given.options},
        engine_cache=None,
    )
    return plan_targets(reference, asked) if targets else []


def _apart(check: Check, taken: set[str]) -> Check:
    """-t may name the provider that the application missed."""
    label = check.target.label
    is_taken = label in taken
    return (
        replace(check, target=replace(check.target, label=f"{label} as asked", given=True))
        if is_taken
        else check
    )


def _case(reference: Reference, session: CapturedSession, calls: _Calls, options: Options) -> Case:
    """Of the calls that the reference accepts; or, with none, of generated inputs."""
    progress.say("running the reference")
    files, answers = list[Call](), list[Path]()
    for call in (each for each in session.calls if not each.adapted):
        one = Call((session.inputs(call),), len(files))
        run = reference.executor.execute(reference.configuration, Workload((one,)))
        if run.failure and run.failure.stage != "run":
            break
        if run.failure:
            calls.refused[call] = run.failure
            continue
        calls.usable.append(call)
        files.append(one)
        answers += run.outputs
    if not files:
        return sample_case(reference, replace(options, samples=1), session.name)
    reference.executor.release(reference.configuration)
    expected = replace(run, workload=Workload(tuple(files)), outputs=tuple(answers), failure=None)
    return replace(
        stored_case(reference, expected, options),
        inputs=manifest_inputs(files[0].inputs[0], "from the application"),
        labels=tuple(f"call {call.number}" for call in calls.usable),
    )


def _application(
    case: Case,
    model: Model,
    session: CapturedSession,
    calls: _Calls,
    twin: Check,
    status: int | None,
) -> Check:
    """The outputs that it got, as a run that epaudit did not make."""
    configuration: Configuration = twin.target.configuration.uncached
    target = Target(APPLICATION, configuration, required=True, given=True)
    answered = {n: call for n, call in enumerate(calls.usable) if call.outputs}
    run = Run(
        configuration,
        Workload(tuple(case.samples[n] for n in answered)),
        tuple(map(session.outputs, answered.values())),
    )
    if failure := _failure(session, calls.usable, twin.judgement, status):
        return Check(target, Judgement(replace(run, failure=failure)))
    if not answered:
        why = "none of its calls could be checked" if session.total else "it made no call"
        unchecked = replace(
            run, failure=skip(f"{why}, so generated inputs stand in" if case.generated else why, "")
        )
        return Check(
            replace(target, required=bool(session.total or session.opening.error)),
            Judgement(unchecked),
        )
    if model.proto and random_nodes(model.proto):
        unchecked = replace(run, failure=skip("the model draws random numbers of its own", ""))
        return Check(replace(target, required=configuration.binding), Judgement(unchecked))
    got = case.judge(run, partial=True)
    return Check(target, got, cause=cause_of_calling(case, got, twin.judgement, calls.usable))


def _failure(
    session: CapturedSession, usable: Sequence[CapturedCall], replay: Judgement, status: int | None
) -> Failure | None:
    """An error only counts where the replay has it too: the call may simply have been wrong."""
    opening = session.opening
    if status and is_crash(status) and not (opening.ran or opening.error):
        return Failure("crash", "open", status_text(status))
    if status and is_crash(status) and any(not call.ended for call in session.calls):
        return Failure("crash", "run", status_text(status))
    errors = [
        *filter(None, (call.error for call in usable)),
        *[opening.error or ""] * (not opening.ran),
    ]
    if any(errors) and replay.verdict is Verdict.FAILED:
        return Failure("error", "run" if opening.ran else "open", logs.gist(errors[0]))
    return None
