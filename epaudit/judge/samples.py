"""Makes a case of samples: given, generated, or stored with their answers."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from epaudit.backends import Call, Failure, Network, Run, Runner, Workload, read_values
from epaudit.backends.spec.backend import is_gap, mended
from epaudit.backends.values import elements
from epaudit.base import listed, progress, replace, shape_text
from epaudit.inputs import sound
from epaudit.inputs.changes import changes_for
from epaudit.inputs.roles import roles
from epaudit.inputs.samples import Sample, Sampler, dimension_names
from epaudit.inputs.sizes import PLANS, Plan
from epaudit.inputs.solving import proposals
from epaudit.judge.case import Case
from epaudit.judge.dataset import check_labels, check_max_drop, dataset_of
from epaudit.judge.draws import unsteady
from epaudit.judge.gaps import Refusal, Unanswered, gap_warnings
from epaudit.judge.limits import Limits
from epaudit.judge.spread import flatten
from epaudit.judge.variations import with_variations, with_varier
from epaudit.model.signature import Slot, input_slots
from epaudit.model.values import Array
from epaudit.options import Options

_CONCURRENT_ROUNDS = 8  # threads must meet several times for a race to show
_REPEATS = 10  # of a light first sample. Any other is run once more, unless the model is heavy
_PROPOSALS, _FEW_PROPOSALS = 2000, 300  # of sizes, for a small model and for any other


Vet = Callable[[Sequence[Call]], None]


def sample_case(
    runner: Runner,
    network: Network,
    options: Options,
    is_tied: bool = False,
    vet: Vet | None = None,
) -> Case:
    """Generated sizes follow the first plan that the reference accepts.

    With `is_tied`, a target only takes those sizes, so that no variation may change them. `vet`
    sees the calls before the reference runs them, and may raise.
    """
    check_labels(options)
    options = replace(options, beside=(*options.beside, network.source.path))
    try:
        return _sampled(runner, network, options, is_tied, vet)
    except Refusal as refusal:
        if not is_gap(network, refusal.failure):
            raise
    progress.say("asking onnx.reference for what the CPU provider lacks")
    try:
        case = _sampled(runner, network := mended(network), options, is_tied, vet)
    except Refusal as refusal:
        if not (lacking := list(gap_warnings(runner, network))):
            raise
        raise Unanswered(
            f"{lacking[0]}. onnx.reference cannot run it either; pick a reference that can, as in "
            "--reference cuda"
        ) from refusal
    return replace(case, warnings=(*gap_warnings(runner, network), *case.warnings))


def _sampled(
    runner: Runner, network: Network, options: Options, is_tied: bool, vet: Vet | None
) -> Case:
    limits = Limits(options.atol, options.rtol)
    progress.say("running the reference")
    if failure := (opened := runner.run(network.reference, Workload())).failure:
        raise Refusal(opened.target.backend.refusal(runner, opened), failure)
    limits.check([slot.name for slot in opened.gives])
    slots = input_slots(network.proto) if network.proto else list(opened.takes)
    sampler = Sampler(network.proto, slots, options)
    plan, (first, *others), run = _accepted(runner, network, sampler, vet)
    run, varying = _steadied(runner, run)
    labels = tuple(sample.label for sample in (first, *others))
    case = Case(run.target.network, run.workload, run, limits, varying=varying, labels=labels)
    origins = [sample.origin for sample in (first, *others)]
    dataset = dataset_of(run, origins, sampler.configs, options)
    check_max_drop(dataset, options)
    case = replace(case, inputs=first.inputs, generated=bool(first.generated), dataset=dataset)
    varies = first.generated and options.varies
    if (varies and not varying) or options.deep:
        # What the user fixed is left alone. A search may change given values, though.
        given = {info.name for info in first.inputs} - set(first.generated)
        free = [s for s in slots if s.name not in {*options.ranges, *(given if varies else ())}]
        case = with_varier(
            case,
            lambda sizes: sampler.first({**plan, **sizes}).values,
            {} if is_tied or options.engine_cache or options.variation else first.knobs,
            changes_for(network.proto, [s for s in free if not s.overridable], sampler.roles),
            options.seed,
        )
    if case.varier and varies and not varying:
        case = with_variations(runner, case, case.varier)
    runner.release(network.reference)
    warnings = (*_dull_outputs(case.answers), *sampler.gatherer.left_out)
    warnings += dataset.warnings if dataset else ()
    return replace(case, workload=_workload(case.workload.calls, options), warnings=warnings)


def stored_case(network: Network, answers: Run, options: Options) -> Case:
    """With --deep, a search may change the first sample's values, and not its sizes."""
    calls, proto = answers.workload.calls, network.proto
    case = Case(network, _workload(calls, options), answers, Limits(options.atol, options.rtol))
    if not options.deep:
        return case
    slots = input_slots(proto) if proto else []
    changes = changes_for(proto, slots, roles(proto, slots))
    return with_varier(case, lambda _: read_values(calls[0].inputs), {}, changes, options.seed)


