"""Trades a copy's size for its precision a step at a time, and says when it has lost its point."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from epaudit.base import progress, replace
from epaudit.explain.copies.switchboard import Switchboard
from epaudit.judge import Case, Judgement
from epaudit.model import graph
from epaudit.model.splicing import Segment
from epaudit.model.weights import extent_of
from epaudit.report.words import file_size, share_text
from epaudit.workflows.repair.candidate import Candidate, Goal, Step

_SMALLER = 0.9  # of its original's size, below which a copy was made to be small
_NEARER = 0.6  # of the error before it, where a step ends
_LONGEST = 1 / 8  # of the bytes that there are to give back, where it ends at the latest


def room_for(case: Case) -> int | None:
    """The size at which a repair has given back half of what the copy saved."""
    copy, original = case.tested.source.size, case.model.source.size
    return (copy + original) // 2 if copy < _SMALLER * original else None


def too_large(goal: Goal, size: int) -> str:
    advice = "--max-drop" if goal.max_drop else "--max-error, or --labels with --max-drop"
    return (
        f"at {_given_back(goal.case, size)}. Use the original, or quantise it in another way, or "
        f"set your own limit with {advice}"
    )


def about_the_size(case: Case, size: int) -> Iterator[str]:
    """Of a repair that the user's own limit has let grow."""
    if (room := room_for(case)) and size > room:
        yield f"your limit demands that, at {_given_back(case, size)}"


def _given_back(case: Case, size: int) -> str:
    copy, original = case.tested.source.size, case.model.source.size
    share = share_text(min(1, (size - copy) / (original - copy)))
    return f"{file_size(size)}, the repair gives back {share} of the size that the copy saved"


def stepwise(
    goal: Goal, start: Step, board: Switchboard, made: Callable[[Sequence[Segment]], Candidate]
) -> Step | None:
    """The first step that meets the goal, or that is too large. None if precision is not the cause.

    The layers that buy most for their bytes go first.
    """
    (candidate, seen), calls = start, goal.missed(start[1])[:1]
    if board.error([], calls) > _NEARER * board.error(board.lossy, calls):
        return None
    progress.say("  weighing the layers")
    layers = [
        _Layer(segments, min(error, 1e3), _bytes_of(board, segments))
        for segments, error, _ in board.costliest(calls, board.lossy)
    ]
    layers.sort(key=lambda each: -(each.error**2) / each.size)
    for count in _step_ends(layers):
        chosen = [segment for each in layers[:count] for segment in each.segments]
        candidate = replace(made(chosen), steps=candidate.steps)
        progress.say(f"  trying {candidate.edits[-1].summary}")
        if (seen := goal.check(candidate)).failure:
            return None
        candidate = with_step(goal, candidate, seen)
        if goal.is_met(seen) or goal.is_too_large(candidate.size):
            break
    return candidate, seen


def with_step(goal: Goal, candidate: Candidate, seen: Judgement) -> Candidate:
    """With its own figures as the last of its steps."""
    own = replace(goal.figures(seen, candidate.size), latency_ms=None)
    return replace(candidate, steps=(*(each for each in candidate.steps if each != own), own))


class _Layer(NamedTuple):
    segments: list[Segment]
    error: float  # that it alone causes
    size: int  # of its weights in the original


def _bytes_of(board: Switchboard, segments: Sequence[Segment]) -> int:
    side = board.pairing.original
    nodes = [node for segment in segments for node in side.nodes(segment.originals)]
    read = {name for node in nodes for name in graph.reads(node)}
    weights = [tensor for tensor in side.cutter.model.graph.initializer if tensor.name in read]
    weights += [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    return 1 + sum(found.length if (found := extent_of(t)) else t.ByteSize() for t in weights)


def _step_ends(layers: Sequence[_Layer]) -> Iterator[int]:
    """How many of them each step has. Errors are taken to add up as squares."""
    start, longest = 0, _LONGEST * sum(each.size for each in layers)
    for end in range(1, len(layers) + 1):
        before, after = (math.hypot(*(each.error for each in layers[n:])) for n in (start, end))
        is_long = sum(each.size for each in layers[start : end + 1]) > longest
        if after < _NEARER * before or is_long or end == len(layers):
            yield (start := end)
