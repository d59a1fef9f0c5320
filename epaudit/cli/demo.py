"""Audits the example models, and repairs one, with the commands that would do the same."""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from epaudit import api
from epaudit.base import EpauditError
from epaudit.cli.display import showing_progress
from epaudit.cli.printing import Printer
from epaudit.model.examples import examples
from epaudit.records import Audit
from epaudit.report.repair import repair_text
from epaudit.report.terminal import audit_text, wrapped


def show_demo(keep: str | None, printer: Printer) -> None:
    """The models are left in the folder `keep`, if that is given."""
    with tempfile.TemporaryDirectory(prefix="epaudit-") as temporary:
        try:
            (folder := Path(keep or temporary)).mkdir(exist_ok=not keep)
        except OSError as error:
            raise EpauditError(
                f"cannot make {keep}: {error.strerror}; give a new folder"
            ) from error
        with chdir(folder):
            for example in examples():
                (model := Path(f"{example.name}.onnx")).write_bytes(
                    example.model.SerializeToString()
                )
                words = " ".join([model.name, *(f"-t {target}" for target in example.targets)])
                printer.show(wrapped(example.story, "# ", "# ") + f"\n$ epaudit compare {words}\n")
                with showing_progress(printer.quiet or not sys.stderr.isatty()):
                    audit = api.compare(model, targets=example.targets)
                assert isinstance(audit, Audit)
                printer.show(audit_text(audit) + "\n")
                if example.repaired and audit.exit_code:
                    printer.show(f"$ epaudit fix {words} -o {example.repaired}\n")
                    with showing_progress(printer.quiet or not sys.stderr.isatty()):
                        repair = api.fix(model, example.repaired, targets=example.targets)
                    printer.show(repair_text(repair) + "\n")
    printer.show("Now try your own: epaudit compare model.onnx\n")
