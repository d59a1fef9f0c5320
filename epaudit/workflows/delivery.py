"""The last steps of any audit: redact it, make it anonymous if asked, and write its bundle."""

from collections.abc import Iterable

from epaudit.backends import Runner, Target
from epaudit.base import progress, replace
from epaudit.base.privacy import shareable, without_values
from epaudit.explain.reproducer import build_reproducer
from epaudit.model import graph
from epaudit.options import Options
from epaudit.records import Audit, Bisection
from epaudit.report.anonymous import anonymous_audit
from epaudit.report.bundle import write_bundle
from epaudit.report.portable import with_pins
from epaudit.workflows import gate
from epaudit.workflows.audit import Audited


def private_keys_of(runner: Runner, targets: Iterable[Target]) -> set[str]:
    """Of their session settings, those whose values may be secrets."""
    return {key for target in targets for key in target.backend.private_keys(runner, target)}


def redacted(runner: Runner, audited: Audited, audit: Audit) -> Audit:
    """Without the user's and the machine's identity. The model's names stay."""
    protos = (each.source.proto for each in (audited.case.model, audited.case.tested))
    names = {name for proto in protos if proto for name in graph.all_names(proto.graph)}
    private = private_keys_of(runner, (each.target for each in audited.checks))
    return shareable(without_values(gate.shown(audit), private.__contains__), names)


def delivered(
    runner: Runner,
    audited: Audited,
    audit: Audit,
    options: Options,
    bisection: Bisection | None = None,
) -> Audit:
    """Of a redacted audit. The bundle has a reproducer for each fault."""
    audit = anonymous_audit(audit) if options.anonymize else audit
    if not options.bundle:
        return audit
    progress.say("writing the bundle")
    pinned, found = with_pins(audit), {}
    for each, result in zip(audited.checks, pinned.results, strict=True):
        faults = [] if each.is_given else each.faults(audited.case)
        for number, fault in enumerate(faults, 1):
            name = f"fault {number} of {result.target}" if faults[1:] else result.target
            found[name] = build_reproducer(runner, fault, options.anonymize)
    more = {"bisection.json": bisection.to_json()} if bisection else {}
    told = write_bundle(options.bundle, pinned, found, options.template, options.anonymize, more)
    return replace(audit, bundle=" ".join(told))
