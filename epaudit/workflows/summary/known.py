"""Tells the faults that a suite accepts from any others."""

from collections.abc import Iterator, Sequence

from epaudit.backends.planning import names_target
from epaudit.base import replace
from epaudit.options import KnownFault
from epaudit.records import Audit, Fault, Known, TargetResult, Verdict


def with_known(result: TargetResult, known: Sequence[KnownFault]) -> TargetResult:
    """An entry that names no nodes stands for one fault; in `verify`, for the recorded one."""
    entries = [entry for entry in known if names_target(entry.target, result.target)]
    if not entries or result.verdict is Verdict.SKIPPED:
        return result
    reason = "; ".join(dict.fromkeys(entry.reason for entry in entries))
    if result.verdict.clean:
        return replace(result, known=Known(state="gone", reason=reason))
    history, left = result.history, sorted(entries, key=lambda e: (not e.nodes, not e.cause))
    if history and history.change == "changed" and history.recorded.needs_explaining:
        left = [entry for entry in left if entry.nodes]
    for fault in _faults(result):
        if not (entry := next((each for each in left if _fits(each, fault, result)), None)):
            return replace(result, known=Known(state="other", reason=reason))
        if not entry.nodes:
            left.remove(entry)
    return replace(result, known=Known(state="present", reason=reason))


def unused(known: Sequence[KnownFault], results: Sequence[TargetResult]) -> Iterator[str]:
    """Warnings about entries that can do nothing."""
    for entry in known:
        if not any(names_target(entry.target, result.target) for result in results):
            yield f"a fault of {entry.target} is listed as known, and no such target was run"


def pinned(known: Sequence[KnownFault], recorded: Audit) -> Iterator[KnownFault]:
    """Entries that do not say which fault they mean are held to the one in a baseline."""
    for entry in known:
        wrong = [r for r in recorded.results if names_target(entry.target, r.target)]
        wrong = [result for result in wrong if result.verdict.needs_explaining]
        if not wrong or entry.nodes or entry.cause or entry.symptom:
            yield entry
            continue
        for result in wrong:
            culprits = [fault.culprit for fault in _faults(result)]
            nodes = [name for culprit in culprits if culprit for name in culprit.nodes]
            yield replace(
                entry,
                target=result.target.partition("@")[0],
                nodes=tuple(nodes) * all(culprits),
                symptom=result.symptom or "",
            )


def _faults(result: TargetResult) -> list[Fault]:
    ordinary = [fault for fault in result.findings if fault.inputs != "extreme"]
    return ordinary or list(result.findings[:1])


def _fits(entry: KnownFault, fault: Fault, result: TargetResult) -> bool:
    culprit = fault.culprit.nodes if fault.culprit else ()
    return (
        (not entry.nodes or not set(entry.nodes).isdisjoint(culprit))
        and entry.cause in ("", fault.cause and fault.cause.kind)
        and entry.symptom in ("", result.symptom)
    )
