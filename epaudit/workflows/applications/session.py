"""Audits one captured session: what the application got, its replay, and any further targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from epaudit.backends import Call, Failure, Run, Runner, Target, Workload, logs
from epaudit.backends.planning import name_of_provider, parse_target, plan_targets, spelt
from epaudit.backends.values import manifest_inputs
from epaudit.base import EpauditError, progress, replace
from epaudit.explain.engines import within_a_known_precision
from epaudit.explain.finding import Check
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.samples import stored_case
from epaudit.judge.suspects import suspects_of
from epaudit.options import Options
from epaudit.programs.blame import with_blame
from epaudit.programs.calling import cause_of_calling
from epaudit.programs.captured import CapturedCall, CapturedSession
from epaudit.programs.child import is_crash, status_text
from epaudit.programs.engines import convert_calls, engine_replay
from epaudit.programs.fallbacks import fallbacks
from epaudit.programs.kept import KeptSession, kept_of
from epaudit.programs.models import model_of
from epaudit.programs.refills import refill_warnings, seen_inputs
from epaudit.programs.replay import replay_of
from epaudit.programs.runtimes import environment_of
from epaudit.records import APPLICATION, Audit, Verdict
from epaudit.workflows.audit import Audited, audit
from epaudit.workflows.subject import Subject, completed, plan_subject, sampled
from epaudit.workflows.summary.record import summarised


class SessionAudit(NamedTuple):
    audited: Audited
    audit: Audit
    options: Options  # that a baseline of it needs
    calls: KeptSession


def audit_session(
    runner: Runner, session: CapturedSession, status: int | None, given: Options
) -> SessionAudit:
    """`status` is the program's."""
    model = model_of(runner, session, given)
    environment, warnings = environment_of(runner, session.opening)
    if session.opening.engine:
        convert_calls(session, model)
        options = engine_replay(runner, session, environment, given)
        left = dict(spelt(given.options).items() - options.options.items())
        given = replace(given, fp16=False, options=left)  # the rest was for the engine
    else:
        options = replay_of(runner, session, model, environment, given)
    subject = plan_subject(runner, model, None, options)
    subject = replace(subject, warnings=(*subject.warnings, *warnings))
    added = _added(runner, subject, options, given)
    case, usable, refused = _case(runner, subject, session, options)
    audited = audit(runner, case, [*subject.targets, *added], options)
    checks = [_for_run(c) for c in audited.checks if not (c.cache and c.verdict is Verdict.SKIPPED)]
    twin = [each for each in checks if each.target in subject.targets][-1]
    own = _application(runner, audited.case, session, usable, twin, status)
    missed = fallbacks(runner, session.opening, twin.target, {c.target.label for c in checks})
    audited = replace(audited, checks=(own, *checks, *missed))
    found = summarised(runner, audited, options)
    suspects = () if case.generated else suspects_of(runner, case, options.pictures)
    settings = {key: v for each in audited.checks for key, v in each.target.options.items()}
    found = with_blame(found, session, suspects, twin.target.label, refused)
    seen = {call.number: one.inputs[0] for call, one in zip(usable, case.samples, strict=False)}
    kept = kept_of(session, case, twin.target.precision, seen)
    return SessionAudit(audited, found, replace(options, options=settings), kept)


def _for_run(check: Check) -> Check:
    """An engine of unknown precision is skipped with a flag to give, which is another one here."""
    run = check.judgement.run
    if not (check.target.is_guessed and run.outputs and run.failure and run.failure.kind == "Skip"):
        return check
    skipped = run.skipped(run.failure.message, "if the engine was built for fp16, give --fp16")
    return replace(check, judgement=Judgement(skipped))


