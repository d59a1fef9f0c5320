"""One audit, from start to end."""

from dataclasses import dataclass
from pathlib import Path

from epaudit.audit.checking import Check, start_checks
from epaudit.audit.explaining import explained
from epaudit.audit.external import check_external
from epaudit.audit.searching import searched
from epaudit.audit.summary import summarise
from epaudit.audit.targets import plan_reference, plan_targets
from epaudit.case.case import Case
from epaudit.case.sampling import sample_case
from epaudit.explain.arbiter import Arbiter
from epaudit.model.load import Model, load_model
from epaudit.options import Options
from epaudit.records import Audit
from epaudit.runtime.executor import Executor


@dataclass(frozen=True)
class Audited:
    """An audit with the runs behind it, which a baseline or a bundle is made from."""

    audit: Audit
    model: Model
    case: Case
    checks: tuple[Check, ...]  # one for each result


def audit_model(executor: Executor, path: Path, options: Options) -> Audited:
    """Run every target on the same samples as the reference, judge it, and explain its faults."""
    model = load_model(path)
    executor.start(lambda: model.info)  # its hash, which takes a while
    reference = plan_reference(executor, model, options)
    targets = plan_targets(reference, options)
    case, running = start_checks(
        model, reference, targets, lambda: sample_case(reference, options, path.name)
    )
    external = check_external(case, options)
    arbiter = Arbiter(executor)
    checks, search = searched(case, [*running, *external], options, arbiter)
    checks = explained(case, checks, options, arbiter)
    return Audited(summarise(model, case, checks, search, options), model, case, tuple(checks))
