"""Makes a reproducer for each fault of an audit, and writes the bundle."""

from epaudit import progress
from epaudit.audit.pipeline import Audited
from epaudit.audit.results import explanations
from epaudit.explain.reproducer import build_reproducer
from epaudit.options import Options
from epaudit.records import Audit, Bisection
from epaudit.report.bundle import write_bundle
from epaudit.report.portable import with_pins


def bundle(audited: Audited, shown: Audit, options: Options, bisection: Bisection | None) -> str:
    """`shown` is the audit as the user gets it. Returns what of theirs is in the file."""
    assert options.bundle
    progress.say("writing the bundle")
    audit, found = with_pins(shown), {}
    for check, result in zip(audited.checks, audit.results, strict=True):
        faults = [] if check.target.given else explanations(audited.case, check)
        for number, (_, fault) in enumerate(faults, 1):
            name = f"fault {number} of {result.target}" if faults[1:] else result.target
            found[name] = build_reproducer(fault, options.anonymize)
    more = {"bisection.json": bisection.to_json()} if bisection else {}
    told = write_bundle(options.bundle, audit, found, options.template, options.anonymize, more)
    return " ".join(told)
