"""Captures a program, or a block of this one, and then audits each of its sessions."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from epaudit import progress
from epaudit.application import keeping
from epaudit.application.captured import CapturedSession, noted, read_sessions
from epaudit.application.launching import run_program, status_text
from epaudit.application.session import audit_session
from epaudit.audit.delivery import delivered, redacted
from epaudit.audit.pipeline import Audited
from epaudit.audit.targets import parse_target, provider_of
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.privacy import redact
from epaudit.records import Audit, ProgramAudit
from epaudit.runtime.executor import Executor
from epaudit.text import BY_URGENCY, tally
from epaudit.upgrade.recording import has_run
from epaudit.worker.capture.imports import Capture, with_capture


class Program:
    """One capture, in the executor's temporary folder. The options are checked before it begins."""

    def __init__(self, executor: Executor, options: Options) -> None:
        self.executor, self.options = executor, options
        for spec in (*options.targets, options.reference or "cpu"):
            provider_of(parse_target(spec))
        self.folders = [folder for folder in (options.output, options.keep) if folder]
        for folder in self.folders:
            keeping.prepare_folder(folder)
        (folder := executor.store.new_path(".capture")).mkdir()
        self.folder = folder
        self.setting = f"{options.max_calls},{int(options.max_megabytes * 1e6)},{folder}"
        self.status: int | None = None
        self.stopped = False

    def run(self, command: Sequence[str]) -> None:
        """Run a command to its end."""
        self.status, self.stopped = run_program(command, with_capture(os.environ, self.setting))

    @contextmanager
    def here(self) -> Iterator[None]:
        """Capture this process, and those that it starts."""
        inside = with_capture(os.environ, self.setting)
        before = {n: os.environ.get(n) for n, value in inside.items() if os.environ.get(n) != value}
        os.environ.update(inside)
        (capture := Capture(self.setting)).start()
        try:
            yield
        finally:
            capture.stop()
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})

    def audit(self) -> ProgramAudit:
        """A session that cannot be audited does not stop the rest."""
        sessions, audits, errors = read_sessions(self.folder), list[Audit](), dict[str, str]()
        for number, session in enumerate(sessions, 1):
            progress.say(f"session {number} of {len(sessions)}: {session.name}")
            try:
                audits.append(self._audited(session, is_first=not any(a.bundle for a in audits)))
            except EpauditError as error:
                name, reason = f"session {number} ({session.name})", redact(str(error))
                anonymous = f"session {number}", "it is unusable; the reason is withheld"
                errors.update([anonymous if self.options.anonymize else (name, reason)])
        codes = Counter([*(audit.exit_code for audit in audits), *[2] * len(errors)])
        doubts = list(self._doubts(sessions))
        code = next((code for code in BY_URGENCY if codes[code]), 0) or 3 * bool(doubts)
        counts = [f"{tally(codes, 'session')}."] * bool(sessions)
        return ProgramAudit(
            audits=tuple(audits),
            errors=errors,
            status=self.status,
            exit_code=code,
            conclusion=" ".join([*counts, *doubts, *self._left_out()]),
        )

    def _audited(self, session: CapturedSession, is_first: bool) -> Audit:
        audited, options = audit_session(self.executor, session, self.status, self.options)
        audited = redacted(self._with_status(audited))
        stem = keeping.free_stem(session.name, self.folders)
        lasts = not audited.model.path.is_relative_to(self.executor.store.folder)
        if options.output and has_run(audited):
            keeping.keep_baseline(options.output, stem, audited, options, lasts)
        if options.keep:
            keeping.keep_calls(options.keep, stem, session, audited, lasts)
        is_bundled = is_first and any(r.verdict.needs_explaining for r in audited.audit.results)
        return delivered(audited, options if is_bundled else replace(options, bundle=None))

    def _with_status(self, audited: Audited) -> Audited:
        audit = audited.audit
        assert audit.application
        audit = replace(audit, application=replace(audit.application, status=self.status))
        if self.status and not self.stopped:
            words = f"{audit.conclusion} The program {status_text(self.status)}."
            words = words.replace("No fault:", "Inconclusive.")
            audit = replace(audit, exit_code=audit.exit_code or 3, conclusion=words)
        return replace(audited, audit=audit)

    def _doubts(self, sessions: Sequence[CapturedSession]) -> Iterator[str]:
        """What keeps the whole from being a pass."""
        if has_failed := self.status and not self.stopped:
            yield f"The program {status_text(self.status or 0)}."
        if problems := noted(self.folder, "problems"):
            yield f"The capture missed something: {redact(problems[0])}."
        if others := len(noted(self.folder, "others")):
            yield f"{others:,} further sessions were not captured."
        if sessions and not any(session.total for session in sessions):
            yield "No session was called."
        if not sessions:
            why = self._why_none(bool(has_failed))
            yield f"No session was opened, so nothing was checked: {why}."

    def _why_none(self, has_failed: bool) -> str:
        if not noted(self.folder, "python"):
            return (
                "no Python took up the capture. That is so for other languages, for python -I, -E "
                "and -S, for frozen programs, in a container, and where PYTHONPATH is set anew"
            )
        if has_failed:
            return "it failed before that"
        if not noted(self.folder, "onnxruntime"):
            return (
                "it never imported onnxruntime. onnxruntime-genai and TensorRT's own API run "
                "models without it"
            )
        return "it imported onnxruntime, and ended before it loaded a model"

    def _left_out(self) -> Iterator[str]:
        if twins := len(noted(self.folder, "twins")):
            yield f"{twins:,} more of the same models and settings were left out."
