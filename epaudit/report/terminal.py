"""Plain text that fits a terminal of 100 columns."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from epaudit.records import Audit, Bisection, Difference, Fingerprint, TargetResult, Verdict
from epaudit.report import words
from epaudit.report.words import Line, Table, clipped, printable
from epaudit.system.differences import facts_of

WIDTH = 100
_LABEL = 11
_LOG_LINES = 5
_HEADLINE_FACTS = ("driver", "CUDA runtime", "cuDNN", "TensorRT")


def wrapped(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _labelled(lines: Iterable[Line], indent: int = 0) -> list[str]:
    """A label that repeats is written once."""
    block, last = [], ""
    for label, text, _ in lines:
        head = " " * indent + (label if label != last else "").ljust(_LABEL - indent)
        block.append(wrapped(text, head, " " * (_LABEL + 2)))
        last = label
    return block


def table_text(table: Table, left: int = 2, indent: int = 0) -> str:
    """The first `left` columns are words. The first is shortened until the table fits."""

    def laid_out(width: int) -> str:
        rows = [[clipped(printable(row[0]), width), *map(printable, row[1:])] for row in table.rows]
        align = ["left" if column < left else "right" for column in range(len(table.headers))]
        return tabulate(
            [table.headers, *rows], tablefmt="plain", colalign=align, disable_numparse=True
        )

    text = laid_out(WIDTH)
    widest = max(len(printable(row[0])) for row in table.rows)
    if (over := max(map(len, text.splitlines())) + indent - WIDTH) > 0:
        text = laid_out(max(12, min(widest, WIDTH) - over))
    return textwrap.indent(text, " " * indent)


def audit_text(audit: Audit, verbose: bool = False) -> str:
    head = [Line("model", words.model_line(audit))]
    if audit.upgrade:
        head.append(Line("baseline", f"recorded {audit.upgrade.recorded}"))
        head += [
            Line("changed", line)
            for line in words.change_lines(audit) or ["nothing in the environment"]
        ]
    else:
        head.append(Line("reference", audit.reference))
        facts = facts_of(audit.fingerprint)
        if gpus := [gpu.name or "unnamed" for gpu in audit.fingerprint.gpus]:
            versions = [f"{name} {facts[name]}" for name in _HEADLINE_FACTS if name in facts]
            head.append(Line("GPU", ", ".join([*dict.fromkeys(gpus), *versions])))
        head += [Line("inputs", line) for line in words.input_lines(audit, 1000 if verbose else 5)]
    blocks = ["\n".join(_labelled(head)), table_text(words.target_table(audit))]
    details: dict[str, list[str]] = {}  # targets with the same things to say share one block
    for result in audit.results:
        details.setdefault(_details(result, verbose), []).append(result.target)
    blocks += [
        f"{wrapped(', '.join(targets))}\n{text}" for text, targets in details.items() if text
    ]
    blocks += ["\n".join(_labelled(words.audit_lines(audit))), wrapped(audit.conclusion)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _details(result: TargetResult, verbose: bool) -> str:
    lines, log = words.detail_lines(result), result.log.splitlines()
    if not verbose:
        log = [line for line in log if not _repeats(line, result.reason)][-_LOG_LINES:]
    if verbose or result.verdict is Verdict.FAILED:
        lines += [Line("log", line) for line in log]
    block = _labelled(lines, indent=2)
    if verbose and result.outputs:
        block.append(table_text(words.output_table(result, len(result.outputs)), indent=2))
    return "\n".join(block)


def _repeats(line: str, reason: str) -> bool:
    """ONNX Runtime logs the errors that it raises."""
    message = reason.partition(": ")[2]
    return bool(message) and (line[-40:] in message or message[:40] in line)


def _pairs(pairs: Sequence[tuple[str, str]]) -> str:
    width = min(max(len(name) for name, _ in pairs), 30) + 2
    return "\n".join(
        wrapped(value or '""', f"{printable(name)}  ".ljust(width), " " * width)
        for name, value in pairs
    )


def fingerprint_text(machine: Fingerprint) -> str:
    unknown = [(name, f"unavailable ({why})") for name, why in machine.unavailable.items()]
    blocks = [_pairs([*facts_of(machine).items(), *unknown, ("epaudit", machine.epaudit)])]
    rows = []
    for provider in machine.providers:
        rows.append(
            (provider.name, "starts" if provider.started else f"does not start: {provider.reason}")
        )
        rows += [("", f"fix: {provider.fix}")] if provider.fix else []
        if "epaudit env" in provider.fix:  # no rule knows, so the log is all that there is
            rows[-1:] = [("", f"log: {line}") for line in provider.log.splitlines()[-_LOG_LINES:]]
    blocks += [_pairs(rows)] if rows else []
    blocks += [
        "\n".join(_labelled([Line("warning", f.cause), Line("fix", f.fix)]))
        for f in machine.findings
    ]
    return "\n\n".join(blocks) + "\n"


def differences_text(changes: Sequence[Difference]) -> str:
    if not changes:
        return "No difference.\n"
    return (
        _pairs([(c.field, f"{c.before or 'none'} -> {c.after or 'none'}") for c in changes]) + "\n"
    )


def bisection_text(found: Bisection) -> str:
    steps = _pairs([(f"{step.version:9} {step.outcome}", step.reason) for step in found.steps])
    closing = (
        f"{found.package} {found.last_good} is the last good release, and {found.first_bad} is "
        "the first bad one."
    )
    if found.untested:
        closing += (
            f" The change may be in {', '.join(found.untested)}, which had to be stepped over."
        )
    return f"{steps}\n\n{wrapped(closing)}\n"
