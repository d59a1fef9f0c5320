"""The public functions. They print nothing, and raise EpauditError if they cannot proceed."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, Unpack, cast

from msgspec.structs import replace

from epaudit.audit.options import DEFAULT_TIMEOUT, Options
from epaudit.audit.pipeline import Auditor, compare_model
from epaudit.errors import EpauditError
from epaudit.files import StrPath, check_destinations
from epaudit.keywords import CaseKeywords, CompareKeywords, ReportKeywords, Sources, to_options
from epaudit.model.halving import widened
from epaudit.model.inputs.saving import check_suffix, save_samples
from epaudit.model.inputs.sources import files_of
from epaudit.model.load import load_model
from epaudit.model.proto import ModelProto
from epaudit.model.weights import save_model
from epaudit.privacy import shareable
from epaudit.records import Audit, Bisection, Fingerprint
from epaudit.report import markdown
from epaudit.report.anonymous import anonymous_audit
from epaudit.runtime.bench import Bench
from epaudit.runtime.transport import read_values

Model = StrPath | ModelProto
Format = Literal["text", "markdown", "html", "junit"]


def compare(
    model: Model, inputs: Sources | None = None, **keywords: Unpack[CompareKeywords]
) -> Audit:
    """Run each target, judge it against the reference, and explain each fault.

    `inputs` is a dict of arrays, a path, or a list of either. What it leaves out is generated.
    """
    return _compare(model, inputs, keywords, None)


def record(
    model: Model,
    baseline: StrPath,
    inputs: Sources | None = None,
    **keywords: Unpack[CompareKeywords],
) -> Audit:
    """Compare, and save the case as a baseline for `verify`."""
    return _compare(model, inputs, keywords, Path(baseline))


def verify(
    baseline: StrPath,
    model: Model | None = None,
    *,
    allow_model_change: bool = False,
    **keywords: Unpack[ReportKeywords],
) -> Audit:
    """Run a baseline's targets again. The result's `upgrade.safe` answers the question."""
    from epaudit.upgrade.verifying import verify_baseline

    given = cast(CompareKeywords, keywords)
    options = to_options(given, ReportKeywords)
    _check_paths(given, [baseline, model], options, [])
    with Bench(options.timeout, given.get("progress"), options.custom_ops) as bench:
        path = None if model is None else _model_path(model, bench)
        audit, auditor = verify_baseline(bench, Path(baseline), path, options, allow_model_change)
        return _delivered(audit, auditor, given)


def bisect(
    model: Model,
    good: str,
    bad: str,
    inputs: Sources | None = None,
    *,
    package: str = "onnxruntime",
    **keywords: Unpack[CaseKeywords],
) -> Bisection:
    """Find the last good and the first bad release of `package`."""
    from epaudit.upgrade.bisecting import bisect_releases

    options = to_options(cast(CompareKeywords, keywords), CaseKeywords, inputs)
    with Bench(options.timeout, keywords.get("progress"), options.custom_ops) as bench:
        return bisect_releases(bench, _model_path(model, bench), package, good, bad, options)


def fingerprint(
    env: StrPath | None = None, *, progress: Callable[[str], None] | None = None
) -> Fingerprint:
    """Describe this machine and an environment, and really start each of its providers."""
    from epaudit.system.survey import survey

    with Bench(120, progress) as bench:
        return shareable(survey(bench, os.fspath(env) if env else None))


def render(
    audits: Audit | Sequence[Audit], form: Format = "text", *, template: str = "onnxruntime"
) -> str:
    """As Markdown or HTML, several audits make one table across their machines."""
    some = [audits] if isinstance(audits, Audit) else audits
    if form == "markdown":
        return markdown.audit_markdown(some, template)
    if form == "html":
        from epaudit.report.html import audit_html

        return audit_html(some)
    if form == "junit":
        from epaudit.report.junit import audit_junit

        return audit_junit(some)
    if form != "text":
        raise EpauditError(f"there is no format {form!r}; use text, markdown, html or junit")
    from epaudit.report.terminal import audit_text

    return "\n".join(map(audit_text, some))


def load_audits(path: StrPath) -> list[Audit]:
    """The audits in a file that `--json` or `Audit.to_json` wrote."""
    from epaudit.report.saved import read_audits

    return read_audits(Path(path))


def convert_to_fp16(model: Model, output: StrPath, keep: Iterable[str] = ()) -> None:
    """Save the model that fp16 targets run. The nodes named in `keep` stay in float32."""
    with Bench(DEFAULT_TIMEOUT) as bench:
        from epaudit.audit.conversion import fp16_model

        path = _model_path(model, bench)
        _save_converted(path, fp16_model(bench, path, set(keep)), Path(output))


def convert_to_fp32(model: Model, output: StrPath) -> None:
    """Save a model that computes in float32 where this one has float16 or bfloat16."""
    with Bench(DEFAULT_TIMEOUT) as bench:
        path = _model_path(model, bench)
        _save_converted(path, widened(load_model(path).editable_graph(), bench.store), Path(output))


def _save_converted(source: Path, converted: ModelProto, output: Path) -> None:
    check_destinations([output, Path(f"{output}.data")], [source, *load_model(source).data_files])
    save_model(converted, output)


def _model_path(model: Model, bench: Bench) -> Path:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    folder = bench.store.new_path("")
    folder.mkdir()
    try:
        (folder / "model.onnx").write_bytes(model.SerializeToString())
    except AttributeError as error:
        raise TypeError(f"expected a path or a ModelProto, not {type(model).__name__}") from error
    return folder / "model.onnx"


def _compare(
    model: Model, inputs: Sources | None, given: CompareKeywords, baseline: Path | None
) -> Audit:
    options = to_options(given, CompareKeywords, inputs)
    saved = Path(path) if (path := given.get("save_inputs")) else None
    _check_paths(given, [model], options, [path for path in (baseline, saved) if path])
    if saved:
        check_suffix(saved)
    if baseline:
        from epaudit.upgrade import baseline as baselines
        from epaudit.upgrade.recording import save_baseline

        baselines.check_replaceable(baseline)
    with Bench(options.timeout, given.get("progress"), options.custom_ops) as bench:
        audit, auditor, case = compare_model(
            bench, _model_path(model, bench), options, keep_outputs=bool(baseline)
        )
        check_destinations([path for path in (baseline, saved) if path], auditor.model.data_files)
        if saved:
            save_samples(
                saved, (read_values(s.inputs) for s in case.samples), len(case.samples) > 1
            )
        if baseline:
            save_baseline(baseline, audit, auditor, case)
        return _delivered(audit, auditor, given)


def _check_paths(
    given: CompareKeywords, read: list[Model | None], options: Options, written: list[Path]
) -> None:
    markdown.check_template(given.get("template", markdown.TEMPLATES[0]))
    bundle = [Path(path)] if (path := given.get("bundle")) else []
    named = [Path(item) for item in read if isinstance(item, str | os.PathLike)]
    check_destinations(
        [*written, *bundle], [*named, *files_of([*options.inputs.sources, *options.outputs])]
    )


def _delivered(audit: Audit, auditor: Auditor, given: CompareKeywords) -> Audit:
    """Writes the bundle, which needs the workers that are still alive."""
    anonymous = given.get("anonymize", False)
    audit = anonymous_audit(audit) if anonymous else audit
    if not (path := given.get("bundle")):
        return audit
    from epaudit.explain.reproducer import build_reproducer
    from epaudit.report.bundle import write_bundle

    check_destinations([Path(path)], [auditor.model.path, *auditor.model.data_files])
    auditor.bench.say("writing the bundle")
    found = zip(auditor.runs, audit.results, strict=False)
    reproducers = {
        result.target: build_reproducer(auditor.investigations[run.target.label], anonymous)
        for run, result in found
        if run.target.label in auditor.investigations
    }
    told = write_bundle(
        Path(path), audit, reproducers, given.get("template", markdown.TEMPLATES[0]), anonymous
    )
    return replace(audit, bundle=" ".join(told))
