"""One repair, from start to end: audit, search, save, and check the saved file."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from epaudit.backends import Runner
from epaudit.base import EpauditError, counted, replace, some_of
from epaudit.base.files import check_destinations, replacing
from epaudit.explain.finding import Check
from epaudit.generation.export import Export
from epaudit.inputs.variations import Variation
from epaudit.judge import Case, check, margins
from epaudit.judge.intervals import Tally
from epaudit.judge.varier import Answered
from epaudit.model.load import Model
from epaudit.options import DEFAULT_DROP, Options
from epaudit.records import SCHEMA, Repair, Verdict
from epaudit.report.accuracy import points
from epaudit.workflows.audit import audit
from epaudit.workflows.repair.candidate import Candidate, Goal
from epaudit.workflows.repair.saving import Saved, saved_and_checked
from epaudit.workflows.repair.search import Search
from epaudit.workflows.repair.tradeoff import about_the_size, room_for, too_large
from epaudit.workflows.repair.unseen import held_back, new_samples
from epaudit.workflows.subject import plan_subject, sampled

DEFAULT_LIMIT = 0.01  # for 16-bit floats. A quantised copy may be as far off as a clean result
_ATTEMPTS = 3  # searches, each with the unseen samples that the one before has missed


def repair_model(
    runner: Runner, model: Model, original: Model | None, options: Options, output: Path
) -> Repair:
    """`output` is written only once the very same bytes have passed on the target."""
    model.editable_graph()
    check_destinations([output, Path(f"{output}.data")])
    case, checks = _with_finds(runner, *first_run(runner, model, original, options))
    first, goal = checks[0], goal_of(runner, case, checks[0], options)
    candidate = Candidate(first.judgement.run.target.uncached.on(case.tested))
    unseen, saved, left = held_back(case), None, [case.reason(first.judgement)]
    unseen = [call for call in unseen if call not in goal.missed(first.judgement)[:1]]
    unseen *= not (goal.max_drop and goal.is_met(first.judgement))  # there is nothing to search for
    search, seen = Search(runner, options, first), None if unseen else first.judgement
    shared = list(_shared_faults(checks))
    left = shared or left
    for attempt in range(_ATTEMPTS * (first.verdict is not Verdict.SKIPPED and not shared)):
        calls = [call for call in goal.case.workload.calls if call not in unseen]
        searching = replace(goal, case=goal.case.on(calls, case.workload.concurrency))
        candidate, left = search.repaired(searching, candidate, seen)
        if left:
            break
        fresh = new_samples(runner, goal.case, options.seed + attempt)
        new = [each.call for each in fresh]
        whole = goal.case.plus(fresh).on(
            [*goal.case.workload.calls, *new], case.workload.concurrency
        )
        goal, unseen = replace(goal, case=whole), [*unseen, *new]
        targets = [check.target for check in checks]
        saved = saved_and_checked(goal, candidate, targets, output.name, options)
        if goal.is_too_large(saved.model.size):
            left = [too_large(goal, saved.model.size)]
            break
        if not (left := saved.left):
            break
        unseen, seen = [], None

    repair = unrepaired(goal, first, goal.case.count(goal.case.samples))
    notes = (*goal.case.warnings, *_about_the_labels(goal, first))
    repair = replace(repair, edits=candidate.edits, notes=notes, steps=candidate.steps)
    if left or not saved:
        left += [first.judgement.failure.fix] if first.judgement.failure else []
        return replace(repair, left=tuple(filter(None, left)))
    repair = replace(
        repair,
        after=goal.figures(saved.judgement, saved.model.size),
        session=saved.session,
        options=saved.options,
        flags=saved.flags,
        unseen=goal.case.count(unseen),
        notes=(*repair.notes, *saved.notes, *about_the_size(goal.case, saved.model.size)),
    )
    _move(saved, output)
    return written(repair, output, "model", counted(repair.samples, "sample"))


def first_run(
    runner: Runner, model: Model, original: Model | None, options: Options, one_more: bool = False
) -> tuple[Case, list[Check]]:
    """Of the model as it is, with the worst first: -t without a precision may make two."""
    if len(options.targets) != 1:
        raise EpauditError("fix repairs a model for one target; give it once, as in -t cuda:fp16")
    is_plain = not (original or isinstance(model, Export))
    options = replace(options, fresh=True, explain=False, deep=options.deep and is_plain)
    options = replace(options, beside=(model.path,))
    subject = plan_subject(runner, model, original, options)
    if subject.model.is_small:  # the cure of a race only shows against a reference that has none
        steady = replace(subject.model.answerer, serial=True)
        copy = subject.copy and subject.copy.answered_by(steady)
        subject = replace(subject, model=subject.model.answered_by(steady), copy=copy)
    audited = audit(runner, sampled(runner, subject, options, one_more), subject.targets, options)
    return audited.case, sorted(audited.checks, key=lambda each: -each.verdict.severity)


def _with_finds(runner: Runner, case: Case, checks: list[Check]) -> tuple[Case, list[Check]]:
    """The inputs on which --deep has found a fault join the workload."""
    finds = [found.case for each in checks for found in each.findings if found.source == "search"]
    for more in finds:
        known, calls = more.answers.by_sample, more.workload.calls
        wider = case.plus(Answered(Variation(""), call, known[call.sample]) for call in calls)
        case = wider.on((*case.workload.calls, *calls), more.workload.concurrency)
    if finds:
        checks = [replace(c, judgement=check(runner, case, c.judgement.run.target)) for c in checks]
    return case, checks


def _shared_faults(checks: Sequence[Check]) -> Iterator[str]:
    """No candidate can be checked against a reference that has been found wrong."""
    for found in (found for each in checks for found in each.findings if found.kind == "shared"):
        if found.cure and found.culprit:
            nodes = some_of(found.culprit.nodes, 5)
            yield f"{nodes} is wrong in {found.cure.summary}; give a sound release with --env"


def goal_of(runner: Runner, case: Case, first: Check, options: Options) -> Goal:
    """Labels take the place of the default limit, if there are enough of them to aim at."""
    goal = Goal(runner, case, options.max_error or _usual_limit(case, first))
    accuracy = goal.accuracy(first.judgement)
    max_drop = options.max_drop or DEFAULT_DROP
    labelled = case.dataset.labelled if case.dataset and case.dataset.is_asked else 0
    are_enough = labelled and Tally(labelled).beside(max_drop) == "within"
    if are_enough and not (accuracy and accuracy.outcome == "unfit"):
        goal = replace(goal, limit=options.max_error, max_drop=max_drop)
    is_demanded = options.max_error or (options.max_drop and goal.max_drop)
    return goal if is_demanded else replace(goal, room=room_for(case))


def _about_the_labels(goal: Goal, first: Check) -> Iterator[str]:
    is_asked = goal.case.dataset and goal.case.dataset.is_asked
    if is_asked and not goal.max_drop and (accuracy := goal.accuracy(first.judgement)):
        more = Tally(accuracy.samples).needed(accuracy.max_drop)
        why = (
            f"they are too few to show a loss within {points(accuracy.max_drop)}, even if no "
            f"answer changes; give {more:,} more, or raise --max-drop"
            if more
            else "by them, the reference is no better than chance"
        )
        yield f"the labels were not aimed at: {why}"


def _usual_limit(case: Case, check: Check) -> float | None:
    """For this precision."""
    if case.limits.quantised:
        return margins.UNSTABLE
    rounding = case.limits.coarsest(check.target.rounding)
    return DEFAULT_LIMIT if "fp16" in rounding or case.copy else None


def _move(saved: Saved, output: Path) -> None:
    for source in (*saved.model.data_files, saved.model.path):
        with replacing(output.with_name(source.name)) as unfinished:
            shutil.move(source, unfinished)


def unrepaired(goal: Goal, first: Check, samples: int) -> Repair:
    """The record of a repair that has written nothing. `first` is the model as it is."""
    before = goal.figures(first.judgement, goal.case.tested.source.info.size)
    is_masked = any(f.source in ("overflow", "randomness", "converter") for f in first.findings)
    return Repair(
        schema=SCHEMA,
        model=goal.case.tested.source.info,
        original=goal.case.model.source.info if goal.case.copy else None,
        target=first.target.label,
        provider=first.target.provider,
        output=None,
        max_error=goal.limit,
        max_drop=goal.max_drop,
        before=replace(before, verdict=first.verdict) if is_masked else before,
        after=None,
        edits=(),
        session={},
        options={},
        samples=samples,
        unseen=0,
        left=tuple(goal.shortfall(first.judgement)),
        exit_code=1,
        conclusion=f"Not repaired for {first.target.label}, and nothing was written.",
    )


def written(repair: Repair, output: Path, noun: str, checked_on: str) -> Repair:
    """The record once the file has passed, and is in its place."""
    done = "is repaired" if repair.edits else "needed no repair"
    needs = " with the settings above" * bool(repair.session or repair.options or repair.flags)
    is_by_labels = repair.max_drop and repair.after and not repair.after.verdict.clean
    how = f"loses at most {points(repair.max_drop or 0)}" if is_by_labels else "is clean"
    conclusion = (
        f"Wrote {output}: the {noun} {done}. In a new process, it {how} on {repair.target}"
        f"{needs}, for {checked_on}, of which the search never saw {repair.unseen}."
    )
    return replace(repair, output=str(output), left=(), exit_code=0, conclusion=conclusion)
