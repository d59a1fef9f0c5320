"""The commands. Each gives its exit code, and imports the library only once it is to run."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from click import argument, option

import epaudit
from epaudit.cli.flags import STDOUT, Command, Keywords, Output
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.options import ENV

_EXIT_CODES = (
    "Exit codes: 0 no fault; 1 a target diverged or failed; 2 unusable model, input or option; "
    "3 inconclusive: a target is unstable, or one that was asked for was not checked."
)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=f"Start with `epaudit demo`, or `epaudit compare model.onnx`.\n\n{_EXIT_CODES}",
)
@click.version_option(epaudit.__version__, message="epaudit %(version)s", help="Show the version.")
def app() -> None:
    """Audit ONNX Runtime's execution providers: rounding or a fault, and why?"""


command: Callable[..., Callable[[Callable[..., int]], Any]] = partial(app.command, cls=Command)


def _arguments() -> list[str]:
    """The command line, as it was typed."""
    return list(click.get_current_context().obj)


def _audit_all(name: Any, files: list[str], keywords: Keywords, *more: Any, **model: Any) -> int:
    """The reference's worker and a target's start while the library loads, one after the other."""
    from epaudit.runtime.launching import early_workers

    default = keywords.get("env", "")
    first = min(keywords.get("targets", ()), key=lambda spec: spec.startswith("cpu"), default="")
    with early_workers() as start:
        if "cluster" not in keywords:
            start(default, True)  # first, so that it has answered before a target's memory peaks
            importlib.import_module("epaudit.runtime.executor")  # as long as that one takes
            start(first.partition("@")[2] or default, False)
        from epaudit.cli.batches import audit_all

        return audit_all(name, files, keywords, _arguments(), *more, **model)


@command(epilog=_EXIT_CODES)
@argument("model")
def compare(model: str, keywords: Keywords, output: Output) -> int:
    """Judge a model on each provider, and explain its faults.

    MODEL is an .onnx or .ort file, a language or speech model's folder, any other folder of models,
    hf://OWNER/NAME[/PATH], or a suite (.toml).
    """
    return _audit_all("compare", [model], keywords, output)


@command(epilog=_EXIT_CODES, context_settings={"allow_interspersed_args": False})
@argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def run(program: list[str], keywords: Keywords, output: Output) -> int:
    """Audit what a Python application really runs.

    As in: epaudit run -- python app.py
    """
    from epaudit.cli import batches
    from epaudit.cli.display import showing_progress
    from epaudit.cli.printing import Printer
    from epaudit.report.terminal import program_text

    read = [Path(word) for word in program if os.path.isfile(word)]  # noqa: PTH113
    printer = Printer(output, read, filter(None, [keywords.get("bundle")]))
    ours = _arguments()[: -len(program[2:]) or None]  # the program's own may hold secrets
    keywords |= batches.shown([*ours, *["..."] * bool(program[2:])], output)
    with showing_progress(output.quiet, plain=True), printer.stdout_to_ourselves():
        found = epaudit.run(program, **keywords)
    try:
        printer.write(batches.reports(list(found.audits), found.errors, keywords, True))
    finally:
        printer.show(program_text(found, output.verbose))
    return found.exit_code


@command(epilog="Exit codes: 0 written and verified; 1 not repaired; 2 unusable.")
@argument("model")
@option("-o", "--output", "repaired", metavar="OUT", required=True, help="a new file, or folder")
def fix(model: str, repaired: str, keywords: Keywords, output: Output) -> int:
    """Write a repaired model, and check it on the target.

    MODEL is an .onnx file, or a language or speech model's folder.
    """
    from epaudit.cli.display import showing_progress
    from epaudit.cli.printing import Printer
    from epaudit.report.repair import repair_text

    printer = Printer(output, [Path(model)], [repaired])
    with showing_progress(output.quiet):
        repair = epaudit.fix(model, repaired, **keywords)
    printer.write({"json": repair.to_json})
    printer.show(repair_text(repair))
    return repair.exit_code


@command(epilog=_EXIT_CODES)
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("-o", "--output", "baseline", metavar="FILE", help="or a folder (default: NAME.epaudit)")
def record(models: list[str], baseline: str | None, keywords: Keywords, output: Output) -> int:
    """Compare, and save a baseline for verify.

    MODEL is as compare takes it.
    """
    return _audit_all("record", models, keywords, output, baseline)


@command(epilog=_EXIT_CODES)
@argument("files", metavar="FILE...", nargs=-1, required=True)
@option("--model", metavar="PATH", help="default: where it was, or beside the baseline")
@option("--allow-model-change", is_flag=True, help="accept a model with another hash")
@option("--baselines", metavar="DIR", help="of a suite, where record was given -o")
def verify(
    files: list[str], baselines: str | None, keywords: Keywords, output: Output, **model: Any
) -> int:
    """Run a baseline again: is an upgrade safe?

    FILE is a baseline, a folder of them, or a suite.
    """
    return _audit_all("verify", files, keywords, output, baselines, **model)


