"""Runs a command over one file or several. One bad file does not stop the rest."""

from collections.abc import Callable, Sequence
from pathlib import Path

from epaudit import api
from epaudit.cli.printing import Printer
from epaudit.errors import EpauditError
from epaudit.privacy import redact
from epaudit.records import Audit
from epaudit.report.saved import audits_json
from epaudit.report.terminal import audit_text, wrapped

_BY_URGENCY = (1, 2, 3, 0)


def expand(operands: Sequence[str], suffixes: Sequence[str]) -> dict[Path, Path]:
    """Each file, with its path inside the folder that it was found in."""
    found: dict[Path, Path] = {}
    for path in map(Path, operands):
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        inside = sorted(
            file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in suffixes
        )
        visible = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
        if not visible:
            raise EpauditError(f"{path} holds no {' or '.join(suffixes)} file; check the path")
        found |= {path / file: file for file in visible}
    return found


def is_batch(operands: Sequence[str]) -> bool:
    return len(operands) > 1 or Path(operands[0]).is_dir()


def audit_each(
    files: Sequence[Path],
    audit: Callable[[Path], Audit],
    printer: Printer,
    template: str,
    batch: bool,
) -> int:
    audits: list[Audit] = []
    errors: dict[str, str] = {}
    for file in files:
        try:
            audits.append(audit(file))
        except EpauditError as error:
            if not batch:
                raise
            errors[redact(str(file))] = redact(str(error))
            printer.complain(f"epaudit: {file}: {error}")
        else:
            printer.show(audit_text(audits[-1], printer.verbose) + "\n" * batch)
    codes = [found.exit_code for found in audits] + [2] * len(errors)
    if batch:
        counts = zip(
            ("with a fault", "unusable", "inconclusive", "clean"),
            map(codes.count, _BY_URGENCY),
            strict=True,
        )
        unusable = f" Unusable: {', '.join(errors)}." if errors else ""
        printer.show(
            wrapped(
                f"{len(codes)} files: "
                f"{', '.join(f'{n} {words}' for words, n in counts if n)}.{unusable}"
            )
            + "\n"
        )
    write_reports(audits, errors, printer, template, batch)
    return min(codes, key=_BY_URGENCY.index)


def write_reports(
    audits: list[Audit], errors: dict[str, str], printer: Printer, template: str, batch: bool
) -> None:
    def junit() -> str:
        from epaudit.report.junit import audit_junit

        return audit_junit(audits, errors)

    printer.write(
        {
            "json": lambda: audits_json(audits) if batch else audits[0].to_json(),
            "markdown": lambda: api.render(audits, "markdown", template=template) if audits else "",
            "html": lambda: api.render(audits, "html"),
            "junit": junit,
        }
    )
