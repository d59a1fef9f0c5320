"""How the command line spells the options that are more than one word or number."""

import math
import re
from collections.abc import Iterable

from epaudit.base.errors import EpauditError

EVERY_OUTPUT = ""  # the key of a limit that names no output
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
    """`height=128` or `height=128,256`."""
    dims = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=\s*(\d+(?:\s*,\s*\d+)*)", text)):
            raise EpauditError(f"cannot read --dim {text!r}; write it as NAME=128 or NAME=64,128")
        dims[match[1]] = tuple(map(int, match[2].split(",")))
    return dims


def parse_ranges(texts: Iterable[str]) -> dict[str, tuple[float, float]]:
    """`x=0:255`."""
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
    """`LO:HI`, or None if that is not what it is."""
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        return None
    return (low, high) if math.isfinite(high - low) and low <= high else None


def parse_limits(flag: str, texts: Iterable[str]) -> dict[str, float]:
    """`1e-3` or `boxes=0.5`."""
    limits = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            limits[name] = float(number)
        except ValueError as error:
            raise EpauditError(f"cannot read {flag} {text!r}; write 1e-3 or OUTPUT=1e-3") from error
    return limits


def parse_pairs(flag: str, form: str, texts: Iterable[str]) -> dict[str, str]:
    """`KEY=VALUE`, where the value may hold an equals sign."""
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise EpauditError(f"cannot read {flag} {text!r}; write it as {form}")
        pairs[key.strip()] = value.strip()
    return pairs