@command()
@argument("model")
@option("--good", metavar="VERSION", required=True)
@option("--bad", metavar="VERSION", required=True)
@option("--package", metavar="NAME", default="onnxruntime", help="--env adds to each release")
def bisect(model: str, keywords: Keywords, output: Output, **releases: Any) -> int:
    """Find the release that changed a result."""
    from epaudit.cli.display import showing_progress
    from epaudit.cli.printing import Printer
    from epaudit.report.terminal import bisection_text

    written = filter(None, [keywords.get("bundle")])
    printer = Printer(output, [Path(model)], written)
    with showing_progress(output.quiet):
        found = epaudit.bisect(model, **releases, **keywords)
    printer.write({"json": found.to_json})
    printer.show(bisection_text(found))
    return 0


@command()
@argument("audits", metavar="FILE...", nargs=-1, required=True)
@option("--check", is_flag=True, help="exit as the audits did")
def report(audits: list[str], check: bool, keywords: Keywords, output: Output) -> int:
    """Render saved audits; several make one table.

    FILE is from --json, or a folder of those. By default, Markdown goes to stdout.
    """
    from epaudit.cli import batches
    from epaudit.cli.printing import Printer
    from epaudit.files import visible
    from epaudit.report.anonymous import anonymous_audit
    from epaudit.report.outcome import concluded
    from epaudit.upgrade import gate

    paths = map(Path, audits)
    files = [file for p in paths for file in (visible(p, [".json"]) if p.is_dir() else [p])]
    printer = Printer(output if output != Output() else replace(output, markdown=STDOUT), files)
    saved = (audit for file in files for audit in epaudit.load_audits(file))
    found = concluded([gate.shown(audit) for audit in saved])
    if keywords.get("anonymize"):
        withheld = {f"file {n + 1}": "it is unusable" for n in range(len(found.errors))}
        found = concluded(list(map(anonymous_audit, found)), withheld)
    printer.write(batches.reports(list(found), found.errors, keywords, True))
    return found.exit_code if check else 0


@command()
@option("--env", metavar="ENV", help=ENV)
@option("--diff", metavar="A.json B.json", nargs=2, help="show what differs")
def env(env: str | None, diff: tuple[str, str] | None, output: Output) -> int:
    """Say why a provider does not start here.

    It also takes this machine's fingerprint. Without a file, --json and --markdown go to stdout.
    """
    from epaudit.cli.display import showing_progress
    from epaudit.cli.printing import Printer
    from epaudit.report import facts, markdown, saved, terminal

    printer = Printer(output, map(Path, diff or ()))
    if diff:
        if env or printer.paths:
            raise EpauditError("--diff compares two saved files, and takes no other option")
        machines = (saved.read_fingerprint(Path(path)) for path in diff)
        printer.show(terminal.differences_text(facts.machine_differences(*machines)))
        return 0
    with showing_progress(output.quiet):
        machine = epaudit.fingerprint(env)
    printer.write(
        {"json": machine.to_json, "markdown": lambda: markdown.fingerprint_markdown(machine)}
    )
    if STDOUT not in printer.paths.values():
        printer.show(terminal.fingerprint_text(machine))
    return 0


@command()
@option("--keep", metavar="DIR", help="leave the models in this new folder")
def demo(keep: str | None, output: Output) -> int:
    """Find and repair faults in small example models, offline."""
    from epaudit.cli.demo import show_demo

    show_demo(keep, output)
    return 0


@command()
@option("-t", "--target", metavar="PROVIDER", default="tensorrt", help="or cuda")
@option("--env", metavar="ENV", help=ENV)
@option("-o", "--output", "report", metavar="FILE", default="epaudit-selftest.md")
def selftest(target: str, env: str | None, report: str, output: Output) -> int:
    """Test epaudit against a real TensorRT."""
    from epaudit.cli.display import showing_progress
    from epaudit.cli.printing import Printer
    from epaudit.report.selftest import selftest_markdown, selftest_text
    from epaudit.selftest import selftest as tried

    printer = Printer(replace(output, markdown=report))
    with showing_progress(output.quiet):
        result = tried(target, env)
    printer.write({"markdown": lambda: selftest_markdown(result)})
    printer.show(selftest_text(result))
    printer.show(f"Please attach {report} to an issue in epaudit's tracker, whatever it says.\n")
    return 3 if not result.trials else int(not all(trial.holds for trial in result.trials))


@command()
@argument("action", type=click.Choice(["list", "clear"]), default="list")
def cache(action: str) -> int:
    """List or clear the cached environments and engines."""
    from epaudit.cli.printing import Printer
    from epaudit.files import cache_folder
    from epaudit.report import terminal, words
    from epaudit.runtime import caches

    clears, printer = action == "clear", Printer(Output())
    entries = caches.clear_cache() if clears else caches.cached_entries()
    if entries:
        rows = [[entry.label, entry.kind, words.megabytes(entry.size)] for entry in entries]
        printer.show(terminal.table_text(words.Table(["entry", "kind", "size"], rows)) + "\n\n")
    total = words.megabytes(sum(entry.size for entry in entries))
    printer.show(f"{'Removed ' * clears}{total} in {cache_folder()}\n")
    return 0
