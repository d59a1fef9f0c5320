"""The files that lie beside a model from Hugging Face: its configs and its tokenizer."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from epaudit.base import EpauditError, hub

GENAI = "genai_config.json"
CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", GENAI)
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_OF_THE_WHOLE = ("architectures", "id2label", "label2id")  # whatever a part of the model says


class Configs:
    """Each file comes from the first of the places that has it. A place is a folder or a model."""

    def __init__(self, places: Iterable[Path]) -> None:
        self.folders = list(dict.fromkeys(folder for p in places for folder in _homes(p)))
        self._repositories: dict[str, hub.Repository | None] = {}

    def find(self, name: str) -> Path | None:
        """For a model from the hub, it is downloaded now."""
        files = [folder / name for folder in self.folders]
        for file in files:
            if file.is_file():
                return file
        for place in filter(None, map(hub.place_of, files)):
            if (repository := self._repository(place)) and place.path in repository.names:
                return repository.download(place.path)
        return None

    def _repository(self, place: hub.Place) -> hub.Repository | None:
        """The hub is asked once. None if it does not answer."""
        if (address := str(place._replace(path=""))) not in self._repositories:
            self._repositories[address] = None
            with suppress(EpauditError):
                self._repositories[address] = hub.Repository(address)
        return self._repositories[address]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_settings(filter(None, map(self.find, (TOKENIZER_CONFIG, *CONFIGS))))

    def setting(self, *names: str) -> Any:
        return first_set(self.settings, names)


def _homes(place: Path) -> Iterator[Path]:
    """Graphs often lie in a subfolder `onnx`."""
    yield (folder := place.absolute() if place.is_dir() else place.absolute().parent)
    if folder.name == "onnx":
        yield folder.parent


def first_set(settings: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The first of these keys that is set, since each family of models has its own."""
    return next((settings[name] for name in names if settings.get(name) is not None), None)


def read_settings(files: Iterable[Path]) -> dict[str, Any]:
    """onnxruntime-genai and multimodal models nest a decoder's keys. They come to the top."""
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, files):
        try:
            data = json.loads(file.read_bytes())
            if file.name == GENAI:
                data = {**data["model"], **data["model"]["decoder"]}
            nested = (data.get("text_config") or {}).items()
            settings |= data | {k: v for k, v in nested if v is not None and k not in _OF_THE_WHOLE}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise EpauditError(f"cannot read {file}: {error}; export the model again") from error
    return settings
