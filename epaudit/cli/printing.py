"""Where results go: files, or stdout, which then carries nothing else."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.text import Text

from epaudit import ledger
from epaudit.cli.flags import STDOUT, Output
from epaudit.errors import EpauditError
from epaudit.files import check_destinations, write_text

_FORMS = ("json", "markdown", "html", "junit")


class Printer:
    """Checks the paths before any work is done. `written` are the files that the library writes."""

    def __init__(
        self, output: Output, read: Iterable[Path] = (), written: Iterable[str | Path] = ()
    ) -> None:
        self.quiet, self.verbose = output.quiet, output.verbose
        self.paths = {f: path for f in _FORMS if (path := getattr(output, f)) is not None}
        others = list(written)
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
        ledger.will_read(read)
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
        """In colour on a terminal."""
        if self._stream.isatty() or os.environ.get("FORCE_COLOR"):
            from rich.console import Console

            console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
            console.print(text, end="", soft_wrap=True)
        else:
            self._stream.write(str(text))
            self._stream.flush()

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
