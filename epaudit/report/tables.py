"""The tables that every format shares: of targets, outputs, values and changed samples."""

from typing import NamedTuple

from epaudit.records import Audit, OutputResult, TargetResult, Verdict, badness
from epaudit.report.accuracy import percent
from epaudit.report.words import LISTED, figure, megabytes, milliseconds, share_text, titled


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def excess_text(output: OutputResult | None) -> str:
    if output is None or output.verdict is Verdict.IDENTICAL:
        return "-"
    if (excess := output.excess) is None:
        return "inf" if output.symptom == "values" and output.basis != "quantisation" else "-"
    text = f"{excess:.2f}" if excess < 10 else f"{excess:,.0f}" if excess < 1e5 else f"{excess:.0e}"
    if excess < 0.01:
        return "<0.01"
    return f"<{text}" if output.basis == "floor" else text  # no rounded run was needed


def legend(audit: Audit) -> str:
    """Of the columns that the table has, and that do not speak for themselves."""
    table = target_table(audit)
    columns = dict(zip(table.headers, zip(*table.rows, strict=True), strict=True))
    words = {
        "error": "Error is the size of the difference, relative to the output.",
        "excess": "Excess is that over what rounding alone causes; up to 8 is noise.",
    }
    parts = [words[name] for name in words if set(columns.get(name, ())) - {"", "-", "0"}]
    if any(
        r.verdict is Verdict.DIVERGED and r.worst and r.worst.verdict.clean for r in audit.results
    ):
        parts.append("A diverged row with small figures has a fault that this run's outputs hide.")
    is_rough = any(cell.startswith("~") for cell in columns.get("latency", ()))
    return " ".join(parts + ["~ was timed beside other work; --latency times it alone."] * is_rough)


def most_excessive(result: TargetResult) -> OutputResult | None:
    return max(
        result.outputs,
        key=lambda o: (o.verdict.severity, o.excess is None, o.excess or 0),
        default=None,
    )


def without_empty_columns(headers: list[str], rows: list[list[str]]) -> Table:
    used = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    return Table([headers[i] for i in used], [[row[i] for i in used] for row in rows])


def target_table(audit: Audit) -> Table:
    is_split = any(r.placement and r.placement.share < 1 for r in audit.results)

    def row(result: TargetResult) -> list[str]:
        worst, cost, placement = result.worst, result.cost, result.placement
        return [
            titled(audit, result.target),
            result.verdict,
            result.blame,
            percent(result.accuracy.target) if result.accuracy else "",
            figure(worst.relative_error) if worst else "",
            figure(worst.max_error) if worst else "",
            excess_text(most_excessive(result)) if worst else "",
            share_text(placement.share) if placement and is_split else "",
            "~" * cost.shared + milliseconds(cost.latency_ms) if cost else "",
            f"{cost.build_seconds:.1f} s" if cost else "",
            megabytes(cost.host_memory) if cost else "",
            megabytes(cost.gpu_memory) if cost else "",
        ]

    headers = ["target", "verdict", "blame", "accuracy", "error", "max diff", "excess"]
    headers += ["on provider", "latency", "build", "RAM", "GPU RAM"]
    return without_empty_columns(headers, [row(result) for result in audit.results])


def output_table(result: TargetResult, most: int) -> Table:
    def row(output: OutputResult) -> list[str]:
        top = output.top_k
        return [
            output.name,
            output.verdict,
            figure(output.relative_error),
            figure(output.max_error),
            str(list(output.worst_index)) if output.worst_index else "",
            excess_text(output),
            "" if output.cosine is None else f"{output.cosine:.6f}",
            share_text(top.top1) if top else "",
            share_text(top.overlap) if top else "",
        ]

    headers = ["output", "verdict", "error", "max diff", "at", "excess", "cosine"]
    headers += ["same best", "same top few"]
    worst_first = sorted(result.outputs, key=badness, reverse=True)
    return without_empty_columns(headers, [row(output) for output in worst_first[:most]])


def changed_table(result: TargetResult) -> Table:
    """The samples whose answer changed, if there are more than its lines show."""
    listed = result.agreement.listed if result.agreement else ()
    rows = [[str(each.sample), each.expected, each.got, each.label, each.name] for each in listed]
    headers = ["sample", "reference", "target", "label", "text or file"]
    return without_empty_columns(headers, rows * (len(rows) > LISTED))


def values_table(result: TargetResult) -> Table:
    """The expected and the actual values where the worst outputs are furthest off."""
    worst_first = sorted(result.outputs, key=badness, reverse=True)[:3]
    rows = [[o.name, str(list(v.index)), v.expected, v.got] for o in worst_first for v in o.values]
    return Table(["output", "at", "expected", "got"], rows)
