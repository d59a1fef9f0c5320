"""Text that fits a terminal of 100 columns, with colour where the terminal has it."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.text import Text

from epaudit.records import (
    Audit,
    Audits,
    Bisection,
    Difference,
    Fingerprint,
    ProgramAudit,
    TargetResult,
    Verdict,
)
from epaudit.report import details, overview, tables, words
from epaudit.report.across import across
from epaudit.report.facts import facts_of, runtime_facts
from epaudit.report.outcome import upgrade_table
from epaudit.report.tables import Table
from epaudit.report.words import Line, clipped, printable

WIDTH = 100
STYLES = {
    **dict.fromkeys(("identical", "noise"), "green"),
    **dict.fromkeys(("unstable", "warning", "changed"), "yellow"),
    **dict.fromkeys(("diverged", "failed"), "bold red"),
    "skipped": "dim",
}
_LABEL = 11
_LOG_LINES = 5
_COSTS = ("build", "RAM", "GPU RAM")
_HEADLINE_FACTS = ("driver", "CUDA runtime", "cuDNN", "TensorRT")
_RUNTIMES = ("TensorRT", "TensorRT RTX", "OpenVINO")


def wrapped(text: str, first: str = "", rest: str = "", style: str = "") -> Text:
    """One paragraph. It is never read as markup."""
    filled = textwrap.fill(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    return Text(filled, style)


def closing_style(exit_code: int) -> str:
    return {0: "bold green", 1: "bold red"}.get(exit_code, "bold yellow")


def _lines(lines: Iterable[Text]) -> Text:
    return Text("\n").join(filter(None, lines))


def blocks(some: Iterable[Text]) -> Text:
    return Text("\n\n").join(filter(None, some)) + "\n"


def labelled(lines: Iterable[Line], indent: int = 0) -> Text:
    """A label that repeats is written once."""
    block, last = [], ""
    for label, text, code in lines:
        head = " " * indent + (label if label != last else "").ljust(_LABEL - indent)
        if code and text.startswith("epaudit "):  # a command stays on one line, to be pasted
            block.append(Text(head + printable(text), "cyan"))
        else:
            block.append(wrapped(text, head, " " * (_LABEL + 2), "cyan" if code else ""))
        block[-1].stylize(STYLES.get(label, "dim"), 0, len(head))
        last = label
    return _lines(block)


def table_text(table: Table, left: int = 2, indent: int = 0) -> Text:
    """The first `left` columns are words. The first is shortened until the table fits."""
    rows = [list(map(printable, row)) for row in (table.headers, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = max(12, WIDTH - indent - sum(width + 2 for width in widths[1:]))
    for row in rows[1:]:
        row[0] = clipped(row[0], room)
    widths[0], lines = max(cell_len(row[0]) for row in rows), list[Text]()
    for row in rows:
        cells = [Text(c, STYLES.get(c, "") if n else "") for n, c in enumerate(row)]
        for position, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.align("left" if position < left else "right", width)
        lines.append(Text(" " * indent) + Text("  ").join(cells))
        lines[-1].rstrip()
    lines[0].stylize("bold")
    return _lines(lines)


def audit_text(audit: Audit, verbose: bool = False) -> Text:
    """What `compare`, `record` and `verify` show."""
    head = overview.model_lines(audit.model, audit.original)
    if (title := words.title_of(audit)) != audit.model.name:
        head.insert(0, Line("audit", title))
    if audit.upgrade:
        head.append(Line("baseline", f"recorded {audit.upgrade.recorded}"))
        head.append(Line("reference", audit.reference))
        head += [
            Line("changed", line)
            for line in overview.change_lines(audit) or ["nothing in the environment"]
        ]
    else:
        head.append(Line("reference", audit.reference))
        facts = facts_of(audit.fingerprint)
        if gpus := [gpu.name or "unnamed" for gpu in audit.fingerprint.gpus]:
            versions = [f"{name} {facts[name]}" for name in _HEADLINE_FACTS if name in facts]
            head.append(Line("GPU", ", ".join([*dict.fromkeys(gpus), *versions])))
        head += _other_runtimes(audit)
        head += overview.application_lines(audit)
        head += [
            Line("inputs", line) for line in overview.input_lines(audit, 1000 if verbose else 5)
        ]
    said: dict[str, tuple[Text, list[str]]] = {}  # targets with the same to say share a block
    for result in audit.results:
        if text := _details(result, verbose):
            said.setdefault(text.plain, (text, []))[1].append(result.target)
    return blocks(
        [
            labelled(head),
            _lines([_target_table(audit), wrapped(tables.legend(audit), style="dim")]),
            *(
                _lines([wrapped(words.titled(audit, ", ".join(some)), style="bold"), text])
                for text, some in said.values()
            ),
            labelled([*overview.audit_lines(audit), *overview.next_lines(audit)]),
            wrapped(words.titled(audit, audit.conclusion), style=closing_style(audit.exit_code)),
        ]
    )


def _other_runtimes(audit: Audit) -> list[Line]:
    """The releases in each environment that a target names after its @."""
    lines = []
    for result in audit.results:
        if result.runtime and (place := result.target.partition("@")[2]):
            facts = runtime_facts(result.runtime)
            named = [facts["ONNX Runtime"]] if "ONNX Runtime" in facts else []
            named += [f"{name} {facts[name]}" for name in _RUNTIMES if name in facts]
            lines.append(Line("runtime", f"{', '.join(named)}, for @{place}"))
    return list(dict.fromkeys(lines))


def _target_table(audit: Audit) -> Text:
    """The costs give way, from the last one on, before a target's name is cut short."""
    headers, rows = tables.target_table(audit)
    left = 2 + ("blame" in headers)

    def width() -> int:
        return sum(max(map(cell_len, each)) + 2 for each in zip(headers, *rows, strict=True)) - 2

    while width() > WIDTH and headers[-1] in _COSTS:
        headers, rows = headers[:-1], [row[:-1] for row in rows]
    return table_text(Table(headers, rows), left)


