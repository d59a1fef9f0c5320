"""What a suite may write: its own kinds of file, under its own folder or the working folder."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from epaudit.backends import allowed
from epaudit.base import EpauditError, ledger


def check_suite_writes(
    suite: Path, keywords: Mapping[str, Any], flags: Mapping[str, Any], baseline: Path | None
) -> None:
    """`keywords` are one model's, and `flags` the command's own, which may point anywhere."""
    homes = suite.parent.resolve(), Path.cwd().resolve()
    files = {key: keywords.get(key) for key in ("bundle", "save_inputs")} | {"baseline": baseline}
    for key, path in (*files.items(), *_settings(keywords, flags)):
        if path and not any(map(path.resolve().is_relative_to, homes)):
            raise EpauditError(
                f"{suite}: {key} would write to {path}, outside the suite's folder and the working "
                "folder; give a path under one of those"
            )
        if path and key in files and path.is_file() and not _is_ours(key, path):
            raise EpauditError(
                f"{suite}: {key} would replace {path}, which is another kind of file; give another "
                "path, or remove it"
            )


def _settings(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    for table in ("options", "session"):
        for key, value in keywords.get(table, {}).items():
            if key not in (flags.get(table) or ()):
                name = key.partition(".")[2] if table == "options" else key
                yield from ((key, Path(path)) for path in allowed.written_by(name, str(value)))


@ledger.kept(apart=True)
def _is_ours(key: str, path: Path) -> bool:
    """Whether an earlier run may have written it. `record` looks at a baseline itself."""
    if key == "baseline" or not path.stat().st_size:
        return True
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return key == "save_inputs" and b'[{"' in b"".join(file.read(64).split())
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return "audit.json" in names if key == "bundle" else all(n.endswith(".npy") for n in names)
