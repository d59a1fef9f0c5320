"""The rows and sentences that every format shares. Nothing here is escaped for any of them."""

import re
import shlex
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from epaudit.base import counted, shape_text, some_of
from epaudit.records import (
    Audit,
    Bisection,
    Culprit,
    Fault,
    ModelInfo,
    OutputResult,
    Remedy,
    TargetResult,
    Verdict,
    badness,
)
from epaudit.report.accuracy import accuracy_text, changed_text, percent, sample_text

_NAMED_NODES = 20
_SAME_ANSWERS, _COVERED, _CHANGED = 2, 12, 10
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Gather")  # such a layer is known by its own name
_LATENCY_CHANGE = 1.3  # below this factor, a few timed runs cannot tell
# Records and --variation keep the short names.
_SPELT_OUT = {
    "sizes of 1": "all dynamic sizes at 1",
    "one size of 1": "one dynamic size at 1",
    "each size alone": "one dynamic size changed at a time",
    "sizes below a window": "inputs smaller than a window or kernel",
    "a blank input": "an input of zeros",
    "a flat input": "an input of ones",
    "many ties": "many equal values",
    "nothing over a threshold": "only low values",
    "everything over a threshold": "only high values",
    "the thresholds of trees": "values at the decision trees' splits",
    "real inputs": "your real inputs (--inputs)",
    "what --deep adds": "a wider search of inputs (--deep)",
}
_BLAMED = {
    "converter": "the conversion, not the provider",
    "export": "the export, not the provider",
    "engine": "the engine's file",
}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


class Line(NamedTuple):
    label: str
    text: str
    code: bool = False


def printable(text: str) -> str:
    """Control characters in a name are shown, not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, width: int) -> str:
    return (
        text
        if len(text) <= width
        else f"{text[: width // 2 - 2]}...{text[-(width - width // 2 - 1) :]}"
    )


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def excess_text(output: OutputResult | None) -> str:
    if output is None or output.verdict is Verdict.IDENTICAL:
        return "-"
    if (excess := output.excess) is None:
        return "inf" if output.symptom == "values" and output.basis != "quantisation" else "-"
    text = f"{excess:.2f}" if excess < 10 else f"{excess:,.0f}" if excess < 1e5 else f"{excess:.0e}"
    if excess < 0.01:
        return "<0.01"
    return f"<{text}" if output.basis == "floor" else text  # no rounded run was needed


def megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f} MB"


def milliseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:{',.0f' if value >= 100 else '.3g' if value >= 0.1 else '.2f'}} ms"


def share_text(share: float) -> str:
    """Never rounded to all or nothing."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def spelt_out(text: str) -> str:
    """With the names of variations in words that need no manual."""
    return re.sub("|".join(_SPELT_OUT), lambda name: _SPELT_OUT[name[0]], text)


def titled(audit: Audit, text: str) -> str:
    """With its targets as they are shown. At fp32, a converted file keeps its own types."""
    if not (held := audit.model.precision):
        return text
    names = [re.escape(r.target) for r in audit.results if re.search(":(fp32|tf32)", r.target)]
    return re.sub(
        "|".join(sorted(names, key=len, reverse=True)) or "(?!)",
        lambda name: f"{name[0].replace(':fp32', '', 1)} ({held} model)",
        text,
    )


def legend(audit: Audit) -> str:
    """Of the columns that the table has, and that do not speak for themselves."""
    table = target_table(audit)
    columns = dict(zip(table.headers, zip(*table.rows, strict=True), strict=True))
    words = {
        "error": "error: the size of the difference, relative to the output",
        "excess": "excess: that over what rounding alone causes; up to 8 is noise",
    }
    parts = [words[name] for name in words if set(columns.get(name, ())) - {"", "-", "0"}]
    is_rough = any(cell.startswith("~") for cell in columns.get("latency", ()))
    return ". ".join(parts + ["~: timed beside other work; --latency times it alone"] * is_rough)


def most_excessive(result: TargetResult) -> OutputResult | None:
    return max(
        result.outputs,
        key=lambda o: (o.verdict.severity, o.excess is None, o.excess or 0),
        default=None,
    )


def without_empty_columns(headers: list[str], rows: list[list[str]]) -> Table:
    used = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    return Table([headers[i] for i in used], [[row[i] for i in used] for row in rows])


