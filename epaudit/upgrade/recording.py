"""Saves a finished comparison as a baseline."""

import os
from pathlib import Path

from epaudit import hub
from epaudit.audit.pipeline import Audited
from epaudit.audit.targets import Target
from epaudit.files import nearby
from epaudit.generation.case import LoopCase
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.privacy import HIDDEN
from epaudit.records import Verdict
from epaudit.runtime.vetting import unknown_keys
from epaudit.upgrade.baseline import (
    FORMAT,
    Baseline,
    RecordedPrompt,
    RecordedSample,
    write_baseline,
)


def has_run(audited: Audited) -> bool:
    """Whether there is anything to record."""
    return any(not c.target.given and c.verdict is not Verdict.SKIPPED for c in audited.checks)


def save_baseline(path: Path, audited: Audited, options: Options) -> None:
    """Write the case with every target's outputs. `audited.audit` is saved as it stands."""
    case, original = audited.case, audited.subject.original
    checks = {
        result.target: check
        for check, result in zip(audited.checks, audited.audit.results, strict=True)
        if check.target.cache not in ("user", "warm") and not check.target.given
    }
    answers = {
        label: (c.judgement.run.by_sample, c.judgement.by_sample) for label, c in checks.items()
    }
    files: dict[str, Path] = {}

    def packed(name: str, file: Path) -> str:
        files[name] = file
        return name

    samples: list[RecordedSample] = []
    for call, expected in zip(case.workload.samples, case.expected.outputs, strict=True):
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
            else packed(f"prompts/{n}.values", case.executor.save({"source": each.source})),
        )
        for n, each in enumerate(case.script.prompts.each if isinstance(case, LoopCase) else ())
    ]
    unknown = unknown_keys(case.executor, [check.target.configuration for check in checks.values()])
    baseline = Baseline(
        format=FORMAT,
        audit=audited.audit,
        model_paths=_places(audited, audited.model, path),
        original_paths=_places(audited, original, path) if original else (),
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
    )
    write_baseline(path, baseline, files)


def _spec(target: Target) -> str:
    """Without the default environment, which `verify` may change."""
    return target.configuration.spec if target.env else target.configuration.spec.partition("@")[0]


def _from_home(text: str) -> str:
    return text.replace(str(Path.home()) + os.sep, "~/")


def _places(audited: Audited, of: Model, baseline: Path) -> tuple[str, ...]:
    was_a_proto = of.path.is_relative_to(audited.case.executor.store.folder)
    return () if was_a_proto else places_of(of.path, baseline)


def places_of(model: Path, baseline: Path) -> tuple[str, ...]:
    """Where `verify` is to look for a model. One from the hub goes by its commit there."""
    if place := hub.place_of(model):
        return (str(place),)
    relative = nearby(model, baseline.absolute().parent)
    return (_from_home(str(model.absolute())), *([relative.as_posix()] if relative else []))
