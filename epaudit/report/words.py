"""Figures, sizes and names as every format shows them. Nothing here is escaped for any of them."""

import re
from typing import NamedTuple

from epaudit.records import Audit

LISTED = 10  # of the samples whose answer changed; a table has the rest
# Records and --variation keep the short names.
_SPELT_OUT = {
    "sizes of 1": "all dynamic sizes at 1",
    "one size of 1": "one dynamic size at 1",
    "each size alone": "one dynamic size changed at a time",
    "sizes below a window": "inputs smaller than a window or kernel",
    "a blank input": "an input of zeros",
    "a flat input": "an input of ones",
    "many ties": "many equal values",
    "nothing over a threshold": "only low values",
    "everything over a threshold": "only high values",
    "the thresholds of trees": "values at the decision trees' splits",
    "real inputs": "your real inputs (--inputs)",
    "what --deep adds": "a wider search of inputs (--deep)",
}


class Line(NamedTuple):
    label: str
    text: str
    code: bool = False


def printable(text: str) -> str:
    """Control characters in a name are shown, not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, width: int) -> str:
    return (
        text
        if len(text) <= width
        else f"{text[: width // 2 - 2]}...{text[-(width - width // 2 - 1) :]}"
    )


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f} MB"


def milliseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:{',.0f' if value >= 100 else '.3g' if value >= 0.1 else '.2f'}} ms"


def share_text(share: float) -> str:
    """Never rounded to all or nothing."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def spelt_out(text: str) -> str:
    """With the names of variations in words that need no manual."""
    return re.sub("|".join(_SPELT_OUT), lambda name: _SPELT_OUT[name[0]], text)


def titled(audit: Audit, text: str) -> str:
    """With its targets as they are shown. At fp32, a converted file keeps its own types."""
    if not (held := audit.model.precision):
        return text
    names = [re.escape(r.target) for r in audit.results if re.search(":(fp32|tf32)", r.target)]
    return re.sub(
        "|".join(sorted(names, key=len, reverse=True)) or "(?!)",
        lambda name: f"{name[0].replace(':fp32', '', 1)} ({held} model)",
        text,
    )


def title_of(audit: Audit) -> str:
    """What tells it from others of its run."""
    return (audit.name or audit.model.name) + f" on {audit.machine}" * bool(audit.machine)


def file_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
