"""Runs `compare`, `record` or `verify`, shows each audit as it comes, and writes the reports."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from epaudit.api import outcomes
from epaudit.cli.display import showing_progress
from epaudit.cli.flags import STDOUT, Line
from epaudit.cli.printing import Printer
from epaudit.report.terminal import audit_text, audits_text
from epaudit.report.words import printable
from epaudit.workflows.batch.jobs import Command
from epaudit.workflows.batch.plans import plan_jobs
from epaudit.workflows.batch.running import Outcome, gathered


def audit_all(
    command: Command,
    operands: Sequence[str],
    line: Line,
    baselines: str | None = None,
    *verifying: Any,
) -> int:
    """Gives the exit code. After Ctrl-C, the audits that were finished are still written."""
    quiet, verbose, done = line.output.quiet, line.output.verbose, list[Outcome]()
    with showing_progress(quiet, plain=True):  # the hub draws bars of its own
        folder = Path(baselines) if baselines else None
        plan = plan_jobs(command, operands, line.for_an_audit, folder, *verifying)
    is_one = command == "record" and not plan.several
    printer = Printer(line, baselines if baselines == STDOUT else is_one and plan.jobs[0].baseline)
    try:
        with closing(outcomes(plan)) as pending:
            while True:
                with showing_progress(quiet):
                    if (each := next(pending, None)) is None:
                        break
                done.append(each)
                if not each.audit:
                    sys.stderr.write(printable(f"epaudit: {each.title}: {each.error}") + "\n")
                elif plan.several:
                    printer.show(audit_text(each.audit, verbose) + "\n")
    finally:
        if done:
            found = gathered(plan, done, whole=sys.exception() is None)
            try:
                printer.write_audits(list(found), found.errors, plan.several)
            finally:  # after the files, since a pager may keep it waiting
                printer.show(audits_text(found) if plan.several else audit_text(found[0], verbose))
    return found.exit_code
