"""Makes samples for targets that only take inputs within a profile, as engines do."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from epaudit.backends import Call, Network, RunFailed, Runner, Target
from epaudit.backends.profiles import Bounds
from epaudit.backends.target import Profile
from epaudit.backends.values import shapes_in
from epaudit.base import EpauditError, joined, listed, replace
from epaudit.inputs.samples import Sampler
from epaudit.inputs.sizes import PLANS
from epaudit.inputs.variations import Variation
from epaudit.judge.case import Case
from epaudit.judge.samples import sample_case
from epaudit.judge.varier import Answered
from epaudit.model.signature import input_slots
from epaudit.options import Options

_PLACES = {1: "usual", 0: "least", 2: "largest"}
_MOST_GROWTH, _ALWAYS_TRIED = 8, 1 << 21  # times the usual sample's values; or values

Point = tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]  # shapes, and values


class _Outside(EpauditError):
    """A call does not fit a profile."""


def bounded_case(
    runner: Runner, network: Network, targets: Sequence[Target], options: Options
) -> Case:
    """The usual shapes of the first profile make the sample, and the others its variations."""
    is_tied = any(target.is_tied for target in targets)
    bounds = [each for target in targets if (each := target.backend.bounds(runner, target))]
    if not any(part for each in bounds for profile in each for part in profile):
        return sample_case(runner, network, options, is_tied)
    (_, usual), *others = _points(bounds)
    if options.has_inputs:
        return _given_case(runner, network, targets, options, usual[0])
    case = sample_case(runner, network, _at(network, options, usual), True)
    if problem := _outside(runner, case.samples, targets):
        if not (options.shapes or options.dims):
            labels = joined(t.label for t in targets if t.backend.bounds(runner, t))
            raise EpauditError(f"{labels} take no input in common; audit them one by one")
        raise EpauditError(problem)
    origin = dict.fromkeys(usual[1], "the profile's usual values")
    inputs = (replace(info, origin=origin.get(info.name, info.origin)) for info in case.inputs)
    case = replace(case, inputs=tuple(inputs), generated=True)
    if not options.varies or options.shapes or options.dims:
        return case
    return case.plus(_answered(runner, case, targets, options, others))


def _given_case(
    runner: Runner,
    network: Network,
    targets: Sequence[Target],
    options: Options,
    usual: dict[str, tuple[int, ...]],
) -> Case:
    """Arrays have their own sizes. Rows can go in smaller batches, and then take the usual shapes,
    as pictures can.
    """
    vet = partial(check_bounds, runner, targets=targets)
    try:
        return sample_case(runner, network, options, True, vet)
    except _Outside:
        rows = min((shape[0] for shape in usual.values() if shape), default=None)
        smaller = [] if options.batch else [replace(options, batch=rows)]
        for other in (*smaller, _at(network, options, (usual, {}))):
            with suppress(EpauditError):
                return sample_case(runner, network, other, True, vet)
        raise


def check_bounds(runner: Runner, calls: Sequence[Call], targets: Sequence[Target]) -> None:
    """Raises EpauditError if a target does not take all the calls."""
    if problem := _outside(runner, calls, targets):
        raise _Outside(problem)


def _outside(runner: Runner, calls: Sequence[Call], targets: Sequence[Target]) -> str:
    for target in targets:
        profiles = target.backend.bounds(runner, target)
        for call in calls if profiles else ():
            if all(problems := [profile.outside(call) for profile in profiles]):
                return (
                    f"the inputs are outside the profile of {target.label}: {problems[0]}; give "
                    "inputs within it, or build with other --minShapes and --maxShapes"
                )
    return ""


def _points(bounds: Sequence[Sequence[Bounds]]) -> Iterator[tuple[str, Point]]:
    """Each corner of each profile, moved into the first profile of every other target."""
    for own in bounds:
        others = [each[0] for each in bounds if each is not own]
        for profile, place in itertools.product(own, _PLACES):
            shapes, values = (
                _corner(profile[part], place, [each[part] for each in others]) for part in (0, 1)
            )
            yield f"the profile's {_PLACES[place]} shapes", (shapes, values)


def _corner(profile: Profile, place: int, others: Sequence[Profile]) -> dict[str, tuple[int, ...]]:
    found = {name: each[1] for other in others for name, each in other.items()}
    found |= {name: each[place] for name, each in profile.items()}
    for name, (least, _, most) in (item for other in others for item in other.items()):
        found[name] = (*np.clip(found[name], least, most).tolist(),)
    return found


def _at(network: Network, options: Options, point: Point) -> Options:
    """The user's own --shape and --dim come first."""
    (shapes, values), dims = point, dict(options.dims)
    slots = {slot.name: slot for slot in input_slots(network.graph)}
    for name in list(shapes := dict(shapes)):
        if not options.dims.keys().isdisjoint(declared := slots[name].dims or ()):
            pairs = zip(declared, shapes.pop(name), strict=True)
            dims = {dim: [size] for dim, size in pairs if isinstance(dim, str)} | dims
    if untold := [n for n, each in values.items() if slots[n].dims not in ((), (len(each),))]:
        raise EpauditError(
            f"this TensorRT does not tell which values the engine takes for {listed(untold)}; "
            "give some that it was built for, with --inputs"
        )
    fed: Mapping[str, object] = {
        name: np.array(each, slots[name].dtype).reshape([len(each)] * len(slots[name].dims or ()))
        for name, each in values.items()
    }
    inputs = [fed] if fed else options.inputs
    return replace(options, shapes={**shapes, **options.shapes}, dims=dims, inputs=inputs)


def _answered(
    runner: Runner,
    case: Case,
    targets: Sequence[Target],
    options: Options,
    points: Sequence[tuple[str, Point]],
) -> Iterator[Answered]:
    """Those that every target takes, and that the reference runs in good time."""
    network, first = case.model, shapes_in(case.workload.calls[0].inputs)
    numbers = case.varier.numbers if case.varier else itertools.count(len(case.answers.outputs))
    most = max(_ALWAYS_TRIED, _MOST_GROWTH * sum(map(math.prod, first.values())))
    seen: list[Point] = []
    for name, (shapes, values) in points:
        if sum(map(math.prod, shapes.values())) > most:  # then with the usual batch
            shapes = {n: (*first[n][:1], *shape[1:]) for n, shape in shapes.items()}
        is_usual = shapes.items() <= first.items() and not values
        if is_usual or (shapes, values) in seen or sum(map(math.prod, shapes.values())) > most:
            continue
        seen.append((shapes, values))
        with suppress(EpauditError, RunFailed):
            there = _at(network, options, (shapes, values))
            sample = next(
                Sampler(network.proto, input_slots(network.graph), there).samples(PLANS[0])
            )
            call = Call((runner.save(sample.values),), next(numbers), name)
            if not _outside(runner, [call], targets):
                yield Answered(Variation(name), call, runner.values(network.reference, call))
