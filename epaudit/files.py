"""Where epaudit writes: users' output paths, and its own cache."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from epaudit.errors import EpauditError

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    import platformdirs

    folder = os.environ.get("EPAUDIT_CACHE_DIR") or platformdirs.user_cache_path("epaudit", False)
    return Path(folder).absolute()


def folder_size(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to fill. It takes the place of `path` only once it is whole."""
    in_place = path.exists() and not path.is_file()  # a device or a pipe, such as /dev/stdout
    final = path if in_place else path.resolve()
    unfinished = final if in_place else final.with_name(f".epaudit-{uuid.uuid4().hex[:8]}.part")
    try:
        yield unfinished
        if not in_place:
            unfinished.replace(final)
    except OSError as error:
        is_locked = isinstance(error, PermissionError)
        fix = "close any program that has it open" if is_locked else "free some space"
        raise EpauditError(
            f"cannot write {path}: {error.strerror or error}; {fix}, or give another path"
        ) from error
    finally:
        if not in_place and unfinished.exists():
            unfinished.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


def check_destinations(destinations: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse, before any work, paths that cannot be written or would replace an input."""
    read = {source.resolve() for source in sources}
    written: set[Path] = set()
    for path in destinations:
        if path.exists() and not path.is_file() and not path.is_dir():
            continue
        real = path.resolve()
        if real in read:
            raise EpauditError(f"{path} is read by this command; write to another path")
        if real in written:
            raise EpauditError(f"{path} is given for two outputs; give each its own path")
        if path.is_dir():
            raise EpauditError(f"{path} is a folder; give the name of a file to write")
        if not real.parent.is_dir():
            raise EpauditError(f"cannot write {path}: there is no folder {path.parent}; create it")
        if not os.access(real if real.exists() else real.parent, os.W_OK):
            raise EpauditError(f"cannot write {path}: permission denied; give another path")
        written.add(real)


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
