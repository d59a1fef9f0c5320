"""Saves a candidate as the user will get it, and checks that very file in a new process."""

from collections.abc import Sequence

from msgspec import Struct

from epaudit import progress
from epaudit.audit.subject import Subject
from epaudit.audit.targets import plan_reference
from epaudit.core.configuration import Configuration
from epaudit.frozen import replace
from epaudit.model.adapting import adapted
from epaudit.model.load import Model, load_model
from epaudit.model.randomness import rerandomized
from epaudit.model.weights import save_model
from epaudit.options import Options
from epaudit.repair.candidate import Candidate, Goal
from epaudit.repair.precision import in_fp32
from epaudit.repair.search import shortfall
from epaudit.runtime.settings import controlled_options
from epaudit.text import counted
from epaudit.verdict.judge import Judgement


class Saved(Struct, frozen=True):
    """A file in the temporary folder. `session` and `options` are what an application must set."""

    model: Model
    judgement: Judgement
    left: list[str]
    session: dict[str, str]
    options: dict[str, str]
    notes: tuple[str, ...]


def saved_and_checked(
    subject: Subject,
    goal: Goal,
    candidate: Candidate,
    targets: Sequence[Configuration],
    name: str,
    options: Options,
) -> Saved:
    """The search was on the first of the `targets`. Where -t names no precision, there are more."""
    executor, given, source = (
        goal.case.executor,
        candidate.configuration,
        subject.model.editable_graph(),
    )
    asked, *others = targets
    progress.say("checking the saved file")
    random = candidate.model.unless_same(rerandomized(candidate.model.graph, source))
    (folder := executor.store.new_path("")).mkdir()
    save_model(adapted(random.edited(given), source), folder / name)
    tested = plan_reference(executor, model := load_model(folder / name), options)
    limits = goal.case.limits
    limits = replace(limits, stored_in=limits.coarsest(given.rounding))
    copy = tested.unless_same(adapted(tested.graph, subject.reference.graph))
    case = replace(goal.case, copy=copy, limits=limits)
    plain = replace(
        in_fp32(given) if given.converts else given, widened=False, shapes={}, size=model.size
    )

    def checked(configuration: Configuration) -> Judgement:
        executor.pool.retire(configuration)
        return case.judge(
            executor.execute(copy.prepared(configuration), case.workload, measure=True)
        )

    # An application has TF32 on unless it is told otherwise.
    has_tf32 = given.converts and given.traits.nvidia and (executor.capability(given) or 0) >= 80
    seen = checked(replace(plain, precision="tf32") if has_tf32 else plain)
    if has_tf32 and not goal.is_met(seen):
        seen = checked(plain)
    is_changed = plain.precision != asked.precision  # then the others are not what is shipped
    rest = [checked(replace(plain, precision=o.precision)) for o in others if not is_changed]
    left = [words for each in (seen, *rest) for words in shortfall(goal, each)]
    final, notes = seen.run.configuration, []
    needed = dict(final.own_options)
    if final.precision == "fp32" and (has_tf32 or asked.precision == "tf32"):
        switch = controlled_options(final, executor.installed(final)).get("use_tf32")
        needed |= {"use_tf32": switch} if switch else {}
        notes += ["set NVIDIA_TF32_OVERRIDE=0 before the process starts"] * (not switch)
    if given.converts and not given.traits.converts:
        notes.append("the file holds the precisions, so run it without the provider's fp16 option")
    if void := goal.excused(seen):
        notes.append(
            f"the limit was not applied to {counted(len(void), 'sample')} whose outputs are all "
            "but zero, and are off by no more than Sigmoid and its kin are in fp32"
        )
    return Saved(model, seen, left, dict(final.session), needed, tuple(notes))
