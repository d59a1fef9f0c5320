"""Saves a candidate as the user will get it, and checks that very file in a new process."""

from collections.abc import Sequence

from msgspec import Struct

from epaudit.backends import Runner, Target
from epaudit.backends.networks import edited
from epaudit.backends.planning import plan_network
from epaudit.base import counted, progress, replace
from epaudit.judge import Judgement, check, judge
from epaudit.model.adapting import adapted
from epaudit.model.load import Model, load_model
from epaudit.model.randomness import rerandomized
from epaudit.model.scaling import forced_to_fp16
from epaudit.model.weights import save_model
from epaudit.options import Options
from epaudit.workflows.audit import measured
from epaudit.workflows.repair.candidate import Candidate, Goal


class Saved(Struct, frozen=True):
    """A file in the temporary folder. `session` and `options` are what an application must set."""

    model: Model
    judgement: Judgement
    left: list[str]
    session: dict[str, str]
    options: dict[str, str]
    notes: tuple[str, ...]
    flags: str | None  # of trtexec, in place of those two


def saved_and_checked(
    goal: Goal,
    candidate: Candidate,
    targets: Sequence[Target],
    name: str,
    options: Options,
) -> Saved:
    """The search was on the first of the `targets`. Where -t names no precision, there are more."""
    runner, given, source = goal.runner, candidate.target, goal.case.tested.source.editable_graph()
    asked, *others = targets
    progress.say("checking the saved file")
    random_again = given.on(given.network.of(rerandomized(given.network.graph, source)))
    (folder := runner.store.new_path("")).mkdir()
    save_model(adapted(edited(runner, random_again), source), folder / name)
    tested = plan_network(runner, model := load_model(folder / name), options)
    limits = goal.case.limits
    limits = replace(limits, stored_in=limits.coarsest(given.rounding))
    copy = tested.of(adapted(tested.graph, goal.case.model.graph))
    case = replace(goal.case, copy=copy, limits=limits)
    plain = replace(
        given.in_fp32 if given.converts else given, widened=False, shapes={}, rewrites=()
    )

    def checked(target: Target) -> Judgement:
        runner.pool.retire(target)
        return judge(runner, case, measured(runner, case, target, alone=True))

    has_tf32 = given.converts and ships_with_tf32(runner, given)
    seen = checked(replace(plain, precision="tf32") if has_tf32 else plain)
    if has_tf32 and not goal.is_met(seen):
        seen = checked(plain)
    is_changed = plain.precision != asked.precision  # then the others are not what is shipped
    rest = [checked(replace(plain, precision=o.precision)) for o in others if not is_changed]
    if plain.may_use_fp16 and (values := [v for each in given.rewrites for v in each.scaled]):
        forced = plain.rewritten(forced_to_fp16(values, runner.store))  # as another build may be
        rest.append(check(runner, case, forced))
    left = [words for each in (seen, *rest) for words in goal.shortfall(each)]
    final, notes = seen.run.target, []
    own = f"{final.traits.name}."
    needed = {k.removeprefix(own): v for k, v in final.options.items() if k.startswith(own)}
    if final.precision == "fp32" and (has_tf32 or asked.precision == "tf32"):
        needed |= (switch := final.backend.tf32_off(runner, final))
        notes += ["set NVIDIA_TF32_OVERRIDE=0 before the process starts"] * (not switch)
    flags = final.backend.build_flags(seen.run)
    if given.converts and not given.traits.converts and flags is None:
        notes.append("the file holds the precisions, so run it without the provider's fp16 option")
    if void := goal.excused(seen):
        notes.append(
            f"the limit was not applied to {counted(len(void), 'sample')} whose outputs are all "
            "but zero, and are off by no more than Sigmoid and its kin are in fp32"
        )
    return Saved(model, seen, left, dict(final.session), needed, tuple(notes), flags)


def ships_with_tf32(runner: Runner, target: Target) -> bool:
    """An application has it on, where there is any, unless it is told otherwise."""
    return target.traits.gpu == "nvidia" and (runner.capability(target) or 0) >= 80
