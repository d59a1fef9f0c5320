"""The zip to attach to an issue: the report, the audit, and a reproducer for each fault."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from epaudit.base import joined, replace
from epaudit.base.files import replacing
from epaudit.records import Audit
from epaudit.report.markdown import audit_markdown, escaped, fenced

ATTACHMENT_BYTES = 25_000_000  # GitHub's limit
_GRAPH_LINES = 60
_NO_MODEL = "The attached zip holds the audit, and no model."


class Reproducer(Struct, frozen=True):
    """The files that show one fault."""

    folder: Path | None  # None if nothing can be offered
    contents: str  # what of the user's is in it, or why there is none
    graph: str = ""  # as text
    command: str = ""  # that audits the files in the folder
    printed: str = ""  # by its script


def write_bundle(
    path: Path,
    audit: Audit,
    reproducers: Mapping[str, Reproducer],
    template: str,
    anonymous: bool,
    more: Mapping[str, str],
) -> list[str]:
    """Returns sentences on what of the user's is in the file. `more` are further text files."""
    usable = {name: each for name, each in reproducers.items() if each.folder}
    places = {name: f"fault{n}/" if n > 1 else "" for n, name in enumerate(usable, 1)}
    steps = [block for name, each in usable.items() for block in _steps(name, places[name], each)]
    pictured = any(output.pictures for result in audit.results for output in result.outputs)
    quotes = any(result.agreement and result.agreement.listed for result in audit.results)
    parts = ["the worst values"]
    parts += ["the texts or names of the samples whose answer changed"] * quotes
    parts += ["small pictures of outputs"] * pictured
    named = joined([*parts, "the names of your model, inputs, outputs and culprit nodes"])
    told = [
        f"It holds the report, with {'figures and shapes but no names' if anonymous else named}.",
        *(f"For {name} it holds {each.contents}." for name, each in reproducers.items()),
    ]
    with (
        replacing(path) as part,
        zipfile.ZipFile(part, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, each in usable.items():
            for file in sorted(each.folder.iterdir() if each.folder else ()):
                archive.write(file, places[name] + file.name)
        if (size := sum(member.compress_size for member in archive.infolist())) > ATTACHMENT_BYTES:
            told.append(
                f"At {size / 1e6:.0f} MB the zip is too large to attach on GitHub (25 MB), so link "
                "to it."
            )
            steps.insert(0, told[-1])
        shared = _without_commands(audit)
        report = audit_markdown([shared], template, steps or [_NO_MODEL])
        for name, text in {"audit.json": shared.to_json(), "report.md": report, **more}.items():
            archive.writestr(name, text)
    return told


def _steps(name: str, place: str, reproducer: Reproducer) -> list[str]:
    lines = reproducer.graph.splitlines()
    rest = [f"... ({place}model.txt has all {len(lines):,} lines)"] * (len(lines) > _GRAPH_LINES)
    blocks = [
        escaped(f"For {name}, run this in the attached zip. It exits 1 while the fault shows."),
        fenced(f"$ python {place}reproduce.py\n{reproducer.printed}"),
    ]
    if lines:
        blocks += [f"`{place}model.onnx` is:", fenced("\n".join([*lines[:_GRAPH_LINES], *rest]))]
    if reproducer.command:
        blocks += ["With epaudit:", fenced(f"cd {place} && " * bool(place) + reproducer.command)]
    return blocks


def _without_commands(audit: Audit) -> Audit:
    """They name files on the user's machine, which the reader does not have."""
    results = (
        replace(r, faults=r.faults and tuple(replace(fault, command="") for fault in r.faults))
        for r in audit.results
    )
    return replace(audit, command="", next_command="", results=tuple(results))
