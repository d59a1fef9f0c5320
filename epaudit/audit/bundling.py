"""Makes a reproducer for each fault of an audit."""

from epaudit.audit.external import EXTERNAL
from epaudit.audit.pipeline import Audited
from epaudit.audit.results import explanations
from epaudit.explain.reproducer import build_reproducer
from epaudit.report.bundle import Reproducer


def reproducers(audited: Audited, anonymous: bool) -> dict[str, Reproducer]:
    """By the words that name each fault in the report."""
    found = {}
    for check, result in zip(audited.checks, audited.audit.results, strict=True):
        faults = [] if result.target == EXTERNAL else explanations(audited.case, check)
        for number, (_, fault) in enumerate(faults, 1):
            name = f"fault {number} of {result.target}" if faults[1:] else result.target
            found[name] = build_reproducer(fault, anonymous)
    return found
