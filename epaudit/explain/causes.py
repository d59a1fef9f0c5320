"""Finds a cause by changing one thing and running again."""

from collections.abc import Callable
from contextlib import suppress

from epaudit.core import providers
from epaudit.core.configuration import DIMENSIONS, ONE_THREAD, UNOPTIMISED, Configuration
from epaudit.core.run import RunFailed
from epaudit.explain.experiments import Cure, Experiments, minimise
from epaudit.explain.ranges import out_of_range
from epaudit.frozen import replace
from epaudit.model.signature import input_slots
from epaudit.privacy import without_identity
from epaudit.records import Verdict
from epaudit.runtime.settings import dynamic_shapes
from epaudit.text import joined

Step = Callable[[Experiments], Cure | None]


def find_cause(tests: Experiments) -> Cure | None:
    """From the most specific cure to the bluntest, since fp32 cures almost anything."""
    steps: tuple[Step, ...] = (
        *(_settings, _binding, _race, _tf32, out_of_range, _optimisation),
        *(_shapes, _switches, _version, _precision),
    )
    if tests.fault.verdict is Verdict.UNSTABLE:  # rounding explains it, so precision is the point
        steps = (_tf32, out_of_range, _precision)
    return _first(tests, steps)


def cause_in_settings(tests: Experiments) -> Cure | None:
    """As `find_cause`, without the experiments that edit the graph."""
    steps = (_settings, _binding, _tf32, _optimisation, _switches, _version, _precision)
    return _first(tests, (_tf32, _precision) if tests.fault.verdict is Verdict.UNSTABLE else steps)


def _first(tests: Experiments, steps: tuple[Step, ...]) -> Cure | None:
    for step in steps:
        with suppress(RunFailed):  # the reference could not run an edited graph
            if cure := step(tests):
                return cure
    return None


def _settings(tests: Experiments) -> Cure | None:
    """The user's -O and -S: first each alone, and then the fewest that must go together."""
    given = tests.configuration
    values = {**given.options, **given.session}

    def without(keys: list[str]) -> Configuration:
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
    return Cure(
        "tf32" if list(map(short, guilty)) == ["use_tf32"] else "option",
        f"the option{'s' if guilty[1:] else ''} {named}, judged at {given.precision}",
        without(guilty),
        specific=True,
    )


def _binding(tests: Experiments) -> Cure | None:
    plain = replace(tests.configuration, binding=False)
    if tests.configuration.binding and not plain.replays and tests.cures("no IO binding", plain):
        return Cure("binding", "IO binding: it goes away with plain calls", plain, specific=True)
    return None


def _race(tests: Experiments) -> Cure | None:
    alone, run = tests.configuration.with_session(ONE_THREAD), tests.fault.run
    may_vary = tests.case.envelope.varying or (run.outputs[1:] and not run.repeatable)
    if may_vary and tests.cures("one thread for each operator", alone):
        summary = "a race: it goes away with one thread for each operator"
        return Cure("race", summary, alone, specific=True)
    return None


def _tf32(tests: Experiments) -> Cure | None:
    full = tests.configuration.without_tf32
    if tests.configuration.precision == "tf32" and tests.cures("TF32 off", full):
        return Cure("tf32", "TF32: it goes away with TF32 off", full)
    return None


def _optimisation(tests: Experiments) -> Cure | None:
    off = tests.configuration.with_session(UNOPTIMISED)
    if off != tests.configuration and tests.cures("graph optimisation off", off):
        return Cure("optimizer", "graph optimisation: it goes away with that off", off)
    return None


def _shapes(tests: Experiments) -> Cure | None:
    given, model = tests.configuration, tests.case.reference.proto
    shapes, *others = (dynamic_shapes(given, call) for call in tests.case.workload.samples)
    if not shapes or model is None or any(other != shapes for other in others):
        return None
    slots = [slot for slot in input_slots(model) if slot.name in shapes]
    pairs = [p for s in slots for p in zip(s.dims or (None,), shapes[s.name], strict=False)]
    sizes = {dim: size for dim, size in pairs if isinstance(dim, str) and "," not in dim}
    fixed = replace(given, shapes=shapes)
    if all(isinstance(dim, int) or sizes.get(dim or "") == size for dim, size in pairs):
        fixed = given.with_session({DIMENSIONS: ",".join(f"{d}:{n}" for d, n in sizes.items())})
    if not tests.cures("fixed shapes", fixed):
        return None
    summary = "dynamic shapes: it goes away when the input shapes are fixed"
    return Cure("dynamic-shapes", summary, fixed)


def _switches(tests: Experiments) -> Cure | None:
    given, used = tests.configuration, tests.case.envelope.operators
    for key, value in given.traits.switches:
        idle = ("conv" in key or "nhwc" in key) and not any("Conv" in op for op in used)
        if idle or ("fp32_fallback" in key and given.precision in ("fp32", "tf32")):
            continue
        switched = replace(given, options={**given.options, f"{given.traits.key}.{key}": value})
        if tests.cures(f"{key}={value}", switched):
            return Cure("option", f"it goes away with {key}={value}", switched)
    return None


def _version(tests: Experiments) -> Cure | None:
    given, executor = tests.configuration, tests.case.executor
    reference = tests.case.reference.configuration
    if reference.environment == given.environment:
        return None
    installed, own = executor.installed(reference), executor.installed(given)
    if given.traits not in providers.offered_providers(installed):
        return None
    ours, theirs = (f"{i.runtime.package}=={i.runtime.version}" for i in (own, installed))
    moved = replace(given, environment=reference.environment)
    if not tests.cures(f"in {without_identity(reference.environment.label) or theirs}", moved):
        return None
    if ours == theirs:
        return Cure("environment", "it goes away in the reference's environment", moved)
    return Cure("version", f"{ours} has it, and {theirs} does not", moved)


def _precision(tests: Experiments) -> Cure | None:
    given = tests.configuration
    full = replace(given.without_tf32, keep=None)
    if given.rounding in ("fp32", "tf32") or not tests.cures("full precision", full):
        return None
    return Cure(
        "precision", f"{'fp16' if given.converts else given.precision}: it goes away in fp32", full
    )
