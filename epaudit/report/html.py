"""One page that opens offline. It has no script, and may load nothing."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from epaudit.records import Audit, badness
from epaudit.report import charts, details, overview, tables, words
from epaudit.report.across import across
from epaudit.report.facts import audit_facts
from epaudit.report.outcome import concluded, upgrade_table


def audit_html(audits: Sequence[Audit], errors: Mapping[str, str] | None = None) -> str:
    """`errors` are those of the files that could not be audited."""
    found = concluded(audits, errors)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = words.printable
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html.jinja").render(
        audits=audits,
        found=found if len(audits) != 1 or found.errors else None,
        across=across(audits),
        upgrade=upgrade_table(found) if any(audit.upgrade for audit in audits) else None,
        words=words,
        tables=tables,
        details=details,
        overview=overview,
        charts=charts,
        facts=audit_facts,
        worst_first=lambda outputs: sorted(outputs, key=badness, reverse=True),
    )
