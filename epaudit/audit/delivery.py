"""The last steps of any audit: redact it, make it anonymous if asked, and write its bundle."""

from epaudit.audit.pipeline import Audited
from epaudit.core.allowed import is_foreign
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.options import Options
from epaudit.privacy import shareable, without_values
from epaudit.records import Audit, Bisection
from epaudit.report.anonymous import anonymous_audit
from epaudit.runtime.vetting import unknown_keys


def redacted(audited: Audited) -> Audited:
    """Without the user's and the machine's identity. The model's names stay."""
    models = (
        each.proto for each in (audited.model, audited.subject.original) if each and each.proto
    )
    names = {name for model in models for name in graph.all_names(model.graph)}
    asked = [check.target.configuration for check in audited.checks]
    unknown = unknown_keys(audited.case.executor, asked)
    audit = without_values(audited.audit, lambda key: key in unknown or is_foreign(key))
    return replace(audited, audit=shareable(audit, names))


def delivered(audited: Audited, options: Options, bisection: Bisection | None = None) -> Audit:
    """The bundle needs the workers that are still alive."""
    audit = anonymous_audit(audited.audit) if options.anonymize else audited.audit
    if not options.bundle:
        return audit
    from epaudit.audit.bundling import bundle

    return replace(audit, bundle=bundle(audited, audit, options, bisection))
