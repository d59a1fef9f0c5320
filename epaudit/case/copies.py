"""A case whose targets run a converted copy, while its right answers are the original's."""

from collections.abc import Iterator

from epaudit.case.case import Case
from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.reference import Reference
from epaudit.core.run import Run, Workload
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.model.adapting import matched
from epaudit.model.halving import narrowest_float
from epaudit.model.load import Model
from epaudit.model.quantisation import is_quantised_from
from epaudit.model.signature import input_slots, output_slots
from epaudit.text import listed
from epaudit.verdict.limits import Limits


def check_signatures(copy: Model, original: Model) -> Iterator[str]:
    """Raises if the two cannot take one sample. Yields warnings on what is left unchecked."""
    ours, theirs, name = copy.editable_graph(), original.editable_graph(), copy.path.name
    inputs = matched(input_slots(ours), input_slots(theirs))
    outputs = matched(output_slots(ours), output_slots(theirs))
    for kind, slots, found in (("input", input_slots, inputs), ("output", output_slots, outputs)):
        left = [s.name for s in slots(ours) if s.name not in found and not s.overridable]
        if left and (kind == "input" or not found):
            known = listed(s.name for s in slots(theirs) if not s.overridable)
            raise EpauditError(
                f"the {kind} {listed(left)} of {name} has no plain match in {original.path.name}, "
                f"which has {known}; check --against, or give them the same names"
            )
    if extra := [slot.name for slot in output_slots(ours) if slot.name not in outputs]:
        yield f"the original has no output {listed(extra)}, so that was not compared with it"
    taken = {slot.name for slot in outputs.values()}
    if missing := [slot.name for slot in output_slots(theirs) if slot.name not in taken]:
        yield f"{name} lacks the original's output {listed(missing)}"


def with_copy(case: Case, copy: Reference) -> Case:
    """Held to the copy's own precision. Both graphs have the same inputs and outputs."""
    pairs = list(zip(copy.graphs, case.reference.graphs, strict=True))
    limits = replace(case.limits, quantised=any(is_quantised_from(*pair) for pair in pairs))
    for each in copy.graphs:
        limits = replace(limits, stored_in=limits.coarsest(narrowest_float(each)))
    return replace(case, copy=copy, limits=limits)


def copy_run(case: Case) -> Run:
    """The reference's run of the copy, once for each sample."""
    return case.executor.execute(case.tested.configuration, Workload(case.workload.samples))


def alone(case: Case, answers: Run) -> Case:
    """The copy as a model in its own right, with the `answers` of its `copy_run`."""
    copy, varier = case.tested, case.varier
    if varier:
        first = answers.by_sample.get(varier.first.call.sample)
        varier = varier.of_graph(copy, first) if first else None
    return replace(
        case,
        reference=copy,
        expected=answers,
        envelope=DrawnEnvelope(copy),
        limits=Limits(),
        copy=None,
        varier=varier,
    )
