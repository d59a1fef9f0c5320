"""Makes seeded values that exercise a model."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto

from epaudit.base import EpauditError, shape_text
from epaudit.inputs.roles import Role, channels_last
from epaudit.model import graph
from epaudit.model.signature import Slot
from epaudit.model.values import Array, Value, dtype_of, is_float, is_known

MAX_GENERATED_BYTES = 2 << 30  # for one sample
_SEQUENCE_ITEMS = 3


def check_size(slots: list[Slot], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for slot in slots:
        if not is_known(slot.dtype):
            raise EpauditError(f"cannot generate {slot.name!r} ({slot.dtype}); give --inputs")
    sizes = {s.name: math.prod(shapes[s.name]) * max(4, dtype_of(s.dtype).itemsize) for s in slots}
    if sum(sizes.values()) > MAX_GENERATED_BYTES:
        name = max(sizes, key=lambda name: sizes[name])
        raise EpauditError(
            f"generating {name!r} at {shape_text(shapes[name])} would pass the limit of "
            f"{MAX_GENERATED_BYTES >> 30} GiB for one sample; give a smaller --shape or --dim"
        )


class Generator:
    """Makes the inputs of one sample. Each method returns a value and words that describe it."""

    def __init__(
        self,
        model: ModelProto | None,
        shapes: Mapping[str, tuple[int, ...]],
        sequence: int,
        past: int,
        random: np.random.Generator,
    ) -> None:
        self.model, self.shapes, self.random = model, shapes, random
        self.sequence, self.past = sequence, past

    def make(self, slot: Slot, role: Role, bounds: tuple[float, float] | None) -> tuple[Value, str]:
        if slot.kind == "map":
            keys = self._map_keys(slot)
            values, words = self._tensor(slot, (len(keys),), role, bounds)
            return dict(zip(keys, values.tolist(), strict=True)), f"a map, {words}"
        shape = self.shapes[slot.name]
        if slot.kind == "sequence":
            items = [self._tensor(slot, shape, role, bounds) for _ in range(_SEQUENCE_ITEMS)]
            return [item for item, _ in items], f"{len(items)} tensors, {items[0][1]}"
        return self._tensor(slot, shape, role, bounds)

    def _tensor(
        self, slot: Slot, shape: tuple[int, ...], role: Role, bounds: tuple[float, float] | None
    ) -> tuple[Array, str]:
        if slot.dtype == "string":  # numerals, which also survive a Cast
            numerals = np.asarray(self.random.integers(0, 100, shape)).astype(str)
            return numerals.astype(object), "numerals"
        if bounds:
            values, words = self._within(slot, shape, *bounds)
        elif role.kind == "mask":
            values, words = self._mask(shape)
        elif role.kind == "image":
            values, words = self._image(slot, shape)
        elif slot.dtype == "bool":
            values, words = self._flags(shape)
        elif is_float(slot.dtype) or "complex" in slot.dtype:
            values, words = self._floats(slot, shape, role)
        else:
            values, words = self._integers(slot, shape, role)
        return np.asarray(values).astype(dtype_of(slot.dtype), copy=False), words

    def _within(
        self, slot: Slot, shape: tuple[int, ...], low: float, high: float
    ) -> tuple[Array, str]:
        if is_float(slot.dtype):
            values = low + (high - low) * np.asarray(self.random.random(shape, np.float32))
            return values, f"uniform in {low:g}..{high:g}"
        first, last = math.ceil(low), math.floor(high)
        smallest, largest = _integer_limits(slot.dtype)
        if not smallest <= first <= last <= largest:
            raise EpauditError(
                f"--range {slot.name}={low:g}:{high:g} does not suit {slot.dtype}; "
                f"give whole numbers within {smallest}:{largest}"
            )
        return self.random.integers(first, last, shape, endpoint=True), f"in {first}..{last}"

    def _mask(self, shape: tuple[int, ...]) -> tuple[Array, str]:
        mask = np.ones(shape, np.int8)
        if len(shape) != 2 or shape[0] < 2 or shape[1] < 4 or self.past:
            return mask, "mask, all ones"
        mask[-1, shape[1] * 3 // 4 :] = 0
        return mask, "mask, last item padded"

    def _flags(self, shape: tuple[int, ...]) -> tuple[Array, str]:
        if math.prod(shape) == 1:
            return np.ones(shape, bool), "true"
        return np.asarray(self.random.random(shape) < 0.5), "random"

    def _floats(self, slot: Slot, shape: tuple[int, ...], role: Role) -> tuple[Array, str]:
        few_settings = len(shape) <= 1 and math.prod(shape) <= 4  # scales, temperatures, ratios
        if role.usage.positive or few_settings or slot.dtype == "float8_e8m0fnu":
            return self._within(slot, shape, 0.5, 1.0)
        return self.random.standard_normal(shape, np.float32), "normal"

    def _integers(self, slot: Slot, shape: tuple[int, ...], role: Role) -> tuple[Array, str]:
        usage = role.usage
        smallest, largest = _integer_limits(slot.dtype)
        if role.kind == "position" and shape:
            positions = (self.past + np.arange(shape[-1])) % (usage.table or largest)
            return np.broadcast_to(positions, shape).copy(), f"positions from {self.past}"
        if role.kind == "length":
            length = self.sequence + self.past
            length -= slot.name.endswith("seqlens_k")  # GroupQueryAttention counts from zero
            return np.full(shape, length), f"length {length}"
        if role.kind == "setting":
            return np.full(shape, usage.compared_with), f"{usage.compared_with}, as the graph tests"
        if role.kind == "index":
            known = ((self.shapes.get(name, ()), axis) for name, axis in usage.indexes)
            sizes = [dims[axis] if -len(dims) <= axis < len(dims) else 2 for dims, axis in known]
            rows = min(sizes + ([usage.table] if usage.table else []))
            values, words = self._within(slot, shape, 0, max(0, min(rows - 1, largest)))
            return values, f"indices {words}"
        if largest < 256 and not usage.positive:
            return self._within(slot, shape, smallest, largest)
        return self._within(slot, shape, 1, min(largest, 9))

    def _image(self, slot: Slot, shape: tuple[int, ...]) -> tuple[Array, str]:
        """Patches and rows of strokes. On plain noise, detectors answer "nothing" everywhere."""
        last = channels_last(slot)
        batch, channels, height, width = (shape[0], shape[3], *shape[1:3]) if last else shape
        random = self.random
        image = np.empty((batch, channels, height, width), np.float32)
        for picture in image if image.size else ():
            picture[:] = random.uniform(0.6, 0.9, (channels, 1, 1))
            for _ in range(6):
                top, left = int(random.integers(height)), int(random.integers(width))
                patch = picture[:, top : top + height // 3 + 1, left : left + width // 3 + 1]
                patch[:] = random.uniform(0.3, 1.0, (channels, 1, 1))
            for top in range(min(12, height // 4), height, 48):
                line = picture[:, top : top + 16, width // 8 : width - width // 8]
                cells = random.random((line.shape[1] // 2 + 1, line.shape[2] // 2 + 1)) < 0.45
                cells[:, ::6] = False
                line[:, cells.repeat(2, 0).repeat(2, 1)[: line.shape[1], : line.shape[2]]] = 0.05
            picture += 0.02 * random.standard_normal(picture.shape, np.float32)
        np.clip(image, 0, 1, out=image)
        laid_out = np.ascontiguousarray(image.transpose(0, 2, 3, 1)) if last else image
        if slot.dtype == "uint8":
            return laid_out * 255, "synthetic picture"
        return laid_out * 2 - 1, "synthetic picture in -1..1"

    def _map_keys(self, slot: Slot) -> list[str] | list[int]:
        for node in self.model.graph.node if self.model else ():
            if slot.name in node.input:
                if words := graph.attribute(node, "string_vocabulary"):
                    return [word.decode() for word in words.strings]
                if numbers := graph.attribute(node, "int64_vocabulary"):
                    return list(numbers.ints)
        return ["a", "b", "c"] if slot.key == "string" else [0, 1, 2]


def _integer_limits(dtype: str) -> tuple[int, int]:
    if dtype == "bool":
        return 0, 1
    bits = int(dtype.lstrip("uint"))
    if dtype.startswith("u"):
        return 0, min(2**bits, 2**63) - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
