"""Gives precision back where it buys most: fp32 for fp16 nodes, the original's for a copy's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from epaudit.backends import Call, Runner, Target
from epaudit.base import counted, progress, replace
from epaudit.explain.copies.segments import broken, differing
from epaudit.explain.copies.survey import Survey
from epaudit.explain.copies.switchboard import Switchboard
from epaudit.explain.ranges import keeping, scalable_strays
from epaudit.judge import Judgement, margins
from epaudit.judge.branches import along_branches
from epaudit.model import graph, operators
from epaudit.model.cutting import Cutter
from epaudit.model.halving import halved, holds_narrow_floats, original_name, widened
from epaudit.model.quantisation import exposed, unexposed
from epaudit.model.scaling import scaled_down
from epaudit.model.splicing import Pairing, Segment, Side
from epaudit.records import Edit
from epaudit.workflows.repair.candidate import Candidate, Goal, Step
from epaudit.workflows.repair.tradeoff import stepwise

_MARGIN = 0.75  # of the limit, for the inputs that the search has not seen
_TIGHTER, _TRIES = 0.7, 8
_PRUNED = 24  # segments, up to which each is tried without
_BRIDGED = 2  # light segments between two that stay wide, which cost less than their casts


def scaled(goal: Goal, candidate: Candidate, seen: Judgement) -> Step | None:
    """Where the runtime picks each layer's precision: with nothing left that fp16 cannot hold."""
    given = candidate.target
    if not given.may_use_fp16 or given.rewrites:
        return None
    if not (strays := scalable_strays(goal.runner, goal.case, given.network)):
        return None
    rewrite = scaled_down({stray.name: stray.peak for stray in strays})
    better = candidate.after(Edit(kind="rewrite", summary=rewrite.words), given.rewritten(rewrite))
    return better, goal.check(better)


def restored(
    goal: Goal, candidate: Candidate, seen: Judgement, broken_on: Call | None = None
) -> Step | None:
    """With the original's nodes where the copy is broken, or else where it loses most.

    `broken_on` is a call on which it may be broken, though the goal is met.
    """
    runner, case, model = goal.runner, goal.of(candidate), candidate.target.network
    whose = "the original's" if goal.case.copy else "fp32"
    if not goal.case.copy:
        if not holds_narrow_floats(model.graph):
            return None
        case = replace(case, model=model.of(widened(model.graph, runner.store)))
    survey = Survey(runner, case, broken_on or goal.missed(seen)[0])
    whole = exposed(model.graph, runner.dtypes(model))

    def made(segments: Sequence[Segment], kind: str, why: str) -> Candidate:
        nodes = dict.fromkeys(
            graph.label(n) for s in segments for n in differing(survey.pairing, s)[0]
        )
        summary = f"{whose} nodes in {counted(len(segments), 'place')}{why}"
        edit = Edit(kind=kind, summary=summary, nodes=tuple(nodes))
        spliced = unexposed(survey.pairing.spliced(segments, whole))
        return candidate.after(edit, candidate.target.on(model.of(spliced)))

    if goal.case.copy and (wrong := broken(survey)):
        better = made(wrong, "restored", " where the copy is broken")
        return better, goal.check(better)
    if broken_on or not (lossy := survey.lossy):
        return None
    why = f" of {len(lossy)}, where rounding costs most"
    board = Switchboard(runner, case, candidate.target, survey.pairing, lossy)
    precise = partial(made, kind="precision", why=why)
    if goal.max_drop and goal.case.copy:  # no error says how many answers it will change
        return stepwise(goal, (candidate, seen), board, precise)
    if (step := _enough(goal, seen, board, precise)) and goal.is_too_large(step[0].size):
        return stepwise(goal, (candidate, seen), board, precise) or step
    return step


def kept(goal: Goal, candidate: Candidate, seen: Judgement) -> Step | None:
    """For an fp16 target: with the fewest nodes kept in fp32. Those that fuse go together."""
    given = candidate.target
    if given.precision != "fp16" and not given.converts:
        return None
    runner, workload = goal.runner, replace(goal.case.workload, calls=(goal.missed(seen)[0],))
    flat = along_branches(runner, replace(goal.case, model=given.network, workload=workload)).model
    full = given.in_fp32
    pairing = _with_its_half(runner, full.on(flat), given.keep or ())
    side = pairing.original
    lossy = [s for s in pairing.segments if pairing.dtype(s.value) == "float16" or s.nodes[1:]]

    def made(segments: Sequence[Segment]) -> Candidate:
        nodes = [side.cutter.nodes[i] for s in _bridged(pairing, segments) for i in s.originals]
        inner = (n for node in nodes for g in graph.subgraphs(node) for n in graph.all_nodes(g))
        computing = [node for node in nodes if not side.varying.isdisjoint(node.output)]
        labels = tuple(dict.fromkeys(map(graph.label, (*computing, *inner))))
        summary = f"{counted(len(labels), 'node')} of {flat.nodes} kept in fp32"
        edit = Edit(kind="precision", summary=summary, nodes=labels)
        return candidate.after(edit, keeping(given, labels))

    board = Switchboard(runner, goal.case, full, pairing, lossy)
    return _enough(goal, seen, board, made, flat is given.network)


