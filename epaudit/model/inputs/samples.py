"""Puts given and generated values together into the samples of a case, one at a time."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from epaudit.errors import EpauditError
from epaudit.model.inputs import images
from epaudit.model.inputs.adapt import adapt
from epaudit.model.inputs.generate import Generator, check_size
from epaudit.model.inputs.request import InputRequest, listed
from epaudit.model.inputs.roles import roles
from epaudit.model.inputs.sizes import Plan, Sizes
from epaudit.model.inputs.sources import Gathered, Gatherer, Given, read_declared
from epaudit.model.proto import ModelProto
from epaudit.model.signature import Slot
from epaudit.model.values import Value, Values, shape_text
from epaudit.records import InputInfo

MAX_SAMPLES = 10_000  # also what stops a load_data() that never ends


@dataclass(frozen=True)
class Sample:
    values: Values
    inputs: tuple[InputInfo, ...]
    label: str  # the swept sizes, where there is a sweep
    generated: tuple[str, ...]


class Sampler:
    def __init__(self, model: ModelProto | None, slots: list[Slot], request: InputRequest) -> None:
        self.model, self.slots, self.request = model, slots, request
        self.roles = roles(model, slots)
        self.gatherer = Gatherer(slots, "input")
        self._check()

    def samples(self, plan: Plan) -> Iterator[Sample]:
        request = self.request
        sweep = _sweep(request)
        for named in sweep:
            label = ", ".join(f"{k}={v}" for k, v in named.items() if len(request.dims[k]) > 1)
            given: Iterator[Gathered] = itertools.repeat({}, request.samples or 1)
            if request.sources:
                given = itertools.islice(self.gatherer.samples(request.sources), request.samples)
            for number, gathered in enumerate(given):
                if number * len(sweep) >= MAX_SAMPLES:
                    raise EpauditError(f"more than {MAX_SAMPLES} samples; give a lower --samples")
                yield self._sample(
                    gathered, Sizes(self.slots, self.roles, plan, named), number, label
                )

    def _sample(self, gathered: Gathered, sizes: Sizes, number: int, label: str) -> Sample:
        values: Values = {}
        origins = {}
        shapes = {name: tuple(shape) for name, shape in self.request.shapes.items()}
        chosen = dict(sizes.named)
        for slot in self.slots:
            if given := gathered.get(slot.name):
                dims = slot.dims and tuple(chosen.get(str(d), d) for d in slot.dims)
                narrowed = replace(slot, dims=shapes.get(slot.name, dims))
                values[slot.name], origins[slot.name] = self._fit(given, narrowed)
                shapes[slot.name] = _shape_of(values[slot.name])
            if slot.name in shapes:
                sizes.learn(slot, shapes[slot.name])
        missing = [s for s in self.slots if s.name not in values and not s.overridable]
        shapes = {slot.name: sizes.shape(slot) for slot in missing} | shapes
        check_size(missing, shapes)
        tokens = (shapes.get(n, ()) for n, role in self.roles.items() if role.kind == "index")
        length = next((shape[1] for shape in tokens if len(shape) == 2), sizes.plan["sequence"])
        random = np.random.default_rng([self.request.seed, number])
        generator = Generator(self.model, shapes, length, sizes.past, random)
        for slot in missing:
            bounds = self.request.ranges.get(slot.name)
            values[slot.name], words = generator.make(slot, self.roles[slot.name], bounds)
            origins[slot.name] = f"generated: {words}"
        inputs = tuple(
            InputInfo(name=s.name, dtype=s.dtype, shape=shapes[s.name], origin=origins[s.name])
            for s in self.slots
            if s.name in values
        )
        return Sample(values, inputs, label, tuple(slot.name for slot in missing))

    def _fit(self, given: Given, slot: Slot) -> tuple[Value, str]:
        value, changes = given.value, list(given.changes)
        try:
            if isinstance(value, Path) and value.suffix.lower() in images.SUFFIXES:
                value, words = images.read_image(value, slot, self.request.images)
                changes.append(words)
            elif isinstance(value, Path):
                value = read_declared(value, slot)
            fitted = adapt(value, slot, self.request.images, changes)
        except EpauditError as error:
            raise EpauditError(f"{given.source}: {error}") from error
        except (OSError, ValueError) as error:
            raise EpauditError(f"cannot read {given.source}: {error}; save it again") from error
        done = f": {', '.join(dict.fromkeys(changes))}" if changes else ""
        return fitted, f"from {given.source}{done}"

    def _check(self) -> None:
        request = self.request
        images.check_options(request.images)
        if (
            request.seed < 0
            or not 1 <= (1 if request.samples is None else request.samples) <= MAX_SAMPLES
        ):
            raise EpauditError(f"--samples takes 1 to {MAX_SAMPLES}, and --seed 0 or more")
        by_name = {slot.name: slot for slot in self.slots}
        for flag, names in (("--shape", request.shapes), ("--range", request.ranges)):
            for name in set(names) - set(by_name):
                raise EpauditError(
                    f"{flag}: the model has no input {name!r}; it has {listed(by_name)}"
                )
        for name, shape in request.shapes.items():
            if not by_name[name].fits(tuple(shape)) or min(shape, default=0) < 0:
                raise EpauditError(
                    f"--shape {name}={shape_text(tuple(shape))} does not fit the input, which "
                    f"takes {by_name[name]}; change only its dynamic dimensions"
                )
        dims = dimension_names(self.slots)
        for name in set(request.dims) - set(dims):
            raise EpauditError(
                f"--dim: the model has no dimension {name!r}; its named ones are {listed(dims)}, "
                "and --shape sets the others"
            )


def dimension_names(slots: list[Slot]) -> list[str]:
    dims = [dim for slot in slots for dim in slot.dims or () if isinstance(dim, str)]
    terms = [term.strip() for dim in dims for term in dim.split("+")]
    return list(dict.fromkeys(name for name in dims + terms if not name.isdigit()))


def _sweep(request: InputRequest) -> list[Mapping[str, int]]:
    """Lists of one length advance together, as height and width do; others are combined."""
    lengths = {len(sizes) for sizes in request.dims.values()} - {1}
    if len(lengths) == 1:
        (steps,) = lengths
        return [{k: v[step % len(v)] for k, v in request.dims.items()} for step in range(steps)]
    return [
        dict(zip(request.dims, c, strict=True)) for c in itertools.product(*request.dims.values())
    ]


def _shape_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, list):
        return _shape_of(value[0]) if value else ()
    return value.shape if isinstance(value, np.ndarray) else ()
