"""Turns one target's check into its record."""

from collections.abc import Iterator
from typing import Literal

from epaudit.audit.checking import Check
from epaudit.audit.commands import command_for
from epaudit.audit.external import EXTERNAL
from epaudit.case.case import Case
from epaudit.core.providers import CPU
from epaudit.explain.faults import Lead
from epaudit.explain.investigation import Explanation, unexplained
from epaudit.explain.remedies import fix_code, remedy_of
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.records import Cause, Fault, SampleResult, TargetResult, Verdict
from epaudit.runtime.placement import out_of
from epaudit.verdict.description import described
from epaudit.verdict.judge import Judgement
from epaudit.verdict.margins import FP32_ERROR

IGNORES = "this provider ignores options that it does not know, so -O may have had no effect"


def explanations(case: Case, check: Check) -> list[tuple[Lead, Explanation]]:
    """One for each of its faults, even where nothing more is known than that there is one."""
    own, verdict = Lead(case, check.judgement, faults=check.faults), check.judgement.verdict
    nodes = tuple(map(unexplained, check.nodes.wrong if check.nodes else ()))
    has_fault = nodes or any(not lead.extreme for lead in check.leads)
    in_outputs = (verdict.fault and not case.copy) or (verdict.needs_explaining and not has_fault)
    known = check.faults.found if check.faults and (in_outputs or nodes) else ()
    known = known or (*[Explanation(Shown(case, check.judgement))] * in_outputs, *nodes)
    found, blamed = [(own, each) for each in known], set[str]()
    for lead in sorted(check.leads, key=lambda lead: lead.extreme):
        for each in (lead.faults and lead.faults.found) or [
            Explanation(Shown(lead.case, lead.judgement))
        ]:
            blamed.update(*(other.located.values for _, other in found if other.located))
            is_shared = each.cure and each.cure.kind in ("shared", "export")
            if is_shared or not (each.located and blamed & each.located.values):
                found.append((lead, each))
    return found


def result_of(model: Model, case: Case, check: Check, given: Options) -> TargetResult:
    """Its outputs are those of the case's own workload."""
    judgement, run, pictures = check.judgement, check.judgement.run, given.pictures
    configuration, failure, verdict = run.configuration, run.failure, check.verdict
    found = explanations(case, check)
    faults = tuple(
        _fault(case, check, lead, each, command_for(each, model, case, check, given))
        for lead, each in found
    )
    # What makes it a fault, where its own workload is clean.
    hidden = found[0] if verdict.fault and not judgement.verdict.fault else None
    options = run.settings["providers"][0][1] if run.settings else {}
    cache = configuration.cache_path or "<cache>"
    scores = judgement.by_sample if case.labels[1:] else {}
    outputs = () if verdict is Verdict.SKIPPED else described(case.expected, judgement, pictures)
    is_slow = failure and failure.symptom == "hang"
    return TargetResult(
        target=check.target.label,
        verdict=verdict,
        reason=_hidden_reason(check, *hidden) if hidden else reason_of(case, judgement),
        outputs=tuple(replace(output, sample=_sample(case, output.sample)) for output in outputs),
        provider="" if check.target.label == EXTERNAL else configuration.provider,
        precision=configuration.precision,
        required=check.target.required,
        symptom=(hidden[1].smallest.fault if hidden else judgement).symptom,
        sample=_sample(case, judgement.sample),
        fix="raise --timeout, if it is only slow" if is_slow else failure.fix if failure else "",
        log=failure.log if failure else "",
        options={key: value.replace(cache, "<cache>") for key, value in options.items()},
        variables=configuration.variables,
        session=dict(configuration.session),
        binding=configuration.binding,
        concurrency=run.workload.concurrency,
        runtime=run.runtime,
        placement=run.placement
        and out_of(run.placement, configuration.provider, case.tested.nodes),
        cost=run.cost,
        repeatable=run.repeatable,
        cache=check.cache,
        samples=tuple(
            SampleResult(
                label=case.labels[sample], verdict=score.verdict, relative_error=score.error
            )
            for sample, score in scores.items()
            if sample < len(case.labels)
        ),
        notes=(
            *_notes(case, judgement),
            *check.notes,
            *(check.nodes.notes if check.nodes else ()),
            *(check.faults.notes if check.faults else ()),
        ),
        cause=faults[0].cause if faults else check.cause,
        culprit=faults[0].culprit if faults else None,
        faults=faults,
        nodes_checked=check.nodes.share if check.nodes else None,
        node_errors=check.nodes.errors if check.nodes else (),
    )


