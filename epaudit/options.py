"""All that a user can ask of an audit. A field is a keyword of the library, and a flag too."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from epaudit.base import EpauditError, parsing, suggestion
from epaudit.base.files import StrPath
from epaudit.base.progress import Listener
from epaudit.base.user_code import metric_in

Source = StrPath | Mapping[str, Any]
Sources = Source | Sequence[Source]

ENV = "a Python executable, an environment's folder, or pip requirements"
MAX_CONCURRENCY, MAX_TOKENS = 64, 4096
DEFAULT_DROP = 0.01

# The commands that take an option.
_ON_FILES = ("compare", "record", "verify", "bisect", "fix")
_ALL = (*_ON_FILES, "run")
_AUDITS = ("compare", "record", "verify", "bisect", "run")
_SAMPLING = ("compare", "record", "bisect", "fix")
_REPORTING = ("compare", "record", "verify", "run")
_COMPARING = ("compare", "record")
_IN_SUITES = (*_COMPARING, "verify")


@dataclass(frozen=True)
class KnownFault:
    """A fault that a team has accepted. The last three fields, where given, say which one."""

    target: str
    reason: str
    nodes: tuple[str, ...] = ()  # its culprit has one of these
    cause: str = ""  # the kind
    symptom: str = ""


class Spelling(Struct, frozen=True):
    """How one option is given."""

    flag: str  # as `-t --target TARGET`; empty where only the library has it
    help: str
    group: str
    commands: Collection[str]
    kind: type  # of the flag's value; `list` where it can be repeated
    parse: Callable[[Any], Any] | None  # from what the command line gives to what Python would
    convert: Callable[[Any], Any] | None  # from what Python gives to the field's type


def option(
    default: Any,
    flag: str = "",
    help: str = "",
    *,
    group: str = "",
    commands: Collection[str] = _ALL,
    kind: type = str,
    parse: Callable[[Any], Any] | None = None,
    convert: Callable[[Any], Any] | None = None,
) -> Any:
    """A dataclass field with its `Spelling`."""
    kind = list if parse else type(default) if isinstance(default, int | float) else kind
    spelling = Spelling(flag, help, group, commands, kind, parse, convert)
    return field(default_factory=lambda: default, metadata={"spelling": spelling})


def spellings(holder: Any, command: str) -> dict[str, Spelling]:
    """Of the fields of a dataclass of options that `command` takes."""
    found = {each.name: each.metadata["spelling"] for each in fields(holder)}
    return {name: spelling for name, spelling in found.items() if command in spelling.commands}


def _several(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, str | os.PathLike | Mapping) else tuple(given)


def _setting(value: Any) -> str:
    """As -S spells it."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{size}" for name, size in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(sorted(map(str, value)))
    if hasattr(type(value), "__members__"):
        return str(value.name)
    return str(int(value) if isinstance(value, bool) else value)


def _labels(given: Any) -> str | list[Any]:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return list(given.tolist() if hasattr(given, "tolist") else given)


def _by_output(limit: float | Mapping[str, float]) -> Mapping[str, float]:
    return limit if isinstance(limit, Mapping) else {parsing.EVERY_OUTPUT: limit}


