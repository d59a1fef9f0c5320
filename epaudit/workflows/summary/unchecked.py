"""The record of an audit that could not be made, so that no report can pass without it."""

from datetime import UTC, datetime

from epaudit.base.version import __version__
from epaudit.options import Options
from epaudit.records import SCHEMA, Audit, Fingerprint, ModelInfo, TargetResult, Verdict


def not_checked(model: ModelInfo, options: Options, why: str) -> Audit:
    results = tuple(
        TargetResult(target=spec, verdict=Verdict.SKIPPED, reason=why, outputs=(), required=True)
        for spec in options.targets or ["every target"]
    )
    machine = Fingerprint(
        schema=SCHEMA,
        epaudit=__version__,
        platform="",
        os="unknown",
        architecture="unknown",
        cpu=None,
        container=False,
        gpus=(),
        driver=None,
        driver_cuda=None,
        runtime=None,
        variables={},
        unavailable={"runtime": why},
    )
    return Audit(
        schema=SCHEMA,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=model,
        reference="not run",
        fingerprint=machine,
        inputs=(),
        samples=0,
        results=results,
        exit_code=3,
        conclusion=f"Inconclusive. Not checked: {why}.",
    )
