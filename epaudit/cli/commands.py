"""The commands. Each declares only the flags that are its own, and gives its exit code."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

import epaudit
from epaudit import api
from epaudit.backends import caches
from epaudit.base import EpauditError, replace
from epaudit.base.files import cache_folder, visible
from epaudit.cli.batches import audit_all
from epaudit.cli.demo import show_demo
from epaudit.cli.display import showing_progress
from epaudit.cli.flags import STDOUT, Line, Output, with_flags
from epaudit.cli.printing import Printer
from epaudit.cli.selftest import run_trials
from epaudit.options import ENV
from epaudit.report import tables, terminal, words
from epaudit.report.anonymous import anonymous_audit
from epaudit.report.facts import machine_differences
from epaudit.report.markdown import fingerprint_markdown
from epaudit.report.outcome import concluded
from epaudit.report.repair import repair_text
from epaudit.report.saved import read_fingerprint
from epaudit.report.selftest import selftest_markdown, selftest_text
from epaudit.report.terminal import program_text
from epaudit.workflows import gate

_EXIT_CODES = (
    "Exit codes: 0 no fault; 1 a target diverged, failed or lost over --max-drop; 2 unusable "
    "model, input or option; 3 inconclusive: a target is unstable, the labels are too few, or a "
    "target that was asked for was not checked."
)
Env = Annotated[str | None, Option("--env", metavar="ENV", help=ENV)]
ModelArgument = Annotated[str, Argument(metavar="MODEL")]
Files = Annotated[list[str], Argument(metavar="FILE...")]

app = Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=f"Start with `epaudit demo`, or `epaudit compare model.onnx`.\n\n{_EXIT_CODES}",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
command = partial(with_flags, app)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        sys.stdout.write(f"epaudit {epaudit.__version__}\n")
        raise Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Audit ONNX Runtime's execution providers: rounding or a fault, and why?"""


@command(epilog=_EXIT_CODES)
def compare(line: Line, model: ModelArgument) -> int:
    """Judge a model on each provider, and explain its faults.

    MODEL is an .onnx or .ort file, a language or speech model's folder, any other folder of models,
    hf://OWNER/NAME[/PATH], or a suite (.toml).
    """
    return audit_all("compare", [model], line)


@command(epilog=_EXIT_CODES, context_settings={"allow_interspersed_args": False})
def run(line: Line, program: Annotated[list[str], Argument(metavar="-- COMMAND...")]) -> int:
    """Audit what an application really runs, in any language.

    As in: epaudit run -- python app.py
    """
    printer = Printer(line)
    ours = line.arguments[: -len(program[2:]) or None]  # the program's own may hold secrets
    keywords = replace(line, arguments=[*ours, *["..."] * bool(program[2:])]).for_an_audit
    with showing_progress(line.output.quiet, plain=True), printer.stdout_to_ourselves():
        found = api.run(program, **keywords)
    try:
        printer.write_audits(list(found.audits), found.errors)
    finally:
        printer.show(program_text(found, line.output.verbose))
    return found.exit_code


@command(epilog="Exit codes: 0 written and verified; 1 not repaired; 2 unusable.")
def fix(
    line: Line,
    model: ModelArgument,
    repaired: Annotated[str, Option("-o", "--output", metavar="OUT", help="a new file, or folder")],
) -> int:
    """Write a repaired model, and check it on the target.

    MODEL is an .onnx file, or a language or speech model's folder.
    """
    printer = Printer(line, repaired)
    with showing_progress(line.output.quiet):
        repair = api.fix(model, repaired, **line.keywords)
    printer.write({"json": repair.to_json})
    printer.show(repair_text(repair))
    return repair.exit_code


@command(epilog=_EXIT_CODES)
def record(
    line: Line,
    models: Annotated[list[str], Argument(metavar="MODEL...")],
    baseline: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE", help="or a folder (default: NAME.epaudit)"),
    ] = None,
) -> int:
    """Compare, and save a baseline for verify.

    MODEL is as compare takes it.
    """
    return audit_all("record", models, line, baseline)


@command(epilog=_EXIT_CODES)
def verify(
    line: Line,
    files: Files,
    model: Annotated[
        str | None, Option(metavar="PATH", help="default: where it was, or beside the baseline")
    ] = None,
    allow_model_change: Annotated[
        bool, Option("--allow-model-change", help="accept a model with another hash")
    ] = False,
    baselines: Annotated[
        str | None, Option(metavar="DIR", help="of a suite, where record was given -o")
    ] = None,
) -> int:
    """Run a baseline again: is an upgrade safe?

    FILE is a baseline, a folder of them, or a suite.
    """
    return audit_all("verify", files, line, baselines, model, allow_model_change)


