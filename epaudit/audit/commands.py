"""Writes the command that shows a fault again."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from epaudit.audit.checking import Check
from epaudit.case.case import Case
from epaudit.core.stored import shapes_in
from epaudit.explain.investigation import Explanation
from epaudit.files import nearby
from epaudit.model.load import Model
from epaudit.options import Options


def command_for(
    found: Explanation, model: Model, case: Case, check: Check, options: Options
) -> str:
    """For a fault that epaudit's own inputs provoked; otherwise the audit's command does."""
    sources = [os.fspath(each) for each in options.inputs if isinstance(each, str | os.PathLike)]
    if not (found.trigger or found.shown.fault.variation) or len(sources) < len(options.inputs):
        return ""
    is_ours = model.path.is_relative_to(case.executor.store.folder)
    path = model.path.name if is_ours else _from_here(model.path)
    words = ["epaudit", "compare", path, "-t", check.target.label]
    flags: dict[str, Sequence[object]] = {
        "--against": [options.against and _from_here(options.against)],
        "--env": [options.env and _from_here(options.env)],
        "--reference": [options.reference] * (options.reference != "cpu"),
        "--custom-ops": options.custom_ops,
        "-O": [f"{key}={value}" for key, value in options.options.items()],
        "-S": [f"{key}={value}" for key, value in options.session.items()],
        "--concurrency": [options.concurrency],
        "--inputs": list(map(_from_here, sources)),
        "--range": [f"{name}={low:g}:{high:g}" for name, (low, high) in options.ranges.items()],
        "--seed": [options.seed],
    }
    shapes, dynamic = dict(options.shapes), check.judgement.run.configuration.dynamic
    if found.trigger:
        sizes = shapes_in(found.trigger.answered.call.inputs)
        shapes = {name: shape for name, shape in sizes.items() if name in dynamic and shape}
        flags |= {"--variation": [found.trigger.answered.variation.change], "--samples": [1]}
    else:
        flags["--dim"] = [f"{n}={','.join(map(str, sizes))}" for n, sizes in options.dims.items()]
    flags["--shape"] = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    words += [
        part for flag, values in flags.items() for v in values if v for part in (flag, str(v))
    ]
    needs_search = options.deep and (not found.trigger or found.ruling.side == "reference")
    return shlex.join(
        words + ["--binding"] * bool(options.binding) + ["--deep"] * bool(needs_search)
    )


def _from_here(text: str | Path) -> str:
    """A path that is near is made relative, so that no user's name must be taken out of it."""
    return str((nearby(text) if Path(text).is_absolute() else None) or text)