def _added(runner: Runner, subject: Subject, replay: Options, given: Options) -> list[Target]:
    """The targets of -t get the application's settings and way of calling."""
    targets = given.targets or [parse_target(spec).provider for spec in replay.targets] * given.fp16
    names = {name_of_provider(parse_target(spec).provider) for spec in targets}
    kept = {key: value for key, value in replay.options.items() if key.split(".")[0] in names}
    if given.options and not targets:
        raise EpauditError("-O is for the targets that -t adds; the application keeps its own")
    asked = replace(replay, targets=targets, fp16=given.fp16, engine_cache=None, engine=())
    asked = replace(asked, options={**kept, **given.options})
    planned = plan_targets(runner, subject.model, asked) if targets else []
    return [target for target in planned if target.label != subject.targets[0].label]


def _case(
    runner: Runner, subject: Subject, session: CapturedSession, options: Options
) -> tuple[Case, list[CapturedCall], dict[int, Failure]]:
    """Of the calls that the reference accepts; or, with none, of generated inputs.

    Also gives those calls, and by their numbers the ones that only the reference refuses.
    """
    progress.say("running the reference")
    usable, refused, answers = list[CapturedCall](), dict[int, Failure](), dict[Call, Path]()
    for call in (each for each in session.calls if not each.adapted):
        one = Call((seen_inputs(runner, subject.model, session, call),), len(usable))
        run = runner.run(subject.model.reference, Workload((one,)))
        if run.failure and run.failure.stage != "run":
            break
        if not run.failure:
            usable, answers[one] = [*usable, call], run.outputs[0]
        elif not call.error:
            refused[call.number] = run.failure
    if not usable:
        return sampled(runner, subject, replace(options, samples=1)), usable, refused
    runner.release(subject.model.reference)
    run = replace(
        run, workload=Workload(tuple(answers)), outputs=(*answers.values(),), failure=None
    )
    case = replace(
        stored_case(subject.model, run, options),
        inputs=manifest_inputs(session.inputs(usable[0]), "from the application"),
        labels=tuple(f"call {call.number}" for call in usable),
        warnings=tuple(refill_warnings(session, usable, [call.inputs[0] for call in answers])),
    )
    return completed(subject, case), usable, refused


def _application(
    runner: Runner,
    case: Case,
    session: CapturedSession,
    usable: Sequence[CapturedCall],
    twin: Check,
    status: int | None,
) -> Check:
    """The outputs that it got, as a run that epaudit did not make."""
    target = replace(twin.target.uncached, label=APPLICATION)
    ended = {
        case.samples[n]: session.outputs(call) for n, call in enumerate(usable) if call.outputs
    }
    run = Run(target, Workload(tuple(ended)), tuple(ended.values()))
    if failure := _failure(session, usable, twin.judgement, status):
        run = replace(run, failure=failure)
    elif not ended:
        why = "none of its calls could be checked" if session.total else "it made no call"
        run = run.skipped(f"{why}, so generated inputs stand in" if case.generated else why, "")
        target = replace(target, required=bool(session.total or session.opening.error))
    elif case.model.source.random_nodes:
        run = run.skipped("the model draws random numbers of its own", "")
        target = replace(target, required=target.binding)
    if run.failure:
        return Check(target, Judgement(run), is_given=True)
    got = within_a_known_precision(runner, case, judge(runner, case, run, partial=True))
    cause = cause_of_calling(runner, case, got, twin.judgement, usable)
    return _for_run(Check(target, got, is_given=True, cause=cause))


def _failure(
    session: CapturedSession, usable: Sequence[CapturedCall], replay: Judgement, status: int | None
) -> Failure | None:
    """An error only counts where the replay has it too: the call may simply have been wrong."""
    opening = session.opening
    if status and is_crash(status) and not (opening.ran or opening.error):
        return Failure("crash", "open", status_text(status))
    if status and is_crash(status) and any(not call.ended for call in session.calls):
        return Failure("crash", "run", status_text(status))
    errors = (*(call.error for call in usable), None if opening.ran else opening.error)
    if (error := next(filter(None, errors), None)) and replay.verdict is Verdict.FAILED:
        return Failure("error", "run" if opening.ran else "open", logs.gist(error))
    return None
