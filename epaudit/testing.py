"""For test suites."""

from typing import Any

from epaudit import api
from epaudit.options import Sources
from epaudit.records import Audit, Audits
from epaudit.workflows.batch.jobs import Model

__all__ = ["assert_consistent"]


def assert_consistent(
    model: Model, inputs: Sources | None = None, **keywords: Any
) -> Audit | Audits:
    """Fail, with the table as the message, unless `epaudit compare` would exit 0."""
    __tracebackhide__ = True
    audit = api.compare(model, inputs, **keywords)
    if audit.exit_code:
        raise AssertionError(f"{audit.conclusion}\n\n{api.render(audit)}")
    return audit
