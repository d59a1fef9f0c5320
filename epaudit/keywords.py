"""The keyword arguments of the Python functions. Each is a flag of the command line too."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from epaudit.audit.options import DEFAULT_BUDGET, DEFAULT_TIMEOUT, Options
from epaudit.files import StrPath
from epaudit.model.inputs.request import ImageOptions, InputRequest, Source
from epaudit.verdict.limits import EVERY_OUTPUT, Limits

Sources = Source | Sequence[Source]


class RunKeywords(TypedDict, total=False):
    targets: str | Sequence[str]
    env: StrPath | None
    options: Mapping[str, object]  # {"cuda.device_id": 1}
    atol: float | Mapping[str, float]
    rtol: float | Mapping[str, float]
    timeout: float
    custom_ops: Sequence[StrPath]
    progress: Callable[[str], None] | None


class ReportKeywords(RunKeywords, total=False):
    engine_cache: StrPath | None
    fresh: bool
    explain: bool
    explain_budget: float
    bundle: StrPath | None
    anonymize: bool
    template: str
    pictures: bool
    command: str  # shown in reports, as the way to repeat the audit


class CaseKeywords(RunKeywords, total=False):
    shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, int | Sequence[int]]
    ranges: Mapping[str, tuple[float, float]]
    samples: int | None
    seed: int
    image_scale: str
    image_resize: str
    image_layout: str
    image_channels: str
    reference: str
    fp16: bool
    tf32: bool | None


class CompareKeywords(CaseKeywords, ReportKeywords, total=False):
    outputs: Sources | None
    outputs_precision: str
    save_inputs: StrPath | None


def to_options(given: CompareKeywords, allowed: type, inputs: Sources | None = None) -> Options:
    for unknown in given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown!r}")
    targets, env, cache = given.get("targets", ()), given.get("env"), given.get("engine_cache")
    images = {
        key.removeprefix("image_"): str(v) for key, v in given.items() if key.startswith("image_")
    }
    request = InputRequest(
        sources=source_list(inputs),
        shapes=given.get("shapes", {}),
        dims={
            name: n if isinstance(n, Sequence) else [n] for name, n in given.get("dims", {}).items()
        },
        ranges=given.get("ranges", {}),
        samples=given.get("samples"),
        seed=given.get("seed", 0),
        images=ImageOptions(**images),
    )
    return Options(
        targets=[targets] if isinstance(targets, str) else targets,
        env=None if env is None else str(env),
        reference=given.get("reference", "cpu"),
        provider_options={key: str(value) for key, value in given.get("options", {}).items()},
        fp16=given.get("fp16", False),
        tf32=given.get("tf32"),
        engine_cache=Path(cache) if cache else None,
        fresh=given.get("fresh", False),
        inputs=request,
        outputs=source_list(given.get("outputs")),
        outputs_precision=given.get("outputs_precision", "fp32"),
        limits=Limits(_by_output(given.get("atol", {})), _by_output(given.get("rtol", {}))),
        explain=given.get("explain", True),
        explain_budget=given.get("explain_budget", DEFAULT_BUDGET),
        timeout=given.get("timeout", DEFAULT_TIMEOUT),
        custom_ops=[Path(library).absolute() for library in given.get("custom_ops", ())],
        pictures=given.get("pictures", False),
        command=given.get("command", ""),
    )


def source_list(sources: Sources | None) -> Sequence[Source]:
    if sources is None:
        return []
    return sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]


def _by_output(limit: float | Mapping[str, float]) -> Mapping[str, float]:
    return limit if isinstance(limit, Mapping) else {EVERY_OUTPUT: limit}
