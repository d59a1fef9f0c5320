"""Where results go: files, or stdout, which then carries nothing else."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from epaudit.errors import EpauditError
from epaudit.files import check_destinations, write_text
from epaudit.report.words import printable

Flags = dict[str, Any]
STDOUT = "-"
_FORMATS = ("json", "markdown", "html", "junit")


class Printer:
    """Takes its own flags out of `flags`, and checks its paths before any work is done."""

    def __init__(
        self, flags: Flags, read: Iterable[Path] = (), written: Iterable[str | Path] = ()
    ) -> None:
        self.quiet, self.verbose = flags.pop("quiet", False), flags.pop("verbose", False)
        self.paths: dict[str, str] = {form: flags.pop(form) for form in _FORMATS if form in flags}
        others = [*written, *(flags[key] for key in ("bundle", "save_inputs") if key in flags)]
        on_stdout = [form for form, path in self.paths.items() if path == STDOUT]
        if on_stdout[1:]:
            raise EpauditError(
                f"--{' and --'.join(on_stdout)} both write to stdout; give one of them a file"
            )
        if STDOUT in others:
            raise EpauditError(
                "a bundle, a baseline or saved inputs cannot go to stdout; give a file"
            )
        self.files = [Path(path) for path in self.paths.values() if path != STDOUT]
        check_destinations([*self.files, *map(Path, others)], read)
        self._stream = sys.stderr if on_stdout else sys.stdout

    def progress(self, message: str) -> None:
        if not self.quiet:
            self.complain(message)

    def complain(self, message: str) -> None:
        sys.stderr.write(f"{printable(message)}\n")
        sys.stderr.flush()

    def show(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()

    def write(self, forms: Mapping[str, Callable[[], str]]) -> None:
        """Every file is tried, even after one has failed."""
        problems = []
        for form, path in self.paths.items():
            try:
                if path == STDOUT:
                    sys.stdout.buffer.write(forms[form]().encode())
                    sys.stdout.flush()
                else:
                    write_text(Path(path), forms[form]())
            except EpauditError as error:
                problems.append(error)
        if problems:
            raise problems[0]
