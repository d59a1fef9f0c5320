"""The zip to attach to an issue: the report, the audit, and a reproducer for each fault."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from epaudit.files import replacing
from epaudit.records import Audit
from epaudit.report.markdown import audit_markdown

ATTACHMENT_BYTES = 25_000_000  # GitHub's limit


@dataclass(frozen=True)
class Reproducer:
    """The files that show one fault."""

    folder: Path | None  # None if nothing can be offered
    contents: str  # what of the user's is in it, or why there is none


def write_bundle(
    path: Path, audit: Audit, reproducers: Mapping[str, Reproducer], template: str, anonymous: bool
) -> list[str]:
    """Returns sentences that tell the user what of theirs is in the file."""
    usable = {target: r.folder for target, r in reproducers.items() if r.folder}
    places = {
        target: f"fault{number}/" if number > 1 else "" for number, target in enumerate(usable, 1)
    }
    steps = [
        f"For {target}, run python {place}reproduce.py from the attached zip: it exits 1 while "
        "the fault shows."
        for target, place in places.items()
    ]
    pictured = any(output.pictures for result in audit.results for output in result.outputs)
    report = (
        "the report, with figures and shapes but no names"
        if anonymous
        else (
            "the report, with the names of your model, its inputs, outputs and culprit "
            f"nodes{', and small pictures of outputs' * pictured}"
        )
    )
    told = [
        f"It holds {report}.",
        *(f"For {target} it holds {r.contents}." for target, r in reproducers.items()),
    ]
    with (
        replacing(path) as part,
        zipfile.ZipFile(part, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for target, folder in usable.items():
            for file in sorted(folder.iterdir()):
                archive.write(file, places[target] + file.name)
        size = sum(member.compress_size for member in archive.infolist())
        if size > ATTACHMENT_BYTES:
            steps.append(
                f"At {size / 1e6:.0f} MB the zip is too large to attach on GitHub (25 MB), "
                "so link to it."
            )
            told.append(steps[-1])
        archive.writestr("audit.json", audit.to_json())
        archive.writestr(
            "report.md",
            audit_markdown(
                [audit],
                template,
                " ".join(steps) or "The attached zip holds the audit, and no model.",
            ),
        )
    return told
