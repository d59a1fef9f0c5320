"""Repairs an export: each graph on single steps, and then checks the loop on the saved files."""

import shutil
from pathlib import Path

from epaudit.backends import RunFailed, Runner, Target, read_values
from epaudit.backends.planning import target_named
from epaudit.base import EpauditError, counted, progress, replace
from epaudit.base.files import replacing
from epaudit.explain.loops.steps import stored_calls, telling_samples, usual_samples
from epaudit.generation.export import Export, open_model
from epaudit.judge import judge
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.records import Repair
from epaudit.workflows.repair.candidate import Goal
from epaudit.workflows.repair.fix import first_run, goal_of, repair_model, unrepaired, written
from epaudit.workflows.repair.saving import ships_with_tf32
from epaudit.workflows.repair.tradeoff import too_large

_ATTEMPTS = 3  # each holds single steps to half the error of the one before
_BESIDE = (".json", ".txt", ".model", ".jinja")  # the configs and the tokenizer


def repair_export(
    runner: Runner, model: Export, original: Model | None, options: Options, output: Path
) -> Repair:
    """`output` is a new folder. It is written only once its files have passed in the loop."""
    if output.exists() or not output.absolute().parent.is_dir() or output.suffix == ".onnx":
        raise EpauditError(f"a repaired export is a folder; give -o a new one, and not {output}")
    if model.embedding:
        raise EpauditError(
            f"fix cannot write a folder with a separate {model.embedding.path.name}; give it "
            f"{model.file.name} alone"
        )
    case, (first, *_) = first_run(runner, model, original, options)
    assert case.script
    script, goal = case.script, goal_of(runner, case, first, options)
    repair = unrepaired(goal, first, len(script.prompts.each))
    if any(found.kind == "export" for found in first.findings):
        left = "its cached path differs from the whole sequence; give a sound export with --against"
        return replace(repair, left=(left,))
    missed = [call.sample for call in goal.missed(first.judgement)[:2]]
    samples = [
        *usual_samples(script),
        *missed,
        *telling_samples(script, first.judgement) * bool(missed),
    ]
    for attempt in range(_ATTEMPTS * bool(first.judgement.run.outputs or first.verdict.fault)):
        (folder := runner.store.new_path("")).mkdir()
        limit = goal.limit and goal.limit / 2**attempt
        repair = _with_graphs(goal, samples, replace(options, max_error=limit), folder, repair)
        if repair.left:
            break
        repair, missed = _checked(goal, first.judgement.run.target, options, folder, repair)
        if repair.after and goal.is_too_large(repair.after.size):
            left = too_large(goal, repair.after.size)
            repair = replace(repair, left=(left,), steps=(repair.after,))
            break
        if not repair.left:
            with replacing(output) as unfinished:
                shutil.move(folder, unfinished)
            steps, prompts = counted(script.steps, "step"), counted(repair.samples, "prompt")
            return written(repair, output, "export", f"{steps} of {prompts}")
        samples += [sample for sample in missed if sample < len(script.calls)]
    return replace(repair, after=None, unseen=0, session={}, options={}, flags=None)


def _with_graphs(
    goal: Goal, samples: list[int], options: Options, folder: Path, repair: Repair
) -> Repair:
    """Fills the folder. A setting that one graph needs is given to them all."""
    runner, case, model, script = goal.runner, goal.case, goal.case.tested.source, goal.case.script
    assert script and isinstance(model, Export)
    original = case.model.source if case.copy else None
    backend = target_named(repair.provider, {}).backend
    try:  # without the first step of the batch, whose outputs for the padding mean nothing
        parts = stored_calls(
            runner, case, [n for n in samples if n % script.steps or not script.place(n)[0].width]
        )
    except RunFailed as error:
        return replace(repair, left=(f"the reference fails in a single step: {error}",))
    if parts.keys() != model.parts.keys():
        return replace(repair, left=("one step does not run every graph; raise --tokens",))
    repair = replace(repair, edits=(), left=(), notes=(), session={}, options={}, flags=None)
    for role, calls in parts.items():
        part = model.parts[role]
        progress.say(f"repairing {part.path.name}")
        own = replace(
            options, inputs=[read_values(c.inputs) for c in calls], prompt=(), tokens=None
        )
        theirs = original.parts[role] if isinstance(original, Export) else None
        one = repair_model(runner, part, theirs, own, folder / part.path.name)
        edits = (replace(edit, summary=f"{part.path.name}: {edit.summary}") for edit in one.edits)
        repair = replace(
            repair,
            edits=(*repair.edits, *edits),
            left=tuple(f"{part.path.name}: {words}" for words in one.left),
            session=backend.joined(repair.session, one.session),
            options=repair.options | one.options,
            flags=one.flags and "; ".join(filter(None, [repair.flags, f"{role}: {one.flags}"])),
            notes=tuple(
                dict.fromkeys([*repair.notes, *(n for n in one.notes if "--inputs" not in n)])
            ),
        )
        if repair.left:
            return repair
    for file in (
        each for each in model.home.iterdir() if each.suffix in _BESIDE and each.is_file()
    ):
        shutil.copyfile(file, folder / file.name)
    return repair


def _checked(
    before: Goal, given: Target, options: Options, folder: Path, repair: Repair
) -> tuple[Repair, list[int]]:
    """In new processes, and with one more prompt. Also gives the samples that fall short."""
    runner, source, precision = before.runner, before.case.model.source, given.precision
    progress.say("checking the loop on the saved files")
    is_off = (
        switch := given.backend.tf32_off(runner, given)
    ) and switch.items() <= repair.options.items()
    if given.converts or is_off:
        precision = "tf32" if not is_off and ships_with_tf32(runner, given) else "fp32"
    options_left = {k: v for k, v in repair.options.items() if k not in switch}  # -t says that
    again = replace(
        options,
        targets=[given.label.replace(f":{given.precision}", f":{precision}", 1)],
        tf32=None,
        session=repair.session,
        options={f"{given.traits.name}.{key}": value for key, value in options_left.items()},
    )
    saved = open_model(folder / before.case.tested.source.file.name, asked=True)
    runner.pool.retire(replace(given, precision=precision))
    case, (first, *_) = first_run(runner, saved, source, again, one_more=True)
    assert case.script
    limits = replace(case.limits, stored_in=case.limits.coarsest(given.rounding))
    goal = Goal(runner, replace(case, limits=limits), repair.max_error)
    seen = (
        first.judgement if limits == case.limits else judge(runner, goal.case, first.judgement.run)
    )
    after = goal.figures(seen, saved.info.size)
    repair = replace(repair, after=after, left=tuple(goal.shortfall(seen)))
    samples = len(case.script.prompts.each)
    return replace(repair, samples=samples, unseen=1), [c.sample for c in goal.missed(seen)[:2]]