def target_table(audit: Audit) -> Table:
    is_split = any(r.placement and r.placement.share < 1 for r in audit.results)

    def row(result: TargetResult) -> list[str]:
        worst, cost, placement = result.worst, result.cost, result.placement
        return [
            titled(audit, result.target),
            result.verdict,
            result.blame,
            percent(result.accuracy.target) if result.accuracy else "",
            figure(worst.relative_error) if worst else "",
            figure(worst.max_error) if worst else "",
            excess_text(most_excessive(result)) if worst else "",
            share_text(placement.share) if placement and is_split else "",
            "~" * cost.shared + milliseconds(cost.latency_ms) if cost else "",
            f"{cost.build_seconds:.1f} s" if cost else "",
            megabytes(cost.host_memory) if cost else "",
            megabytes(cost.gpu_memory) if cost else "",
        ]

    headers = ["target", "verdict", "blame", "accuracy", "error", "max diff", "excess"]
    headers += ["on provider", "latency", "build", "RAM", "GPU RAM"]
    return without_empty_columns(headers, [row(result) for result in audit.results])


def output_table(result: TargetResult, most: int) -> Table:
    def row(output: OutputResult) -> list[str]:
        top = output.top_k
        return [
            output.name,
            output.verdict,
            figure(output.relative_error),
            figure(output.max_error),
            str(list(output.worst_index)) if output.worst_index else "",
            excess_text(output),
            "" if output.cosine is None else f"{output.cosine:.6f}",
            share_text(top.top1) if top else "",
            share_text(top.overlap) if top else "",
        ]

    headers = ["output", "verdict", "error", "max diff", "at", "excess", "cosine"]
    headers += ["same best", "same top few"]
    worst_first = sorted(result.outputs, key=badness, reverse=True)
    return without_empty_columns(headers, [row(output) for output in worst_first[:most]])


def changed_table(result: TargetResult) -> Table:
    """The samples whose answer changed, if there are more than its lines show."""
    listed = result.agreement.listed if result.agreement else ()
    rows = [[str(each.sample), each.expected, each.got, each.label, each.name] for each in listed]
    headers = ["sample", "reference", "target", "label", "text or file"]
    return without_empty_columns(headers, rows * (len(rows) > _CHANGED))


def values_table(result: TargetResult) -> Table:
    """The expected and the actual values where the worst outputs are furthest off."""
    worst_first = sorted(result.outputs, key=badness, reverse=True)[:3]
    rows = [[o.name, str(list(v.index)), v.expected, v.got] for o in worst_first for v in o.values]
    return Table(["output", "at", "expected", "got"], rows)


def input_lines(audit: Audit, most: int) -> list[str]:
    if audit.continuations:
        shown = [
            f"{c.label}: {_quoted(c.prompt)} -> {_quoted(c.text)}" for c in audit.continuations
        ]
        return shown[:most] + [f"and {len(shown) - most} more"] * (len(shown) > most)
    lines = [
        f"{i.name}: {i.dtype} {shape_text(i.shape)}, {i.origin}".rstrip(", ") for i in audit.inputs
    ]
    # What was changed in a user's own arrays is never left out.
    shown = lines[:most] + [
        line for line, i in zip(lines[most:], audit.inputs[most:], strict=True) if i.changed
    ]
    shown += [f"and {len(lines) - len(shown)} more"] if len(shown) < len(lines) else []
    if audit.batches:
        calls = (
            f"{audit.batches:,} batches; the first is shown" if audit.batches > 1 else "one batch"
        )
        return [*shown, f"{audit.samples:,} samples in {calls}"]
    return shown + ([f"{audit.samples} samples; the first is shown"] if audit.samples > 1 else [])


def _quoted(text: str, most: int = 40) -> str:
    return f'"{text[:most]}{"..." * (len(text) > most)}"'


def title_of(audit: Audit) -> str:
    """What tells it from others of its run."""
    return (audit.name or audit.model.name) + f" on {audit.machine}" * bool(audit.machine)


def model_line(model: ModelInfo, sized: bool = False) -> str:
    nodes = (
        [f"{model.nodes:,} node{'s' * (model.nodes != 1)}", f"opset {model.opset}"]
        if model.nodes
        else []
    )
    digest = [f"sha256 {model.sha256[:12]}"] * (len(model.hashes) < 2)  # else each file has its own
    return ", ".join([model.name, *[file_size(model.size)] * sized, *nodes, *digest])


