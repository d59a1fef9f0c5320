"""Finds a cause: the most specific change that cures, since fp32 cures almost anything."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from epaudit.backends import Cure, RunFailed, Target
from epaudit.base import joined, replace
from epaudit.base.privacy import without_identity
from epaudit.base.subsets import minimise
from epaudit.explain.experiments import Experiments
from epaudit.explain.fusions import fused
from epaudit.explain.misreadings import misread
from epaudit.explain.ranges import out_of_range
from epaudit.judge.checks import varying_outputs
from epaudit.records import Verdict

Step = Iterable[Cure] | Callable[[Experiments], Cure | None]


def find_cause(tests: Experiments) -> Cure | None:
    """In a loop, it leaves out the experiments that are for one graph."""
    given, run, case = tests.target, tests.fault.run, tests.case
    theirs = given.backend.experiments(tests.runner, given, case.workload.samples)
    may_vary = varying_outputs(tests.runner, case) or (run.outputs[1:] and not run.repeatable)
    may_vary = may_vary and not given.traits.tunes  # whose kernels do not run on those threads
    left_out = ("race", "dynamic-shapes") if case.script else () if may_vary else ("race",)
    theirs = [cure for cure in theirs if cure.kind not in left_out]
    optimizers = [cure for cure in theirs if cure.kind == "optimizer"]
    blunt = [cure for cure in theirs if not cure.specific and cure not in optimizers]
    steps: list[Step] = [_settings, _binding(given), [cure for cure in theirs if cure.specific]]
    if given.traits.tunes:  # its builds are slow, so the likeliest go first
        steps = [misread, *steps, out_of_range, optimizers, fused, _tf32(given), blunt]
    else:
        steps += [_tf32(given), out_of_range, optimizers, fused, blunt, misread]
    steps.append(_precision(given))
    if tests.fault.verdict is Verdict.UNSTABLE:  # rounding explains it, so precision is the point
        steps = [_tf32(given), out_of_range, _precision(given)]
    for step in steps:
        with suppress(RunFailed):  # the reference could not run an edited graph
            if cure := step(tests) if callable(step) else _first_that_cures(tests, step):
                return cure
    return None


def _first_that_cures(tests: Experiments, cures: Iterable[Cure]) -> Cure | None:
    case = tests.case
    is_answered = case.has_own_answers and not case.copy and len(case.workload.calls) == 1
    for cure in cures:
        if cure.is_reference and is_answered:  # that run gave the right answers
            tests.note(cure.change, "cured")
            return cure
        if cure.target and tests.cures(cure.change, cure.target):
            return cure
    return None


def _settings(tests: Experiments) -> Cure | None:
    """The user's -O and -S: first each alone, and then the fewest that must go together."""
    given = tests.target
    values = {**given.options, **given.session}

    def without(keys: list[str]) -> Target:
        return replace(
            given,
            options={key: value for key, value in given.options.items() if key not in keys},
            session={key: value for key, value in given.session.items() if key not in keys},
        )

    def short(key: str) -> str:
        return key.partition(".")[2] if key in given.options else key

    def cures(keys: list[str]) -> bool:
        return tests.cures(f"without {', '.join(map(short, keys))}", without(keys))

    guilty = next(([key] for key in values if cures([key])), [])
    if not guilty and len(values) > 1 and cures(list(values)):
        guilty = minimise(list(values), cures)
    if not guilty:
        return None
    named = joined(f"{short(key)}={without_identity(values[key])}" for key in guilty)
    is_tf32 = list(map(short, guilty)) == list(given.backend.tf32_off(tests.runner, given))
    summary = f"the option{'s' if guilty[1:] else ''} {named}, judged at {given.precision}"
    return Cure("tf32" if is_tf32 else "option", summary, without(guilty), specific=True)


def _binding(given: Target) -> Iterator[Cure]:
    if given.binding and not given.traits.replays:
        summary, plain = "IO binding: it goes away with plain calls", replace(given, binding=False)
        yield Cure("binding", summary, plain, "no IO binding", specific=True)


def _tf32(given: Target) -> Iterator[Cure]:
    if given.precision == "tf32":
        yield Cure("tf32", "TF32: it goes away with TF32 off", given.without_tf32, "TF32 off")


def _precision(given: Target) -> Iterator[Cure]:
    if given.rounding not in ("fp32", "tf32"):
        summary = f"{'fp16' if given.converts else given.precision}: it goes away in fp32"
        yield Cure("precision", summary, replace(given.without_tf32, keep=None), "full precision")