def _with_its_half(runner: Runner, target: Target, keep: Sequence[str]) -> Pairing:
    """A graph beside its conversion, divided at the values that the target's fusions leave."""
    model, dtypes = target.network.graph, runner.dtypes(target.network)
    original = Side(Cutter(model), dtypes)
    cutter = Cutter(halved(model, dtypes, runner.store, set(keep)))
    halves = {name: original_name(name) for name in cutter.made_by if name != original_name(name)}
    left = target.backend.unfused(runner, target)
    anchors = {
        name: twin for name, twin in halves.items() if twin in left or not left & original.varying
    }
    copy = Side(cutter, {**dtypes, **dict.fromkeys(halves, "float16")})
    return Pairing(copy, original, anchors | {name: name for name in cutter.outputs})


def _bridged(pairing: Pairing, chosen: Sequence[Segment]) -> list[Segment]:
    """With the short, light ways from one of them to another."""
    by_value, found = {s.value: s for s in pairing.segments}, dict.fromkeys(chosen)

    def ways(segment: Segment, left: int) -> Iterator[list[Segment]]:
        for before in filter(None, map(by_value.get, segment.reads)):
            nodes = pairing.original.nodes(before.originals)
            if before in chosen:
                yield []
            elif left and operators.CONTRACTIONS.isdisjoint(node.op_type for node in nodes):
                yield from ([before, *way] for way in ways(before, left - 1))

    found |= dict.fromkeys(s for segment in chosen for way in ways(segment, _BRIDGED) for s in way)
    return [segment for segment in pairing.segments if segment in found]


def _enough(
    goal: Goal,
    seen: Judgement,
    board: Switchboard,
    made: Callable[[Sequence[Segment]], Candidate],
    is_whole: bool = False,
) -> Step | None:
    """The switchboard chooses, and the real model decides. None if precision is not the cause.

    Unless its graph `is_whole`, it may only serve calls that take the first one's branches.
    """
    calls: list[Call] = goal.missed(seen)[:1]
    aim = _MARGIN * min(goal.limit or 1, margins.UNSTABLE, board.error(board.lossy, calls))
    if board.error([], calls) > aim:
        return None
    progress.say("  weighing the layers")
    chosen: list[Segment] = []
    for _ in range(_TRIES):
        chosen = _pruned(board, _chosen(board, chosen, calls, aim), calls, aim)
        progress.say(f"  trying {(candidate := made(chosen)).edits[-1].summary}")
        seen = goal.check(candidate)
        is_last = len(chosen) == len(board.lossy) or goal.is_too_large(candidate.size)
        if goal.is_met(seen) or seen.failure or is_last:
            break
        if (call := goal.missed(seen)[0]) in calls or board.error([], [call]) > aim:
            if call not in calls and not is_whole:
                break
            aim = _TIGHTER * min(aim, board.error(_others(board, chosen), calls) or aim)
        else:
            calls = [call, *calls]
    return (candidate, seen) if chosen and not seen.failure else None


def _others(board: Switchboard, chosen: Sequence[Segment]) -> list[Segment]:
    taken = set(chosen)
    return [segment for segment in board.lossy if segment not in taken]


def _chosen(
    board: Switchboard, chosen: list[Segment], calls: Sequence[Call], aim: float
) -> list[Segment]:
    """With the costliest others, until the rest are within the aim."""
    if board.error(_others(board, chosen), calls) <= aim:
        return chosen
    for segments, error, rest in board.costliest(calls[:1], _others(board, chosen)):
        chosen = [*chosen, *segments]
        if (rest <= 2 * aim or error > 0.5) and board.error(_others(board, chosen), calls) <= aim:
            break
    return chosen


def _pruned(
    board: Switchboard, chosen: list[Segment], calls: Sequence[Call], aim: float
) -> list[Segment]:
    """One that came early may not be needed, now that later ones have come."""
    for segment in reversed(chosen[:-1]) if len(chosen) <= _PRUNED else ():
        rest = [each for each in chosen if each != segment]
        chosen = rest if board.error(_others(board, rest), calls) <= aim else chosen
    return chosen
