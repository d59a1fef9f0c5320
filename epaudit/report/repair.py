"""What `fix` shows."""

from rich.text import Text

from epaudit.base import some_of
from epaudit.records import Figures, Repair
from epaudit.report import words
from epaudit.report.snippets import snippets
from epaudit.report.terminal import blocks, closing_style, labelled, table_text, wrapped
from epaudit.report.words import Line, Table


def repair_text(repair: Repair) -> Text:
    head = [*words.model_lines(repair.model, repair.original), Line("target", repair.target)]
    if repair.max_error is not None:
        head.append(Line("limit", f"a relative error of {repair.max_error:g} (--max-error)"))
    rows = [
        _row(name, each)
        for name, each in (("before", repair.before), ("after", repair.after))
        if each
    ]
    lines = []
    for edit in repair.edits:
        names = f": {some_of(edit.nodes, 6)}" if edit.kind in ("precision", "restored") else ""
        lines.append(Line("edit" if repair.output else "tried", edit.summary + names))
    lines += [Line("left", text) for text in repair.left]
    lines += [Line("note", text) for text in repair.notes]
    code = snippets(repair.provider, repair.session, repair.options)
    return blocks(
        [
            labelled(head),
            table_text(Table(["", "verdict", "error", "size", "latency"], rows)),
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
    return [name, figures.verdict, error, size, words.milliseconds(figures.latency_ms)]