_target = partial(option, group="Targets")
_input = partial(option, group="Inputs (those not given are generated)", commands=_SAMPLING)
_loop = partial(option, group="Generation", commands=(*_COMPARING, "fix"))
_verdict = partial(option, group="Verdict")
_capture = partial(option, group="Capture", commands=("run",))
_repair = partial(option, group="Repair", commands=("fix",))
report_option = partial(option, group="Reports", commands=_REPORTING)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `compare`, `record`, `run` and the others, as the code uses them."""

    # fmt: off
    targets: Sequence[str] = _target(
        (), "-t --target TARGET", "PROVIDER[:PRECISION][@ENV], as cuda:tf32 or "
        "cpu@onnxruntime==1.20.1; repeatable (default: every provider, or those recorded)",
        parse=list, convert=_several)
    env: str | None = _target(
        None, "--env ENV", f"where the reference and targets without @ run: {ENV}",
        commands=_ON_FILES, convert=os.fspath)
    fp16: bool = _target(False, "--fp16", "add fp16 targets",
        commands=(*_COMPARING, "bisect", "run"))
    tf32: bool | None = _target(
        None, "--tf32/--no-tf32", "keep only the targets with TF32 on, or off",
        commands=_SAMPLING, kind=bool)
    options: Mapping[str, str] = _target(
        {}, "-O --option PROVIDER.KEY=VALUE", "a provider option",
        parse=partial(parsing.parse_pairs, "-O", "PROVIDER.KEY=VALUE"),
        convert=lambda given: {key: str(value) for key, value in given.items()})
    session: Mapping[str, str] = _target(
        {}, "-S --session KEY=VALUE",
        "a SessionOptions attribute, disabled_optimizers=A,B, or a config entry",
        commands=_ON_FILES, parse=partial(parsing.parse_pairs, "-S", "KEY=VALUE"),
        convert=lambda given: {key: _setting(value) for key, value in given.items()})
    binding: bool | None = _target(
        None, "--binding/--no-binding", "run through IO binding, on fixed device buffers",
        commands=_ON_FILES, kind=bool)
    concurrency: int | None = _target(
        None, "--concurrency N", "threads that call each session at once", commands=_ON_FILES,
        kind=int)
    reference: str | None = _target(
        None, "--reference TARGET", "default: cpu, without graph optimisation")
    recorded_env: str | None = _target(
        None, "--recorded-env ENV", "one with the recorded release (default: that is installed)",
        commands=("verify",), convert=os.fspath)
    against: Path | None = _target(
        None, "--against ORIGINAL", "what MODEL was made from: an .onnx file, SOURCE.py[@ENV] or "
        "a .pt2 file; in run, the folder that another program's --keep saved",
        commands=(*_COMPARING, "verify", "fix", "run"), convert=Path)
    source: Any = option(None, commands=())  # what `against` gave, if that is no ONNX model
    engine: Sequence[str] = _target(
        (), "--engine FILE[:PRECISION][@ENV]", "a TensorRT engine built from MODEL; repeatable",
        commands=_IN_SUITES, parse=list,
        convert=lambda given: tuple(map(os.fspath, _several(given))))
    custom_ops: tuple[Path, ...] = _target(
        (), "--custom-ops LIBRARY", "a library of custom operators", commands=_ON_FILES,
        parse=list, convert=lambda given: tuple(Path(item).absolute() for item in _several(given)))
    engine_cache: Path | None = _target(
        None, "--engine-cache DIR", "audit a TensorRT or OpenVINO cache, on a copy",
        commands=(*_COMPARING, "verify"), convert=Path)
    fresh: bool = _target(
        False, "--fresh", "build engines again, without epaudit's cache", commands=_REPORTING)
    latency: bool = _target(
        False, "--latency", "time each target alone, which takes longer", commands=("compare",))
    cluster: str | None = _target(
        None, "--cluster ADDRESS", "run on each kind of machine in a Ray cluster",
        commands=_IN_SUITES)
    timeout: float = _target(900.0, "--timeout SECONDS", "for one build or run (default: 900)")

    inputs: Sequence[Source] = _input(
        (), "--inputs [NAME=]PATH",
        ".npz, .npy, .pb, .bin, .json, .safetensors, .py, text or a table (.txt, .csv, .tsv, "
        ".jsonl), a picture, a sound or a folder; repeatable",
        parse=list, convert=_several)
    labels: str | Sequence[Any] | None = _input(
        None, "--labels FILE|COLUMN", "a classifier's right answers; or `folders`, for their names",
        commands=(*_COMPARING, "fix"), convert=_labels)
    text_column: Sequence[str] = _input(
        (), "--text-column NAME", "twice for a pair (default: the one with text)",
        parse=list, convert=_several)
    tokenizer: Path | None = _input(
        None, "--tokenizer PATH", "default: the tokenizer.json beside the model", convert=Path)
    batch: int | None = _input(
        None, "--batch N", "rows in one call (default: 256 tokens, or 256 rows of features)",
        kind=int)
    beside: tuple[Path, ...] = option((), commands=())  # the models, whose configs may lie there
    shapes: Mapping[str, Sequence[int]] = _input(
        {}, "--shape NAME=1x3x224x224", "an input's shape", parse=parsing.parse_shapes)
    dims: Mapping[str, Sequence[int]] = _input(
        {}, "--dim NAME=N[,N...]", "a named dimension; several values sweep it",
        parse=parsing.parse_dims,
        convert=lambda given: {k: n if isinstance(n, Sequence) else [n] for k, n in given.items()})
    ranges: Mapping[str, tuple[float, float]] = _input(
        {}, "--range NAME=LO:HI", "an input's values", parse=parsing.parse_ranges)
    samples: int | None = _input(
        None, "--samples N", "default: 1 with its variations, or all that are given", kind=int)
    variation: str | None = _input(
        None, "--variation NAME", 'make one change to every sample, such as "left padding"')
    seed: int = _input(0, "--seed N", "default: 0")
    image_scale: str = _input("0:1", "--image-scale LO:HI", "or imagenet (default: 0:1)")
    image_resize: str = _input("stretch", "--image-resize HOW", "stretch (default), crop or none")
    image_layout: str = _input("auto", "--image-layout LAYOUT", "auto (default), nchw or nhwc")
    image_channels: str = _input("rgb", "--image-channels ORDER", "rgb (default) or bgr")
    save_inputs: Path | None = _input(
        None, "--save-inputs FILE", "write what was used, as .npz or .json",
        commands=_COMPARING, convert=Path)

    prompt: Sequence[str] = _loop(
        (), "--prompt TEXT", "repeatable (default: three built-in ones); for speech, a .wav file. "
        "To a classifier or an encoder, it is an input",
        parse=list, convert=lambda given: tuple(map(os.fspath, _several(given))))
    tokens: int | None = _loop(
        None, "--tokens N", "steps for each prompt (default: 32)", kind=int)
    atol: Mapping[str, float] = _verdict(
        {}, "--atol [OUTPUT=]VALUE", "your own absolute limit, in place of the measured one",
        parse=partial(parsing.parse_limits, "--atol"), convert=_by_output)
    rtol: Mapping[str, float] = _verdict(
        {}, "--rtol [OUTPUT=]VALUE", "your own relative limit, in place of the measured one",
        parse=partial(parsing.parse_limits, "--rtol"), convert=_by_output)
    outputs: Sequence[Source] = _verdict(
        (), "--outputs [NAME=]PATH", "judge outputs made elsewhere, as the target `external`",
        commands=_COMPARING, parse=list, convert=_several)
    outputs_precision: str = _verdict(
        "fp32", "--outputs-precision PRECISION", "fp32 (default), tf32, fp16, bf16 or int8",
        commands=_COMPARING)
    quick: bool = _verdict(
        False, "--quick", "judge the outputs alone, and not the nodes or the reference",
        commands=_REPORTING)
    deep: bool | None = _verdict(
        None, "--deep/--no-deep", "check fused kernels and every sample; search for inputs",
        commands=(*_REPORTING, "fix"), kind=bool)
    deep_budget: float = _verdict(
        60.0, "--deep-budget SECONDS", "default: 60", commands=(*_REPORTING, "fix"))
    metric: Callable[..., Mapping[str, float]] | None = _verdict(
        None, "--metric FILE.py", "metric(expected, got, inputs[, labels]) gives {name: number}",
        commands=_REPORTING, convert=metric_in)
    explain: bool = _verdict(
        True, "--explain/--no-explain", "explain each fault (default), or give verdicts only",
        commands=_REPORTING)
    explain_budget: float = _verdict(
        120.0, "--explain-budget SECONDS", "default: 120", commands=_REPORTING)

    known: Sequence[KnownFault] | None = _verdict(
        None, commands=_IN_SUITES,
        convert=lambda given: tuple(
            KnownFault(**each) if isinstance(each, Mapping) else each for each in _several(given)))
    max_slowdown: float | None = _verdict(
        None, "--max-slowdown X", "in verify, the most times the recorded release's latency",
        commands=("record", "verify"), kind=float)
    max_drop: float | None = _verdict(
        None, "--max-drop D", f"the accuracy that may be lost (default: {DEFAULT_DROP})",
        commands=(*_IN_SUITES, "fix"), kind=float)
    max_error: float | None = _repair(
        None, "--max-error E", "relative L2 (default: 0.01, or 0.05 if quantised)",
        kind=float)
    budget: float = _repair(300.0, "--budget SECONDS", "for the search (default: 300)")

    output: Path | None = _capture(
        None, "-o --output DIR", "save a baseline for each session", convert=Path)
    keep: Path | None = _capture(
        None, "--keep DIR", "save the captured inputs and outputs, as .npz", convert=Path)
    model: tuple[Path, ...] = _capture(
        (), "--model MODEL", "the ONNX file behind a TensorRT engine that it runs; repeatable",
        parse=list, convert=lambda given: tuple(map(Path, _several(given))))
    max_calls: int = _capture(64, "--max-calls N", "kept of each session (default: 64)")
    max_megabytes: float = _capture(
        1000.0, "--max-megabytes N", "of all calls together (default: 1000)")

    bundle: Path | None = report_option(
        None, "--bundle FILE.zip", "the report with a reproducer", commands=_AUDITS, convert=Path)
    anonymize: bool = report_option(
        False, "--anonymize", "keep the model's names and values out of all reports",
        commands=(*_AUDITS, "report"))
    template: str = report_option(
        "", "--template FORM", "for Markdown: onnxruntime or tensorrt; default: by the target",
        commands=(*_AUDITS, "report"))
    pictures: bool = report_option(False)  # of clean outputs too
    command: str = report_option("")  # shown in reports, as the way to repeat the audit
    progress: Listener | None = option(None)
    # fmt: on

    @property
    def has_inputs(self) -> bool:
        """Whether the user has given any, as files, arrays or prompts."""
        return bool(self.inputs or self.prompt)

    @property
    def generates(self) -> bool:
        """Whether the user has said that the model is run as a loop, if it can be."""
        return bool(self.prompt or self.tokens)

    @property
    def varies(self) -> bool:
        """Whether generated inputs come with their variations."""
        return self.samples is None and not self.variation

    def __post_init__(self) -> None:
        budgets = self.explain_budget, self.deep_budget, self.budget
        if self.quick and self.deep:
            raise EpauditError("--quick leaves out what --deep adds to; give one of them")
        if self.max_error is not None and not 0 < self.max_error < 1:
            raise EpauditError("--max-error is a relative error; give one such as 0.01, for 1%")
        if self.max_drop is not None and not 0 < self.max_drop < 1:
            raise EpauditError(
                "--max-drop is a share of the samples; give one such as 0.01, for 1%"
            )
        if self.batch is not None and self.batch < 1:
            raise EpauditError("--batch takes a number of rows; give 1 or more")
        if not self.timeout > 0 or not all(each >= 0 for each in budgets):
            raise EpauditError("--timeout and the budgets take seconds; give a positive number")
        if self.concurrency is not None and not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise EpauditError(f"--concurrency takes 1 to {MAX_CONCURRENCY} threads")
        if self.max_slowdown is not None and not 1 <= self.max_slowdown < math.inf:
            raise EpauditError("--max-slowdown is a factor; give one such as 1.3, for 30% slower")
        if self.tokens is not None and not 1 <= self.tokens <= MAX_TOKENS:
            raise EpauditError(f"--tokens takes 1 to {MAX_TOKENS}")
        if not (self.max_calls >= 1 and 0 < self.max_megabytes < math.inf):
            raise EpauditError("--max-calls and --max-megabytes take a positive number")
        for library in self.custom_ops:
            if not library.is_file():
                raise EpauditError(f"there is no custom-op library {library}; check the path")
        if self.engine_cache and not self.engine_cache.is_dir():
            raise EpauditError(
                f"--engine-cache: there is no folder {self.engine_cache}; give your cache's "
                "folder, or an empty one to check a cold build against a warm one"
            )


def source_parts(text: StrPath) -> tuple[Path, str]:
    """Of FILE[@ENV]. Without a source's suffix, the path is empty."""
    parts = re.fullmatch(r"(.+?\.(?:py|pt2|pt|pth|ckpt))(?:@(.+))?", os.fspath(text), re.I)
    return (Path(parts[1]), parts[2] or "") if parts else (Path(), "")


def _is_source(against: Any) -> bool:
    if isinstance(against, str | os.PathLike):
        return bool(source_parts(against)[0].name)
    return callable(against) or hasattr(against, "graph_signature")


def options_for(command: str, /, **keywords: Any) -> Options:
    """The options that a function was called with. None stands for the default."""
    known = spellings(Options, command)
    for name in keywords.keys() - known.keys():
        raise TypeError(f"unexpected keyword argument {name!r} {suggestion(name, known)}".strip())
    given: dict[str, Any] = {}
    if command != "run" and _is_source(keywords.get("against")):
        if command not in _COMPARING:
            raise EpauditError(f"{command} never runs a source; give it to compare or record")
        given["source"] = keywords.pop("against")
    for name, value in keywords.items():
        convert = known[name].convert
        if value is not None and not (convert is Path and value == ""):
            given[name] = convert(value) if convert else value
    if given.get("against") or command != "compare":
        given["latency"] = True
    return Options(**given)
