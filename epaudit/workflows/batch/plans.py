"""Turns what a command was given into its jobs: files, folders, suites and places on the hub."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from epaudit.base import EpauditError, ledger, replace
from epaudit.base.files import visible
from epaudit.generation.downloads import fetched
from epaudit.generation.export import find_export, folder_name, generates
from epaudit.options import Options, options_for, spellings
from epaudit.workflows.batch.destinations import check_suite_writes
from epaudit.workflows.batch.jobs import Command, Job, Model, named_files
from epaudit.workflows.batch.suites import read_suite
from epaudit.workflows.upgrade.baseline import SUFFIX

_FOR_ONE = ("bundle", "save_inputs", "against", "engine")


class Plan(Struct, frozen=True):
    """With `several`, the results are a list, even if it has only one."""

    jobs: tuple[Job, ...]
    several: bool
    cluster: str | None = None


def plan_jobs(
    command: Command,
    operands: Sequence[Model],
    keywords: Mapping[str, Any],
    baselines: Path | None = None,
    model: Model | None = None,
    allow_model_change: bool = False,
) -> Plan:
    """`baselines` is where `record` writes, or where a suite's are. `model` is verify's."""
    options = options_for(command, **keywords)
    keywords = {key: value for key, value in keywords.items() if key != "cluster"}
    jobs, several = list[Job](), len(operands) > 1
    for operand in operands:
        if not isinstance(operand, str | os.PathLike):
            jobs.append(Job(command, operand, None, keywords))
            continue
        path = fetched(Path(operand), options.generates)
        if path.suffix.lower() == ".toml" and not path.is_dir():
            jobs, several = [*jobs, *_of_suite(command, path, keywords, baselines)], True
            continue
        found = _baselines(path) if command == "verify" else _models(path, options.generates)
        several |= list(found) != [path]
        for file, name in found.items():
            job = Job(command, file, None, keywords, name=name.as_posix())
            jobs.append(replace(job, model=model, baseline=file) if command == "verify" else job)
    jobs = [replace(job, allow_model_change=allow_model_change) for job in _named_apart(jobs)]
    if command == "record":
        jobs = _with_baselines(jobs, baselines, several)
    if several or options.cluster:
        jobs = [replace(job, name=job.name or "model.onnx") for job in jobs]
        _check_several(options, model, several)
        for job in jobs:  # before the first one writes
            with suppress(EpauditError):  # a missing input only stops its own job
                ledger.will_read(named_files(options_for(command, **job.keywords), [job.model]))
        ledger.check()
        return Plan(tuple(jobs), True, options.cluster)
    return Plan((replace(jobs[0], name=""),), False)


def _check_several(options: Options, model: Model | None, several: bool) -> None:
    given = [key for key in _FOR_ONE[: None if several else 2] if getattr(options, key)]
    given += ["against"] * (options.source is not None)  # its code may read any file
    for key in [*given, *["model"] * bool(several and model is not None)]:
        one = "one file; run the command on that alone" if several else "one machine"
        raise EpauditError(f"--{key.replace('_', '-')} is for {one}")


def _models(path: Path, asked: bool) -> dict[Path, Path]:
    """Each with its name. An export is one model, wherever it lies."""
    if not path.is_dir() or asked or _is_export(path):
        return {path: Path(folder_name(path) if path.is_dir() else path.name)}
    files, found = visible(path, (".onnx", ".ort")), dict[Path, Path]()
    folders = {file.parent.parent if file.parent.name == "onnx" else file.parent for file in files}
    exports = [folder for folder in folders if folder != path and _is_export(folder)]
    for file in files:
        model = next((e for e in exports if file.parent in (e, e / "onnx")), file)
        found[model] = model.relative_to(path)
    return found


def _is_export(folder: Path) -> bool:
    try:
        return bool(find_export(folder))
    except EpauditError:  # its job will say what is wrong
        return generates({}, [file.name for file in folder.iterdir()])


def _baselines(path: Path) -> dict[Path, Path]:
    files = visible(path, [SUFFIX]) if path.is_dir() else [path]
    return {
        f: (f.relative_to(path) if path.is_dir() else Path(f.name)).with_suffix("") for f in files
    }


def _of_suite(
    command: Command, path: Path, keywords: Mapping[str, Any], baselines: Path | None
) -> Iterator[Job]:
    """The command's own keywords beat the suite's, and tables of settings are merged."""
    takes = spellings(Options, command)
    for entry in read_suite(path):
        own = {key: value for key, value in entry.keywords.items() if key in takes}
        for key, value in ((k, v) for k, v in keywords.items() if v is not None):
            is_table = isinstance(value, Mapping) and isinstance(own.get(key), Mapping)
            own[key] = {**own[key], **value} if is_table and key != "inputs" else value
        folder = baselines or path.with_suffix(".baselines")
        baseline = entry.baseline or folder / _baseline_name(entry.name)
        records = command == "record" and (entry.baseline or not baselines)
        asked = {key: own[key] for key in own.keys() & entry.keywords.keys()}
        check_suite_writes(path, asked, keywords, baseline if records else None)
        yield Job(command, entry.path, baseline, {"known": (), **own}, name=entry.name)


def _named_apart(jobs: list[Job]) -> list[Job]:
    """Exporters call every model model.onnx."""
    counts = Counter(job.name for job in jobs)

    def longer(job: Job) -> str:
        file = job.baseline if job.command == "verify" else job.model
        parent = Path(file).absolute().parent.name if isinstance(file, str | os.PathLike) else ""
        return f"{parent}/{job.name}"

    return [replace(job, name=longer(job)) if counts[job.name] > 1 else job for job in jobs]


def _baseline_name(name: str) -> str:
    return name.removesuffix(".onnx").removesuffix(".ort") + SUFFIX


def _with_baselines(jobs: list[Job], given: Path | None, several: bool) -> list[Job]:
    if given and not several and not given.is_dir():
        return [replace(jobs[0], baseline=given)]
    folder = given or Path()
    if folder.is_file() or folder.suffix == SUFFIX:
        raise EpauditError(f"several models make several baselines; give -o a folder, not {folder}")
    names = (job.name if several else Path(job.name or "model").name for job in jobs)
    paths = [
        job.baseline or folder / _baseline_name(name) for job, name in zip(jobs, names, strict=True)
    ]
    if len(set(paths)) < len(paths):
        raise EpauditError("two models would share one baseline's name; record them one by one")
    return [replace(job, baseline=path) for job, path in zip(jobs, paths, strict=True)]
