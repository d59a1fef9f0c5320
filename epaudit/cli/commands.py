"""One function for each command. Each takes flags and raw arguments, and gives the exit code."""

import os
import shlex
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from epaudit import api
from epaudit.audit.options import parse_provider_options
from epaudit.cli import batches
from epaudit.cli.printing import STDOUT, Flags, Printer
from epaudit.errors import EpauditError
from epaudit.files import cache_folder
from epaudit.model.inputs.request import parse_dims, parse_ranges, parse_shapes
from epaudit.model.inputs.sources import files_of
from epaudit.model.load import load_model
from epaudit.privacy import shareable
from epaudit.records import Audit
from epaudit.report import markdown, saved, terminal, words
from epaudit.report.anonymous import anonymous_audit
from epaudit.runtime import caches
from epaudit.system.differences import machine_differences
from epaudit.verdict.limits import parse_limits

_BASELINE = ".epaudit"
_PARSERS: dict[str, Callable[[list[str]], object]] = {
    "options": parse_provider_options,
    "shapes": parse_shapes,
    "dims": parse_dims,
    "ranges": parse_ranges,
    "atol": partial(parse_limits, "--atol"),
    "rtol": partial(parse_limits, "--rtol"),
}


def compare(flags: Flags, arguments: Sequence[str]) -> int:
    model = Path(flags.pop("model"))
    printer = Printer(flags, _read([model], flags))
    keywords = _audit_keywords(flags, printer, arguments)
    return batches.audit_each(
        [model], lambda path: api.compare(path, **keywords), printer, _template(flags), False
    )


def record(flags: Flags, arguments: Sequence[str]) -> int:
    operands = flags.pop("models")
    models, batch = batches.expand(operands, (".onnx", ".ort")), batches.is_batch(operands)
    baselines = _baseline_paths(models, flags.pop("output", None), batch)
    printer = Printer(flags, _read(list(models), flags), [] if batch else baselines.values())
    keywords = _audit_keywords(flags, printer, arguments, batch)

    def one(model: Path) -> Audit:
        if batch:
            with suppress(OSError):  # recording then says what is wrong with the path
                baselines[model].parent.mkdir(parents=True, exist_ok=True)
        audit = api.record(model, baselines[model], **keywords)
        printer.progress(f"wrote {baselines[model]}")
        return audit

    return batches.audit_each(list(models), one, printer, _template(flags), batch)


def verify(flags: Flags, arguments: Sequence[str]) -> int:
    operands = flags.pop("baselines")
    files, batch = list(batches.expand(operands, [_BASELINE])), batches.is_batch(operands)
    printer = Printer(
        flags, [*files, *_read([Path(flags["model"])] if "model" in flags else [], flags)]
    )
    keywords = _audit_keywords(flags, printer, arguments, batch)
    return batches.audit_each(
        files, lambda path: api.verify(path, **keywords), printer, _template(flags), batch
    )


def bisect(flags: Flags, arguments: Sequence[str]) -> int:
    printer = Printer(flags, _read([Path(flags["model"])], flags))
    found = api.bisect(**_keywords(flags, printer))
    printer.show(terminal.bisection_text(found))
    printer.write({"json": found.to_json})
    return 0


def env(flags: Flags, arguments: Sequence[str]) -> int:
    compared = [Path(path) for path in flags.pop("diff", ())]
    printer = Printer(flags, compared)
    if compared:
        if flags or printer.paths:
            raise EpauditError("--diff compares two saved files, and takes no other option")
        printer.show(
            terminal.differences_text(machine_differences(*map(saved.read_fingerprint, compared)))
        )
        return 0
    machine = api.fingerprint(**_keywords(flags, printer))
    if STDOUT not in printer.paths.values():
        printer.show(terminal.fingerprint_text(machine))
    printer.write(
        {"json": machine.to_json, "markdown": lambda: markdown.fingerprint_markdown(machine)}
    )
    return 0


