"""Writes the commands that a report suggests: to see a fault again, and to repair it."""

import itertools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from epaudit.backends import Runner
from epaudit.backends.values import dynamic_shapes
from epaudit.base.files import nearby
from epaudit.base.parsing import EVERY_OUTPUT
from epaudit.explain.finding import Check, Finding
from epaudit.judge import Case
from epaudit.options import Options
from epaudit.records import TargetResult

Flags = dict[str, Sequence[object]]
_IN_THE_MODEL = (  # the causes that a change of the model may remove
    *("range", "precision", "optimizer", "converter", "quantisation", "unknown"),
    *("ignored", "formula", "fusion"),
)
_PLAIN = (  # options with one value
    *("reference", "concurrency", "batch", "samples", "variation", "seed", "tokens"),
    *("image_scale", "image_resize", "image_layout", "image_channels"),
)
_USUAL = Options()


def command_for(runner: Runner, found: Finding, model: Path, each: Check, options: Options) -> str:
    """For a fault that epaudit's own inputs provoked; otherwise the audit's command does."""
    if not (found.provoked_by or found.judgement.variation) or not _is_on_disk(options):
        return ""
    flags = _flags(options)
    if provoked := found.provoked_by:
        shapes = dynamic_shapes(each.judgement.run.target, provoked.call)
        flags |= {"--variation": [provoked.variation.change], "--samples": [1], "--dim": []}
        flags["--shape"] = _shapes({name: shape for name, shape in shapes.items() if shape})
    needs_search = options.deep and (not provoked or found.kind == "shared")
    path = model.name if model.is_relative_to(runner.store.folder) else from_here(model)
    return _command(["compare", path, "-t", each.target.label], flags, options, bool(needs_search))


def repair_command(
    runner: Runner,
    case: Case,
    checks: Sequence[Check],
    results: Sequence[TargetResult],
    options: Options,
) -> str:
    """`fix` for the first target that a change of the model may help. It writes to a new name."""
    model = case.tested.source.path
    if model.is_relative_to(runner.store.folder) or not _is_on_disk(options):
        return ""
    for each, result in zip(checks, results, strict=True):
        is_open = result.decision == "beyond" or not (result.verdict.clean or result.decision)
        is_ours = case.tested.proto and not (each.is_given or each.target.engine)
        if is_open and is_ours and result.cause and result.cause.kind in _IN_THE_MODEL:
            target = each.target.spec.removesuffix(f"@{options.env}")
            words = ["fix", from_here(model), "-t", target]
            flags, labels = _flags(options), options.labels
            flags |= {
                "--labels": [labels and from_here(str(labels))],
                "--max-drop": [options.max_drop],
            }
            flags["-o"] = [
                next(n for n in _names(model, bool(case.script)) if not Path(n).exists())
            ]
            return _command(words, flags, options, bool(options.deep))
    return ""


def _names(model: Path, is_folder: bool) -> Iterator[str]:
    stem, suffix = (
        model.stem if model.is_file() else model.resolve().name,
        ".onnx" * (not is_folder),
    )
    return (f"{stem}.fixed{number or ''}{suffix}" for number in itertools.count())


def _is_on_disk(options: Options) -> bool:
    """Whether a command line can name its data."""
    given = (*options.inputs, *[options.labels] * (options.labels is not None))
    return all(isinstance(item, str | os.PathLike) for item in given)


def _flags(options: Options) -> Flags:
    """Those that make the same case and the same sessions."""
    flags: Flags = {
        "--against": [options.against and from_here(options.against)],
        "--env": [options.env and from_here(options.env)],
        "--custom-ops": options.custom_ops,
        "-O": [f"{key}={value}" for key, value in options.options.items()],
        "-S": [f"{key}={value}" for key, value in options.session.items()],
        "--inputs": [from_here(str(each)) for each in options.inputs],
        "--prompt": options.prompt,
        "--text-column": options.text_column,
        "--tokenizer": [options.tokenizer and from_here(options.tokenizer)],
        "--range": [f"{name}={low:g}:{high:g}" for name, (low, high) in options.ranges.items()],
        "--dim": [f"{name}={','.join(map(str, sizes))}" for name, sizes in options.dims.items()],
        "--shape": _shapes(options.shapes),
    }
    for name in _PLAIN:
        if (value := getattr(options, name)) != getattr(_USUAL, name):
            text = ":".join(map(str, value)) if isinstance(value, tuple) else str(value)
            flags[f"--{name.replace('_', '-')}"] = [text]
    for flag, limits in (("--atol", options.atol), ("--rtol", options.rtol)):
        flags[flag] = [f"{name}=" * (name != EVERY_OUTPUT) + str(limits[name]) for name in limits]
    return flags


def _shapes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]


def _command(words: list[str], flags: Flags, options: Options, deep: bool) -> str:
    given = (part for flag, values in flags.items() for v in values if v for part in (flag, str(v)))
    switches = ["--binding"] * bool(options.binding) + ["--deep"] * deep
    return shlex.join(["epaudit", *words, *given, *switches])


def from_here(text: str | Path) -> str:
    """A path that is near is made relative, so that no user's name must be taken out of it."""
    return str((nearby(text) if Path(text).is_absolute() else None) or text)
