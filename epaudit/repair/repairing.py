"""One repair, from start to end: audit, search, save, and check the saved file."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from epaudit.audit.checking import Check
from epaudit.audit.pipeline import Pipeline
from epaudit.audit.results import reason_of
from epaudit.audit.searching import searched
from epaudit.audit.subject import Subject
from epaudit.case.case import Case
from epaudit.case.varying import Answered
from epaudit.errors import EpauditError
from epaudit.files import check_destinations, replacing
from epaudit.frozen import replace
from epaudit.inputs.variations import Variation
from epaudit.options import Options
from epaudit.records import SCHEMA, Repair, Verdict
from epaudit.repair.candidate import Candidate, Goal
from epaudit.repair.saving import Saved, saved_and_checked
from epaudit.repair.search import Search, shortfall
from epaudit.repair.unseen import held_back, new_samples
from epaudit.text import counted, some_of
from epaudit.verdict import margins

DEFAULT_LIMIT = 0.01  # for 16-bit floats. A quantised copy may be as far off as a clean result
_ATTEMPTS = 3  # searches, each with the unseen samples that the one before has missed


def repair_model(pipeline: Pipeline, output: Path) -> Repair:
    """`output` is written only once the very same bytes have passed on the target."""
    subject, options = _without_races(pipeline.subject), pipeline.options
    executor = subject.tested.executor
    subject.model.editable_graph()
    check_destinations([output, Path(f"{output}.data")])
    case, checks = _audited(replace(pipeline, subject=subject))
    first, *_ = checks = sorted(checks, key=lambda check: -check.verdict.severity)
    goal = Goal(case, limit_of(case, first, options))
    candidate = Candidate(subject.tested, first.judgement.run.configuration.uncached)
    unseen, saved, left = held_back(case), None, [reason_of(case, first.judgement)]
    unseen = [call for call in unseen if call not in goal.missed(first.judgement)[:1]]
    search, seen = Search(executor, options), None if unseen else first.judgement
    shared = list(_shared_faults(checks))
    left = shared or left
    for attempt in range(_ATTEMPTS * (first.verdict is not Verdict.SKIPPED and not shared)):
        calls = [call for call in goal.case.workload.calls if call not in unseen]
        searching = replace(goal, case=goal.case.on(calls, case.workload.concurrency))
        candidate, left = search.repaired(searching, candidate, seen)
        if left:
            break
        fresh = new_samples(goal.case, options.seed + attempt)
        new = [each.call for each in fresh]
        whole = goal.case.plus(fresh).on(
            [*goal.case.workload.calls, *new], case.workload.concurrency
        )
        goal, unseen = replace(goal, case=whole), [*unseen, *new]
        targets = [check.target.configuration for check in checks]
        saved = saved_and_checked(subject, goal, candidate, targets, output.name, options)
        if not (left := saved.left):
            break
        unseen, seen = [], None

    repair = unrepaired(subject, goal, first, len(goal.case.samples))
    repair = replace(repair, edits=candidate.edits, notes=goal.case.warnings)
    if left or not saved:
        left += [first.judgement.failure.fix] if first.judgement.failure else []
        return replace(repair, left=tuple(filter(None, left)))
    repair = replace(
        repair,
        after=goal.figures(saved.judgement, saved.model.size),
        session=saved.session,
        options=saved.options,
        unseen=len(unseen),
        notes=(*repair.notes, *saved.notes),
    )
    _move(saved, output)
    return written(repair, output, "model", counted(repair.samples, "sample"))


def first_run(pipeline: Pipeline) -> tuple[Case, list[Check]]:
    """Of the model as it is, with the worst first: -t without a precision may make two."""
    if len(pipeline.options.targets) != 1:
        raise EpauditError("fix repairs a model for one target; give it once, as in -t cuda:fp16")
    targets = [replace(target, cache="none") for target in pipeline.targets()]
    case, running = pipeline.started(targets, pipeline.sampled)
    return case, sorted(running, key=lambda check: -check.verdict.severity)


def _without_races(subject: Subject) -> Subject:
    """The cure of a race can only be shown against a reference that has none."""
    sides = {subject.reference, subject.tested}  # mostly one, which they must stay
    steady = {each: each.on_one_thread() if each.is_small else each for each in sides}
    return replace(subject, reference=steady[subject.reference], tested=steady[subject.tested])


def _audited(pipeline: Pipeline) -> tuple[Case, list[Check]]:
    """With --deep, the inputs that a search finds a fault on join the workload."""
    (case, checks), options = first_run(pipeline), pipeline.options
    if options.deep and not case.copy:
        checks, _ = searched(case, checks, options)
        for lead in (each for check in checks for each in check.leads if not each.extreme):
            if lead.case.reference is case.reference:
                known, calls = lead.case.expected.by_sample, lead.case.workload.calls
                more = case.plus(Answered(Variation(""), c, known[c.sample]) for c in calls)
                case = more.on((*case.workload.calls, *calls), lead.case.workload.concurrency)
        checks = [
            replace(c, judgement=case.check(c.judgement.run.configuration)) if c.leads else c
            for c in checks
        ]
    return case, checks


def _shared_faults(checks: Sequence[Check]) -> Iterator[str]:
    """No candidate can be checked against a reference that --deep has found wrong."""
    leads = (lead for check in checks for lead in check.leads if lead.faults and not lead.extreme)
    for found in (each for lead in leads if lead.faults for each in lead.faults.found):
        if found.cure and found.located:
            nodes = some_of(found.located.culprit.nodes, 5)
            yield f"{nodes} is wrong in {found.cure.summary}; give a sound release with --env"


def limit_of(case: Case, check: Check, options: Options) -> float | None:
    """The user's, or the default for this precision."""
    if options.max_error is not None:
        return options.max_error
    if case.limits.quantised:
        return margins.UNSTABLE
    rounding = case.limits.coarsest(check.target.configuration.rounding)
    return DEFAULT_LIMIT if "fp16" in rounding or case.copy else None


def _move(saved: Saved, output: Path) -> None:
    for source in (*saved.model.data_files, saved.model.path):
        with replacing(output.with_name(source.name)) as unfinished:
            shutil.move(source, unfinished)


def unrepaired(subject: Subject, goal: Goal, first: Check, samples: int) -> Repair:
    """The record of a repair that has written nothing. `first` is the model as it is."""
    return Repair(
        schema=SCHEMA,
        model=subject.model.info,
        original=subject.original.info if subject.original else None,
        target=first.target.label,
        provider=first.target.configuration.provider,
        output=None,
        max_error=goal.limit,
        before=goal.figures(first.judgement, subject.model.info.size),
        after=None,
        edits=(),
        session={},
        options={},
        samples=samples,
        unseen=0,
        left=tuple(shortfall(goal, first.judgement)),
        exit_code=1,
        conclusion=f"Not repaired for {first.target.label}, and nothing was written.",
    )


def written(repair: Repair, output: Path, noun: str, checked_on: str) -> Repair:
    """The record once the file has passed, and is in its place."""
    done = "is repaired" if repair.edits else "needed no repair"
    needs = " with the settings above" * bool(repair.session or repair.options)
    conclusion = (
        f"Wrote {output}: the {noun} {done}. In a new process, it is clean on {repair.target}"
        f"{needs}, for {checked_on}, of which the search never saw {repair.unseen}."
    )
    return replace(repair, output=str(output), left=(), exit_code=0, conclusion=conclusion)
