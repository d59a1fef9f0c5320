"""Points out inputs that look wrong. The runtime may be right for what it was given."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from epaudit.backends import Call, RunFailed, Runner, read_values
from epaudit.inputs.roles import channels_last, roles
from epaudit.judge.case import Case
from epaudit.judge.spread import flatten, identical
from epaudit.model import graph
from epaudit.model.cutting import with_outputs
from epaudit.model.signature import Slot, input_slots
from epaudit.model.values import Array, is_float
from epaudit.records import Suspect

_UNCHANGED_CALLS = 3
_LARGE_PIXELS = 16  # no normalised picture reaches this
_LARGE_RESPONSE = 15  # of a first layer. A trained one keeps its values near 1
_ROUGHER = 2.0  # than the same values in another layout
_SIDE = 320


def suspects_of(runner: Runner, case: Case, pictures: bool) -> tuple[Suspect, ...]:
    """With `pictures`, each picture that went in is shown, whether it looks wrong or not."""
    proto = case.model.proto
    slots = [s for s in (input_slots(proto) if proto else case.answers.takes) if not s.overridable]
    kinds = {name: role.kind for name, role in roles(proto, slots).items()}
    # States, masks and settings are often zero or constant. The data is not.
    plain = [s for s in slots if kinds[s.name] == "plain" and is_float(s.dtype) and s.dims != ()]
    data = [s for s in slots if kinds[s.name] == "image"]
    data = data or [s for s in slots if kinds[s.name] == "index"][:1] or plain[:1]
    found, ours = [], {each.name for each in case.inputs if each.origin.startswith("generated")}
    given = (each for each in slots if each.name not in ours)
    for slot in (each for each in given if each.kind == "tensor" and each.dtype != "string"):
        is_image = kinds[slot.name] == "image"
        flaws = [
            *_of_values(case, slot, slot in data),
            *(_of_picture(runner, case, slot) if is_image else ()),
        ]
        shown = _pictures(case.samples[-1], slot) if is_image and pictures else ()
        for kind, words in flaws or [("none", "")] * bool(shown):
            found.append(Suspect(input=slot.name, kind=kind, summary=words, pictures=shown))
            shown = ()
    return tuple(found)


def flaws_in(suspects: Iterable[Suspect]) -> list[str]:
    """As warnings."""
    return [f"the input {each.input!r} {each.summary}" for each in suspects if each.summary]


def _value(call: Call, name: str) -> Array:
    return flatten(read_values(call.inputs, {name}).get(name)).array


def _of_values(case: Case, slot: Slot, is_data: bool) -> Iterator[tuple[str, str]]:
    first, is_same, is_zero, broken = _value(case.samples[0], slot.name), True, True, []
    for call in case.samples:
        array = _value(call, slot.name)
        is_same, is_zero = is_same and identical(first, array), is_zero and not array.any()
        if is_float(slot.dtype) and (~np.isfinite(array) if is_data else np.isnan(array)).any():
            broken.append(case.labels[call.sample] or f"sample {call.sample}")
    if broken:
        yield "nan", f"holds NaN or infinity, first in {broken[0]}"
    if is_data and is_zero and first.size > 1:
        yield "zero", "is all zero in every call"
    elif is_data and is_same and first.size > 1 and len(case.samples) >= _UNCHANGED_CALLS:
        yield "unchanging", f"is the same in all {len(case.samples)} calls that were checked"


def _of_picture(runner: Runner, case: Case, slot: Slot) -> Iterator[tuple[str, str]]:
    call = case.samples[-1]
    array = _value(call, slot.name)
    if array.ndim != 4 or not array.size or not np.isfinite(array).all():
        return
    low, high = float(array.min()), float(array.max())
    is_raw = is_float(slot.dtype) and low >= 0 and _LARGE_PIXELS < high <= 255
    if is_raw and (size := _first_response(runner, case, call, slot.name)) > _LARGE_RESPONSE:
        yield (
            "scale",
            f"runs from {low:.0f} to {high:.0f}, and the weights suggest 0..1: the first layer's "
            f"values are about {size:.0f}, where a trained one has about 1",
        )
    if better := _unscrambled(array, slot):
        yield "layout", f"looks scrambled: it is a smooth picture if it is read as {better[0]}"


def _first_response(runner: Runner, case: Case, call: Call, name: str) -> float:
    """The root mean square after the first convolution, and the normalisation that follows it."""
    if (proto := case.model.proto) is None:
        return 0
    reached = graph.dependents(proto.graph, [name], through_shapes=False)
    nodes = [node for node in proto.graph.node if not reached.isdisjoint(node.input)]
    if not (first := next((n for n in nodes if n.op_type in ("Conv", "MatMul", "Gemm")), None)):
        return 0
    norms = (n for n in nodes if n.op_type == "BatchNormalization" and first.output[0] in n.input)
    with suppress(RunFailed):
        tapped = case.model.of(with_outputs(proto, next(norms, first).output[:1]))
        (values,) = read_values(runner.values(tapped.reference, call)).values()
        return float(np.sqrt(np.mean(np.square(flatten(values).array, dtype=float))))
    return 0


def _as_declared(array: Array, slot: Slot) -> Array:
    """The first picture of the batch, as height, width and channels."""
    picture: Array = array[0].astype(np.float32)
    return picture if channels_last(slot) else picture.transpose(1, 2, 0)


def _unscrambled(array: Array, slot: Slot) -> tuple[str, Array] | None:
    """The layout in which its memory is a far smoother picture, if there is one."""
    declared = _as_declared(array, slot)
    (height, width, channels), flat = declared.shape, array[0].astype(np.float32).ravel()
    if min(height, width) < 8:
        return None
    others = {}
    for (down, across), sides in (
        ((height, width), ""),
        ((width, height), ", with its sides swapped"),
    ):
        others[f"NHWC{sides}"] = flat.reshape(down, across, channels)
        others[f"NCHW{sides}"] = flat.reshape(channels, down, across).transpose(1, 2, 0)
    best = min(others.items(), key=lambda item: _roughness(item[1]))
    return best if _ROUGHER * _roughness(best[1]) < _roughness(declared) else None


def _roughness(picture: Array) -> float:
    return float(sum(np.abs(np.diff(picture, axis=axis)).mean() for axis in (0, 1)))


def _pictures(call: Call, slot: Slot) -> tuple[bytes, ...]:
    """As the model sees it; and unscrambled, if it can be."""
    array = np.nan_to_num(_value(call, slot.name), posinf=0, neginf=0)
    if array.ndim != 4 or not array.size:
        return ()
    better = _unscrambled(array, slot)
    return tuple(map(png_of, (_as_declared(array, slot), *(better[1:] if better else ()))))


def png_of(picture: Array) -> bytes:
    """A small one, from black to white, of values by height, width and channel."""
    picture = np.nan_to_num(picture.astype(np.float32), posinf=0, neginf=0).astype(float)
    levels = (picture - picture.min()) / (np.ptp(picture) or 1)
    pixels = (255 * (levels if levels.shape[2] == 3 else levels[..., 0])).astype(np.uint8)
    (image := Image.fromarray(pixels)).thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
