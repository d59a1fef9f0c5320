"""What is audited: a model, or a copy beside its original."""

from msgspec import Struct

from epaudit.audit.targets import plan_reference
from epaudit.case.case import Case
from epaudit.case.copies import check_signatures, with_copy
from epaudit.case.reference import Reference
from epaudit.frozen import replace
from epaudit.model.adapting import adapted, narrowed
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.runtime.executor import Executor


class Subject(Struct, frozen=True):
    """`reference` gives the right answers, and targets run `tested`. Mostly they are one."""

    model: Model
    reference: Reference
    tested: Reference
    original: Model | None = None
    warnings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Of the file that the reference runs."""
        return (self.original or self.model).path.name

    def completed(self, case: Case) -> Case:
        """The reference's case, for the graph that is tested."""
        if not self.original:
            return case
        return replace(with_copy(case, self.tested), warnings=(*case.warnings, *self.warnings))


def plan_subject(
    executor: Executor, model: Model, original: Model | None, options: Options
) -> Subject:
    """A copy takes the names and types of its `original`."""
    tested = plan_reference(executor, model, options)
    if not original:
        return Subject(model, tested, tested)
    warnings = tuple(check_signatures(model, original))
    reference = plan_reference(executor, original, options)
    reference = reference.unless_same(narrowed(reference.graph, tested.graph))
    return Subject(
        model,
        reference,
        tested.unless_same(adapted(tested.graph, reference.graph)),
        original,
        warnings,
    )
