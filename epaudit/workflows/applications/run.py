"""Captures a program, or a block of this one, and then audits each of its sessions."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from epaudit.backends import Runner
from epaudit.backends.planning import parse_target, target_named
from epaudit.backends.worker.capture.imports import Capture, with_capture
from epaudit.base import EpauditError, counted, progress, replace
from epaudit.base.privacy import redact
from epaudit.base.text import BY_URGENCY, tally
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.programs.blame import in_doubt
from epaudit.programs.captured import CapturedSession, close_sessions, noted, read_sessions
from epaudit.programs.child import run_program, status_text
from epaudit.programs.doubts import gaps_in, why_nothing
from epaudit.programs.kept import PRIVATE, copy_private, read_kept
from epaudit.programs.models import Unchecked, model_of
from epaudit.programs.native import native_library
from epaudit.programs.pairs import Pairing
from epaudit.programs.survivors import survivors
from epaudit.records import Audit, ProgramAudit
from epaudit.workflows.applications.against import ALIKE, compared_with
from epaudit.workflows.applications.kept import copy_model, free_stem, keep_calls, prepare_folder
from epaudit.workflows.applications.session import audit_session
from epaudit.workflows.delivery import delivered, redacted
from epaudit.workflows.upgrade.baseline import SUFFIX
from epaudit.workflows.upgrade.record import has_run, save_baseline


class Program:
    """One capture, in the runner's temporary folder. The options are checked before it begins."""

    def __init__(self, runner: Runner, options: Options) -> None:
        self.runner, self.options = runner, options
        for spec in (*options.targets, options.reference or "cpu"):
            target_named(parse_target(spec).provider, {})
        self.folders = [folder for folder in (options.output, options.keep) if folder]
        self.kept = read_kept(options.against) if options.against else []
        for path in options.model:
            load_model(path).editable_graph()
        for folder in self.folders:
            prepare_folder(folder)
        (folder := runner.store.new_path(".capture")).mkdir()
        self.folder = folder
        self.setting = f"{options.max_calls},{int(options.max_megabytes * 1e6)},{folder}"
        self.library, self.unbuilt = "", ""  # the capture in C, or why there is none
        try:
            self.library = str(native_library())
        except EpauditError as why:
            self.unbuilt = redact(str(why))
        self.status: int | None = None
        self.stopped = False
        self.left: list[str] = []  # the processes that have outlived it

    def run(self, command: Sequence[str]) -> None:
        if self.unbuilt and command and not Path(command[0]).name.startswith("python"):
            progress.say(f"only Python will be seen: {self.unbuilt}")
        variables = with_capture(os.environ, self.setting, self.library)
        self.status, self.stopped = run_program(command, variables)
        self.left = survivors(self.folder)
        if self.left:
            close_sessions(self.folder)

    @contextmanager
    def here(self) -> Iterator[None]:
        """Capture this process, and those that it starts."""
        inside = with_capture(os.environ, self.setting, self.library)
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
        gaps = list(gaps_in(self.folder, sessions, self.left))
        pairing = Pairing(self.kept, set(self._hashes(sessions))) if self.kept else None
        for number, session in enumerate(sessions, 1):
            progress.say(f"session {number} of {len(sessions)}: {session.name}")
            try:
                audits.append(self._audited(session, pairing, not any(a.bundle for a in audits)))
            except Unchecked as why:
                gaps.append(f"Session {number} was not checked: {redact(str(why))}.")
            except EpauditError as error:
                name, reason = f"session {number} ({session.name})", redact(str(error))
                anonymous = f"session {number}", "it is unusable; the reason is withheld"
                errors.update([anonymous if self.options.anonymize else (name, reason)])
        if pairing and audits and (left := pairing.left_over()):
            gaps.append(
                f"{counted(left, 'call')} of the kept program could not be paired; {ALIKE}."
            )
        if gaps and self.options.anonymize:
            gaps = ["Not all of the program was checked; the reason is withheld."]
        codes = Counter([*(audit.exit_code for audit in audits), *[2] * len(errors)])
        doubts = list(self._doubts(sessions, gaps))
        code = next((code for code in BY_URGENCY if codes[code]), 0) or 3 * bool(doubts)
        counts = [f"{tally(codes, 'session')}."] * bool(codes)
        return ProgramAudit(
            audits=tuple(_with_gaps(audit, gaps) for audit in audits),
            errors=errors,
            status=self.status,
            exit_code=code,
            conclusion=" ".join([*counts, *doubts, *self._left_out()]),
        )

    def _hashes(self, sessions: Sequence[CapturedSession]) -> Iterator[str]:
        for session in sessions:
            with suppress(EpauditError):  # its audit will say that
                yield model_of(self.runner, session, self.options).info.sha256

    def _audited(self, session: CapturedSession, pairing: Pairing | None, is_first: bool) -> Audit:
        runner = self.runner
        runner.builds.clear()
        audited, audit, options, calls = audit_session(runner, session, self.status, self.options)
        if pairing:
            progress.say("comparing the two programs")
            audited, audit = compared_with(runner, pairing, calls, audited, audit, options)
        audit = redacted(runner, audited, self._with_status(audit))
        model = audited.case.model.source
        stem = free_stem(session.name, self.folders)
        lasts = not model.path.is_relative_to(runner.store.folder)
        if options.output and has_run(audited):
            copy = None if lasts else copy_model(model, options.output / stem)
            save_baseline(
                runner, path := options.output / f"{stem}{SUFFIX}", audited, audit, options, copy
            )
            path.chmod(PRIVATE)
            if session.opening.engine:  # which verify takes as --engine
                copy_private(Path(session.opening.model.copy), options.output / stem / session.name)
        if options.keep:
            keep_calls(options.keep, stem, calls, None if lasts else model)
        is_bundled = is_first and any(result.verdict.needs_explaining for result in audit.results)
        return delivered(
            runner, audited, audit, options if is_bundled else replace(options, bundle=None)
        )

    def _with_status(self, audit: Audit) -> Audit:
        assert audit.application
        audit = replace(audit, application=replace(audit.application, status=self.status))
        if not self.status or self.stopped:
            return audit
        return in_doubt(audit, f"The program {status_text(self.status)}.")

    def _doubts(self, sessions: Sequence[CapturedSession], gaps: list[str]) -> Iterator[str]:
        """What keeps the whole from being a pass."""
        if has_failed := self.status and not self.stopped:
            yield f"The program {status_text(self.status or 0)}."
        yield from gaps
        if not (sessions or gaps):
            why = why_nothing(self.folder, bool(has_failed), self.unbuilt)
            yield f"No session was opened, so nothing was checked: {why}."

    def _left_out(self) -> Iterator[str]:
        if twins := len(noted(self.folder, "twins")):
            yield f"{twins:,} more of the same models and settings were left out."


def _with_gaps(audit: Audit, gaps: Sequence[str]) -> Audit:
    """Saved reports hold the audits alone, and must not read as a pass where the whole is none."""
    return in_doubt(audit, *gaps) if gaps and not audit.exit_code else audit
