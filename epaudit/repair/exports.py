"""Repairs an export: each graph on single steps, and then checks the loop on the saved files."""

import shutil
from pathlib import Path

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.audit.pipeline import Pipeline
from epaudit.audit.subject import plan_subject
from epaudit.core.run import RunFailed
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.files import replacing
from epaudit.frozen import replace
from epaudit.generation.case import LoopCase
from epaudit.generation.dispatch import pipeline_for
from epaudit.generation.export import Export, open_model
from epaudit.generation.pipeline import LoopPipeline
from epaudit.generation.steps import stored_calls, telling_samples, usual_samples
from epaudit.options import Options
from epaudit.records import Repair
from epaudit.repair.candidate import Goal
from epaudit.repair.repairing import first_run, limit_of, repair_model, unrepaired, written
from epaudit.repair.search import shortfall
from epaudit.text import counted

_ATTEMPTS = 3  # each holds single steps to half the error of the one before
_BESIDE = (".json", ".txt", ".model", ".jinja")  # the configs and the tokenizer


def repair_export(pipeline: LoopPipeline, output: Path) -> Repair:
    """`output` is a new folder. It is written only once its files have passed in the loop."""
    if output.exists() or not output.absolute().parent.is_dir() or output.suffix == ".onnx":
        raise EpauditError(f"a repaired export is a folder; give -o a new one, and not {output}")
    subject, options = pipeline.subject, pipeline.options
    case, (first, *_) = first_run(pipeline)
    assert isinstance(case, LoopCase)
    goal = Goal(case, limit_of(case, first, options))
    repair = unrepaired(subject, goal, first, len(case.script.prompts.each))
    if pipeline.consistency.fault:
        left = "its cached path differs from the whole sequence; give a sound export with --against"
        return replace(repair, left=(left,))
    missed = [call.sample for call in goal.missed(first.judgement)[:2]]
    samples = [
        *usual_samples(case),
        *missed,
        *telling_samples(case, first.judgement) * bool(missed),
    ]
    for attempt in range(_ATTEMPTS * bool(first.judgement.run.outputs or first.verdict.fault)):
        (folder := case.executor.store.new_path("")).mkdir()
        limit = goal.limit and goal.limit / 2**attempt
        repair = _with_graphs(
            pipeline, case, samples, replace(options, max_error=limit), folder, repair
        )
        if repair.left:
            break
        repair, missed = _checked(pipeline, first, folder, repair)
        if not repair.left:
            with replacing(output) as unfinished:
                shutil.move(folder, unfinished)
            steps, prompts = counted(case.script.steps, "step"), counted(repair.samples, "prompt")
            return written(repair, output, "export", f"{steps} of {prompts}")
        samples += [sample for sample in missed if sample < len(case.script.calls)]
    return replace(repair, after=None, unseen=0, session={}, options={})


def _with_graphs(
    pipeline: LoopPipeline,
    case: LoopCase,
    samples: list[int],
    options: Options,
    folder: Path,
    repair: Repair,
) -> Repair:
    """Fills the folder. A setting that one graph needs is given to them all."""
    model, original = pipeline.subject.model, pipeline.subject.original
    assert isinstance(model, Export)
    try:  # without the first step of the batch, whose outputs for the padding mean nothing
        parts = stored_calls(
            case, [n for n in samples if n % case.script.steps or not case.script.place(n)[0].width]
        )
    except RunFailed as error:
        return replace(repair, left=(f"the reference fails in a single step: {error}",))
    if parts.keys() != model.parts.keys():
        return replace(repair, left=("one step does not run every graph; raise --tokens",))
    repair = replace(repair, edits=(), left=(), notes=(), session={}, options={})
    for role, calls in parts.items():
        part = model.parts[role]
        progress.say(f"repairing {part.path.name}")
        own = replace(
            options, inputs=[read_values(c.inputs) for c in calls], prompt=(), tokens=None
        )
        theirs = original.parts[role] if isinstance(original, Export) else None
        one = repair_model(
            Pipeline(plan_subject(case.executor, part, theirs, own), own), folder / part.path.name
        )
        edits = (replace(edit, summary=f"{part.path.name}: {edit.summary}") for edit in one.edits)
        repair = replace(
            repair,
            edits=(*repair.edits, *edits),
            left=tuple(f"{part.path.name}: {words}" for words in one.left),
            session=_joined(repair.session, one.session),
            options=repair.options | one.options,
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


def _joined(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    names = ",".join(each.get("disabled_optimizers", "") for each in (first, second)).split(",")
    disabled = ",".join(dict.fromkeys(filter(None, names)))
    return first | second | ({"disabled_optimizers": disabled} if disabled else {})


def _checked(
    pipeline: LoopPipeline, first: Check, folder: Path, repair: Repair
) -> tuple[Repair, list[int]]:
    """In new processes, and with one more prompt. Also gives the samples that fall short."""
    subject, options, given = pipeline.subject, pipeline.options, first.judgement.run.configuration
    executor, source = subject.tested.executor, subject.original or subject.model
    progress.say("checking the loop on the saved files")
    assert isinstance(subject.model, Export)
    precision = given.precision
    if given.converts or repair.options.get("use_tf32") == "0":
        has_tf32 = given.converts and given.traits.nvidia and "use_tf32" not in repair.options
        precision = "tf32" if has_tf32 and (executor.capability(given) or 0) >= 80 else "fp32"
    spec = first.target.label.replace(f":{given.precision}", f":{precision}", 1)
    again = replace(
        options,
        against=source.path,
        targets=[spec],
        tf32=None,
        session=repair.session,
        options={f"{given.traits.key}.{key}": value for key, value in repair.options.items()},
    )
    saved = open_model(folder / subject.model.parts["decoder"].path.name, asked=True)
    checking = pipeline_for(executor, saved, again)
    assert isinstance(checking, LoopPipeline)
    checking.adds_a_prompt = True
    for target in checking.targets():
        executor.pool.retire(target.configuration)
    case, (check, *_) = first_run(checking)
    assert isinstance(case, LoopCase)
    limits = replace(case.limits, stored_in=case.limits.coarsest(given.rounding))
    goal = Goal(replace(case, limits=limits), repair.max_error)
    seen = check.judgement if limits == case.limits else goal.case.judge(check.judgement.run)
    after = goal.figures(seen, saved.info.size)
    repair = replace(repair, after=after, left=tuple(shortfall(goal, seen)))
    samples = len(case.script.prompts.each)
    return replace(repair, samples=samples, unseen=1), [c.sample for c in goal.missed(seen)[:2]]
