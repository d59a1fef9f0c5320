"""The public functions. They print nothing, and raise EpauditError if they cannot proceed.

Their keywords are the fields of `epaudit.options.Options`: the flags, with underscores.
"""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from epaudit.backends import Network, Run, RunFailed, Runner, Workload
from epaudit.backends.networks import edited
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.backends.survey import survey
from epaudit.base import EpauditError, ledger, listed, replace
from epaudit.base import progress as progress_log
from epaudit.base.files import StrPath, check_destinations
from epaudit.base.privacy import shareable, without_values
from epaudit.base.progress import Listener
from epaudit.generation.downloads import fetched
from epaudit.generation.export import Export, open_model
from epaudit.model import graph
from epaudit.model.load import load_model
from epaudit.model.weights import save_model
from epaudit.options import Options, Sources, options_for
from epaudit.records import Audit, Audits, Bisection, Fingerprint, ProgramAudit, Repair
from epaudit.report import markdown
from epaudit.report.anonymous import anonymous_bisection
from epaudit.report.html import audit_html
from epaudit.report.junit import audit_junit
from epaudit.report.saved import read_audits
from epaudit.report.terminal import audit_text
from epaudit.workflows import gate
from epaudit.workflows.applications.run import Program
from epaudit.workflows.batch.jobs import Model, check_paths, model_path
from epaudit.workflows.batch.plans import Plan, plan_jobs
from epaudit.workflows.batch.running import Outcome, gathered, run_here
from epaudit.workflows.cluster.fleet import on_cluster
from epaudit.workflows.delivery import private_keys_of
from epaudit.workflows.repair.exports import repair_export
from epaudit.workflows.repair.fix import repair_model
from epaudit.workflows.subject import open_original
from epaudit.workflows.upgrade.bisect import bisect_releases, with_bundle

Format = Literal["text", "markdown", "html", "junit"]


@ledger.kept()
def compare(model: Model, inputs: Sources | None = None, **keywords: Any) -> Audit | Audits:
    """Run each target, judge it against the reference, and explain each fault.

    `inputs` is a dict of arrays, a path, or a list of either. What it leaves out is generated.
    A folder of models, a suite or a cluster gives `Audits`.
    """
    return _done(plan_jobs("compare", [model], {"inputs": inputs, **keywords}))


@ledger.kept()
def record(
    model: Model, baseline: StrPath | None = None, inputs: Sources | None = None, **keywords: Any
) -> Audit | Audits:
    """Compare, and save the case as a baseline for `verify`. Several go into a folder."""
    path = None if baseline is None else Path(baseline)
    return _done(plan_jobs("record", [model], {"inputs": inputs, **keywords}, path))


@ledger.kept()
def verify(
    baseline: StrPath,
    model: Model | None = None,
    *,
    allow_model_change: bool = False,
    baselines: StrPath | None = None,
    **keywords: Any,
) -> Audit | Audits:
    """Run a baseline's targets again. The result's `upgrade.safe` answers the question.

    For a suite, `baselines` is the folder that `record` was given.
    """
    folder = None if baselines is None else Path(baselines)
    return _done(plan_jobs("verify", [baseline], keywords, folder, model, allow_model_change))


@ledger.kept()
def bisect(
    model: Model,
    good: str,
    bad: str,
    inputs: Sources | None = None,
    *,
    package: str = "onnxruntime",
    **keywords: Any,
) -> Bisection:
    """Find the last good and the first bad release of `package`."""
    options = options_for("bisect", inputs=inputs, **keywords)
    check_paths(options, [model], [])
    with _runner(options) as runner:
        path = fetched(model_path(model, runner))
        found = bisect_releases(runner, path, package, good, bad, options)
        if options.anonymize:
            found = anonymous_bisection(found)
        return with_bundle(runner, path, found, package, options) if options.bundle else found


@ledger.kept()
def fix(model: Model, output: StrPath, inputs: Sources | None = None, **keywords: Any) -> Repair:
    """Write a model that is clean on one target. Where there is none, nothing is written."""
    options = options_for("fix", inputs=inputs, **keywords)
    check_paths(options, [model], [Path(output)])
    with _runner(options) as runner:
        path = fetched(model_path(model, runner), options.generates)
        opened = open_model(path, options.generates)
        original = open_original(opened, options.against)
        if isinstance(opened, Export):
            repair = repair_export(runner, opened, original, options, Path(output))
        else:
            repair = repair_model(runner, opened, original, options, Path(output))
        asked = plan_targets(runner, plan_network(runner, opened, options), options)
        return without_values(repair, private_keys_of(runner, asked).__contains__)


