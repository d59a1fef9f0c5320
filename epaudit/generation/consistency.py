"""Holds an export's cached path to running the whole sequence again, on the reference alone."""

from contextlib import suppress
from functools import partial

import numpy as np
from msgspec import Struct

from epaudit import progress
from epaudit.core.run import Call, Run, RunFailed
from epaudit.core.stored import read_values
from epaudit.explain.culprit import Located
from epaudit.explain.experiments import Cure
from epaudit.explain.faults import Faults, Lead
from epaudit.explain.investigation import Explanation
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.generation.case import LoopCase
from epaudit.generation.script import Chain
from epaudit.generation.tracing import first_strays
from epaudit.model import graph
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.proto import NodeProto
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement, judge
from epaudit.verdict.limits import NO_LIMITS

CHECKED = "the cache against the whole sequence"
_TRACED = 600  # tokens, past which the tapped attention of a whole sequence is too large


class Consistency(Struct, frozen=True):
    """What the check has found."""

    fault: Lead | None = None
    unchecked: str = ""  # why it could not be made
    warning: str = ""


def check_export(case: LoopCase, cached: Run) -> Consistency:
    """`cached` is the reference's run of the loop."""
    if any(op.startswith("DynamicQuantize") for op in case.envelope.operators):
        return Consistency(unchecked="dynamic quantisation makes them differ")
    if cached.failure or not (plain := case.rerun.plain):
        return Consistency(unchecked="the graph does not give all its logits at once")
    try:
        whole = replace(cached, outputs=tuple(plain[1](call.sample) for call in case.script.calls))
    except RunFailed as error:
        return Consistency(unchecked=f"the whole sequence does not run: {error}")
    again = replace(case, expected=whole, copy=None, limits=NO_LIMITS)
    if judge(whole, cached, case.envelope, quick=True).verdict.fault:
        seen = again.judge(cached)
        if seen.verdict.fault and _only_shifts(again, seen):
            return Consistency(
                warning="padding changes the result, although it is masked: the export takes no "
                "position_ids. Do not pad its prompts"
            )
        return Consistency(Lead(again, seen) if seen.verdict.fault else None)
    return Consistency()


def _only_shifts(case: LoopCase, seen: Judgement) -> bool:
    """Whether only padded rows differ, by their positions, whichever token pads them."""
    sample, script = case.first_fault(seen), case.script
    chain = script.place(sample)[0]
    if case.loop.wiring.named("positions") or script.writer.pads != "left" or not chain.width:
        return False
    other = replace(chain, pad=chain.pad - 1 if chain.pad else 1)
    calls, stages = script.again(other, sample), case.loop.stages(case.loop.configuration)
    with suppress(RunFailed):
        moved = case.loop.through(stages, calls).succeeded()
        return not replace(case, expected=seen.run).judge(moved).verdict.fault
    return False


def explained(lead: Lead, locates: bool) -> Lead:
    """With the one call that shows it, and the nodes at which it starts."""
    case, seen = lead.case, lead.judgement
    assert isinstance(case, LoopCase)
    sample = case.first_fault(seen)
    chain, step = case.script.place(sample)
    what = "padding changes a row of the batch" if chain.width else "a step on the cache is wrong"
    summary = (
        f"the export: {what}. On the reference too, it differs from the whole sequence run again"
    )
    found = Explanation(Shown(case, seen), Cure("export", summary), reproducible=False)
    with suppress(RunFailed, OutOfTime):
        progress.say("setting a cached step beside the whole sequence")
        shown = _one_call(case, chain, sample, seen)
        found = replace(found, shown=shown, reproducible=True)
        row = _worst_row(case, seen, sample)
        if locates and len(chain.rows[row].given) + step <= _TRACED:
            found = replace(found, located=_located(case, shown, sample, row, seen))
    return replace(lead, faults=Faults((found,)))


def _logits(case: LoopCase, run: Run, sample: int) -> np.typing.NDArray[np.floating]:
    return np.asarray(read_values(run.by_sample[sample])[case.loop.wiring.logits])


def _worst_row(case: LoopCase, seen: Judgement, sample: int) -> int:
    right, got = (_logits(case, run, sample) for run in (case.expected, seen.run))
    return int(np.nan_to_num(np.abs(got - right), nan=np.inf).max(1).argmax())


def _one_call(case: LoopCase, chain: Chain, sample: int, seen: Judgement) -> Shown:
    """The step on the cache, whose right answer is that of the whole sequence."""
    name, calls = case.loop.wiring.logits, case.script.leading_to(sample)
    role, call = case.loop.stored(calls)
    one = case.of_graph(role, [call])
    logits, link = np.array(read_values(one.expected.outputs)[name]), calls[-1].link
    assert link
    logits[np.arange(len(chain.rows)), link.positions] = _logits(case, case.expected, sample)
    right = replace(one.expected, outputs=(case.executor.save({name: logits}),))
    as_target = replace(one.expected.configuration, is_reference=False)
    got = replace(one.expected, configuration=one.reference.prepared(as_target))
    return Shown(one := replace(one, expected=right), one.judge(got))


def _located(
    case: LoopCase, shown: Shown, sample: int, row: int, seen: Judgement
) -> Located | None:
    (chain, step), loop, wiring = case.script.place(sample), case.loop, case.loop.wiring
    rows = (*chain.rows[:row], *chain.rows[row + 1 :], chain.rows[row])
    calls = case.script.again(replace(chain, rows=rows), sample)
    most = 1e-2 if holds_narrow_floats(loop.graph) or case.envelope.jumps else 1e-3
    tolerance = min(max((seen.by_sample[sample].error or 1) / 10, 1e-5), most)
    masks = ["attention_mask", wiring.named("mask"), wiring.named("source mask")]
    nodes: tuple[NodeProto, ...] = ()
    trace = partial(first_strays, tolerance=tolerance, masks=masks, padded=bool(chain.width))
    if chain.width and "encoder" in loop.parts:
        batch = case.of_graph("encoder", [Call(calls[0].inputs[1:])])
        nodes = trace(batch, batch.reference, Call(case.script.writer.whole(rows[-1:], 1)[1:]))
    if not nodes:
        whole = case.rerun.call(loop.stages(loop.configuration), rows[-1:], step + 1)
        nodes = trace(shown.case.on([loop.stored(calls)[1]]), case.rerun.flat, whole)
    named = tuple(node for node in nodes if not any(graph.subgraphs(node)))
    return Located(shown, named, minimal=not named[1:]) if named else None