def report(flags: Flags, arguments: Sequence[str]) -> int:
    files = list(batches.expand(flags.pop("audits"), [".json"]))
    if flags.keys().isdisjoint(("markdown", "html", "junit")):
        flags["markdown"] = STDOUT
    printer = Printer(flags, files)
    audits = [shareable(audit) for file in files for audit in saved.read_audits(file)]
    if flags.get("anonymize"):
        audits = [anonymous_audit(audit) for audit in audits]
    batches.write_reports(audits, {}, printer, _template(flags), True)
    return 0


def demo(flags: Flags, arguments: Sequence[str]) -> int:
    from epaudit.demo import examples

    printer = Printer(flags)
    with tempfile.TemporaryDirectory(prefix="epaudit-") as temporary:
        folder = Path(flags.get("keep", temporary))
        try:
            folder.mkdir(exist_ok="keep" not in flags)
        except OSError as error:
            raise EpauditError(
                f"cannot make {folder}: {error.strerror}; give a new folder"
            ) from error
        for example in examples():
            model = folder / f"{example.name}.onnx"
            model.write_bytes(example.model.SerializeToString())
            command = " ".join(
                ["$ epaudit compare", model.name, *(f"-t {t}" for t in example.targets)]
            )
            printer.show(f"{terminal.wrapped(example.story, '# ', '# ')}\n{command}\n")
            printer.show(terminal.audit_text(api.compare(model, targets=example.targets)) + "\n")
    printer.show("Now try your own: epaudit compare model.onnx\n")
    return 0


def cache(flags: Flags, arguments: Sequence[str]) -> int:
    clears, printer = flags["action"] == "clear", Printer(flags)
    entries = caches.clear_cache() if clears else caches.cached_entries()
    if entries:
        rows = [[entry.label, entry.kind, words.megabytes(entry.size)] for entry in entries]
        printer.show(terminal.table_text(words.Table(["entry", "kind", "size"], rows)) + "\n\n")
    total = words.megabytes(sum(entry.size for entry in entries))
    printer.show(f"{'Removed ' * clears}{total} in {cache_folder()}\n")
    return 0


def _template(flags: Flags) -> str:
    template: str = flags.get("template", markdown.TEMPLATES[0])
    markdown.check_template(template)
    return template


def _read(models: list[Path], flags: Flags) -> list[Path]:
    """The files that a command reads, which no output may replace."""
    files = [*models, *files_of([*flags.get("inputs", ()), *flags.get("outputs", ())])]
    if any(
        Path(flags[form]).is_file()
        for form in ("json", "markdown", "html", "junit")
        if form in flags
    ):
        for model in models:
            with suppress(EpauditError):
                files += load_model(model).data_files
    return files


def _keywords(flags: Flags, printer: Printer) -> Flags:
    parsed = {
        name: _PARSERS[name](value) if name in _PARSERS else value for name, value in flags.items()
    }
    return parsed | {"progress": printer.progress}


def _audit_keywords(
    flags: Flags, printer: Printer, arguments: Sequence[str], batch: bool = False
) -> Flags:
    for key in ("bundle", "save_inputs", "model") if batch else ():
        if key in flags:
            raise EpauditError(
                f"--{key.replace('_', '-')} is for one file; run the command for that file alone"
            )
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return _keywords(flags, printer) | {
        "command": join(["epaudit", *arguments]),
        "pictures": "html" in printer.paths,
    }


def _baseline_paths(models: dict[Path, Path], output: str | None, batch: bool) -> dict[Path, Path]:
    if output and not batch and not Path(output).is_dir():
        return dict.fromkeys(models, Path(output))
    folder = Path(output or ".")
    if folder.is_file() or folder.suffix == _BASELINE:
        raise EpauditError(f"several models make several baselines; give -o a folder, not {folder}")
    names = {model: inside.with_suffix(_BASELINE) for model, inside in models.items()}
    counts = Counter(names.values())  # exporters call every model model.onnx
    paths = {
        m: folder / (m.absolute().parent.name if counts[n] > 1 else "") / n
        for m, n in names.items()
    }
    if len(set(paths.values())) < len(paths):
        raise EpauditError("two models would share one baseline's name; record them one by one")
    return paths
