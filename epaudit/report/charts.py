"""The geometry of the HTML page's drawings. The template turns it into SVG."""

import math
from collections.abc import Iterable

from msgspec import Struct

from epaudit.records import THRESHOLD, Audit, Culprit, OutputResult, TargetResult
from epaudit.report import tables, words

WIDTH = 560
TRACE_WIDTH, TRACE_HEIGHT = 820, 180
_OCTAVES = 10  # of a histogram below its limit. Its first bar holds all smaller errors too
_BOX_WIDTH, _BOX_HEIGHT, _GAP = 196, 40, 22


class Mark(Struct, frozen=True):
    x: float
    label: str
    y: float = 0
    width: float = 0
    height: float = 0
    kind: str = ""
    note: str = ""


class Chart(Struct, frozen=True):
    marks: list[Mark]
    ticks: list[Mark]
    rules: list[Mark]


class Trace(Struct, frozen=True):
    dots: list[Mark]
    lines: list[Mark]  # each with its SVG points as its note
    ticks: list[Mark]


class Drawing(Struct, frozen=True):
    width: float
    height: float
    boxes: list[Mark]
    arrows: list[str]  # SVG paths


def excess_chart(audit: Audit) -> Chart:
    """One bar for each target, on a logarithmic scale. One with no finite excess fills its row."""
    judged = [(r, o) for r in audit.results if (o := tables.most_excessive(r))]
    judged = [(result, o) for result, o in judged if o.basis != "quantisation"]
    top = max([2, *(math.ceil(math.log10(o.excess)) for _, o in judged if o.excess)])

    def x(excess: float) -> float:
        return WIDTH * (math.log10(max(excess, 0.01)) + 2) / (top + 2)

    bars = [
        Mark(
            0,
            words.titled(audit, result.target),
            width=WIDTH if o.excess is None else x(o.excess),
            kind=o.verdict,
            note=o.reason if o.excess in (None, 0) else tables.excess_text(o),
        )
        for result, o in judged
    ]
    powers = range(-2, top + 1, 1 + top // 9)
    ticks = [
        Mark(x(10.0**power), f"{10.0**power:g}" if power < 4 else f"1e{power}") for power in powers
    ]
    return Chart(bars, ticks, [Mark(x(1), "rounding"), Mark(x(THRESHOLD), "fault", kind="limit")])


def histogram_chart(output: OutputResult) -> Chart | None:
    """Heights are logarithmic, so that a single wrong value shows."""
    if not (histogram := output.histogram):
        return None
    limit = math.log2(output.allowed_max) if output.allowed_max else None
    end = histogram.low + len(histogram.counts)
    first = max(histogram.low, min(end, math.floor(end if limit is None else limit)) - _OCTAVES)
    small = first - histogram.low + 1
    counts = [sum(histogram.counts[:small]), *histogram.counts[small:]]
    low = min(first, math.floor(first if limit is None else limit)) - 1
    high = max(end, math.ceil(low if limit is None else limit)) + 1
    step, tallest = WIDTH / (high - low), math.log1p(max(counts))
    bars = [
        Mark(
            (exponent - low) * step,
            f"{count:,} errors up to {2.0 ** (exponent + 1):.1e}",
            width=max(step - 1, 1),
            height=100 * math.log1p(count) / tallest,
            kind="diverged" if limit is not None and exponent >= limit else "",
        )
        for exponent, count in enumerate(counts, first)
        if count
    ]
    decades = range(math.ceil(low * math.log10(2)), math.floor(high * math.log10(2)) + 1)
    ticks = [
        Mark((d / math.log10(2) - low) * step, f"1e{d}") for d in decades[:: 1 + len(decades) // 10]
    ]
    return Chart(
        bars,
        ticks,
        [Mark((limit - low) * step, "allowed", kind="limit")] if limit is not None else [],
    )


class _Axes:
    """`count` places from left to right, and errors on a logarithmic scale. NaN is at the top."""

    def __init__(self, errors: list[float], count: int) -> None:
        self.high, self.count = math.ceil(math.log10(max(errors)) + 0.01), count
        self.low = max(math.floor(math.log10(min(errors)) - 0.01), self.high - 10)

    def place(self, number: int, error: float | None) -> tuple[float, float]:
        power = self.high if error is None else math.log10(max(error, 10.0**self.low))
        x, down = (number + 0.5) / self.count, (self.high - power) / (self.high - self.low)
        return round(TRACE_WIDTH * x, 1), round(TRACE_HEIGHT * down, 1)

    def dot(self, number: int, error: float | None, label: str, kind: str) -> Mark:
        x, y = self.place(number, error)
        return Mark(x, label, y, kind=kind)

    def line(self, errors: Iterable[float | None], label: str, kind: str) -> Mark:
        points = ("{},{}".format(*self.place(*each)) for each in enumerate(errors))
        return Mark(0, label, kind=kind, note=" ".join(points))

    def trace(self, dots: list[Mark], lines: list[Mark]) -> Trace:
        ticks = [self.dot(0, 10.0**n, f"1e{n}", "") for n in range(self.low, self.high + 1)]
        return Trace(sorted(dots, key=lambda dot: dot.kind == "diverged"), lines, ticks)


def node_chart(result: TargetResult) -> Trace | None:
    """The nodes from left to right."""
    nodes = result.node_errors
    if not (errors := [error for node in nodes for error in (node.own, node.accumulated) if error]):
        return None
    axes = _Axes(errors, len(nodes))
    is_traced = any(node.accumulated is not None for node in nodes)
    dots = [
        axes.dot(
            number,
            node.own,
            f"{node.name} ({node.op}): its own error is {words.figure(node.own)}"
            + f", and {words.figure(node.accumulated)} has built up" * is_traced,
            "diverged" if node.wrong else "plain",
        )
        for number, node in enumerate(nodes)
        if node.own != 0
    ]
    line = axes.line((node.accumulated for node in nodes), "built up", "built")
    return axes.trace(dots, [line] * is_traced)


def step_chart(result: TargetResult) -> Trace | None:
    """The steps of a generation from left to right."""
    curves = result.generation.curves if result.generation else ()
    if not (errors := [error for curve in curves for error in curve.errors if error]):
        return None
    axes = _Axes(errors, max(len(curve.errors) for curve in curves))
    dots = [
        axes.dot(
            step - 1,
            curve.errors[step - 1],
            f"{curve.label}, step {step}: {words.figure(curve.errors[step - 1])}",
            "diverged" if step in curve.wrong else "unstable",
        )
        for curve in curves
        for step in sorted({*curve.wrong, *curve.flips})
    ]
    return axes.trace(dots, [axes.line(curve.errors, curve.label, "loop") for curve in curves])


def culprit_drawing(culprit: Culprit) -> Drawing:
    """Each node lies one row below the lowest that feeds it. Long arrows bend round on the left."""
    rows: dict[str, int] = {}
    boxes: dict[str, Mark] = {}
    arrows, margin = [], 3 * _GAP
    for node in culprit.graph:
        sources = [name for name in node.after if name in boxes]
        row = max((rows[name] + 1 for name in sources), default=0)
        x = margin + list(rows.values()).count(row) * (_BOX_WIDTH + _GAP)
        y = 2 + row * (_BOX_HEIGHT + _GAP)
        short = node.name if len(node.name) <= 26 else f"…{node.name[-25:]}"
        rows[node.name] = row
        boxes[node.name] = Mark(x, node.op, y, _BOX_WIDTH, _BOX_HEIGHT, short, node.name)
        for source, span in ((boxes[name], row - rows[name]) for name in sources):
            if span == 1:
                arrows.append(
                    f"M{source.x + _BOX_WIDTH / 2} "
                    f"{source.y + _BOX_HEIGHT}L{x + _BOX_WIDTH / 2} {y}"
                )
            else:
                side = x - min(margin, 14 * span)
                start = source.y + _BOX_HEIGHT / 2
                end = y + _BOX_HEIGHT / 2
                arrows.append(f"M{source.x} {start}C{side} {start} {side} {end} {x} {end}")
    width = max((box.x + box.width for box in boxes.values()), default=0) + 2
    height = max((box.y + box.height for box in boxes.values()), default=0) + 2
    return Drawing(width, height, list(boxes.values()), arrows)
