"""Turns one target's check into its record."""

from collections.abc import Iterator

from msgspec.structs import replace

from epaudit.audit.checking import Check
from epaudit.audit.external import EXTERNAL
from epaudit.case.case import Case
from epaudit.core.providers import CPU
from epaudit.explain.investigation import Explanation, unexplained
from epaudit.explain.remedies import fix_code, remedy_of
from epaudit.explain.triggers import Shown
from epaudit.model import graph
from epaudit.records import Cause, Fault, SampleResult, TargetResult, Verdict
from epaudit.runtime.placement import out_of
from epaudit.verdict.description import described
from epaudit.verdict.judge import Judgement


def explanations(case: Case, check: Check) -> tuple[Explanation, ...]:
    """One for each of its faults, even where nothing more is known than that there is one."""
    if check.faults and check.faults.found:
        return check.faults.found
    nodes, verdict = (
        tuple(map(unexplained, check.nodes.wrong if check.nodes else ())),
        check.judgement.verdict,
    )
    in_outputs = verdict.fault or (verdict is Verdict.UNSTABLE and not nodes)
    return (*[Explanation(Shown(case, check.judgement))] * in_outputs, *nodes)


def result_of(case: Case, check: Check, pictures: bool) -> TargetResult:
    """`pictures` asks for them of clean outputs too."""
    judgement, run = check.judgement, check.judgement.run
    configuration, failure, verdict = run.configuration, run.failure, check.verdict
    faults = tuple(_fault(case, check, each) for each in explanations(case, check))
    options = run.settings["providers"][0][1] if run.settings else {}
    cache = str(configuration.cache or "<cache>")
    scores = judgement.by_sample if len(case.labels) > 1 else {}
    is_slow = failure and failure.symptom == "hang"
    return TargetResult(
        target=check.target.label,
        verdict=verdict,
        reason=_node_reason(check) or _reason(case, judgement),
        outputs=() if verdict is Verdict.SKIPPED else described(case.expected, judgement, pictures),
        provider="" if check.target.label == EXTERNAL else configuration.provider,
        precision=configuration.precision,
        required=check.target.required,
        symptom="values" if _node_reason(check) else judgement.symptom,
        sample=judgement.sample,
        fix="raise --timeout, if it is only slow" if is_slow else failure.fix if failure else "",
        log=failure.log if failure else "",
        options={key: value.replace(cache, "<cache>") for key, value in options.items()},
        variables=configuration.variables,
        session=dict(configuration.session),
        binding=configuration.binding,
        concurrency=run.workload.concurrency,
        runtime=run.runtime,
        placement=run.placement
        and out_of(run.placement, configuration.provider, case.reference.nodes),
        cost=run.cost,
        repeatable=run.repeatable,
        cache=check.cache,
        samples=tuple(
            SampleResult(
                label=case.labels[sample], verdict=score.verdict, relative_error=score.error
            )
            for sample, score in scores.items()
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


def _fault(case: Case, check: Check, found: Explanation) -> Fault:
    judgement, cure, ruling = check.judgement, found.cure, found.ruling
    clean = check.faults.remedy if check.faults else None
    affected = {sample for sample, score in judgement.by_sample.items() if not score.verdict.clean}
    cause, culprit = check.cause, None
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
        inputs="ordinary" if case.generated else "given",
        trigger=found.shown.trigger,
        cause=cause,
        culprit=culprit,
        remedy=remedy_of(clean.run) if clean else None,
        sample=found.smallest.fault.sample,
    )


def _node_reason(check: Check) -> str:
    """Where only the check of the nodes shows a fault."""
    if check.judgement.verdict.fault or not (check.nodes and check.nodes.wrong):
        return ""
    first = check.nodes.wrong[0]
    assert first.fault.worst
    return (
        f"{graph.label(first.nodes[-1])} is wrong on its own inputs: {first.fault.worst.reason}. "
        "In the outputs, rounding hides that"
    )


def _reason(case: Case, judgement: Judgement) -> str:
    failure, worst = judgement.failure, judgement.worst
    if failure:
        doing = f"while {'running' if failure.stage == 'run' else 'loading'} the model"
        if failure.stage == "start":
            return failure.message
        raised = failure.symptom == "error"
        return f"raised {doing}: {failure.message}" if raised else f"{failure.message} {doing}"
    if worst is None or worst.verdict is Verdict.IDENTICAL:
        return "bit for bit the reference"
    if worst.verdict.clean:
        return worst.reason
    where = f" ({case.labels[worst.sample] or f'sample {worst.sample}'})" if case.labels[1:] else ""
    return f"{worst.name}: {worst.reason}{where}"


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
    if overridden := run.settings["overridden"]:
        yield (
            f"-O replaces epaudit's {', '.join(overridden)}; it is still judged at "
            f"{configuration.precision}"
        )
    if configuration.own_options and (
        run.settings["plugin"] or not configuration.traits.rejects_unknown
    ):
        yield "this provider ignores options that it does not know, so -O may have had no effect"
