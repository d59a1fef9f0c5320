"""The lines about one target: what differs, its cause, its culprit and its fix."""

import shlex
from collections.abc import Iterator

from epaudit.base import some_of
from epaudit.records import Audit, Culprit, Fault, Remedy, TargetResult, Verdict, badness
from epaudit.report.accuracy import accuracy_text, changed_text, sample_text
from epaudit.report.words import LISTED, Line, figure, milliseconds, share_text, spelt_out, titled

_NAMED_NODES = 20
_SAME_ANSWERS = 2
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Gather")  # such a layer is known by its own name
_LATENCY_CHANGE = 1.3  # below this factor, a few timed runs cannot tell
_BLAMED = {
    "provider": "the runtime",
    "converter": "the conversion, not the runtime",
    "export": "the export, not the runtime",
    "engine": "the engine's file",
}


def culprit_text(culprit: Culprit) -> str:
    count, ops = len(culprit.nodes), {node.name: node.op for node in culprit.graph}
    size = f"{'' if culprit.minimal else 'within '}{count:,} node{'s' * (count != 1)}"
    if count > _NAMED_NODES:
        return f"{size}, from {culprit.nodes[0]} to {culprit.nodes[-1]}"
    shown = culprit.nodes
    # Exporters name the nodes of one layer by a common path, which is said once.
    head = shown[0].rpartition("/")[0] + "/" if shown else ""
    head = head if len(head) > 8 and count > 1 and all(n.startswith(head) for n in shown) else ""
    names = [
        n.removeprefix(head) + (f" ({ops[n]})" if ops.get(n, n) not in n else "") for n in shown
    ]
    return f"{size}{f' in {head}' if head else ''}: {', '.join(names)}"


def sections(audit: Audit) -> list[tuple[str, TargetResult]]:
    """Worst first, each with its title. Targets that were skipped for one reason share one."""
    groups: dict[str, list[TargetResult]] = {}
    for position, result in enumerate(
        sorted(
            audit.results,
            key=lambda r: (not r.verdict.needs_explaining, r.verdict is Verdict.SKIPPED),
        )
    ):
        groups.setdefault(
            result.reason if result.verdict is Verdict.SKIPPED else str(position), []
        ).append(result)
    return [
        (titled(audit, ", ".join(result.target for result in some)), some[0])
        for some in groups.values()
    ]


def detail_lines(result: TargetResult) -> list[Line]:
    """What there is to say about a target, beyond its row in the table."""
    lines = [] if result.verdict.clean else [Line(result.verdict, result.reason)]
    classes = list(_class_lines(result))
    lines = [*lines, *classes] if result.verdict.fault else [*classes, *lines]
    if result.verdict.clean and any(output.reordered for output in result.outputs):
        lines.append(Line("note", "near-tied rows are in another order"))
    wrong = sorted((o for o in result.outputs if not o.verdict.clean), key=badness, reverse=True)
    if wrong and wrong[0].max_error is not None and not wrong[0].local:
        worst, top = wrong[0], None if result.answers else wrong[0].top_k
        cosine = "" if worst.cosine is None else f"; cosine {worst.cosine:.4f}"
        agree = f"; top-1 agrees in {share_text(top.top1)} of rows" if top else ""
        lines.append(
            Line("max diff", f"{worst.max_error:.3g} at {list(worst.worst_index)}{cosine}{agree}")
        )
    if wrong[1:]:
        lines.append(Line("also", some_of([output.name for output in wrong[1:]], 6)))
    for output in wrong[:3]:
        lines += [
            Line("pattern", f"{output.name}: " * (len(wrong) > 1) + p.summary)
            for p in output.patterns
            if p.kind != "top-k" or not result.answers
        ]
    lines += _meaning_lines(result)
    lines += _history_lines(result)
    if known := result.known:
        states = {"present": "accepted", "gone": "the fault is gone", "other": "not this fault"}
        lines.append(Line("known", states[known.state] + f": {known.reason}" * bool(known.reason)))
    faults = [fault for fault in result.findings if any(_fault_lines(fault))]
    for number, fault in enumerate(faults, 1):
        lines += [Line("fault", f"{number} of {len(faults)}")] if faults[1:] else []
        lines += _fault_lines(fault)
        fix, following = fault.cause and fault.cause.fix, faults[number : number + 1]
        if fix and not any(each.cause and each.cause.fix == fix for each in following):
            label = "fix" if result.faults or not result.verdict.clean else "switch"
            is_advice = fault.blame == "export" or not result.provider  # nothing could run it
            lines.append(Line(label, fix, code=not is_advice))
            if fault.remedy and (flags := remedy_flags(fault.remedy)):
                lines.append(Line("flags", flags, code=True))
    lines += [Line("fix", result.fix)] if result.fix else []
    if (placement := result.placement) and result.outputs and placement.share < 0.5:
        lines.append(
            Line("note", f"other providers ran most nodes: {some_of(placement.elsewhere, 8)}")
        )
    if result.cost and (before := result.original_cost and result.original_cost.latency_ms):
        now = milliseconds(result.cost.latency_ms)
        lines.append(Line("latency", f"{now}, where the original takes {milliseconds(before)}"))
    if result.cache and result.cache.used:
        whose = {
            "own": "epaudit's cache; --fresh builds it again",
            "user": "a copy of your cache",
            "warm": "the cache that the cold build wrote",
        }
        lines.append(Line("cache", f"the engine came from {whose[result.cache.kind]}"))
    return lines + [Line("note", note) for note in result.notes]


