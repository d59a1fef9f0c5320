"""Writes samples in forms that `--inputs` reads back."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from epaudit.base import EpauditError
from epaudit.base.files import replacing
from epaudit.model.values import Array, Values, in_numpy, name_of


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".json"):
        raise EpauditError(f"--save-inputs writes .npz or .json; rename {path}")


def save_samples(path: Path, samples: Iterable[Values], several: bool) -> None:
    with replacing(path) as unfinished:
        if path.suffix.lower() == ".npz":
            write_npz(unfinished, samples, several)
            return
        with unfinished.open("w", encoding="utf-8") as file:
            for number, sample in enumerate(samples):
                file.write(",\n" if number else "[")
                json.dump(sample, file, default=lambda array: array.tolist())
            file.write("]\n")


def write_npz(path: Path, samples: Iterable[Values], several: bool = False) -> None:
    """Not numpy.savez, which cannot take an array named `file` and drops `allow_pickle`."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, sample in enumerate(samples):
            for name, value in sample.items():
                if not isinstance(value, np.ndarray):
                    raise EpauditError(f"{name!r} is no tensor, so .npz cannot hold it; use .json")
                prefix = f"sample{number}/" if several else ""
                with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, _plain(value), allow_pickle=False)


def _plain(array: Array) -> Array:
    if name_of(array) == "string":
        return array.astype(str)
    return array if in_numpy(name_of(array)) else array.view(f"V{array.itemsize}")
