"""One model under one command, as a value that can be run here or sent to another machine."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from onnx import ModelProto

from epaudit.backends import Runner, read_values
from epaudit.backends.planning import engine_parts
from epaudit.base import EpauditError, ledger, progress, replace
from epaudit.base.files import StrPath, check_destinations
from epaudit.base.privacy import shareable
from epaudit.generation.downloads import fetched
from epaudit.generation.export import open_model
from epaudit.inputs.saving import check_suffix, save_samples
from epaudit.inputs.sources import files_of
from epaudit.judge.gaps import Unanswered
from epaudit.model.load import Model as LoadedModel
from epaudit.options import Options, options_for, source_parts
from epaudit.records import Audit
from epaudit.report.anonymous import anonymous_audit
from epaudit.report.markdown import check_template
from epaudit.workflows.audit import Audited
from epaudit.workflows.delivery import delivered, redacted
from epaudit.workflows.subject import compared
from epaudit.workflows.summary.known import pinned
from epaudit.workflows.summary.record import summarised, with_conversion
from epaudit.workflows.summary.unchecked import not_checked
from epaudit.workflows.upgrade.baseline import check_replaceable, read_document
from epaudit.workflows.upgrade.record import has_run, save_baseline
from epaudit.workflows.upgrade.verify import verify_baseline

Command = Literal["compare", "record", "verify"]
Model = StrPath | ModelProto


class Job(Struct, frozen=True):
    """`keywords` are those of the command's function."""

    command: Command
    model: Model | None  # None where `verify` is to find it
    baseline: Path | None = None  # for `compare`, the one that says which faults are known
    keywords: Mapping[str, Any] = {}
    allow_model_change: bool = False
    name: str = ""  # among several
    machine: str = ""  # the key of the kind that it runs on, in a cluster

    def options(self) -> Options:
        """Raises for a keyword or a path that cannot be used, before any work is done."""
        options = options_for(self.command, **self.keywords)
        is_verify, baseline = self.command == "verify", self.baseline
        written = [baseline] * (self.command == "record" and not self.name) + [options.save_inputs]
        check_paths(options, [self.model, baseline if is_verify else None], filter(None, written))
        if options.save_inputs:
            check_suffix(options.save_inputs)
        if baseline and self.command == "record":
            check_replaceable(baseline)
        return options

    @ledger.kept()
    def run(self, runner: Runner) -> Audit:
        """Raises EpauditError if it cannot be done."""
        options = self.options()
        runner.begin_anew(options.timeout)
        options = replace(options, latency=options.latency or bool(self.machine))
        path = None if self.model is None else model_path(self.model, runner)
        if self.command == "verify":
            assert self.baseline
            arguments = self.baseline, path, options, self.allow_model_change, self.machine
            audited, audit = verify_baseline(runner, *arguments)
            audit = redacted(runner, audited, audit)
        else:
            assert path
            model = open_model(fetched(path, options.generates), options.generates)
            try:
                audited, audit = self._compared(runner, model, options)
            except Unanswered as error:
                audit = shareable(not_checked(model.info, options, str(error)))
                if options.anonymize:
                    return anonymous_audit(not_checked(model.info, options, "no reference runs it"))
                return replace(audit, name=self.name)
        audit = delivered(runner, audited, audit, options)
        return audit if options.anonymize else replace(audit, name=self.name)

    def _compared(
        self, runner: Runner, model: LoadedModel, options: Options
    ) -> tuple[Audited, Audit]:
        recorded = self.baseline if self.command == "record" else None
        if options.known and self.baseline and not recorded:
            with suppress(EpauditError):
                known = pinned(options.known, read_document(self.baseline).audit)
                options = replace(options, known=tuple(known))
        if recorded and self.name:
            _check_place(recorded)
        audited = compared(runner, model, replace(options, beside=(model.path,)))
        audit = with_conversion(runner, summarised(runner, audited, options), audited.case, options)
        audit = redacted(runner, audited, audit)
        if recorded and not has_run(audited):
            words = f"{audit.conclusion} No target ran, so nothing was recorded."
            return audited, replace(audit, conclusion=words, exit_code=audit.exit_code or 3)
        if options.save_inputs:
            samples = audited.case.samples
            values = (read_values(sample.inputs) for sample in samples)
            save_samples(options.save_inputs, values, len(samples) > 1)
        if recorded:
            with suppress(OSError):  # writing then says what is wrong with the path
                recorded.parent.mkdir(parents=True, exist_ok=True)
            save_baseline(runner, recorded, audited, audit, options)
            progress.say(f"wrote {recorded}")
        return audited, audit


def model_path(model: Model, runner: Runner) -> Path:
    """A ModelProto is written to the temporary folder."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    (folder := runner.store.new_path("")).mkdir()
    try:
        (folder / "model.onnx").write_bytes(model.SerializeToString())
    except AttributeError as error:
        raise TypeError(f"expected a path or a ModelProto, not {type(model).__name__}") from error
    return folder / "model.onnx"


def _check_place(baseline: Path) -> None:
    """One of several. Its folder is only made once there is something to put in it."""
    first_missing = (p for p in (baseline, *baseline.parents) if p.parent.exists())
    check_destinations([next(first_missing)])


def check_paths(options: Options, read: Iterable[Model | None], written: Iterable[Path]) -> None:
    """Refuse an output that cannot be written, or that would replace a file that is named."""
    check_template(options.template)
    ledger.will_read(named_files(options, read))
    check_destinations([*written, *filter(None, [options.bundle])])


def named_files(options: Options, operands: Iterable[Model | None]) -> list[Path]:
    """Whatever in a command may be a file to read, by epaudit or by a worker."""
    envs = (spec.partition("@")[2] for spec in (*options.targets, options.reference or ""))
    settings = (*options.options.values(), *options.session.values())
    words = (*operands, options.against, options.env, *envs, *options.custom_ops, *options.prompt)
    words += (options.tokenizer, options.labels if isinstance(options.labels, str) else None)
    words += (*(engine_parts(text)[0] for text in options.engine),)
    words += (source_parts(options.source)[0],) if isinstance(options.source, str | Path) else ()
    named = [Path(word) for word in (*words, *settings) if isinstance(word, str | os.PathLike)]
    return [*named, *files_of([*options.inputs, *options.outputs])]
