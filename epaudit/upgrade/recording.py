"""Saves a finished comparison as a baseline."""

import os
from contextlib import suppress
from pathlib import Path

from epaudit.audit.case import Case
from epaudit.audit.pipeline import Auditor
from epaudit.records import Audit, Rounding, Verdict
from epaudit.upgrade.baseline import FORMAT, Baseline, RecordedSample, write_baseline


def save_baseline(path: Path, audit: Audit, auditor: Auditor, case: Case) -> None:
    options = auditor.options
    pairs = zip(auditor.runs, audit.results, strict=False)
    runs = {result.target: run for run, result in pairs if run.target.cache not in ("user", "warm")}
    roundings: set[Rounding] = {
        "fp32",
        *(run.setup.rounding for run in runs.values() if run.tally),
    }
    files: dict[str, Path] = {}

    def packed(name: str, file: Path) -> str:
        files[name] = file
        return name

    auditor.bench.say("recording envelopes")
    samples = []
    for number, sample in enumerate(case.samples):
        folder = f"samples/{number}"
        reference = packed(f"{folder}/reference.values", sample.expected)
        targets = {}
        for position, (label, run) in enumerate(runs.items()):
            if run.tally and number in run.tally.files:
                same = run.tally.samples[number].verdict is Verdict.IDENTICAL
                own = f"{folder}/target{position}.values"
                targets[label] = reference if same else packed(own, run.tally.files[number])
        envelope = auditor.judge.envelope
        for rounding in roundings:
            envelope.draws(sample.inputs, rounding, 1)
        samples.append(
            RecordedSample(
                label=sample.label,
                inputs=packed(f"{folder}/inputs.values", sample.inputs[0]),
                reference=reference,
                targets=targets,
                envelopes={p: envelope.drawn[sample.inputs, p] for p in sorted(roundings)},
            )
        )
    baseline = Baseline(
        format=FORMAT,
        audit=audit,
        model_paths=_places(auditor, path),
        targets={label: _from_home(run.target.spec) for label, run in runs.items()},
        env=options.env and _from_home(options.env),
        reference=_from_home(options.reference),
        provider_options=dict(options.provider_options),
        atol=dict(options.limits.atol),
        rtol=dict(options.limits.rtol),
        seed=options.inputs.seed,
        samples=tuple(samples),
    )
    write_baseline(path, baseline, files)


def _from_home(text: str) -> str:
    return text.replace(str(Path.home()) + os.sep, "~/")


def _places(auditor: Auditor, baseline: Path) -> tuple[str, ...]:
    model = auditor.model.path
    if model.is_relative_to(auditor.bench.store.folder):  # it was given as a ModelProto
        return ()
    places = [_from_home(str(model))]
    with suppress(ValueError):  # on another Windows drive
        relative = Path(os.path.relpath(model, baseline.absolute().parent))
        if relative.parts.count("..") <= 2:  # further up, it would spell out the home folder
            places.append(relative.as_posix())
    return tuple(places)
