"""One page that opens offline. It has no script, and may load nothing."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from epaudit.records import Audit, badness
from epaudit.report import charts, words
from epaudit.report.across import across
from epaudit.report.facts import audit_facts


def audit_html(audits: Sequence[Audit]) -> str:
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
        across=across(audits) if len(audits) > 1 else None,
        words=words,
        charts=charts,
        facts=audit_facts,
        worst_first=lambda outputs: sorted(outputs, key=badness, reverse=True),
    )
