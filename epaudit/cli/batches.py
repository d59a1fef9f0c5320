"""Runs `compare`, `record` or `verify`, shows each audit as it comes, and writes the reports."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from epaudit.api import outcomes
from epaudit.batch.jobs import Command
from epaudit.batch.planning import Plan, plan_jobs
from epaudit.batch.running import Outcome, gathered
from epaudit.cli.display import showing_progress
from epaudit.cli.flags import STDOUT, Keywords, Output
from epaudit.cli.printing import Printer
from epaudit.records import Audit
from epaudit.report import markdown
from epaudit.report.saved import audits_json
from epaudit.report.terminal import audit_text, audits_text
from epaudit.report.words import printable


def audit_all(
    command: Command,
    operands: Sequence[str],
    keywords: Keywords,
    arguments: Sequence[str],
    output: Output,
    baselines: str | None = None,
    **verifying: Any,
) -> int:
    """Gives the exit code. After Ctrl-C, the audits that were finished are still written."""
    keywords = keywords | shown(arguments, output)
    with showing_progress(output.quiet, plain=True):  # the hub draws bars of its own
        plan = plan_jobs(
            command, operands, keywords, Path(baselines) if baselines else None, **verifying
        )
    written = [
        keywords.get("bundle"),
        keywords.get("save_inputs"),
        *[baselines] * (baselines == STDOUT),
    ]
    written += [plan.jobs[0].baseline] * (command == "record" and not plan.several)
    printer = Printer(output, map(Path, operands), filter(None, written))
    markdown.check_template(keywords.get("template", markdown.TEMPLATES[0]))
    done: list[Outcome] = []
    try:
        _show_each(plan, printer, done)
    finally:
        if done:
            found = gathered(plan, done, whole=sys.exception() is None)
            try:
                printer.write(reports(list(found), found.errors, keywords, plan.several))
            finally:  # after the files, since a pager may keep it waiting
                printer.show(
                    audits_text(found) if plan.several else audit_text(found[0], output.verbose)
                )
    return found.exit_code


def _show_each(plan: Plan, printer: Printer, done: list[Outcome]) -> None:
    with closing(outcomes(plan)) as pending:
        while True:
            with showing_progress(printer.quiet):
                if (outcome := next(pending, None)) is None:
                    return
            done.append(outcome)
            if not outcome.audit:
                sys.stderr.write(printable(f"epaudit: {outcome.title}: {outcome.error}") + "\n")
            elif plan.several:
                printer.show(audit_text(outcome.audit, printer.verbose) + "\n")


def shown(arguments: Sequence[str], output: Output) -> Keywords:
    """The keywords that follow from the command line as a whole."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return {"command": join(["epaudit", *arguments]), "pictures": bool(output.html)}


def reports(
    audits: list[Audit], errors: dict[str, str], keywords: Keywords, several: bool
) -> Mapping[str, Callable[[], str]]:
    """What writes each form. `errors` are those of the files that could not be audited."""
    markdown.check_template(template := keywords.get("template", markdown.TEMPLATES[0]))

    def junit() -> str:
        from epaudit.report.junit import audit_junit

        return audit_junit(audits, errors)

    def html() -> str:
        from epaudit.report.html import audit_html

        return audit_html(audits, errors)

    return {
        "json": lambda: audits_json(audits) if several else audits[0].to_json(),
        "markdown": lambda: markdown.audit_markdown(audits, template, errors=errors),
        "html": html,
        "junit": junit,
    }
