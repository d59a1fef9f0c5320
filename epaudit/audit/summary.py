"""Puts the results of all the targets together as one Audit."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from epaudit.audit import conclusion
from epaudit.audit.checking import Check
from epaudit.audit.distances import distances
from epaudit.audit.known import unused, with_known
from epaudit.audit.searching import Search
from epaudit.audit.subject import Subject
from epaudit.case.case import Case
from epaudit.core.providers import CPU
from epaudit.frozen import replace
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.load import Model
from epaudit.model.randomness import random_nodes
from epaudit.options import Options
from epaudit.records import SCHEMA, Audit, Coverage, Fingerprint, Runtime, TargetResult, Verdict
from epaudit.system import rules
from epaudit.system.machine import describe_machine
from epaudit.text import listed


def summarise(
    subject: Subject,
    case: Case,
    checks: Sequence[Check],
    found: Sequence[TargetResult],
    coverage: Coverage,
    search: Search,
    options: Options,
) -> Audit:
    """The record, before it is redacted. `found` has a result for each check."""
    model, reference = subject.model, case.reference.configuration
    runtime = case.expected.runtime or case.executor.installed(reference).runtime
    results = _cache_checked([with_known(result, options.known or ()) for result in found])
    scores = {choice.scores for choice in case.envelope.choices.values()}
    varying = tuple(sorted(case.envelope.varying - scores))
    warnings = (
        *case.warnings,
        *_about_the_reference(case, varying),
        *search.doubts,
        *search.warnings,
        *unused(options.known or (), results),
    )
    doubt = "The reference does not repeat itself." if varying else ""
    right = "original" if case.copy else "reference"
    doubt = doubt or (f"The {'copy' if case.copy else right} is in doubt." if search.doubts else "")
    machine = _machine(case, checks, runtime)
    gpu_idle = not options.targets and conclusion.gpu_left_idle(results, machine)
    code, words = conclusion.conclude(results, gpu_idle, bool(warnings), doubt, right)
    return Audit(
        schema=SCHEMA,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=model.info,
        original=subject.original.info if subject.original else None,
        reference=(
            f"{reference.traits.key} without graph optimisation, {runtime.package} "
            f"{runtime.version}"
        ),
        reference_runtime=runtime,
        fingerprint=machine,
        inputs=case.inputs,
        samples=len(case.samples),
        results=results,
        exit_code=code,
        conclusion=words,
        command=options.command,
        notes=tuple(_model_notes(model, reference.traits is CPU)),
        warnings=warnings,
        coverage=coverage,
        reference_varies=varying,
        distances=distances(case, checks),
    )


def _about_the_reference(case: Case, varying: Sequence[str]) -> Iterator[str]:
    if varying:
        yield (
            f"the reference gave other values of {listed(varying)} for the same inputs: a race or "
            "stale memory in its kernels. None of that was taken for rounding"
        )
    if case.varier and case.varier.crashes:
        yield f"the reference crashes on {', '.join(case.varier.crashes)}, which was left out"


def _machine(case: Case, checks: Sequence[Check], reference: Runtime) -> Fingerprint:
    """With the runtime of the default environment, and all the libraries that were loaded there."""
    beside = [
        c.judgement.run.runtime for c in checks if c.judgement.run.runtime and not c.target.env
    ]
    libraries = {name: version for each in beside for name, version in each.libraries.items()}
    runtime = replace(beside[0] if beside else reference, libraries=libraries)
    machine = describe_machine(case.executor.graphics(), runtime)
    return replace(
        machine, findings=tuple(rules.diagnose(rules.GENERAL, rules.Facts(machine, runtime)))
    )


def _model_notes(model: Model, on_cpu: bool) -> Iterator[str]:
    if model.proto and (kinds := sorted({node.op_type for node in random_nodes(model.proto)})):
        yield (
            f"{', '.join(kinds)} read fixed, seeded values, so the providers' own random kernels "
            "were not checked"
        )
    if model.proto and on_cpu and holds_narrow_floats(model.proto):
        yield (
            "the model holds 16-bit floats, which the CPU provider computes in fp32: it hides "
            "overflow"
        )


def _cache_checked(results: Sequence[TargetResult]) -> tuple[TargetResult, ...]:
    """A user's cache is for one precision. Once one target has used it, it has been checked."""
    used = any(r.cache and r.cache.kind == "user" and r.cache.used for r in results)
    return tuple(
        replace(r, required=False) if used and r.cache and r.verdict is Verdict.SKIPPED else r
        for r in results
    )