def _class_lines(result: TargetResult) -> Iterator[Line]:
    if result.accuracy:
        yield Line("accuracy", accuracy_text(result.accuracy))
    if (agreement := result.agreement) and agreement.changed:
        told = (each.summary for each in result.answers if each.outputs[0] in agreement.outputs)
        yield Line("changed", next(told, changed_text(agreement)))
        yield from (Line("changed", sample_text(each)) for each in agreement.listed[:LISTED])
        if agreement.listed[LISTED:]:
            yield Line(
                "changed", f"and {len(agreement.changed) - LISTED:,} more, in --html and --json"
            )


def _meaning_lines(result: TargetResult) -> Iterator[Line]:
    """A changed answer is never left out."""
    told = result.agreement.outputs if result.agreement and result.agreement.changed else ()
    answers = (each for each in result.answers if each.outputs[0] not in told)
    for number, answer in enumerate(sorted(answers, key=lambda each: not each.changed)):
        if answer.changed or number < _SAME_ANSWERS:
            name = f"{', '.join(answer.outputs)}: " * (len(result.answers) > 1)
            yield Line("changed" if answer.changed else "answer", name + answer.summary)
    if flip := result.generation and result.generation.first_difference:
        margin = "" if flip.margin is None else f", where the best token led by {flip.margin:.2g}"
        tie = "; a near-tie, which rounding explains" * flip.near_tie
        yield Line("flips", f"first at step {flip.step} of {flip.prompt}{margin}{tie}")
        before = "..." * (len(flip.before) > 24) + flip.before[-24:]
        for side, text in (("reference", flip.expected_text), ("target", flip.got_text)):
            if flip.expected_text:
                yield Line("flips", f"{side + ':':10} {before}[{text[:50]}]")
    if result.metrics:
        figures = (f"{n} {'-' if v is None else f'{v:.6g}'}" for n, v in result.metrics.items())
        yield Line("metric", ", ".join(figures))
    if result.nodes_checked:
        right = [node for node in result.node_errors if not node.wrong and node.own]
        wrong = len(result.node_errors) - sum(not node.wrong for node in result.node_errors)
        suspected = wrong or result.verdict.fault
        text = f"{share_text(result.nodes_checked)} of them were checked one by one"
        text += f", and {wrong:,} {'is' if wrong == 1 else 'are'} wrong" if wrong else ""
        text += "" if suspected else ", and are computed right"
        if worst := max(right, key=lambda node: node.own or 0, default=None):
            text += f"; {'the others err' if wrong else 'they err'} by up to {figure(worst.own)}"
        yield Line("nodes", text)


