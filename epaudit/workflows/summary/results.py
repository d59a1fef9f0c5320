"""Turns one target's check into its record."""

import os
from collections.abc import Iterator
from pathlib import Path

from epaudit.backends import Run, Runner
from epaudit.base import replace, some_of
from epaudit.base.privacy import without_identity
from epaudit.explain.finding import Check, Finding
from epaudit.judge import Case, Judgement, margins
from epaudit.judge.checks import envelope_of
from epaudit.judge.description import described
from epaudit.model import graph
from epaudit.options import Options
from epaudit.records import Cause, Culpable, Fault, Remedy, SampleResult, TargetResult, Verdict
from epaudit.workflows.external import EXTERNAL
from epaudit.workflows.summary.commands import command_for


def result_of(runner: Runner, case: Case, each: Check, options: Options) -> TargetResult:
    """Its outputs are those of the case's own workload, unless only the source shows a fault."""
    seen, run, verdict = each.judgement, each.judgement.run, each.verdict
    target, failure, found = run.target, run.failure, each.faults(case)
    faults = tuple(_fault(runner, case, each, finding, options) for finding in found)
    # What makes it a fault, where its own workload is clean.
    hidden = found[0] if verdict.fault and not seen.verdict.fault else None
    answers, shown = case.answers, seen
    if hidden and hidden.kind == "source" and not hidden.judgement.failure:
        answers, shown = hidden.case.answers, hidden.judgement
    outputs = () if verdict is Verdict.SKIPPED else described(answers, shown, options.pictures)
    is_slow = failure and failure.symptom == "hang"
    stopped = (note for finding in found for note in finding.notes)
    return TargetResult(
        target=each.target.label,
        verdict=verdict,
        reason=_hidden_reason(case, hidden, seen) if hidden else case.reason(seen),
        outputs=tuple(replace(output, sample=_sample(case, output.sample)) for output in outputs),
        provider="" if each.target.label == EXTERNAL else target.provider,
        precision=target.precision,
        required=each.target.required,
        symptom=(hidden.smallest.judgement if hidden else seen).symptom,
        sample=_sample(case, seen.sample),
        fix="raise --timeout, if it is only slow" if is_slow else failure.fix if failure else "",
        log=failure.log if failure else "",
        options=dict(run.options),
        variables=target.backend.variables(target),
        session=dict(target.session),
        binding=target.binding,
        concurrency=run.workload.concurrency,
        runtime=run.runtime,
        placement=run.placement,
        cost=run.cost,
        repeatable=run.repeatable,
        cache=each.cache,
        samples=tuple(
            SampleResult(label=case.labels[n], verdict=score.verdict, relative_error=score.error)
            for n, score in seen.by_sample.items()
            if case.labels[1:] and n < len(case.labels)
        ),
        notes=tuple(dict.fromkeys([*_notes(runner, case, seen), *each.notes, *stopped])),
        cause=faults[0].cause if faults else each.cause,
        culprit=faults[0].culprit if faults else each.culprit,
        faults=faults,
        blame=faults[0].blame if faults else "",
        source=faults[0].source if faults else None,
        nodes_checked=each.nodes_checked,
        node_errors=each.node_errors,
        builds=runner.builds[each.target.label],
    )


def _fault(runner: Runner, case: Case, each: Check, found: Finding, options: Options) -> Fault:
    first, cure, clean, shown = found.first, found.cure, found.remedy, found.judgement
    variation = shown.variation * (len(found.case.workload.samples) == 1 and not found.provoked_by)
    affected = {sample for sample, score in first.by_sample.items() if not score.verdict.clean}
    faulty = each.judgement.run if found.source == "overflow" else first.run  # a real build
    cause = cure and Cause(
        kind=cure.kind,
        summary=cure.summary,
        fix=clean.target.backend.advice(runner, faulty, clean) if clean else found.advice,
        tensor=cure.tensor,
        onset=case.onset(affected | {first.sample}),
        experiments=found.experiments,
        warnings=tuple(
            first.run.target.backend.warnings_on(
                [first.run, found.smallest.judgement.run],
                cure.kind,
                list(map(graph.label, found.nodes)),
            )
        ),
    )
    culprit = found.culprit and replace(
        found.culprit,
        optimizers=cure.optimizers if cure else (),
        wrong_side=found.ruling.side,
        arbiter=found.ruling.words,
    )
    is_asked = case.copy or each.target.engine or options.source is not None
    is_ours = case.generated or shown.variation or found.provoked_by
    return Fault(
        inputs="extreme" if found.source == "extreme" else "ordinary" if is_ours else "given",
        trigger=", in ".join(filter(None, (variation, found.trigger))),
        nearby=found.nearby,
        command=_command(runner, case, each, found, options),
        cause=cause or (each.cause if each.is_given or not each.findings else None),
        culprit=culprit,
        remedy=_remedy(clean) if clean else None,
        sample=_sample(case, found.smallest.judgement.sample),
        blame=_blame(found, case, each) if is_asked else "",
        source=found.line,
    )


