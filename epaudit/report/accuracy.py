"""The words for a classifier's answers and its accuracy. A point is one percent of the samples."""

from epaudit.base import counted
from epaudit.records import Accuracy, Agreement, ChangedSample

_SHOWN = 120  # characters of a sample's text


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(share: float) -> str:
    """Of a limit."""
    return f"{100 * share:g} point{'s' * (share != 0.01)}"


def interval_text(accuracy: Accuracy) -> str:
    """With a further digit where an end would seem to lie on the limit."""
    is_near = any(abs(end + accuracy.max_drop) < 1e-3 for end in accuracy.interval)
    low, high = (f"{100 * end:+.{1 + is_near}f}" for end in accuracy.interval)
    return f"{low} to {high} points"


def accuracy_text(accuracy: Accuracy) -> str:
    before, after = _right(accuracy)
    return (
        f"{percent(accuracy.reference)} -> {percent(accuracy.target)} ({before:,} -> {after:,} of "
        f"{accuracy.samples:,}); the 95% interval of the change is {interval_text(accuracy)}"
    )


def decision_text(accuracy: Accuracy) -> str:
    """What follows the name of a target."""
    (before, after), limit = _right(accuracy), f"{points(accuracy.max_drop)} (--max-drop)"
    start = f"gets {after:,} of {accuracy.samples:,} right, against the reference's {before:,}"
    if accuracy.outcome == "unfit":
        return f"{start}, which is no better than chance; check that the labels are this model's"
    start += f", a change of {interval_text(accuracy)} at 95%"
    if accuracy.outcome != "open":
        return (
            f"{start}, so it loses {'at most' if accuracy.outcome == 'within' else 'over'} {limit}"
        )
    if accuracy.needed is None:
        return f"{start}; its loss is so near {limit} that more samples would hardly decide"
    more = counted(accuracy.needed, "more sample")
    return f"{start}; about {more} would tell whether it loses over {limit}"


def changed_text(agreement: Agreement) -> str:
    return f"{len(agreement.changed):,} of {counted(agreement.samples, 'answer')} changed"


def sample_text(changed: ChangedSample) -> str:
    """As `17: cat -> dog, now wrong: photo.jpg`."""
    effects = {changed.expected: ", now wrong", changed.got: ", now right"}
    effect = effects.get(changed.label, ", both wrong") * bool(changed.label)
    name = changed.name[:_SHOWN] + "..." * (len(changed.name) > _SHOWN)
    return f"{changed.sample}: {changed.expected} -> {changed.got}{effect}" + f": {name}" * bool(
        name
    )


def _right(accuracy: Accuracy) -> tuple[int, int]:
    return round(accuracy.reference * accuracy.samples), round(accuracy.target * accuracy.samples)
