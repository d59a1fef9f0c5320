"""The lines about an audit as a whole: its model, its inputs, and what was tried."""

from itertools import zip_longest

from epaudit.base import counted, shape_text, some_of
from epaudit.records import Audit, Bisection, ModelInfo, TargetResult, Verdict
from epaudit.report.words import Line, figure, file_size, spelt_out

_COVERED = 12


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


def settings(result: TargetResult) -> list[str]:
    """How the user asked for its session to be set up and called."""
    return [
        *(f"{key}={value}" for key, value in result.session.items()),
        *(["IO binding"] if result.binding else []),
        *([f"{result.concurrency} threads"] if result.concurrency > 1 else []),
    ]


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
    has_run = any(result.verdict is not Verdict.SKIPPED for result in audit.results)
    if (coverage := audit.coverage) and has_run:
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
