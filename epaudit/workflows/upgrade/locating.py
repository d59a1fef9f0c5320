"""Finds the model of a baseline again, and the original that its answers are from."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from epaudit.base import EpauditError, hub, ledger
from epaudit.generation.downloads import fetched
from epaudit.generation.export import open_model
from epaudit.model.load import Model
from epaudit.records import ModelInfo
from epaudit.workflows import gate
from epaudit.workflows.upgrade.baseline import Baseline


def locate_model(
    path: Path, baseline: Baseline, given: Path | None, against: Path | None, may_differ: bool
) -> tuple[Model, Path | None]:
    """A changed model is a copy of the recorded one, if that is still to be found."""
    recorded, generates = baseline.audit, bool(baseline.prompts)
    places = _places(path, baseline.model_paths, recorded.model)
    if not (given or places):
        raise EpauditError(
            f"cannot find {recorded.model.name}, the model of {path}, where it was or beside "
            f"the baseline; give its path with --model{_download('--model', baseline.model_paths)}"
        )
    same = None if given or may_differ or not places[1:] else _with_hash(places, recorded.model)
    model = open_model(fetched(given or same or places[0], generates), generates)
    is_changed = not recorded.model.is_same(model.info)
    if is_changed and not may_differ:
        raise EpauditError(
            f"{model.path} is not the model that {path} recorded: its hash differs. Give the right "
            "one with --model, or add --allow-model-change if the change is intended"
        )
    if not (recorded.original or is_changed or against):
        return model, None
    source = recorded.original or recorded.model
    if recorded.original:
        places = _places(path, baseline.original_paths, source)
    original = _with_hash([against] if against else places, source)
    if not original and (recorded.original or against):
        raise EpauditError(
            f"{path} holds the answers of {source.name} (sha256 {source.sha256[:12]}); give that "
            f"very file with --against{_download('--against', baseline.original_paths)}"
        )
    return model, original


def _places(baseline: Path, recorded: tuple[str, ...], model: ModelInfo) -> list[Path]:
    """What is where it was, or beside the baseline."""
    places = list(gate.places(baseline, recorded, model.name))
    ledger.will_read(places)
    found = (p for p in places if os.path.isfile(p) or (model.graphs and os.path.isdir(p)))  # noqa: PTH112, PTH113
    return list({place.resolve(): place for place in found}.values())


def _download(flag: str, recorded: tuple[str, ...]) -> str:
    """A baseline starts no download by itself."""
    addresses = (each for each in recorded if hub.is_address(each) and each.isprintable())
    return "".join(f", or download it with {flag} {shlex.quote(each)}" for each in addresses)


def _with_hash(places: Sequence[Path], model: ModelInfo) -> Path | None:
    generates, split = bool(model.graphs), any("with_past" in name for name in model.graphs)
    paths = (fetched(place, generates) for place in places)
    return next((p for p in paths if model.is_same(open_model(p, generates, split).info)), None)