def _command(runner: Runner, case: Case, each: Check, found: Finding, options: Options) -> str:
    is_named = isinstance(options.source, str | os.PathLike | None)
    if each.target.engine or not is_named or (case.script and found.kind == "source"):
        return ""
    options = replace(options, against=Path(options.source)) if options.source else options
    return command_for(runner, found, case.tested.source.path, each, options)


def _remedy(clean: Run) -> Remedy:
    target = clean.target
    return Remedy(
        target=without_identity(target.spec),
        session={key: without_identity(value) for key, value in target.session.items()},
        options={key: without_identity(value) for key, value in target.options.items()},
        binding=target.binding,
        concurrency=clean.workload.concurrency,
        keep=target.keep,
        widened=target.widened,
        shapes=dict(target.shapes),
        rewrites=tuple(each.words for each in target.rewrites),
    )


def _blame(found: Finding, case: Case, each: Check) -> Culpable:
    if found.kind in ("source", "export"):
        return "export"
    if each.target.engine and found.source != "converter":
        is_rebuilt = not found.target.engine and found.kind not in ("reference", "shared")
        return "engine" if found.kind == "engine" else "provider" if is_rebuilt else ""
    is_lossy = found.kind in ("converter", "quantisation", "range")
    if case.copy and (is_lossy or (found.culprit and found.culprit.costs)):
        return "converter"
    if found.kind == "kernel":
        return "provider"
    is_open = found.smallest.case.copy or found.kind in ("reference", "shared")
    return "" if is_open else "provider"


def _sample(case: Case, number: int) -> int:
    """A variation is one of the first."""
    return number if number < len(case.labels) else 0


def _hidden_reason(case: Case, found: Finding, outputs: Judgement) -> str:
    is_hidden = outputs.verdict.clean
    words, worst = case.reason(found.first), found.first.worst
    if found.kind == "export":
        return f"against the whole sequence, {words}"
    if found.kind == "source":
        words = found.case.reason(found.judgement)
        return f"the graph {words}" if found.judgement.failure else f"against the source, {words}"
    if found.kind == "shared":
        return f"it agrees with the reference, and both are wrong. {words}"
    if found.source == "converter" and found.cut and found.cut.judgement is found.first:
        what = (
            "a kernel gets part of the copy" if found.kind == "kernel" else "a part of the copy is"
        )
        return f"{what} wrong" + ", which rounding hides in the outputs" * is_hidden
    if found.source == "overflow":
        return f"with fp16's real range, {words}"
    if found.source == "nodes" and worst:
        wrong = f"{graph.label(found.nodes[-1])} is wrong on its own inputs: {worst.reason}"
        return wrong + ". In the outputs, rounding hides that" * is_hidden
    return words


def _notes(runner: Runner, case: Case, seen: Judgement) -> Iterator[str]:
    run, target = seen.run, seen.run.target
    if any(output.basis == "fallback" for output in seen.outputs):
        problem = envelope_of(runner, case).problem
        problem = problem or "the rounded runs changed its shape, or did not repeat"
        yield (
            f"the effect of rounding could not be measured ({problem}), so a fixed tolerance for "
            f"{target.rounding} was used"
        )
    if target.is_int8 and any(output.basis == "quantisation" for output in seen.outputs):
        yield (
            "the model does not say how it was quantised, so only the size of the error was "
            f"judged, against {margins.UNSTABLE:.0%}; --labels judges its accuracy"
        )
    doubles = [o.name for o in seen.outputs if o.dtype == "float64" and o.verdict is Verdict.NOISE]
    if doubles and target.traits.lacks_float64:
        yield f"it has no float64, so {some_of(doubles, 4)} is only as exact as {target.precision}"
    if run.runtime and run.outputs:
        errors = [output.relative_error for output in seen.outputs if "float" in output.dtype]
        is_exact = errors and all(e is not None and e < margins.FP32_ERROR for e in errors)
        if run.repeatable is False:
            other = "the same inputs gave other bits; the worst run is judged"
            yield f"it does not repeat itself: {other}"
        if target.converts and target.traits.is_cpu:
            yield "the CPU provider computes most fp16 operators in fp32, so a GPU can be worse"
        if target.precision == "fp16" and not target.converts and is_exact:
            yield "it is as exact as fp32, so the runtime may not have used fp16 on these nodes"
    yield from run.notes if run.outputs else ()
