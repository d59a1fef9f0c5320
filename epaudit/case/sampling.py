"""Makes an audit's case: its samples, and the reference's answers to them."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from epaudit import progress
from epaudit.case.case import Case
from epaudit.case.envelope import DrawnEnvelope
from epaudit.case.ordinary import with_variations
from epaudit.case.reference import Reference
from epaudit.case.refusals import rejected, unusable
from epaudit.case.varying import Answered, Varier
from epaudit.core.configuration import DIMENSIONS
from epaudit.core.run import Call, Failure, Run, Workload
from epaudit.core.stored import read_values
from epaudit.frozen import replace
from epaudit.inputs.changes import changes_for
from epaudit.inputs.samples import Sample, Sampler
from epaudit.inputs.sizes import PLANS, Plan
from epaudit.inputs.solving import proposals
from epaudit.inputs.variations import Variation
from epaudit.model.signature import input_slots
from epaudit.model.values import Array, Values
from epaudit.options import Options
from epaudit.text import listed
from epaudit.verdict.limits import Limits
from epaudit.verdict.repeats import unsteady
from epaudit.verdict.spread import flatten

_CONCURRENT_ROUNDS = 8  # threads must meet several times for a race to show
_REPEATS, _REPEAT_SECONDS, _SLOW_SECONDS = 10, 0.05, 0.2
_PROPOSALS, _SOLVING_SECONDS = 2000, 20


def sample_case(reference: Reference, options: Options, name: str) -> Case:
    """Generated sizes follow the first plan that the reference accepts. `name` is the model's."""
    executor, limits = reference.executor, Limits(options.atol, options.rtol)
    progress.say("running the reference")
    opened = executor.execute(reference.configuration, Workload())
    if opened.failure:
        raise unusable(reference, opened.failure, name)
    limits.check([slot.name for slot in opened.gives])
    slots = input_slots(reference.proto) if reference.proto else list(opened.takes)
    sampler = Sampler(reference.proto, slots, options)
    plan, samples, run, seconds = _accepted(reference, sampler)
    run, envelope = _steadied(reference, run, seconds)
    first = samples[0]
    case = Case(
        envelope.reference,
        run,
        run.workload,
        envelope,
        limits,
        inputs=first.inputs,
        labels=tuple(sample.label for sample in samples),
        generated=bool(first.generated),
    )
    varier = partial(_varier, case, sampler, plan, first)
    if first.generated and options.varies and not envelope.varying:
        case = with_variations(replace(case, varier=(made := varier())), made)
    elif options.deep:
        case = replace(case, varier=varier())
    executor.release(reference.configuration)
    warnings = (*_dull_outputs(case.expected), *sampler.gatherer.left_out)
    return replace(case, workload=workload_of(case.workload.calls, options), warnings=warnings)


def workload_of(samples: Sequence[Call], options: Options) -> Workload:
    """What the targets get. With several threads, the samples go round until all are busy."""
    threads = options.concurrency or 1
    rounds = max(-(-len(samples) // threads), _CONCURRENT_ROUNDS if threads > 1 else 1)
    return Workload(tuple(itertools.islice(itertools.cycle(samples), rounds * threads)), threads)


def _accepted(reference: Reference, sampler: Sampler) -> tuple[Plan, list[Sample], Run, float]:
    """The plan, its samples without their values, the reference's run, and a call's seconds."""
    executor = reference.executor
    refusals: dict[object, tuple[Sample, Failure]] = {}

    def plans() -> Iterator[Plan]:
        yield from PLANS
        refused, failure = next(iter(refusals.values()))
        deadline = time.monotonic() + _SOLVING_SECONDS
        solved = proposals(reference.proto, sampler.slots, refused.knobs, failure.message)
        for sizes in itertools.islice(solved, _PROPOSALS):
            if time.monotonic() < deadline:
                yield {**PLANS[0], **sizes}

    for plan in plans():
        stream = sampler.samples(plan)
        if (first := next(stream)).inputs in refusals:
            continue
        samples, calls = [], []
        for number, sample in enumerate(itertools.chain([first], stream)):
            calls.append(Call((executor.save(sample.values),), number))
            samples.append(replace(sample, values={}))
        started = time.monotonic()
        run = executor.execute(reference.configuration, Workload(tuple(calls)))
        if run.failure is None:
            return plan, samples, run, (time.monotonic() - started) / len(calls)
        if run.outputs or not first.generated or run.failure.symptom != "error":
            raise rejected(samples[len(run.outputs)], sampler.slots, run.failure)
        refusals[first.inputs] = samples[0], run.failure
        for call in calls:
            call.inputs[0].unlink()
    refused, failure = next(iter(refusals.values()))
    raise rejected(refused, sampler.slots, failure)


def _varier(case: Case, sampler: Sampler, plan: Plan, first: Sample) -> Varier:
    """It leaves alone what the user fixed. A search may change given values, though."""
    options = sampler.options
    given = {info.name for info in first.inputs} - set(first.generated)
    fixed = {*options.ranges, *(given if first.generated and options.varies else ())}
    present = [s for s in sampler.slots if s.name not in fixed and not s.overridable]
    # These settings tie a session to its shapes.
    tied = any(word in key for key in options.options for word in ("shape", "graph"))
    is_tied = tied or DIMENSIONS in options.session or options.engine_cache or options.variation

    def make(sizes: Mapping[str, int]) -> Values:
        return sampler.first({**plan, **sizes}).values

    return Varier(
        case.reference,
        make,
        {} if is_tied else first.knobs,
        changes_for(case.reference.proto, present, sampler.roles),
        Answered(Variation(""), case.workload.calls[0], case.expected.outputs[0]),
        options.seed,
        len(case.labels),
    )


def _steadied(reference: Reference, run: Run, seconds: float) -> tuple[Run, DrawnEnvelope]:
    """A quick first sample is run again. If it changes, the reference goes on with one thread."""
    executor, spare = reference.executor, _REPEAT_SECONDS * (_REPEATS if reference.is_small else 1)
    count = min(_REPEATS, int(spare / max(seconds, 1e-6))) or seconds < _SLOW_SECONDS
    again = executor.execute(reference.configuration, Workload(run.workload.calls[:1] * count))
    varying = set().union(*(unsteady(run.outputs[0], file) for file in set(again.outputs)))
    if varying:
        alone = reference.on_one_thread()
        if not (steady := executor.execute(alone.configuration, run.workload)).failure:
            reference, run = alone, steady
    answers = {} if varying else dict(zip(run.workload.calls, run.outputs, strict=True))
    (envelope := DrawnEnvelope(reference, answers=answers)).varying.update(varying)
    return run, envelope


def _dull_outputs(run: Run) -> Iterator[str]:
    """Warnings about outputs that are empty, constant or all NaN in every sample."""
    dull: dict[str, str] | None = None
    for file in run.outputs:
        kinds = {name: _dullness(flatten(v).array) for name, v in read_values(file, dull).items()}
        dull = {name: kind for name, kind in kinds.items() if kind}
    for kind in dict.fromkeys((dull or {}).values()):
        names = listed(name for name, its in (dull or {}).items() if its == kind)
        yield (
            f"the reference's {names} is {kind}, so agreement on it proves little; give other "
            "--inputs"
        )


def _dullness(array: Array) -> str:
    flat = array.reshape(-1)
    if not flat.size:
        return "empty"
    if flat[0] != flat[0]:
        return "" if np.any(flat == flat) else "all NaN"
    is_constant = flat.size > 1 and np.all(flat[:1024] == flat[0]) and np.all(flat == flat[0])
    return "constant" if is_constant else ""
