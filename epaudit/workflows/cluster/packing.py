"""A job with the files that it reads, for a machine that shares no disk with this one."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epaudit.backends.planning import engine_parts
from epaudit.base import replace
from epaudit.generation.downloads import fetched
from epaudit.generation.export import Export, open_model
from epaudit.inputs import sound
from epaudit.inputs.configs import CONFIGS, TOKENIZER, TOKENIZER_CONFIG, Configs
from epaudit.inputs.labels import FOLDERS, names_folders
from epaudit.inputs.sources import split_source
from epaudit.model.load import Model
from epaudit.workflows.batch.jobs import Job
from epaudit.workflows.gate import admitted
from epaudit.workflows.subject import open_original
from epaudit.workflows.upgrade.baseline import SUFFIX, read_document
from epaudit.workflows.upgrade.locating import locate_model

RECORDED = Path(f"recorded{SUFFIX}")  # where `record` writes, on the other machine


@dataclass
class Parcel:
    """`job` names its files by the keys of `files`, which are relative paths."""

    job: Job
    files: dict[str, Path] = field(default_factory=dict)

    def add(self, path: Path, members: Iterable[Path] = (), home: Path | None = None) -> Path:
        """The new name of a file or a folder. `members` keep their places below `home`."""
        path = _plain(path)
        cached = re.match("(.*)/models--[^/]+/snapshots/", path.as_posix())  # it tells the revision
        root = Path(cached[1]) if cached else _plain(home or path).parent
        members = list(members) or (path.rglob("*") if path.is_dir() else [path])
        top = Path(str(len(self.files)))
        for file in (_plain(each) for each in members if each.is_file()):
            self.files[(top / file.relative_to(root)).as_posix()] = file
        return top / path.relative_to(root)

    def add_model(self, model: Model, is_fed: bool) -> Path:
        """With its weights; and its configs, if it is an export or `is_fed` the user's data."""
        if not isinstance(model, Export):
            configs, names = Configs([model.path]), (*CONFIGS, TOKENIZER, TOKENIZER_CONFIG) * is_fed
            files = [model.path, *model.data_files, *filter(None, map(configs.find, names))]
            return self.add(model.path, files, configs.folders[-1])
        beside = [model.home / name for name in (*CONFIGS, TOKENIZER)]
        return self.add(model.path, [*model.data_files, *beside], model.home)

    def add_source(self, source: Any) -> Any:
        if isinstance(source, Mapping):
            return source
        name, path = split_source(source)
        return f"{name}=" * (name is not None) + self.add(path).as_posix()


def packed(job: Job, path: Path | None) -> tuple[Parcel, Model, Model | None]:
    """Also gives its model, which is at `path` unless `verify` is to find it, and the original."""
    options, parcel = job.options(), Parcel(job)
    against, keywords = options.against, {**job.keywords, "progress": None}
    if job.command == "verify":
        assert job.baseline
        document = read_document(job.baseline)
        admitted(document, options)  # so that a refusal comes once, and at once
        model, against = locate_model(job.baseline, document, path, against, job.allow_model_change)
    else:
        assert path
        model = open_model(fetched(path, options.generates), options.generates)
    if original := open_original(model, against):
        keywords["against"] = parcel.add_model(original, options.has_inputs)
    for key in {"inputs", "outputs"} & keywords.keys():
        keywords[key] = list(map(parcel.add_source, getattr(options, key)))
    if options.custom_ops:
        keywords["custom_ops"] = list(map(parcel.add, options.custom_ops))
    if options.engine:
        keywords["engine"] = [
            parcel.add(file).as_posix() + f":{precision}" * bool(precision) + f"@{env}" * bool(env)
            for file, precision, env in map(engine_parts, options.engine)
        ]
    for key in ("metric", "engine_cache"):
        if isinstance(value := keywords.get(key), str | os.PathLike):
            keywords[key] = parcel.add(Path(value))
    if tokenizer := options.tokenizer:
        home = tokenizer if tokenizer.is_dir() else tokenizer.parent
        files = [tokenizer, *(home / name for name in (*CONFIGS, TOKENIZER, TOKENIZER_CONFIG))]
        keywords["tokenizer"] = parcel.add(tokenizer, files, home)
    if names_folders(options):
        keywords["labels"] = FOLDERS
    elif isinstance(options.labels, str) and Path(options.labels).is_file():
        keywords["labels"] = parcel.add(Path(options.labels))
    hears = isinstance(model, Export) and model.setting("feature_size", "num_mel_bins")
    if options.prompt:
        keywords["prompt"] = [
            parcel.add(Path(each))
            if hears or (Path(each).suffix.lower() in sound.SUFFIXES and os.path.isfile(each))  # noqa: PTH113
            else each
            for each in options.prompt
        ]
    baseline = RECORDED if job.command == "record" else None
    if job.baseline and job.command != "record" and job.baseline.is_file():
        baseline = parcel.add(job.baseline)
    sent = parcel.add_model(model, options.has_inputs)
    parcel.job = replace(job, model=sent, baseline=baseline, keywords=keywords)
    return parcel, model, original


def _plain(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  # resolving it would leave a link's folder
