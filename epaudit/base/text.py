"""Small pieces of wording that messages and reports share."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

# Exit codes. Over several audits, the first that any of them gave counts.
BY_URGENCY = {1: "with a fault", 2: "unusable", 3: "inconclusive", 0: "clean"}


def shape_text(shape: Iterable[object]) -> str:
    """As `1x3x?`, or `scalar`."""
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def listed(names: Iterable[object]) -> str:
    """The first few names, each in quotes."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:8]) + (", ..." if len(quoted) > 8 else "") or "none"


def joined(words: Iterable[str]) -> str:
    """As `a, b and c`."""
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def some_of(names: Sequence[str], most: int) -> str:
    """As `a, b and 5 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known name, or nothing if none is near."""
    by_lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower, 1)
    return f"did you mean {by_lower[close[0]]}?" if close else ""


def tally(codes: Mapping[int, int], noun: str) -> str:
    """As `3 files: 1 with a fault, 2 clean`, from how often each exit code came."""
    total = sum(codes.values())
    counts = ", ".join(f"{codes[c]} {words}" for c, words in BY_URGENCY.items() if codes.get(c))
    return f"{total} {noun}{'s' * (total != 1)}: {counts}"


def counted(count: int, noun: str) -> str:
    """As `1 node` or `1,200 nodes`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
