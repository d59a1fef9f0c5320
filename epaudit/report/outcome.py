"""The answer over several audits: their exit code and, for an upgrade, whether it is safe."""

from collections import Counter
from collections.abc import Mapping, Sequence

from epaudit.base import joined, some_of
from epaudit.base.text import BY_URGENCY, tally
from epaudit.records import Audit, Audits, TargetResult, Verdict
from epaudit.report.facts import audit_facts
from epaudit.report.overview import samples_text
from epaudit.report.tables import Table
from epaudit.report.words import title_of

_RUNTIME = "ONNX Runtime"
_NO_VERSIONS = ("model", "container", "CPU", "OS")


def concluded(audits: Sequence[Audit], errors: Mapping[str, str] | None = None) -> Audits:
    """Without `errors`, those that the audits themselves name."""
    if errors is None:
        errors = {name: why for audit in audits for name, why in audit.unusable.items()}
    codes = Counter([*(audit.exit_code for audit in audits), *[2] * len(errors)])
    code = next((code for code in BY_URGENCY if codes[code]), 3)
    noun = "audit" if any(audit.machine for audit in audits) else "file"
    words = [f"{tally(codes, noun)}."] + [f"Unusable: {', '.join(errors)}."] * bool(errors)
    if any(audit.upgrade for audit in audits):
        covered = f" That covers {coverage_text(audits)}." * (not code)
        words.insert(0, f"{'Not safe' if code else 'Safe'}: {versions(audits)}.{covered}")
    return Audits(
        audits=tuple(audits), errors=dict(errors), exit_code=code, conclusion=" ".join(words)
    )


def coverage_text(audits: Sequence[Audit]) -> str:
    """What a verdict on an upgrade rests on."""
    counts = joined(dict.fromkeys(map(samples_text, audits)))
    is_varied = any(audit.coverage and audit.coverage.variations for audit in audits)
    return counts + " for each model" * bool(audits[1:]) + ", with variations" * is_varied


def versions(audits: Sequence[Audit]) -> str:
    """From which releases to which, and the other versions that have changed everywhere."""
    ran = [audit for audit in audits if audit.fingerprint.runtime]
    moves = list(dict.fromkeys(filter(None, map(_move, ran))))
    if not (changes := [set(audit.upgrade.changes) for audit in ran if audit.upgrade]):
        return "nothing was run"
    shared = sorted(set.intersection(*changes), key=lambda change: change.field)
    others = [
        f"{each.field} {each.before} to {each.after}"
        for each in shared
        if each.before and each.after and each.field not in (_RUNTIME, *_NO_VERSIONS)
    ]
    return "; ".join(moves) + f", with {some_of(others, 6)}" * bool(others)


def _move(audit: Audit) -> str:
    if not (audit.upgrade and audit.fingerprint.runtime):
        return ""
    moved = [c for c in audit.upgrade.changes if c.field.startswith(_RUNTIME) and c.after]
    now = audit_facts(audit).get(_RUNTIME, "an unknown release")
    recorded = next((c.before for c in moved if c.field == _RUNTIME), now)
    pairs = dict.fromkeys(f"{c.before or recorded} to {c.after}" for c in moved)
    return f"from {joined(pairs)}" if moved else f"on {now}, as recorded"


def upgrade_table(found: Audits) -> Table:
    """A row for each model and kind of machine, with those that are not safe first."""
    rows = [
        [
            title_of(audit),
            _ANSWERS[audit.exit_code],
            _move(audit),
            _why(audit),
        ]
        for audit in sorted(found.audits, key=lambda each: list(BY_URGENCY).index(each.exit_code))
    ]
    rows += [[name, "not checked", "", why] for name, why in found.errors.items()]
    table = Table(["model", "answer", "release", "targets"], rows)
    if len({row[2] for row in rows} - {""}) > 1:
        return table
    return Table(["model", "answer", "targets"], [[*row[:2], row[3]] for row in rows])


_ANSWERS = {0: "safe", 1: "not safe", 2: "not checked", 3: "inconclusive"}


def _why(audit: Audit) -> str:
    groups: dict[str, list[str]] = {}
    for result in audit.results:
        if result.verdict is not Verdict.SKIPPED or result.required:
            groups.setdefault(_state(result), []).append(result.target)
    return "; ".join(f"{', '.join(some)}: {state}" for state, some in groups.items())


def _state(result: TargetResult) -> str:
    history, known = result.history, result.known
    if result.verdict is Verdict.SKIPPED:
        return f"not checked ({result.reason})"
    words = [history.summary if history else result.verdict]
    if known:
        states = {"present": "a known fault", "gone": "its known fault is gone"}
        words = [states.get(known.state, f"{words[0]}, and not the known fault")]
    if history and history.max_slowdown:
        over = f", over the limit of {history.max_slowdown:g}x" * history.too_slow
        words.append(
            f"{history.slowdown:.2f}x the latency{over}" if history.slowdown else "not timed"
        )
    return ", ".join(words)
