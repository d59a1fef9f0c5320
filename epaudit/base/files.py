"""Where epaudit writes: users' output paths, and its own cache."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from epaudit.base import ledger
from epaudit.base.errors import EpauditError
from epaudit.base.scratch import part_folder, remove_abandoned_parts

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    folder = os.environ.get("EPAUDIT_CACHE_DIR") or platformdirs.user_cache_path("epaudit", False)
    return Path(folder).absolute()


def folder_size(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to fill. It takes the place of `path` only once it is whole."""
    try:
        if _is_stream(path):
            yield path
            return
        ledger.check(path)
        with part_folder((final := path.resolve()).parent) as folder:
            yield folder / "unfinished"
            (folder / "unfinished").replace(final)
        ledger.has_written(path)
    except OSError as error:
        is_locked = isinstance(error, PermissionError)
        fix = "close any program that has it open" if is_locked else "free some space"
        raise EpauditError(
            f"cannot write {path}: {error.strerror or error}; {fix}, or give another path"
        ) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


def check_destinations(destinations: Iterable[Path]) -> None:
    """Refuse, before any work, paths that cannot be written or would replace an input."""
    written: set[Path] = set()
    for path in (each for each in destinations if not _is_stream(each)):
        real = path.resolve()
        if real in written:
            raise EpauditError(f"{path} is given for two outputs; give each its own path")
        if path.is_dir():
            raise EpauditError(f"{path} is a folder; give the name of a file to write")
        if not real.parent.is_dir():
            raise EpauditError(f"cannot write {path}: there is no folder {path.parent}; create it")
        if not os.access(real if real.exists() else real.parent, os.W_OK):
            raise EpauditError(f"cannot write {path}: permission denied; give another path")
        written.add(real)
        remove_abandoned_parts(real.parent)
        ledger.will_write([path])


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, is written in place."""
    return path.exists() and not path.is_file() and not path.is_dir()


def nearby(path: StrPath, folder: StrPath = os.curdir) -> Path | None:
    """The way to it from `folder`. One that went further up would spell out the home folder."""
    try:
        relative = Path(os.path.relpath(path, folder))
    except ValueError:  # on another Windows drive
        return None
    return relative if relative.parts.count("..") <= 2 else None


def visible(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The files of these kinds at any depth, but for hidden ones."""
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    parts = {file: file.relative_to(folder).parts for file in files}
    if not (found := [f for f in files if not any(part.startswith(".") for part in parts[f])]):
        raise EpauditError(f"{folder} holds no {' or '.join(suffixes)} file; check the path")
    return found