def model_lines(model: ModelInfo, original: ModelInfo | None) -> list[Line]:
    """A copy and its original come with their sizes."""
    lines = []
    for label, each in (("model", model), ("original", original)):
        if each:
            lines.append(Line(label, model_line(each, bool(original))))
            files = zip_longest(each.graphs, each.hashes, fillvalue="") if each.graphs[1:] else ()
            lines += [Line(label, n + f", sha256 {h[:12]}" * bool(h)) for n, h in files]
            lines += [Line(label, f"hf://{each.repository}@{each.revision}")] * bool(each.revision)
    return lines


def file_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def application_lines(audit: Audit) -> list[Line]:
    """How a captured program used the session."""
    if (used := audit.application) is None:
        return []
    asked = f"asked for {', '.join(used.asked)}" if used.asked else "named no provider"
    ran = f"ran on {', '.join(used.ran)}" if used.ran else "did not open"
    calls = f"{used.calls:,} through {', '.join(used.ways)}" if used.ways else f"{used.calls:,}"
    calls += f", up to {used.threads} at once" * (used.threads > 1)
    kept = f"; {used.kept} kept" * (used.kept < used.calls)
    lines = [Line("session", f"{asked}; {ran}"), Line("calls", calls + kept)]
    for each in audit.inputs_differ or ():
        lines.append(Line("differs", f"{each.input}: {each.detail or each.kind}"))
        lines += [Line("effect", each.effect)] * bool(each.effect)
    return lines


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
        yield from (Line("changed", sample_text(each)) for each in agreement.listed[:_CHANGED])
        if agreement.listed[_CHANGED:]:
            yield Line(
                "changed", f"and {len(agreement.changed) - _CHANGED:,} more, in --html and --json"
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
        text += "" if suspected else ", and the provider computes them right"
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
        yield Line("blame", _BLAMED.get(fault.blame, f"the {fault.blame}"))
    if where := fault.source:
        yield Line("source", f"{where.module}, at {where.file}:{where.line}")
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


def settings(result: TargetResult) -> list[str]:
    """How the user asked for its session to be set up and called."""
    return [
        *(f"{key}={value}" for key, value in result.session.items()),
        *(["IO binding"] if result.binding else []),
        *([f"{result.concurrency} threads"] if result.concurrency > 1 else []),
    ]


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


def audit_lines(audit: Audit) -> list[Line]:
    """What there is to say about the audit as a whole."""
    lines = [
        Line("apart", f"{d.first} and {d.second}: {figure(d.relative_error)}")
        for d in audit.distances
    ]
    chosen = dict.fromkeys(
        ", ".join(settings(r)) for r in audit.results if r.provider and r.target != "reference"
    )
    lines += [Line("settings", text) for text in chosen if text]
    if coverage := audit.coverage:
        varied = some_of(list(map(spelt_out, coverage.variations)), _COVERED)
        lines.append(Line("tried", samples_text(audit) + f", and also {varied}" * bool(varied)))
        missed = some_of(list(map(spelt_out, coverage.not_checked)), _COVERED)
        lines += [Line("not tried", missed)] * bool(missed)
    lines += [Line("note", note) for note in audit.notes]
    lines += [Line("warning", warning) for warning in audit.warnings]
    lines += [Line("warning", f"{f.cause}; {f.fix}") for f in audit.fingerprint.findings]
    return lines + ([Line("bundle", audit.bundle)] if audit.bundle else [])


def samples_text(audit: Audit) -> str:
    """How many, and whether epaudit made them up."""
    is_made_up = bool(audit.coverage and "real inputs" in audit.coverage.not_checked)
    if any(result.generation for result in audit.results):
        return counted(audit.samples, "prompt")
    return counted(audit.samples, "generated " * is_made_up + "sample")


def next_lines(audit: Audit) -> list[Line]:
    if not audit.next_command or audit.application or audit.upgrade:
        return []
    return [Line("next", "this looks for a repair:"), Line("next", audit.next_command, code=True)]


def change_lines(audit: Audit) -> list[str]:
    changes = audit.upgrade.changes if audit.upgrade else ()
    return [f"{c.field}: {c.before or 'none'} -> {c.after or 'none'}" for c in changes]


def range_text(found: Bisection) -> str:
    """Between which releases a bisection puts the change."""
    text = (
        f"{found.package} {found.last_good} is the last good release, and {found.first_bad} is "
        "the first bad one."
    )
    untested = f" The change may be in {', '.join(found.untested)}, which had to be stepped over."
    return text + untested * bool(found.untested)
