"""Counts for the tasks whose answer is a class, a direction or a label for each row or pixel."""

from dataclasses import dataclass

import numpy as np

from epaudit.model.values import Array

_SAME_COSINE = 0.99


@dataclass
class Classes:
    """Top-1, over any number of samples."""

    noun: str = "row"
    rows: int = 0
    moved: int = 0
    margin: float | None = None  # the widest lead of the reference's choice over the target's

    @property
    def changed(self) -> bool:
        return bool(self.moved)

    def __str__(self) -> str:
        rows = f"{self.rows:,} {self.noun}{'s' * (self.rows != 1)}"
        if not self.moved:
            return f"the same top-1 in {rows}"
        widest = f", where the best led the second by {'at most ' * (self.moved > 1)}"
        widest += f"{self.margin or 0:.2g}"
        return f"top-1 changed in {self.moved:,} of {rows}{widest * (self.margin is not None)}"

    def add(self, expected: Array, got: Array) -> None:
        """Take in scores as [rows, classes], or labels as [rows]."""
        self.rows += len(expected)
        if expected.ndim == 1:
            self.moved += int((expected != got).sum())
            return
        choice = got.argmax(1)
        moved = np.flatnonzero((choice != expected.argmax(1)) | np.isnan(got.max(1)))
        leads = expected[moved].max(1, initial=-np.inf) - expected[moved, choice[moved]]
        self.moved += moved.size
        self.margin = max(self.margin or 0, float(np.nan_to_num(leads).max(initial=0)))


@dataclass
class Embeddings:
    """Directions, over any number of samples."""

    noun: str = "embedding"
    rows: int = 0
    turned: int = 0
    lowest: float = 1.0

    @property
    def changed(self) -> bool:
        return bool(self.turned)

    def __str__(self) -> str:
        rows = f"{self.rows:,} {self.noun}{'s' * (self.rows != 1)}"
        lowest = f"{np.floor(self.lowest * 1e6) / 1e6:.6f}"
        if not self.turned:
            return f"cosine {lowest} or more in {rows}"
        return f"cosine under {_SAME_COSINE} in {self.turned:,} of {rows}, down to {lowest}"

    def add(self, expected: Array, got: Array) -> None:
        """Take in vectors as [rows, width]."""
        sides = (expected, got), (expected, expected), (got, got)
        both, first, second = (np.einsum("ij,ij->i", *pair, dtype=np.float64) for pair in sides)
        cosines = np.where(first + second == 0, 1, np.nan_to_num(both / np.sqrt(first * second)))
        self.rows += len(expected)
        self.turned += int((cosines < _SAME_COSINE).sum())
        self.lowest = float(cosines.min(initial=self.lowest))


@dataclass
class Mask:
    """Pixels, over any number of samples. Label 0 is the background."""

    pixels: int = 0
    moved: int = 0
    shared: int = 0
    covered: int = 0

    @property
    def changed(self) -> bool:
        return bool(self.moved)

    def __str__(self) -> str:
        if not self.moved:
            return f"the same mask{', which is empty' * (not self.covered)}"
        overlap = np.floor(1e4 * self.shared / self.covered) / 1e4
        return (
            f"the mask changed in {self.moved:,} of {self.pixels:,} pixels; overlap {overlap:.4f}"
        )

    def add(self, expected: Array, got: Array) -> None:
        """Take in a label for each pixel."""
        differs, covered = expected != got, (expected != 0) | (got != 0)
        self.pixels += expected.size
        self.moved += int(differs.sum())
        self.covered += int(covered.sum())
        self.shared += int((covered & ~differs).sum())
