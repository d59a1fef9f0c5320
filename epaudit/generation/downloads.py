"""Downloads what an audit of an address on the hub needs, and no more."""

import posixpath
from collections.abc import Iterable
from pathlib import Path

from epaudit.base import EpauditError, hub, listed, suggestion
from epaudit.generation.export import generates, graph_names
from epaudit.inputs.configs import CONFIGS, TOKENIZER, read_settings
from epaudit.model.load import data_names

_MOST_MODELS = 20  # of a folder whose models are audited one by one


def fetched(path: Path, asked: bool = False) -> Path:
    """A file or a folder on this machine. With `asked`, the user has said that it generates."""
    if not hub.is_address(path):
        return path
    repository = hub.Repository(path.as_posix())
    wanted, names = repository.place.path, repository.names
    models = [name for name in names if name.endswith((".onnx", ".ort"))]
    inside = [name for name in models if f"{name}/".startswith(f"{wanted}/".lstrip("/"))]
    if not inside:
        advice = suggestion(wanted, models) or f"it has {listed(models)}"
        raise EpauditError(
            f"{repository.place._replace(revision='')} is no ONNX model, and holds none; "
            + (advice if models else "export it first, as `optimum-cli export onnx` does")
        )
    if wanted in models and not asked:
        return _graphs(repository, [wanted])[0]
    folder = posixpath.dirname(wanted) if wanted in models else wanted
    if not any(posixpath.dirname(name) == folder for name in inside):
        folder = posixpath.join(folder, "onnx")
    beside = [posixpath.basename(name) for name in names if posixpath.dirname(name) == folder]
    home = folder
    if posixpath.basename(folder) == "onnx" and set(beside).isdisjoint((*CONFIGS, TOKENIZER)):
        home = posixpath.dirname(folder)
    configs = [n for n in (posixpath.join(home, name) for name in CONFIGS) if n in names]
    settings = read_settings(map(repository.download, configs))
    loop = graph_names(beside, settings, posixpath.basename(wanted) * (wanted in models))
    if loop and (asked or generates(settings, beside)):
        if (tokenizer := posixpath.join(home, TOKENIZER)) in names:
            repository.download(tokenizer)
        decoder = _graphs(repository, [posixpath.join(folder, name) for name in loop.values()])[-1]
        return decoder if wanted in models else decoder.parent
    if not wanted and "model.onnx" in beside:  # the others are its variants
        return _graphs(repository, [posixpath.join(folder, "model.onnx")])[0]
    if len(inside) > _MOST_MODELS:
        raise EpauditError(
            f"{path} holds {len(inside)} models, over the limit of {_MOST_MODELS}; add the path "
            f"of one, such as /{inside[0]}"
        )
    first = _graphs(repository, inside)[0]
    return first.parents[inside[0].count("/")] / wanted


def _graphs(repository: hub.Repository, names: Iterable[str]) -> list[Path]:
    """Each with the files of its weights."""
    files = []
    for name in names:
        files.append(repository.download(name))
        for data in (posixpath.join(posixpath.dirname(name), n) for n in data_names(files[-1])):
            if data in repository.names:
                hub.bring_beside(files[-1], repository.download(data))
    return files