def _fault(case: Case, check: Check, lead: Lead, found: Explanation, command: str) -> Fault:
    judgement, cure, ruling = lead.judgement, found.cure, found.ruling
    clean, shown = lead.faults.remedy if lead.faults else None, found.shown.fault
    variation = shown.variation if len(found.shown.case.workload.samples) == 1 else ""
    affected = {sample for sample, score in judgement.by_sample.items() if not score.verdict.clean}
    cause = check.cause if check.target.given else None
    culprit = None
    if cure:
        cause = Cause(
            kind=cure.kind,
            summary=cure.summary,
            fix=fix_code(case.executor, judgement.run, clean.run) if clean else "",
            tensor=cure.tensor,
            onset=case.onset(affected | {judgement.sample}),
            experiments=found.experiments,
        )
    if found.located:
        culprit = replace(
            found.located.culprit,
            optimizers=cure.optimizers if cure else (),
            wrong_side=ruling.side,
            arbiter=ruling.words,
        )
    return Fault(
        inputs="extreme"
        if lead.extreme
        else "ordinary"
        if case.generated or shown.variation or found.trigger
        else "given",
        trigger=found.trigger.words
        if found.trigger
        else ", in ".join(filter(None, (variation, found.shown.trigger))),
        nearby=found.trigger.nearby if found.trigger else "",
        command=command,
        cause=cause,
        culprit=culprit,
        remedy=remedy_of(clean.run) if clean else None,
        sample=_sample(case, found.smallest.fault.sample),
        blame=_blame(found) if case.copy else "",
    )


def _blame(found: Explanation) -> Literal["", "converter", "provider"]:
    kind = found.cure.kind if found.cure else ""
    if kind in ("converter", "quantisation", "range") or (found.located and found.located.costs):
        return "converter"
    return (
        "" if found.smallest.case.copy or kind in ("reference", "shared", "export") else "provider"
    )


def _sample(case: Case, number: int) -> int:
    """A variation is one of the first."""
    return number if number < len(case.labels) else 0


def _hidden_reason(check: Check, lead: Lead, found: Explanation) -> str:
    if found.cure and found.cure.kind == "export":
        return f"against the whole sequence, {reason_of(lead.case, lead.judgement)}"
    if found.cure and found.cure.kind == "shared":
        words = reason_of(lead.case, lead.judgement)
        return f"it agrees with the reference, and both are wrong. {words}"
    if found.cure and found.cure.kind == "converter" and found.smallest.fault is lead.judgement:
        return "a part of the copy is wrong, which rounding hides in the outputs"
    if lead.judgement is not check.judgement:
        return reason_of(lead.case, lead.judgement)
    assert check.nodes
    first = check.nodes.wrong[0]
    words = first.fault.worst.reason if first.fault.worst else ""
    return (
        f"{graph.label(first.nodes[-1])} is wrong on its own inputs: {words}. In the outputs, "
        "rounding hides that"
    )


def reason_of(case: Case, judgement: Judgement) -> str:
    """The verdict's reason, in one line."""
    failure, worst = judgement.failure, judgement.worst
    if failure:
        doing = f"while {'running' if failure.stage == 'run' else 'loading'} the model"
        doing += f" on {judgement.variation}" * (
            failure.stage == "run" and bool(judgement.variation)
        )
        if failure.stage == "start":
            return failure.message
        raised = failure.symptom == "error"
        return f"raised {doing}: {failure.message}" if raised else f"{failure.message} {doing}"
    if worst is None or worst.verdict is Verdict.IDENTICAL:
        return "bit for bit the reference"
    if worst.verdict.clean:
        return worst.reason
    where = judgement.variation
    if not where and case.labels[1:]:
        where = (
            dict(enumerate(case.labels)).get(worst.sample, "a new sample")
            or f"sample {worst.sample}"
        )
    return f"{worst.name}: {worst.reason}{f' ({where})' if where else ''}"


def _is_exact(judgement: Judgement) -> bool:
    errors = [output.relative_error for output in judgement.outputs if "float" in output.dtype]
    return bool(errors) and all(error is not None and error < FP32_ERROR for error in errors)


def _notes(case: Case, judgement: Judgement) -> Iterator[str]:
    run, configuration = judgement.run, judgement.run.configuration
    if any(output.basis == "fallback" for output in judgement.outputs):
        problem = case.envelope.problem or "the rounded runs changed its shape, or did not repeat"
        yield (
            f"no envelope could be built ({problem}), so a fixed tolerance for "
            f"{configuration.rounding} was used"
        )
    if not (run.settings and run.outputs):
        return
    if run.repeatable is False:
        yield "it does not repeat itself: the same inputs gave other bits; the worst run is judged"
    if configuration.converts and configuration.traits is CPU:
        yield "the CPU provider computes most fp16 operators in fp32, so a GPU can be worse"
    if configuration.precision == "fp16" and not configuration.converts and _is_exact(judgement):
        yield "it is as exact as fp32, so the provider may not have used fp16 on these nodes"
    if overridden := run.settings["overridden"]:
        yield (
            f"-O replaces epaudit's {', '.join(overridden)}; it is still judged at "
            f"{configuration.precision}"
        )
    if configuration.own_options and (
        run.settings["plugin"] or not configuration.traits.rejects_unknown
    ):
        yield IGNORES