def _fault_lines(fault: Fault) -> Iterator[Line]:
    if fault.trigger:
        nearby = f"; it is clean with {fault.nearby}" * bool(fault.nearby)
        yield Line(
            "extreme" if fault.inputs == "extreme" else "trigger", spelt_out(fault.trigger + nearby)
        )
    if fault.command:
        yield Line("again", fault.command, code=True)
    if fault.blame:
        yield Line("blame", _BLAMED[fault.blame])
    if where := fault.source:
        module = "module " * where.module[:1].isdigit() + where.module
        yield Line("source", f"{module}, at {where.file}:{where.line}")
    if cause := fault.cause:
        tried = some_of([experiment.change for experiment in cause.experiments], 8)
        yield Line(
            "cause", cause.summary + (f" ({tried})" if cause.kind == "unknown" and tried else "")
        )
        yield from (Line("warned", warning) for warning in cause.warnings)
        if cause.onset:
            yield Line("begins", f"at {cause.onset}")
    if (culprit := fault.culprit) and culprit.magnify:
        ops = {node.name: node.op for node in culprit.graph}
        for name, factor in zip(culprit.nodes, culprit.magnify, strict=True):
            yield Line("grows", f"{factor:,.0f} times in {name} ({ops[name]})")
    elif culprit and culprit.costs:
        yield Line("costs", "the relative error of the outputs that each layer alone causes:")
        for cost in culprit.costs:
            is_quantiser = cost.nodes[:1] not in ((), (cost.name,)) and cost.op not in _WEIGHTED
            size = "NaN" if cost.error is None else f"{cost.error:.1%}"
            first = f", from {cost.nodes[0]}" if is_quantiser else ""
            yield Line("costs", f"{size:>7}  {cost.name} ({cost.op}){first}")
    elif culprit:
        yield Line("culprit", culprit_text(culprit))
        if culprit.original:
            yield Line("original", some_of(culprit.original, _NAMED_NODES))
        if culprit.arbiter:
            side = "unknown" if culprit.wrong_side == "unknown" else f"the {culprit.wrong_side}"
            yield Line("wrong", f"{side}: {culprit.arbiter}")


def remedy_flags(remedy: Remedy) -> str:
    """The flags that audit a remedy, unless it needs another model."""
    if remedy.keep is not None or remedy.widened or remedy.shapes or remedy.rewrites:
        return ""
    flags = ["-t", remedy.target]
    for flag, values in (("-O", remedy.options), ("-S", remedy.session)):
        flags += [part for key, value in values.items() for part in (flag, f"{key}={value}")]
    flags += ["--binding"] * remedy.binding
    flags += ["--concurrency", str(remedy.concurrency)] * (remedy.concurrency > 1)
    return shlex.join(flags)


def _history_lines(result: TargetResult) -> Iterator[Line]:
    if (history := result.history) is None:
        return
    if result.verdict is not Verdict.SKIPPED or history.change != "none":
        was = (
            f" (it was {history.recorded})"
            if history.recorded not in (result.verdict, Verdict.SKIPPED)
            else ""
        )
        yield Line("outputs" if result.outputs else "history", history.summary + was)
    before, now = history.placement, result.placement
    if before and now and share_text(before.share) != share_text(now.share):
        left = sorted(set(now.elsewhere) - set(before.elsewhere))
        moved = f"; now elsewhere: {some_of(left, 8)}" if left else ""
        yield Line(
            "nodes", f"{share_text(before.share)} -> {share_text(now.share)} on the provider{moved}"
        )
    old, new = history.latency_ms, result.cost and result.cost.latency_ms
    if history.slowdown:
        limit = f"{'over' if history.too_slow else 'within'} the limit of {history.max_slowdown:g}x"
        yield Line("latency", f"{history.slowdown:.2f}x that of the recorded release, {limit}")
    elif old and new and max(old / new, new / old) > _LATENCY_CHANGE and abs(new - old) > 0.1:
        yield Line("latency", f"{milliseconds(old)} -> {milliseconds(new)}")
