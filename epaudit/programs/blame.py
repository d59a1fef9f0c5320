"""Says in a session's audit what the application did, what was left out, and what is at fault."""

from collections.abc import Iterator, Mapping

from epaudit.backends import Failure, logs
from epaudit.backends.machine import relevant_variables
from epaudit.backends.ort.sessions import IGNORES
from epaudit.backends.planning import name_of_provider
from epaudit.backends.worker.capture.hooks import DOES_NOT_WAIT
from epaudit.base import replace
from epaudit.judge.suspects import flaws_in
from epaudit.programs.calling import KINDS
from epaudit.programs.captured import CapturedSession
from epaudit.records import Application, Audit, Blame, Coverage, Suspect, TargetResult, Verdict

_OF_THE_APPLICATION = ("option", "tf32", "binding", "concurrency")
_WORDS: dict[Blame, str] = {
    "provider": "The provider is at fault: a replay shows the same.",
    "option": "One of the application's settings is at fault.",
    "calling": "The application's way of calling is at fault.",
    "fallback": "The application did not run on the provider that it asked for.",
    "unknown": "A replay does not show what the application got.",
    "none": "The runtime is right for what it was given.",
    "unchecked": "",
}


def in_doubt(audit: Audit, *why: str) -> Audit:
    """The audit with these sentences at its end. If it was a pass, it no longer reads as one."""
    words = audit.conclusion
    if not audit.exit_code:
        words = f"Inconclusive. {words.partition(': ')[2]}"
    return replace(audit, exit_code=audit.exit_code or 3, conclusion=" ".join([words, *why]))


def with_blame(
    audit: Audit,
    session: CapturedSession,
    suspects: tuple[Suspect, ...],
    twin: str,
    refused: Mapping[int, Failure],
) -> Audit:
    """`twin` is the replay's label, and `refused` are the calls that only the reference refuses."""
    own, *others = audit.results
    replay = next(result for result in others if result.target == twin)
    if own.verdict.needs_explaining and replay.verdict.needs_explaining and not own.cause:
        own = replace(own, cause=replay.cause, culprit=replay.culprit, faults=replay.faults)
    others = [replace(r, notes=tuple(n for n in r.notes if n != IGNORES)) for r in others]
    fell_back = any(r.required and "the application asked" in r.reason for r in others)
    is_engine = bool(session.opening.engine)
    blame = _blame(own, replay, fell_back or (replay.verdict is Verdict.SKIPPED and not is_engine))
    flawed = flaws_in(suspects)
    unchecked = list(_unchecked(session, refused))
    opening = session.opening
    closing = [
        audit.conclusion,
        _WORDS[blame].replace("provider", "engine") if is_engine else _WORDS[blame],
        *["An input looks wrong, though."] * (blame == "none" and bool(flawed)),
    ]
    audit = replace(audit, conclusion=" ".join(filter(None, closing)))
    if unchecked:
        audit = in_doubt(audit, "Some calls were not checked.")
    covered = audit.coverage or Coverage(variations=(), not_checked=())
    return replace(
        audit,
        results=(own, *others),
        warnings=(
            *audit.warnings,
            *flawed,
            *unchecked,
            *_errors(session, own),
            *_other_mistakes(session, own),
        ),
        notes=(*audit.notes, *[_ADOPTED] * opening.adopted),
        coverage=replace(covered, not_checked=(*_left_out(session), *covered.not_checked)),
        fingerprint=replace(audit.fingerprint, variables=relevant_variables(opening.variables)),
        application=Application(
            blame=blame,
            process=opening.process,
            asked=tuple(name_of_provider(name) for name, _ in opening.asked)
            or (opening.policy,) * bool(opening.policy),
            ran=tuple(map(name_of_provider, opening.ran)),
            calls=session.total,
            kept=len(session.calls),
            ways=tuple(dict.fromkeys(call.way for call in session.calls)),
            threads=session.threads,
            suspects=suspects,
        ),
    )


_ADOPTED = "the session was open before the capture, so some of its settings are not known"


def _blame(own: TargetResult, replay: TargetResult, fell_back: bool) -> Blame:
    cause = own.cause if own.verdict.fault else replay.cause
    kind = cause.kind if cause else ""
    if kind in (*KINDS, "stale-cache"):
        return "calling"
    if replay.verdict.fault:
        is_ours = kind in _OF_THE_APPLICATION and cause and "goes away with " not in cause.summary
        return "option" if is_ours else "provider"
    if own.verdict.fault:
        return "unknown"
    return "fallback" if fell_back else "none" if own.verdict.clean else "unchecked"


def _unchecked(session: CapturedSession, refused: Mapping[int, Failure]) -> Iterator[str]:
    """What keeps the audit from being a pass."""
    for number, failure in list(refused.items())[:1]:
        more = f" and {len(refused) - 1} more" * (len(refused) > 1)
        yield f"the reference cannot run call {number}{more}: {failure.message}"
    if any(call.adapted for call in session.calls):
        yield "calls with a LoRA adapter were not checked"
    if method := session.opening.uncaptured:
        yield f"calls through {method} were not captured"


def _errors(session: CapturedSession, own: TargetResult) -> Iterator[str]:
    raised = [call for call in session.calls if call.error]
    if raised and own.verdict is not Verdict.FAILED:
        yield f"call {raised[0].number} raised: {logs.gist(raised[0].error or '')}"
    if session.opening.error and own.verdict is not Verdict.FAILED:
        yield f"opening the session raised: {logs.gist(session.opening.error)}"


def _other_mistakes(session: CapturedSession, own: TargetResult) -> Iterator[str]:
    """Those that are not the cause of a fault."""
    first = {(m.kind, m.fix): m for call in reversed(session.calls) for m in call.mistakes}
    cause = own.cause.summary if own.cause else ""
    yield from (f"{m.evidence}; {m.fix}" for m in first.values() if m.evidence not in cause)


def _left_out(session: CapturedSession) -> Iterator[str]:
    if left := session.total - len(session.calls):
        yield f"{left:,} of {session.total:,} calls"
    if session.unseen_shapes:
        yield f"the shapes of {session.unseen_shapes:,} of those (raise --max-calls)"
    if any(call.options.get(DOES_NOT_WAIT) == "1" for call in session.calls):
        yield "whether the program waits for the device"
    if session.over_bytes:
        yield f"{session.over_bytes:,} for lack of room (raise --max-megabytes)"
