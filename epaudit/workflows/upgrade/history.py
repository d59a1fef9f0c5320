"""Sets each target of a verification beside its baseline, and says whether all is safe."""

from collections.abc import Sequence

from epaudit.base import replace
from epaudit.records import Change, History, TargetResult, Verdict
from epaudit.workflows.summary.conclusion import about_accuracy, about_known, names_of

REFERENCE = "reference"
_SHARE_LOST = 0.5  # of the nodes that a provider took, past which it has fallen back
_WORDS: dict[Change, str] = {
    "none": "unchanged",
    "rounding": "changed within rounding",
    "regression": "regression",
    "fixed": "fixed",
    "known": "already in the baseline",
    "changed": "changed",
    "lost": "ran before, and now falls back",
    "gained": "did not run before",
}


def history_of(now: TargetResult, before: TargetResult | None, drift: Verdict | None) -> History:
    """`drift` judges the target's outputs against its own recorded ones, where both exist."""
    if now.target == REFERENCE:  # which, when it was recorded, agreed with itself
        before = replace(now, verdict=Verdict.IDENTICAL, cost=None)
    change = _change(now, before, drift)
    is_fix = change == "fixed" and not now.verdict.clean
    return History(
        change=change,
        recorded=before.verdict if before else Verdict.SKIPPED,
        summary="changed, and the recorded ones were wrong" if is_fix else _WORDS[change],
        placement=before.placement if before else None,
        latency_ms=before.cost.latency_ms if before and before.cost else None,
    )


def _change(now: TargetResult, before: TargetResult | None, drift: Verdict | None) -> Change:
    if before is None or before.verdict is Verdict.SKIPPED:
        return "none" if now.verdict is Verdict.SKIPPED else "gained"
    if now.verdict is Verdict.SKIPPED:
        return "lost"
    is_as_recorded = drift is not None and drift.clean and all(o.verdict.clean for o in now.outputs)
    if now.verdict.fault and is_as_recorded and now.cause and now.cause.kind in ("shared", "range"):
        return "known"  # the recorded outputs have it too, though their audit did not look for it
    if now.verdict.needs_explaining and before.verdict.clean:
        side = now.culprit.wrong_side if now.culprit else "unknown"
        if (
            side == "target"
            or (now.cause and now.cause.kind in ("converter", "export", "engine", "source"))
            or now.verdict is Verdict.FAILED
        ):
            return "regression"
        return "fixed" if now.cause and now.cause.kind == "reference" else "changed"
    if now.verdict.needs_explaining and now.cause and now.cause.kind == "reference":
        return "fixed"
    if now.verdict.needs_explaining:
        same_failure = now.verdict is before.verdict and now.symptom == before.symptom
        return "known" if same_failure and (drift is None or not drift.fault) else "changed"
    ours, theirs = now.placement, before.placement
    if ours and theirs and ours.share < _SHARE_LOST * theirs.share:
        return "lost"
    if not before.verdict.clean:
        return "fixed"
    return "none" if drift is Verdict.IDENTICAL else "rounding"


def safety(results: Sequence[TargetResult], exit_code: int) -> tuple[int, str]:
    """`exit_code` is what the verdicts alone give."""

    def having(*changes: Change, clean: bool = False) -> list[TargetResult]:
        chosen = (r for r in results if r.history and r.history.change in changes)
        return [
            result for result in chosen if result.verdict.clean == clean and not result.accepted
        ]

    lost = having("lost") + having("lost", clean=True)
    skipped = [r for r in having("none") if r.verdict is Verdict.SKIPPED]
    slow = [r for r in results if r.history and r.history.too_slow]
    untimed = [
        r for r in results if r.history and r.history.max_slowdown and not r.history.slowdown
    ]
    parts = [
        (slow, "{} became slower than the limit."),
        (untimed, "The latency of {} could not be checked."),
        (having("regression"), "{} regressed."),
        (having("changed"), "{} no longer gave the recorded outputs."),
        (having("gained"), "{} did not run before, and cannot be trusted now."),
        (
            having("fixed"),
            "{} changed, and that is a fix: the recorded outputs were wrong. Record again.",
        ),
        (lost, "{} ran before, and now fell back."),
        (
            [r for r in having("known") if not r.decision],
            "The problem of {} was already in the baseline.",
        ),
        (
            having("none", "rounding", "gained", clean=True),
            "{} gave the recorded outputs, to within rounding.",
        ),
        (having("fixed", clean=True), "The recorded problem of {} is gone."),
        (skipped, "Not checked, as in the baseline: {}."),
    ]
    code = 1 if slow else exit_code or (3 if lost or untimed else 0)
    changed = [r for r in results if not r.decision and any(a.changed for a in r.answers)]
    parts.append((changed, "An answer changed on {}."))
    sentences = [words.format(names_of(some)) for some, words in parts if some]
    sentences += about_accuracy(results)
    return code, " ".join(["Not safe:" if code else "Safe:", *sentences, *about_known(results)])