def audits_text(found: Audits) -> Text:
    """What follows the audits of a folder, a suite or a cluster."""
    closing, parts = wrapped(found.conclusion, style=closing_style(found.exit_code)), []
    if any(audit.machine for audit in found):
        table = across(found.audits)
        parts = [
            table_text(table.verdicts, 1000),
            _lines(map(wrapped, [*table.legend, *table.hints])),
        ]
    elif any(audit.upgrade for audit in found):
        parts = [_pairs([(row[0], f"{row[1]}: {row[-1]}") for row in upgrade_table(found).rows])]
    return blocks([*parts, closing])


def program_text(found: ProgramAudit, verbose: bool = False) -> Text:
    """What `run` shows."""
    errors = labelled(Line("unusable", f"{name}: {why}") for name, why in found.errors.items())
    closing = wrapped(found.conclusion, style=closing_style(found.exit_code))
    audits = Text("").join(Text("\n") + audit_text(audit, verbose) for audit in found.audits)
    return audits + "\n" + blocks([errors, closing])


def _details(result: TargetResult, verbose: bool) -> Text:
    lines, log = details.detail_lines(result), result.log.splitlines()
    if not verbose:
        log = [line for line in log if not _repeats(line, result.reason)][-_LOG_LINES:]
    if verbose or result.verdict is Verdict.FAILED:
        lines += [Line("log", line) for line in log]
    block = [labelled(lines, indent=2)]
    if verbose and result.outputs:
        block.append(table_text(tables.output_table(result, len(result.outputs)), indent=2))
    if verbose and (values := tables.values_table(result)).rows:
        block.append(table_text(values, indent=2))
    return _lines(block)


def _repeats(line: str, reason: str) -> bool:
    """ONNX Runtime logs the errors that it raises."""
    return line[-40:] in reason or reason[-40:] in line


def _pairs(pairs: Sequence[tuple[str, str]]) -> Text:
    width = min(max((len(name) for name, _ in pairs), default=0), 30) + 2
    return _lines(
        wrapped(value or '""', f"{printable(name)}  ".ljust(width), " " * width)
        for name, value in pairs
    )


def fingerprint_text(machine: Fingerprint) -> Text:
    """What `env` shows."""
    unknown = [(name, f"unavailable ({why})") for name, why in machine.unavailable.items()]
    rows = []
    for provider in machine.providers:
        rows.append(
            (provider.name, "starts" if provider.started else f"does not start: {provider.reason}")
        )
        # Where no rule knows a fix, the log is all that there is.
        log = [("", f"log: {line}") for line in provider.log.splitlines()[-_LOG_LINES:]]
        rows += [("", f"fix: {provider.fix}")] if provider.fix else log
    return blocks(
        [
            _pairs([*facts_of(machine).items(), *unknown, ("epaudit", machine.epaudit)]),
            _pairs(rows),
            *(labelled([Line("warning", f.cause), Line("fix", f.fix)]) for f in machine.findings),
        ]
    )


def differences_text(changes: Sequence[Difference]) -> Text:
    """What `env --diff` shows."""
    rows = [(c.field, f"{c.before or 'none'} -> {c.after or 'none'}") for c in changes]
    return blocks([_pairs(rows) or Text("No difference.")])


def bisection_text(found: Bisection) -> Text:
    """What `bisect` shows."""
    steps = _pairs(
        [(f"{step.version:9} {step.outcome}", step.reason or " ") for step in found.steps]
    )
    bundle = labelled([Line("bundle", found.bundle)] if found.bundle else [])
    return blocks([steps, bundle, wrapped(overview.range_text(found), style="bold")])
