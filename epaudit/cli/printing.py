"""Where results go: files, or stdout, which then carries nothing else."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.text import Text

from epaudit.base import EpauditError
from epaudit.base.files import StrPath, check_destinations, write_text
from epaudit.cli.flags import STDOUT, Line
from epaudit.records import Audit
from epaudit.report.html import audit_html
from epaudit.report.junit import audit_junit
from epaudit.report.markdown import audit_markdown, check_template
from epaudit.report.saved import audits_json

_FORMS = ("json", "markdown", "html", "junit")


class Printer:
    """Checks the paths before any work is done. `written` is a file that the library writes."""

    def __init__(self, line: Line, written: StrPath | Literal[False] | None = None) -> None:
        self.quiet, keywords = line.output.quiet, line.keywords
        self.paths = {f: path for f in _FORMS if (path := getattr(line.output, f)) is not None}
        self._template = keywords.get("template", "")
        check_template(self._template)
        others = [p for p in (written, keywords.get("bundle"), keywords.get("save_inputs")) if p]
        on_stdout = [form for form, path in self.paths.items() if path == STDOUT]
        if on_stdout[1:]:
            raise EpauditError(
                f"--{' and --'.join(on_stdout)} both write to stdout; give one of them a file"
            )
        if STDOUT in others:
            raise EpauditError(
                "a bundle, a baseline or saved inputs cannot go to stdout; give a file"
            )
        files = (path for path in self.paths.values() if path != STDOUT)
        check_destinations(map(Path, [*files, *others]))
        self._stream = sys.stderr if on_stdout else sys.stdout

    @contextmanager
    def stdout_to_ourselves(self) -> Iterator[None]:
        """While a report is to go to stdout, other programs' output goes to stderr."""
        kept = os.dup(1)
        os.dup2(2 if self._stream is sys.stderr else 1, 1)
        try:
            yield
        finally:
            os.dup2(kept, 1)
            os.close(kept)

    def show(self, text: Text | str) -> None:
        if self._stream.isatty() or os.environ.get("FORCE_COLOR"):
            console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
            console.print(text, end="", soft_wrap=True)
        else:
            self._stream.write(str(text))
            self._stream.flush()

    def write_audits(
        self, audits: list[Audit], errors: dict[str, str], several: bool = True
    ) -> None:
        """`errors` are those of the files that could not be audited."""
        self.write(
            {
                "json": lambda: audits_json(audits) if several else audits[0].to_json(),
                "markdown": lambda: audit_markdown(audits, self._template, errors=errors),
                "html": lambda: audit_html(audits, errors),
                "junit": lambda: audit_junit(audits, errors),
            }
        )

    def write(self, forms: Mapping[str, Callable[[], str]]) -> None:
        """Every file is tried, even after one has failed."""
        problems = []
        for form, path in sorted(self.paths.items(), key=lambda item: item[1] == STDOUT):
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
