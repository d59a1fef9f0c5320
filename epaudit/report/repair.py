"""What `fix` shows."""

from rich.text import Text

from epaudit.base import some_of
from epaudit.records import Figures, Repair
from epaudit.report import overview, tables, words
from epaudit.report.accuracy import interval_text, percent, points
from epaudit.report.snippets import snippets
from epaudit.report.terminal import blocks, closing_style, labelled, table_text, wrapped
from epaudit.report.words import Line

_HEADERS = ["", "verdict", "error", "size", "accuracy", "change", "latency"]


def repair_text(repair: Repair) -> Text:
    head = [*overview.model_lines(repair.model, repair.original), Line("target", repair.target)]
    if repair.max_error is not None:
        head.append(Line("limit", f"a relative error of {repair.max_error:g} (--max-error)"))
    if repair.max_drop is not None:
        head.append(Line("limit", f"{points(repair.max_drop)} of accuracy, at 95% (--max-drop)"))
    steps = ((f"step {number}", each) for number, each in enumerate(repair.steps, 1))
    named = (("before", repair.before), *steps, ("after", repair.after))
    rows = [_row(name, each) for name, each in named if each]
    lines = []
    for edit in repair.edits:
        names = f": {some_of(edit.nodes, 6)}" if edit.kind in ("precision", "restored") else ""
        lines.append(Line("edit" if repair.output else "tried", edit.summary + names))
    lines += [Line("left", text) for text in repair.left]
    lines += [Line("note", text) for text in repair.notes]
    code = snippets(repair.provider, repair.session, repair.options)
    if repair.flags is not None:
        code = {"Build it with trtexec and": [repair.flags or "no flag for the precision"]}
    return blocks(
        [
            labelled(head),
            table_text(tables.without_empty_columns(_HEADERS, rows)),
            labelled(lines),
            *(
                Text(f"{language}\n", "bold") + Text("\n".join(f"  {s}" for s in some), "cyan")
                for language, some in code.items()
            ),
            wrapped(repair.conclusion, style=closing_style(repair.exit_code)),
        ]
    )


def _row(name: str, figures: Figures) -> list[str]:
    error, size = words.figure(figures.relative_error), words.file_size(figures.size)
    accuracy = figures.accuracy
    by_labels = [percent(accuracy.target), interval_text(accuracy)] if accuracy else ["", ""]
    return [name, figures.verdict, error, size, *by_labels, words.milliseconds(figures.latency_ms)]
