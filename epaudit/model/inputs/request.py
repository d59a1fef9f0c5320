"""What the user asked of the inputs, and how the flags spell it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from epaudit.errors import EpauditError
from epaudit.files import StrPath

Source = StrPath | Mapping[str, Any]


@dataclass(frozen=True)
class ImageOptions:
    scale: str = "0:1"  # LO:HI, or imagenet
    resize: str = "stretch"  # stretch, crop or none
    layout: str = "auto"  # auto, nchw or nhwc
    channels: str = "rgb"  # rgb or bgr


@dataclass(frozen=True)
class InputRequest:
    sources: Sequence[Source] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    images: ImageOptions = ImageOptions()


_SHAPE = re.compile(r"\s*(.+?)[=:](\[[\d,\s]*\]|scalar|\d+(?:[xX]\d+)*|\d+(?:,\d+)+$)\s*(?:,|\s|$)")


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """`x=1x3`, trtexec's `x:1x3,'y:0':2` and Polygraphy's `x:[1,3]`."""
    shapes = {}
    for text in texts:
        position = 0
        while position < len(text) or not text:
            if not (match := _SHAPE.match(text, position)):
                raise EpauditError(f"cannot read --shape {text!r}; write it as NAME=1x3x224x224")
            shapes[match[1].strip("'\"")] = tuple(map(int, re.findall(r"\d+", match[2])))
            position = match.end()
    return shapes


def parse_dims(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    dims = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=\s*(\d+(?:\s*,\s*\d+)*)", text)):
            raise EpauditError(f"cannot read --dim {text!r}; write it as NAME=128 or NAME=64,128")
        dims[match[1]] = tuple(map(int, match[2].split(",")))
    return dims


def parse_ranges(texts: Iterable[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in texts:
        name, _, bounds = text.rpartition("=")
        if not name or not (interval := parse_interval(bounds)):
            raise EpauditError(
                f"cannot read --range {text!r}; write it as NAME=LO:HI, with LO at most HI"
            )
        ranges[name] = interval
    return ranges


def parse_interval(text: str) -> tuple[float, float] | None:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        return None
    return (low, high) if math.isfinite(high - low) and low <= high else None


def listed(names: Iterable[object]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:8]) + (", ..." if len(quoted) > 8 else "") or "none"
