"""Puts given and generated values together into the samples of a case, one at a time."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct
from onnx import ModelProto

from epaudit.base import EpauditError, listed, replace, shape_text
from epaudit.inputs import images, sound
from epaudit.inputs.adapt import adapt
from epaudit.inputs.batching import Batcher
from epaudit.inputs.changes import changes_for
from epaudit.inputs.configs import Configs
from epaudit.inputs.generate import Generator, check_size
from epaudit.inputs.roles import roles
from epaudit.inputs.rows import Origin
from epaudit.inputs.sizes import Knob, Plan, Sizes
from epaudit.inputs.sources import Gathered, Gatherer, Given, read_declared
from epaudit.inputs.tables import Table, table_of
from epaudit.model.signature import Slot
from epaudit.model.values import Value, Values
from epaudit.options import Options, Source
from epaudit.records import InputInfo

MAX_SAMPLES = 10_000  # also what stops a load_data() that never ends
_TOO_MANY = f"more than {MAX_SAMPLES} samples, or batches of rows; give a lower --samples"
_AHEAD_BYTES = 64 << 20


class Sample(Struct, frozen=True):
    values: Values
    inputs: tuple[InputInfo, ...]
    label: str  # the swept sizes, where there is a sweep
    generated: tuple[str, ...]
    knobs: Mapping[str, Knob]
    origin: Origin


class Sampler:
    def __init__(self, model: ModelProto | None, slots: list[Slot], options: Options) -> None:
        self.model, self.slots, self.options = model, slots, options
        self.roles = roles(model, slots)
        self._first: Gathered = {}
        self._check()
        self.configs = Configs([*filter(None, [options.tokenizer]), *options.beside])
        fixed = [_narrowed(slot, _sweep(options)[0], options) for slot in slots]
        self.gatherer = Gatherer(slots, "input", Batcher(model, fixed, self.configs, options))
        self.sources = [*options.inputs, *_of_prompts(options)]
        changes = changes_for(model, slots, self.roles) if options.variation else {}
        self._change = changes.get(options.variation or "")
        if options.variation and not self._change:
            raise EpauditError(
                f"--variation: {options.variation!r} does not suit this model's inputs; use one of "
                f"{', '.join(map(repr, changes)) or 'the other flags'}"
            )

    def first(self, plan: Plan) -> Sample:
        """The first of `samples` again, with another plan."""
        sizes = Sizes(self.slots, self.roles, plan, _sweep(self.options)[0])
        return self._sample(self._first, sizes, 0, "")

    def samples(self, plan: Plan) -> Iterator[Sample]:
        options = self.options
        sweep = _sweep(options)
        for named in sweep:
            label = ", ".join(f"{k}={v}" for k, v in named.items() if len(options.dims[k]) > 1)
            given: Iterator[Gathered] = itertools.repeat({}, options.samples or 1)
            if self.sources:
                given = itertools.islice(self.gatherer.samples(self.sources), options.samples)
            if self.sources and not any(str(each).endswith(".py") for each in options.inputs):
                given = _counted_ahead(given, -(-MAX_SAMPLES // len(sweep)))
            for number, gathered in enumerate(given):
                self._first = self._first if number else gathered
                if number * len(sweep) >= MAX_SAMPLES:
                    raise EpauditError(_TOO_MANY)
                yield self._sample(
                    gathered, Sizes(self.slots, self.roles, plan, named), number, label
                )

    def _sample(self, gathered: Gathered, sizes: Sizes, number: int, label: str) -> Sample:
        values: Values = {}
        origins, changed = {}, set()
        shapes = {name: tuple(shape) for name, shape in self.options.shapes.items()}
        chosen = dict(sizes.named)
        for slot in self.slots:
            if given := gathered.get(slot.name):
                narrowed = _narrowed(slot, chosen, self.options)
                values[slot.name], changes = self._fit(given, narrowed)
                origins[slot.name] = f"from {given.source}{': ' * bool(changes)}{changes}"
                changed.update([slot.name] if changes else [])
                shapes[slot.name] = _shape_of(values[slot.name])
            if slot.name in shapes:
                sizes.learn(slot, shapes[slot.name])
        missing = [s for s in self.slots if s.name not in values and not s.overridable]
        shapes = {slot.name: sizes.shape(slot) for slot in missing} | shapes
        check_size(missing, shapes)
        tokens = (shapes.get(n, ()) for n, role in self.roles.items() if role.kind == "index")
        length = next((shape[1] for shape in tokens if len(shape) == 2), sizes.plan["sequence"])
        random = np.random.default_rng([self.options.seed, number])
        generator = Generator(self.model, shapes, length, sizes.past, random)
        for slot in missing:
            bounds = self.options.ranges.get(slot.name)
            values[slot.name], words = generator.make(slot, self.roles[slot.name], bounds)
            origins[slot.name] = f"generated: {words}"
        if self._change:
            values = self._change.of(values, self.options.seed)
            for name in origins.keys() & set(self._change.inputs):
                origins[name] += f", then {self.options.variation}"
        inputs = tuple(
            InputInfo(
                name=s.name,
                dtype=s.dtype,
                shape=shapes[s.name],
                origin=origins[s.name],
                changed=s.name in changed,
            )
            for s in self.slots
            if s.name in values
        )
        sources = (given.origin for given in gathered.values())
        origin = max(sources, key=lambda each: len(each.rows or each.labels), default=Origin())
        generated = tuple(slot.name for slot in missing)
        return Sample(values, inputs, label, generated, sizes.knobs, origin)

    def _fit(self, given: Given, slot: Slot) -> tuple[Value, str]:
        value, changes = given.value, list(given.changes)
        try:
            if isinstance(value, Path) and value.suffix.lower() in images.SUFFIXES:
                value, words = images.read_image(value, slot, self.options)
                changes.append(words)
            elif isinstance(value, Path) and value.suffix.lower() in sound.SUFFIXES:
                value, words = sound.read_sound(value, slot, self.configs.setting)
                changes.append(words)
            elif isinstance(value, Path):
                value = read_declared(value, slot)
            fitted = adapt(value, slot, self.options, changes)
        except EpauditError as error:
            raise EpauditError(f"{given.source}: {error}") from error
        except (OSError, ValueError) as error:
            raise EpauditError(f"cannot read {given.source}: {error}; save it again") from error
        return fitted, ", ".join(dict.fromkeys(changes))

    def _check(self) -> None:
        options = self.options
        images.check_options(options)
        if options.tokens:
            raise EpauditError("--tokens is for a model that generates text; leave it out")
        if (
            options.seed < 0
            or not 1 <= (1 if options.samples is None else options.samples) <= MAX_SAMPLES
        ):
            raise EpauditError(f"--samples takes 1 to {MAX_SAMPLES}, and --seed 0 or more")
        by_name = {slot.name: slot for slot in self.slots}
        for flag, names in (("--shape", options.shapes), ("--range", options.ranges)):
            for name in set(names) - set(by_name):
                raise EpauditError(
                    f"{flag}: the model has no input {name!r}; it has {listed(by_name)}"
                )
        for name, shape in options.shapes.items():
            if not by_name[name].fits(tuple(shape)) or min(shape, default=0) < 0:
                raise EpauditError(
                    f"--shape {name}={shape_text(tuple(shape))} does not fit the input, which "
                    f"takes {by_name[name]}; change only its dynamic dimensions"
                )
        dims = dimension_names(self.slots)
        for name in set(options.dims) - set(dims):
            raise EpauditError(
                f"--dim: the model has no dimension {name!r}; its named ones are {listed(dims)}, "
                "and --shape sets the others"
            )


def _narrowed(slot: Slot, sizes: Mapping[str, int], options: Options) -> Slot:
    """With the sizes that the user has fixed."""
    dims = slot.dims and tuple(sizes.get(str(dim), dim) for dim in slot.dims)
    return replace(slot, dims=tuple(options.shapes.get(slot.name, ())) or dims)


def _of_prompts(options: Options) -> list[Source | Table]:
    """For a model that does not generate, they are texts or sounds like any other."""
    sounds = [each for each in options.prompt if each.lower().endswith(tuple(sound.SUFFIXES))]
    texts = [each for each in options.prompt if each not in sounds]
    return [*sounds, *([table_of("--prompt", texts)] if texts else [])]


def _counted_ahead(given: Iterator[Gathered], most: int) -> Iterator[Gathered]:
    """Reads on while that is cheap, so that too many are refused before any is converted."""
    ahead, size = list[Gathered](), 0
    while size < _AHEAD_BYTES and (gathered := next(given, None)) is not None:
        ahead.append(gathered)
        for value in (each.value for each in gathered.values()):
            size += getattr(value, "nbytes", 0) or _listed_bytes(value)
        if len(ahead) > most:
            raise EpauditError(_TOO_MANY)
    return itertools.chain(ahead, given)


def _listed_bytes(value: object) -> int:
    return len(value) * _listed_bytes(value[0]) if isinstance(value, list) and value else 8


def dimension_names(slots: list[Slot]) -> list[str]:
    dims = [dim for slot in slots for dim in slot.dims or () if isinstance(dim, str)]
    terms = [term.strip() for dim in dims for term in dim.split("+")]
    return list(dict.fromkeys(name for name in dims + terms if not name.isdigit()))


def _sweep(options: Options) -> list[Mapping[str, int]]:
    """Lists of one length advance together, as height and width do; others are combined."""
    lengths = {len(sizes) for sizes in options.dims.values()} - {1}
    if len(lengths) == 1:
        (steps,) = lengths
        return [{k: v[step % len(v)] for k, v in options.dims.items()} for step in range(steps)]
    return [
        dict(zip(options.dims, c, strict=True)) for c in itertools.product(*options.dims.values())
    ]


def _shape_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, list):
        return _shape_of(value[0]) if value else ()
    return value.shape if isinstance(value, np.ndarray) else ()