def _workload(samples: Sequence[Call], options: Options) -> Workload:
    """What the targets get. With several threads, the samples go round until all are busy."""
    threads = options.concurrency or 1
    rounds = max(-(-len(samples) // threads), _CONCURRENT_ROUNDS if threads > 1 else 1)
    return Workload(tuple(itertools.islice(itertools.cycle(samples), rounds * threads)), threads)


def _accepted(
    runner: Runner, network: Network, sampler: Sampler, vet: Vet | None
) -> tuple[Plan, list[Sample], Run]:
    """The plan, its samples without their values, and the reference's run."""
    refusals: dict[object, tuple[Sample, Failure]] = {}

    def plans() -> Iterator[Plan]:
        yield from PLANS
        refused, failure = next(iter(refusals.values()))
        solved = proposals(network.proto, sampler.slots, refused.knobs, failure.message)
        for sizes in itertools.islice(solved, _PROPOSALS if network.is_small else _FEW_PROPOSALS):
            yield {**PLANS[0], **sizes}

    for plan in plans():
        stream = sampler.samples(plan)
        if (first := next(stream)).inputs in refusals:
            continue
        samples, calls = [], []
        for number, sample in enumerate(itertools.chain([first], stream)):
            calls.append(Call((runner.save(sample.values),), number))
            samples.append(replace(sample, values={}))
        if vet:
            vet(calls)
        run = runner.run(network.reference, Workload(tuple(calls)))
        if run.failure is None:
            return plan, samples, run
        if run.outputs or not first.generated or run.failure.symptom != "error":
            raise _rejected(samples[len(run.outputs)], sampler.slots, run.failure)
        refusals[first.inputs] = samples[0], run.failure
        for call in calls:
            call.inputs[0].unlink()
    refused, failure = next(iter(refusals.values()))
    raise _rejected(refused, sampler.slots, failure)


def _rejected(sample: Sample, slots: list[Slot], failure: Failure) -> Refusal:
    shapes = ", ".join(f"{info.name} {shape_text(info.shape)}" for info in sample.inputs)
    generated = [slot for slot in slots if slot.name in sample.generated]
    flags = [f"--dim {name}=N" for name in list(dimension_names(generated))[-1:]]
    flags += [f"--shape {slot.name}=AxB" for slot in generated if slot.dynamic][:1]
    flags += [f"--range {slot.name}=LO:HI" for slot in generated if "int" in slot.dtype][:2]
    if failure.kind == "Unwrappable":
        advice = "Cast that output to float32 in the model"
    elif failure.symptom == "crash":
        advice = "Audit this release against another, as in --env onnxruntime==1.32.0 -t cpu@ENV"
    elif sample.origin.place.lower().endswith(tuple(sound.SUFFIXES)):
        advice = (
            f"If it hears one window at a time, give its size, as --shape {slots[0].name}=1x512"
        )
    elif generated:
        advice = f"Give {', '.join(flags)}{' or ' if flags else ''}real inputs with --inputs"
    else:
        advice = "Check the inputs' shapes and values"
    advice += ", or raise --timeout" * (failure.symptom == "hang")
    return Refusal(
        f"the reference cannot run the {'generated' if generated else 'given'} inputs ({shapes}): "
        f"{failure.message.rstrip('.')}. {advice}",
        failure,
    )


def _steadied(runner: Runner, run: Run) -> tuple[Run, frozenset[str]]:
    """The first sample is run again. If it changes, the reference goes on with one thread."""
    network, first = run.target.network, run.workload.calls[0]
    count = _REPEATS if network.is_small else int(not network.is_heavy)
    count = min(count, 1) if elements(first) > 1 << 22 else count
    again = runner.run(network.reference, Workload((first,) * count))
    varying = frozenset().union(*(unsteady(run.outputs[0], file) for file in set(again.outputs)))
    if varying:
        alone = network.answered_by(replace(network.answerer, serial=True))
        run = run if (steady := runner.run(alone.reference, run.workload)).failure else steady
    return run, varying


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
