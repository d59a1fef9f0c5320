"""Saves what the user asked to keep of a capture. Only they can read it."""

import os
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path

from epaudit.backends import read_values
from epaudit.base import EpauditError
from epaudit.base.files import replacing
from epaudit.inputs.saving import save_samples
from epaudit.model.load import Model
from epaudit.model.values import Values
from epaudit.programs.captured import CapturedSession
from epaudit.workflows.upgrade.baseline import SUFFIX

PRIVATE = 0o600


def prepare_folder(folder: Path) -> None:
    """Before the program runs. Files of an earlier run would be taken for this one's."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        earlier = [*folder.glob(f"*{SUFFIX}"), *folder.glob("*.inputs.npz")]
    except OSError as error:
        raise EpauditError(f"cannot make {folder}: {error.strerror}; give another path") from error
    if earlier or not os.access(folder, os.W_OK):
        problem = f"holds {earlier[0].name} already" if earlier else "cannot be written"
        raise EpauditError(f"{folder} {problem}; give a new folder, or empty that one")


def free_stem(name: str, folders: Collection[Path]) -> str:
    """A name for a session's files that nothing in the folders has."""
    stem, taken = Path(name).stem, {p.name for folder in folders for p in folder.iterdir()}
    names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    endings = ("", SUFFIX, ".inputs.npz")
    return next(each for each in names if taken.isdisjoint(each + end for end in endings))


def keep_calls(folder: Path, stem: str, session: CapturedSession, model: Model | None) -> None:
    """As `compare` takes them with --inputs and --outputs, beside a model that will not last."""
    if model and not (folder / stem).exists():
        copy_model(model, folder / stem)
    calls = [call for call in session.calls if call.outputs] or session.calls
    for side, file_of in (("inputs", session.inputs), ("outputs", session.outputs)):
        if files := [file for call in calls if (file := file_of(call)).exists()]:
            samples = map(_present, files)
            save_samples(path := folder / f"{stem}.{side}.npz", samples, len(files) > 1)
            path.chmod(PRIVATE)


def _present(file: Path) -> Values:
    return {name: value for name, value in read_values(file).items() if value is not None}


def copy_model(model: Model, folder: Path) -> Path:
    for file in (model.path, *model.data_files):
        (copy := folder / file.relative_to(model.path.parent)).parent.mkdir(0o700, True, True)
        with replacing(copy) as unfinished:
            shutil.copyfile(file, unfinished)
            unfinished.chmod(PRIVATE)
    return folder / model.path.name
