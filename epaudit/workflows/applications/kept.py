"""Saves what the user asked to keep of a capture. Only they can read it."""

import os
from collections.abc import Collection
from itertools import count
from pathlib import Path

import numpy as np

from epaudit.backends import read_values
from epaudit.base import EpauditError
from epaudit.inputs.saving import save_samples
from epaudit.model.load import Model
from epaudit.model.values import Values
from epaudit.programs import kept
from epaudit.programs.kept import PRIVATE, KeptSession, copy_private, save_session
from epaudit.workflows.upgrade.baseline import SUFFIX

_ENDINGS = (SUFFIX, ".inputs.npz", kept.SUFFIX)


def prepare_folder(folder: Path) -> None:
    """Before the program runs. Files of an earlier run would be taken for this one's."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        earlier = [file for ending in _ENDINGS for file in folder.glob(f"*{ending}")]
    except OSError as error:
        raise EpauditError(f"cannot make {folder}: {error.strerror}; give another path") from error
    if earlier or not os.access(folder, os.W_OK):
        problem = f"holds {earlier[0].name} already" if earlier else "cannot be written"
        raise EpauditError(f"{folder} {problem}; give a new folder, or empty that one")


def free_stem(name: str, folders: Collection[Path]) -> str:
    """A name for a session's files that nothing in the folders has."""
    stem, taken = Path(name).stem, {p.name for folder in folders for p in folder.iterdir()}
    names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    endings = ("", *_ENDINGS)
    return next(each for each in names if taken.isdisjoint(each + end for end in endings))


def keep_calls(folder: Path, stem: str, session: KeptSession, model: Model | None) -> None:
    """For --against; and as `compare` takes them with --inputs and --outputs.

    `model` is one that will not last.
    """
    if model and not (folder / stem).exists():
        copy_model(model, folder / stem)
    save_session(folder / f"{stem}{kept.SUFFIX}", session)
    calls = [call for call in session.calls if call.outputs] or session.calls
    for side in ("inputs", "outputs"):
        if files := [file for call in calls if (file := getattr(call, side))]:
            save_samples(
                path := folder / f"{stem}.{side}.npz", map(_tensors, files), len(files) > 1
            )
            path.chmod(PRIVATE)


def _tensors(file: Path) -> Values:
    return {n: value for n, value in read_values(file).items() if isinstance(value, np.ndarray)}


def copy_model(model: Model, folder: Path) -> Path:
    for file in (model.path, *model.data_files):
        copy_private(file, folder / file.relative_to(model.path.parent))
    return folder / model.path.name