@ledger.kept()
def run(program: Sequence[StrPath], /, **keywords: Any) -> ProgramAudit:
    """Run a program unchanged, and audit each session that it opens."""
    if isinstance(program, str):
        raise TypeError("give the command as a list, such as ['python', 'app.py']")
    options = options_for("run", **keywords)
    check_paths(options, program, [])
    with _runner(options) as runner:
        (captured := Program(runner, options)).run([os.fspath(word) for word in program])
        return captured.audit()


class Captured:
    """What `capture` yields. It has the fields of a `ProgramAudit` once the block has ended."""

    result: ProgramAudit | None = None

    def __getattr__(self, name: str) -> Any:
        if self.result is None:
            raise AttributeError(f"there is no {name!r} before the block has ended")
        return getattr(self.result, name)


@contextmanager
def capture(**keywords: Any) -> Iterator[Captured]:
    """Audit the sessions that are used inside the block, as `run` does those of a program."""
    options, captured = options_for("run", **keywords), Captured()
    with ledger.kept(), _runner(options) as runner:
        check_paths(options, [], [])
        program = Program(runner, options)
        try:
            with program.here():
                yield captured
        finally:
            captured.result = program.audit()


def fingerprint(env: StrPath | None = None, *, progress: Listener | None = None) -> Fingerprint:
    """Describe this machine and an environment, and really start each of its providers."""
    with _runner(Options(timeout=120, progress=progress)) as runner:
        return shareable(survey(runner, os.fspath(env) if env else None))


def render(
    audits: Audit | Audits | Sequence[Audit],
    form: Format = "text",
    *,
    template: str = "",
) -> str:
    """As Markdown or HTML, several audits make one table across their machines."""
    some = [audits] if isinstance(audits, Audit) else list(audits)
    some = [gate.shown(audit) for audit in some]
    if form == "markdown":
        return markdown.audit_markdown(some, template)
    if form == "html":
        return audit_html(some)
    if form == "junit":
        return audit_junit(some)
    if form != "text":
        raise EpauditError(f"there is no format {form!r}; use text, markdown, html or junit")
    return "\n".join(audit_text(audit).plain for audit in some)


def load_audits(path: StrPath) -> list[Audit]:
    """The audits in a file that `--json` or `Audit.to_json` wrote."""
    return read_audits(Path(path))


def convert_to_fp16(model: Model, output: StrPath, keep: Iterable[str] = ()) -> None:
    """Save the model that fp16 targets run. The nodes named in `keep` stay in float32."""
    _convert(model, Path(output), keep=tuple(keep))


def convert_to_fp32(model: Model, output: StrPath) -> None:
    """Save a model that computes in float32 where this one has float16 or bfloat16."""
    _convert(model, Path(output), widened=True)


@contextmanager
def _runner(options: Options) -> Iterator[Runner]:
    with progress_log.heard_by(options.progress), Runner(options.timeout) as runner:
        yield runner


def outcomes(plan: Plan) -> Generator[Outcome, None, None]:
    """Of its jobs, here or on its cluster. The command line shows each as it comes."""
    if not plan.cluster:
        return run_here(plan)
    return on_cluster(plan.cluster, plan.jobs)


def _done(plan: Plan) -> Audit | Audits:
    with progress_log.heard_by(plan.jobs[0].keywords.get("progress")):
        done = list(outcomes(plan))
    return done[0].audit if done[0].audit and not plan.several else gathered(plan, done)


@ledger.kept()
def _convert(
    model: Model, output: Path, keep: tuple[str, ...] | None = None, widened: bool = False
) -> None:
    with _runner(Options()) as runner:
        source = load_model(model_path(model, runner))
        check_destinations([output, Path(f"{output}.data")])
        proto, name = source.editable_graph(), source.path.name
        if unknown := set(keep or ()) - set(map(graph.label, graph.all_nodes(proto.graph))):
            raise EpauditError(
                f"{name} has no node {listed(sorted(unknown))}; check the names to keep"
            )
        target = Network(source, proto, plan_network(runner, source, Options()).answerer).reference
        try:
            save_model(edited(runner, replace(target, keep=keep, widened=widened)), output)
        except RunFailed as error:
            refused = Run(target, Workload(), failure=error.failure)
            raise EpauditError(target.backend.refusal(runner, refused)) from error
