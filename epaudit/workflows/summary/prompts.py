"""Turns the records of a loop's audit from steps, which are its samples, to prompts."""

from collections.abc import Sequence

from epaudit.base import replace
from epaudit.explain.finding import Check, Finding
from epaudit.generation.script import Script
from epaudit.judge.loops import first_fault
from epaudit.records import Answer, Audit, Continuation, Fault, Generation, InputInfo, TargetResult


def with_generation(
    result: TargetResult,
    script: Script,
    each: Check,
    found: Sequence[Finding],
    generation: Generation | None,
) -> TargetResult:
    """Each fault has the step at which it starts."""

    def begun(fault: Fault, finding: Finding) -> Fault:
        seen = finding.first if finding.kind == "export" else each.judgement
        if not seen.verdict.fault or (seen.failure and seen.failure.stage != "run"):
            return replace(fault, cause=fault.cause and replace(fault.cause, onset=None))
        sample = first_fault(script, seen)
        cause = fault.cause and replace(fault.cause, onset=script.labels[sample])
        return replace(fault, cause=cause, sample=sample, step=script.place(sample)[1] + 1)

    faults = tuple(map(begun, result.faults or (), found))
    samples = []
    for number, chain in enumerate(script.chains):
        if steps := result.samples[number * script.steps :][: script.steps]:
            worst = max(steps, key=lambda each: (each.verdict.severity, each.relative_error or 0))
            samples.append(replace(worst, label=chain.label))
    against = "against the graph on the CPU, " * any(each.kind == "source" for each in found)
    return replace(
        result,
        generation=generation,
        answers=(_answer(script.wiring.logits, generation, against),) if generation else (),
        faults=faults,
        cause=faults[0].cause if faults else result.cause and replace(result.cause, onset=None),
        samples=tuple(samples),
    )


def _answer(logits: str, generation: Generation, against: str) -> Answer:
    same, kl = round(generation.agreement * generation.compared), generation.kl
    summary = f"{against}{same:,} of {generation.compared:,} tokens agree"
    if kl is not None:
        summary += f"; KL divergence {kl:.1e}, at most {generation.largest_kl:.1e}" * bool(kl)
    return Answer(
        kind="tokens", outputs=(logits,), changed=same < generation.compared, summary=summary
    )


def with_prompts(audit: Audit, script: Script) -> Audit:
    """With what the reference has made of each."""
    vocabulary, inputs, continuations = script.writer.vocabulary, [], []
    for prompt in (each for each in script.prompts.each if not each.long):
        source, tokens = prompt.source, vocabulary.text_of(prompt.tokens)
        dtype, shape = (
            ("int64", (len(prompt.given),)) if source is None else (source.dtype.name, source.shape)
        )
        inputs.append(InputInfo(name=prompt.label, dtype=dtype, shape=shape, origin=prompt.text))
        text = vocabulary.decode(tokens, prompt.given[-4:])
        continuations.append(
            Continuation(label=prompt.label, prompt=prompt.text, tokens=tokens, text=text)
        )
    return replace(
        audit, inputs=tuple(inputs), samples=len(inputs), continuations=tuple(continuations)
    )
