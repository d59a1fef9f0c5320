"""Sets the rows right where the reference is the wrong side, or has needed onnx.reference."""

from collections.abc import Sequence
from contextlib import suppress

from epaudit.backends import Cure, RunFailed, Runner
from epaudit.backends.spec.backend import gaps_of, is_same_gap, mended
from epaudit.base import replace
from epaudit.explain.finding import Check, Finding, Gaps
from epaudit.judge import Case, Judgement, check, judge
from epaudit.model import graph
from epaudit.model.specification import is_checked
from epaudit.records import Cause, Verdict


def shared(runner: Runner, checks: Sequence[Check], found: Finding, gaps: Gaps) -> list[Check]:
    """A fault of the reference is one of every target that gives the same."""
    cut, fault, checks = found.smallest.case, found.smallest.judgement, list(checks)
    assert found.ruling.values and found.culprit
    right = fault.run.given([fault.run.workload.calls[fault.worst_call]], [found.ruling.values])
    by_the_book, is_shared = replace(cut, answers=right, workload=right.workload), False
    runtime = runner.runtime(found.case.model.reference)
    summary = f"the CPU kernel of ONNX Runtime {runtime.version}, which the reference runs too"
    for position, each in enumerate(checks):
        if any(known.kind == "shared" and known.values & found.values for known in each.findings):
            is_shared = True
        elif each.can_run:
            seen = check(runner, by_the_book, each.judgement.run.target.uncached)
            if seen.verdict is Verdict.DIVERGED and not judge(runner, cut, seen.run).verdict.fault:
                own = replace(found, source="reference", noticed=seen, cure=Cure("shared", summary))
                checks[position], is_shared = each.plus(replace(own, remedy=None)), True
    if not is_shared:
        nodes = ", ".join(found.culprit.nodes[:3])
        gaps.warnings.append(f"the reference is wrong in {nodes}: {found.ruling.words}")
    return checks


def set_right(
    runner: Runner, case: Case, checks: Sequence[Check], gaps: Gaps
) -> tuple[Case, list[Check]]:
    """With every run judged again, by answers in which onnx.reference has done the wrong nodes."""
    wronged = [f for each in checks for f in each.findings if f.kind == "reference" and f.nodes]
    nodes = [node for found in wronged for node in found.nodes]
    if any(c.judgement.verdict is Verdict.DIVERGED and not (c.findings or c.cause) for c in checks):
        nodes += gaps.convicted  # which may be why, though nobody has looked
    if any(each.cause and each.cause.kind == "reference" for each in checks):  # of given outputs
        hidden = (f for each in checks for f in each.findings if f.source == "overflow")
        if overflow := next(hidden, None):
            return case, [_beside_an_overflow(runner, case, c, overflow) for c in checks]
        nodes = list(case.model.graph.graph.node)
    if not nodes or not case.has_own_answers or case.copy or case.script:
        return case, list(checks)
    with suppress(RunFailed):
        network = mended(case.model, {node.op_type for node in nodes})
        answers = runner.answer(network, case.answers.workload.calls)
        for found in wronged:
            checks = shared(runner, checks, found, gaps)
        case = replace(case, model=network, answers=answers, varier=None)
        checks = [_judged_again(runner, case, each) for each in checks]
    return case, list(checks)


def _judged_again(runner: Runner, case: Case, each: Check) -> Check:
    if each.judgement.failure:
        return each
    seen = judge(runner, case, each.judgement.run, partial=each.is_given)
    wronged, cause = next((f for f in each.findings if f.kind == "reference"), None), each.cause
    if wronged and wronged.cure and wronged.culprit:
        cause = Cause(kind="reference", summary=wronged.cure.summary, fix="")
        culprit = replace(wronged.culprit, wrong_side="reference", arbiter=wronged.ruling.words)
        each = replace(each, culprit=culprit)
    if seen.verdict.fault and each.judgement.verdict.clean:
        cause = Cause(kind="shared", summary="the reference gives the same wrong values", fix="")
    elif seen.verdict.fault and cause and cause.kind == "reference":
        cause = None  # it has a fault of its own too
    elif seen.verdict.clean and each.judgement.verdict.fault and not cause:
        cause = Cause(kind="reference", summary="the reference is wrong, not the target", fix="")
    findings = tuple(found for found in each.findings if found.kind != "reference")
    return replace(each, judgement=seen, findings=findings, cause=cause)


def _beside_an_overflow(runner: Runner, case: Case, each: Check, overflow: Finding) -> Check:
    """Given outputs that have it are what the model really gives."""
    if not each.is_given or each.judgement.failure:
        return each
    real = replace(case, answers=overflow.judgement.run)
    seen = judge(runner, real, each.judgement.run, partial=True)
    summary = "they are right: they have the overflow that the reference hides"
    cause = Cause(kind="reference", summary=summary, fix="")
    return replace(each, judgement=seen, cause=cause) if seen.verdict.clean else each


def within_gaps(runner: Runner, case: Case, checks: Sequence[Check]) -> list[Check]:
    """Where the reference lacks a node, so does its provider; and onnx.reference may be wrong."""
    if not (gaps := gaps_of(runner, case.model)):
        return list(checks)
    opset, nodes = graph.opset(case.model.graph), case.model.graph.graph.node
    doubted = [graph.label(n) for n in nodes if graph.label(n) in gaps and not is_checked(n, opset)]

    def settled(each: Check) -> Check:
        run = each.judgement.run
        said = run.failure.message if run.failure else ""
        if lacking := [name for name, words in gaps.items() if is_same_gap(words, said)]:
            why = f"the node {lacking[0]!r} is left to the CPU provider, which cannot run it"
        elif doubted and each.verdict is Verdict.DIVERGED:
            why = f"it and onnx.reference disagree, and nothing says which has {doubted[0]} right"
        else:
            return each
        target = replace(each.target, required=each.target.required or not run.failure)
        return replace(each, target=target, judgement=Judgement(run.skipped(why, "")))

    return list(map(settled, checks))