@command()
def bisect(
    line: Line,
    model: ModelArgument,
    good: Annotated[str, Option(metavar="VERSION")],
    bad: Annotated[str, Option(metavar="VERSION")],
    package: Annotated[
        str, Option(metavar="NAME", help="--env adds to each release")
    ] = "onnxruntime",
) -> int:
    """Find the release that changed a result."""
    printer = Printer(line)
    with showing_progress(line.output.quiet):
        found = api.bisect(model, good, bad, package=package, **line.keywords)
    printer.write({"json": found.to_json})
    printer.show(terminal.bisection_text(found))
    return 0


@command()
def report(
    line: Line,
    audits: Files,
    check: Annotated[bool, Option("--check", help="exit as the audits did")] = False,
) -> int:
    """Render saved audits; several make one table.

    FILE is from --json, or a folder of those. By default, Markdown goes to stdout.
    """
    files = [f for p in map(Path, audits) for f in (visible(p, [".json"]) if p.is_dir() else [p])]
    found = concluded([gate.shown(audit) for file in files for audit in api.load_audits(file)])
    if line.keywords.get("anonymize"):
        withheld = {f"file {n + 1}": "it is unusable" for n in range(len(found.errors))}
        found = concluded(list(map(anonymous_audit, found)), withheld)
    output = line.output if line.output != Output() else Output(markdown=STDOUT)
    Printer(replace(line, output=output)).write_audits(list(found), found.errors)
    return found.exit_code if check else 0


@command()
def env(
    line: Line,
    env: Env = None,
    diff: Annotated[
        tuple[str, str] | None, Option(metavar="A.json B.json", help="show what differs")
    ] = None,
) -> int:
    """Say why a provider does not start here.

    It also takes this machine's fingerprint. Without a file, --json and --markdown go to stdout.
    """
    printer = Printer(line)
    if diff:
        if env or printer.paths:
            raise EpauditError("--diff compares two saved files, and takes no other option")
        machines = (read_fingerprint(Path(path)) for path in diff)
        printer.show(terminal.differences_text(machine_differences(*machines)))
        return 0
    with showing_progress(line.output.quiet):
        machine = api.fingerprint(env)
    printer.write({"json": machine.to_json, "markdown": lambda: fingerprint_markdown(machine)})
    if STDOUT not in printer.paths.values():
        printer.show(terminal.fingerprint_text(machine))
    return 0


@command()
def demo(
    line: Line,
    keep: Annotated[
        str | None, Option(metavar="DIR", help="leave the models in this new folder")
    ] = None,
) -> int:
    """Find and repair faults in small example models, offline."""
    show_demo(keep, Printer(line))
    return 0


@command()
def selftest(
    line: Line,
    target: Annotated[
        str | None,
        Option("-t", "--target", metavar="PROVIDER", help="tensorrt, tensorrt-native or cuda"),
    ] = None,
    env: Env = None,
    report: Annotated[str, Option("-o", "--output", metavar="FILE")] = "epaudit-selftest.md",
) -> int:
    """Test epaudit against a real TensorRT."""
    printer = Printer(replace(line, output=replace(line.output, markdown=report)))
    with showing_progress(line.output.quiet):
        result = run_trials(target, env)
    printer.write({"markdown": lambda: selftest_markdown(result)})
    printer.show(selftest_text(result))
    printer.show(f"Please attach {report} to an issue in epaudit's tracker, whatever it says.\n")
    return 3 if not result.trials else int(not all(trial.holds for trial in result.trials))


@command()
def cache(line: Line, action: Annotated[Literal["list", "clear"], Argument()] = "list") -> int:
    """List or clear the cached environments and engines."""
    clears, printer = action == "clear", Printer(line)
    entries = caches.clear_cache() if clears else caches.cached_entries()
    if entries:
        rows = [[entry.label, entry.kind, words.megabytes(entry.size)] for entry in entries]
        printer.show(terminal.table_text(tables.Table(["entry", "kind", "size"], rows)) + "\n\n")
    total = words.megabytes(sum(entry.size for entry in entries))
    printer.show(f"{'Removed ' * clears}{total} in {cache_folder()}\n")
    return 0
