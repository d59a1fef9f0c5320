"""Writes the command that shows a fault again."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from epaudit.backends import Runner
from epaudit.backends.values import dynamic_shapes
from epaudit.base.files import nearby
from epaudit.explain.finding import Check, Finding
from epaudit.options import Options


def command_for(runner: Runner, found: Finding, model: Path, each: Check, options: Options) -> str:
    """For a fault that epaudit's own inputs provoked; otherwise the audit's command does."""
    sources = [os.fspath(item) for item in options.inputs if isinstance(item, str | os.PathLike)]
    if not (found.provoked_by or found.judgement.variation) or len(sources) < len(options.inputs):
        return ""
    path = model.name if model.is_relative_to(runner.store.folder) else from_here(model)
    words = ["epaudit", "compare", path, "-t", each.target.label]
    flags: dict[str, Sequence[object]] = {
        "--against": [options.against and from_here(options.against)],
        "--env": [options.env and from_here(options.env)],
        "--reference": [options.reference] * (options.reference != "cpu"),
        "--custom-ops": options.custom_ops,
        "-O": [f"{key}={value}" for key, value in options.options.items()],
        "-S": [f"{key}={value}" for key, value in options.session.items()],
        "--concurrency": [options.concurrency],
        "--inputs": list(map(from_here, sources)),
        "--prompt": options.prompt,
        "--text-column": options.text_column,
        "--tokenizer": [options.tokenizer and from_here(options.tokenizer)],
        "--batch": [options.batch],
        "--range": [f"{name}={low:g}:{high:g}" for name, (low, high) in options.ranges.items()],
        "--seed": [options.seed],
    }
    shapes = dict(options.shapes)
    if provoked := found.provoked_by:
        shapes = {
            n: s for n, s in dynamic_shapes(each.judgement.run.target, provoked.call).items() if s
        }
        flags |= {"--variation": [provoked.variation.change], "--samples": [1]}
    else:
        flags["--dim"] = [f"{n}={','.join(map(str, sizes))}" for n, sizes in options.dims.items()]
    flags["--shape"] = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    words += [
        part for flag, values in flags.items() for v in values if v for part in (flag, str(v))
    ]
    needs_search = options.deep and (not provoked or found.kind == "shared")
    return shlex.join(
        words + ["--binding"] * bool(options.binding) + ["--deep"] * bool(needs_search)
    )


def from_here(text: str | Path) -> str:
    """A path that is near is made relative, so that no user's name must be taken out of it."""
    return str((nearby(text) if Path(text).is_absolute() else None) or text)
