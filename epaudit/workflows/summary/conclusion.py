"""The exit code, and the closing line in plain words."""

from collections.abc import Sequence

from epaudit.base import joined
from epaudit.records import TargetResult, Verdict
from epaudit.report.accuracy import changed_text, decision_text

_NO_FAULTS = Verdict.IDENTICAL, Verdict.NOISE, Verdict.UNSTABLE
_BY_CAUSE = {  # what a target with a fault of that kind did
    "converter": "differed from the original, and it is the copy that is wrong",
    "export": "ran an export that is wrong on any provider",
    "source": "differed from the model that was exported, and it is the export that is wrong",
    "engine": "gave wrong results, though a fresh build of the model is right",
    "reference": "differed from the reference, and it is the reference that is wrong",
    "shared": "agreed with the reference, and both are wrong",
}


def names_of(results: Sequence[TargetResult]) -> str:
    return joined(result.target for result in results)


def conclude(
    results: Sequence[TargetResult], gpu_idle: bool, warned: bool, doubt: str, right: str
) -> tuple[int, str]:
    """`gpu_idle`: no target was named, there is an NVIDIA GPU, and nothing ran on it.

    `doubt` is a sentence on why the reference cannot be trusted. `right` names what gave the
    right answers.
    """

    def having(*verdicts: Verdict) -> list[TargetResult]:
        return [result for result in results if result.verdict in verdicts and not result.accepted]

    faults, unstable = having(Verdict.DIVERGED, Verdict.FAILED), having(Verdict.UNSTABLE)
    clean, skipped = having(Verdict.IDENTICAL, Verdict.NOISE), having(Verdict.SKIPPED)
    sentences, accepted = _faults(faults, clean), any(result.accepted for result in results)
    decided = [result for result in (*unstable, *clean) if result.decision]
    outcomes = {result.decision for result in decided}
    unstable = [result for result in unstable if not result.decision]
    sentences += [*about_accuracy(decided), *_unstable(unstable)]
    if better := [r for r in clean if r.cause and r.cause.kind == "reference"]:
        sentences.append(
            f"The reference is wrong, and {names_of(better)} {'are' if better[1:] else 'is'} right."
        )
    if matching := [result for result in clean if result not in (*better, *decided)]:
        limited = any(o.basis == "limit" for result in clean for o in result.outputs)
        how = (
            "within your limit"
            if limited
            else "to within rounding"
            if having(Verdict.NOISE)
            else "bit for bit"
        )
        sentences.append(
            f"{names_of(matching)} {'match' if matching[1:] else 'matches'} the {right} {how}."
        )
    changed = [r for r in clean if not r.decision and any(each.changed for each in r.answers)]
    if uncounted := [result for result in changed if not _counts_changes(result)]:
        sentences.append(f"Still, an answer changed on {names_of(uncounted)}.")
    if counted := [result for result in changed if _counts_changes(result)]:
        sentences.insert(len(sentences) * bool(faults), _changes(counted))
    if shallow := [r for r in having(*_NO_FAULTS) if r.passes and r.nodes_checked == 0]:
        sentences.append(f"No node of {names_of(shallow)} could be checked.")
    if extreme := [
        r for r in having(*_NO_FAULTS) if any(f.inputs == "extreme" for f in r.faults or ())
    ]:
        sentences.append(f"Only extreme inputs set {names_of(extreme)} apart from it.")
    sentences += [*about_known(results), *[doubt] * bool(doubt)]
    if skipped:
        sentences.append(f"Not checked: {names_of(skipped)}.")
    if gpu_idle and not faults:
        sentences.append("This machine has an NVIDIA GPU, and nothing ran on it.")
    if faults:
        return 1, " ".join(["Fault:", *sentences])
    if "beyond" in outcomes:
        return 1, " ".join(["Less accurate:", *sentences])
    if not (clean or unstable or decided or accepted):
        return 3, " ".join(["Inconclusive: nothing was compared.", *sentences])
    is_unchecked = gpu_idle or doubt or shallow or any(result.required for result in skipped)
    if unstable or outcomes - {"within"} or is_unchecked:
        return 3, " ".join(["Inconclusive" + (":" if decided else "."), *sentences])
    if warned:
        sentences.append("Mind the warning.")
    return 0, " ".join(["No new fault:" if accepted else "No fault:", *sentences])


def about_accuracy(results: Sequence[TargetResult]) -> list[str]:
    """A sentence for each target on which its labels decide, with those that pass last."""
    groups: dict[str, list[TargetResult]] = {}
    for result in sorted(results, key=lambda each: (each.decision != "beyond", each.passes)):
        if result.accuracy and result.decision:
            groups.setdefault(decision_text(result.accuracy), []).append(result)
    return [f"{names_of(some)} {words}." for words, some in groups.items()]


def _unstable(results: Sequence[TargetResult]) -> list[str]:
    """For a classifier, what has changed comes first."""
    if not results:
        return []
    counted = [result for result in results if result.agreement]
    words = f"Cannot vouch for {names_of(results)}: rounding alone moves the outputs too far."
    is_unlabelled = any(not result.accuracy for result in counted)
    advice = ["With --labels, the accuracy would settle it."] * is_unlabelled
    return [*([_changes(counted)] if counted else []), words, *advice]


def _counts_changes(result: TargetResult) -> bool:
    return bool(result.agreement and result.agreement.changed)


def _changes(results: Sequence[TargetResult]) -> str:
    return (
        joined(f"{changed_text(r.agreement)} on {r.target}" for r in results if r.agreement) + "."
    )


def about_known(results: Sequence[TargetResult]) -> list[str]:
    """Sentences on the faults that a suite accepts."""
    words = {
        "other": "That of {} is not the known fault.",
        "present": "The fault of {} is known, and accepted.",
        "gone": "The known fault of {} is gone, so its entry can go too.",
    }
    states = {state: [r for r in results if r.known and r.known.state == state] for state in words}
    return [words[state].format(names_of(some)) for state, some in states.items() if some]


def _faults(faults: list[TargetResult], clean: list[TargetResult]) -> list[str]:
    def is_limit(result: TargetResult) -> bool:
        return bool(result.worst and result.worst.basis == "limit")

    def is_clean(result: TargetResult) -> bool:
        return all(output.verdict.clean for output in result.outputs)

    kinds_of_cause = [result.cause.kind if result.cause else "" for result in faults]
    if kinds_of_cause == ["outside"] and clean:
        agree = "the providers agree" if clean[1:] else f"{clean[0].target} matches the reference"
        return [
            f"{agree}, and the outputs that you gave do not. Look outside ONNX Runtime: at how "
            "your application hands over its tensors, at the engine that made them, or at the "
            "export."
        ]
    kinds: dict[str, list[TargetResult]] = {}
    for result, cause in zip(faults, kinds_of_cause, strict=True):
        if result.verdict is Verdict.FAILED and result.blame == "export":
            words = "failed where the model that was exported runs, so the export is wrong"
        elif result.verdict is Verdict.FAILED:
            words = "failed on a case that the reference runs"
        elif cause in _BY_CAUSE:
            words = _BY_CAUSE[cause]
        elif cause == "range" and is_clean(result):
            words = "hid an overflow that real fp16 has"
        elif any(node.wrong for node in result.node_errors) and is_clean(result):
            words = "computed a node wrongly, which rounding hides in the outputs"
        else:
            words = (
                "exceeded your limit"
                if is_limit(result)
                else "differed by more than rounding explains"
            )
        kinds.setdefault(words, []).append(result)
    return [f"{names_of(some)} {words}." for words, some in kinds.items()]
