"""Saves a finished comparison as a baseline."""

import os
from pathlib import Path

from epaudit.backends import Runner, Target
from epaudit.backends.spec.backend import MENDED
from epaudit.base import hub
from epaudit.base.files import nearby
from epaudit.base.privacy import HIDDEN
from epaudit.options import Options
from epaudit.records import Audit, Verdict
from epaudit.workflows.audit import Audited
from epaudit.workflows.delivery import private_keys_of
from epaudit.workflows.upgrade.baseline import (
    FORMAT,
    Baseline,
    RecordedPrompt,
    RecordedSample,
    write_baseline,
)


def has_run(audited: Audited) -> bool:
    return any(not c.is_given and c.verdict is not Verdict.SKIPPED for c in audited.checks)


def save_baseline(
    runner: Runner,
    path: Path,
    audited: Audited,
    audit: Audit,
    options: Options,
    model: Path | None = None,
) -> None:
    """Write the case with every target's outputs. `model` is a lasting copy of the file."""
    case, script, answerer = audited.case, audited.case.script, audited.case.model.answerer
    checks = {
        result.target: check
        for check, result in zip(audited.checks, audit.results, strict=True)
        if check.target.caching not in ("user", "warm") and not check.is_given
    }
    answers = {
        label: (c.judgement.run.by_sample, c.judgement.by_sample) for label, c in checks.items()
    }
    files: dict[str, Path] = {}

    def packed(name: str, file: Path) -> str:
        files[name] = file
        return name

    samples: list[RecordedSample] = []
    for call, expected in zip(case.workload.samples, case.answers.outputs, strict=True):
        folder = f"samples/{len(samples)}"
        reference = packed(f"{folder}/reference.values", expected)
        targets = {
            label: reference
            if scores[call.sample].verdict is Verdict.IDENTICAL
            else packed(f"{folder}/target{position}.values", outputs[call.sample])
            for position, (label, (outputs, scores)) in enumerate(answers.items())
            if call.sample in scores
        }
        samples.append(
            RecordedSample(
                label="" if call.variation else case.labels[call.sample],
                variation=call.variation,
                inputs=packed(f"{folder}/inputs.values", call.inputs[0]),
                reference=reference,
                targets=targets,
            )
        )
    prompts = [
        RecordedPrompt(
            label=each.label,
            text=each.text,
            given=each.given,
            tokens=each.tokens,
            long=each.long,
            source=""
            if each.source is None
            else packed(f"prompts/{n}.values", runner.save({"source": each.source})),
        )
        for n, each in enumerate(script.prompts.each if script else ())
    ]
    unknown = private_keys_of(runner, (check.target for check in checks.values()))
    baseline = Baseline(
        format=FORMAT,
        audit=audit,
        model_paths=_places(runner, model or case.tested.source.path, path),
        original_paths=_places(runner, case.model.source.path, path) if case.copy else (),
        targets={label: _from_home(_spec(check.target)) for label, check in checks.items()},
        env=options.env and _from_home(options.env),
        reference=_from_home(options.reference or "cpu"),
        provider_options=dict(options.options),
        session={k: HIDDEN if k in unknown else v for k, v in options.session.items()},
        binding=bool(options.binding),
        deep=bool(options.deep),
        concurrency=options.concurrency or 1,
        atol=dict(options.atol),
        rtol=dict(options.rtol),
        generated=case.generated,
        seed=options.seed,
        samples=tuple(samples),
        prompts=tuple(prompts),
        known=tuple(options.known or ()),
        max_slowdown=options.max_slowdown,
        mended=tuple(answerer.session) if answerer.backend is MENDED else None,
        dataset=case.dataset,
    )
    write_baseline(path, baseline, files)


def _spec(target: Target) -> str:
    """Without the default environment, which `verify` may change."""
    return target.spec if "@" in target.label else target.spec.partition("@")[0]


def _from_home(text: str) -> str:
    return text.replace(str(Path.home()) + os.sep, "~/")


def _places(runner: Runner, model: Path, baseline: Path) -> tuple[str, ...]:
    was_a_proto = model.is_relative_to(runner.store.folder)
    return () if was_a_proto else places_of(model, baseline)


def places_of(model: Path, baseline: Path) -> tuple[str, ...]:
    """Where `verify` is to look for a model. One from the hub goes by its commit there."""
    if place := hub.place_of(model):
        return (str(place),)
    relative = nearby(model, baseline.absolute().parent)
    return (_from_home(str(model.absolute())), *([relative.as_posix()] if relative else []))
