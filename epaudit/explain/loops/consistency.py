"""Holds an export's cached path to running the whole sequence again, on the reference alone."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from onnx import NodeProto

from epaudit.backends import Call, Cure, OutOfTime, RunFailed, Runner
from epaudit.backends.values import read_value
from epaudit.base import progress, replace
from epaudit.explain.finding import Finding, Gaps
from epaudit.explain.loops.corners import first_strays
from epaudit.generation.loop import Loop
from epaudit.generation.rerun import Rerun
from epaudit.generation.script import Script
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.checks import case_of_part, envelope_of
from epaudit.judge.judgement import judge_calls
from epaudit.judge.limits import NO_LIMITS
from epaudit.judge.loops import first_fault
from epaudit.model import graph
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.values import Array
from epaudit.options import Options

_CHECKED = "the cache against the whole sequence"
_TRACED = 600  # tokens, past which the tapped attention of a whole sequence is too large


def check_export(runner: Runner, case: Case, gaps: Gaps, options: Options) -> Finding | None:
    """What is wrong with it. `gaps` is told whether it could be checked."""
    assert case.script
    export = _Export(runner, replace(case, copy=None, limits=NO_LIMITS), case.script)
    try:
        found = export.difference()
    except (ValueError, RunFailed) as error:
        why = f"the whole sequence does not run: {error}" if isinstance(error, RunFailed) else error
        gaps.missed.append(f"{_CHECKED} ({why})")
        return None
    gaps.covered.append(_CHECKED)
    if found and export.only_shifts(found):
        gaps.warnings.append(
            "padding changes the result, although it is masked: the export takes no "
            "position_ids. Do not pad its prompts"
        )
        return None
    with runner.within(options.explain_budget):
        return found and export.explained(found, options.explain)


class _Export:
    def __init__(self, runner: Runner, case: Case, script: Script) -> None:
        self.runner, self.case, self.script = runner, case, script
        self.loop = Loop(runner, case.model, script.wiring)
        self.stages = self.loop.stages(case.model.reference)
        self.rerun = Rerun.of(self.loop, script)

    def difference(self) -> Finding | None:
        """Raises ValueError, with the reason, where the two cannot be compared."""
        runner, case, calls = self.runner, self.case, self.script.calls
        envelope = envelope_of(runner, case)
        if any(op.startswith("DynamicQuantize") for op in envelope.operators):
            raise ValueError("dynamic quantisation makes them differ")
        cached = case.answers if case.has_own_answers else self.loop.through(self.stages, calls)
        if cached.failure or not (plain := self.rerun.plain):
            raise ValueError("the graph does not give all its logits at once")
        whole = cached.given(calls, (plain[1](call.sample) for call in calls))
        if not judge_calls(whole, cached, envelope, quick=True).verdict.fault:
            return None
        seen = judge(runner, again := replace(case, answers=whole), cached)
        return Finding(again, seen, "reference") if seen.verdict.fault else None

    def only_shifts(self, found: Finding) -> bool:
        """Whether only padded rows differ, by their positions, whichever token pads them."""
        script, seen = self.script, found.judgement
        chain = script.place(sample := first_fault(script, seen))[0]
        if script.wiring.named("positions") or script.writer.pads != "left" or not chain.width:
            return False
        calls = script.again(replace(chain, pad=chain.pad - 1 if chain.pad else 1), sample)
        with suppress(RunFailed):
            moved = self.loop.through(self.stages, calls).succeeded()
            return not judge(
                self.runner, replace(found.case, answers=seen.run), moved
            ).verdict.fault
        return False

    def explained(self, found: Finding, locates: bool) -> Finding:
        """With the one call that shows it, and the nodes at which it starts."""
        seen = found.judgement
        chain, step = self.script.place(sample := first_fault(self.script, seen))
        what = (
            "padding changes a row of the batch" if chain.width else "a step on the cache is wrong"
        )
        proof = "On the reference too, it differs from the whole sequence run again"
        summary = f"the export: {what}. {proof}"
        found = replace(found, cure=Cure("export", summary), reproducible=False)
        right, got = (self._logits(run.by_sample[sample]) for run in (found.case.answers, seen.run))
        row = int(np.nan_to_num(np.abs(got - right), nan=np.inf).max(1).argmax())
        with suppress(RunFailed, OutOfTime):
            progress.say("setting a cached step beside the whole sequence")
            found = replace(found.shown_by(*self._one_call(sample, right)), reproducible=True)
            if locates and len(chain.rows[row].given) + step <= _TRACED:
                nodes = [n for n in self._strays(found, sample, row) if not any(graph.subgraphs(n))]
                found = found.at(nodes, minimal=not nodes[1:]) if nodes else found
        return found

    def _logits(self, file: Path) -> Array:
        return np.array(read_value(file, self.script.wiring.logits))

    def _one_call(self, sample: int, right: Array) -> tuple[Case, Judgement]:
        """The step on the cache, whose right answer is that of the whole sequence."""
        runner, calls = self.runner, self.script.leading_to(sample)
        role, call = self.loop.stored(calls)
        one = case_of_part(runner, self.case, role, [call])
        logits, link = self._logits(one.answers.outputs[0]), calls[-1].link
        assert link
        logits[np.arange(len(right)), link.positions] = right
        got = replace(one.answers, target=replace(one.answers.target, is_reference=False))
        answers = one.answers.given([call], [runner.save({self.script.wiring.logits: logits})])
        return (one := replace(one, answers=answers)), judge(runner, one, got)

    def _strays(self, found: Finding, sample: int, row: int) -> tuple[NodeProto, ...]:
        runner, script, wiring = self.runner, self.script, self.script.wiring
        chain, step = script.place(sample)
        rows = (*chain.rows[:row], *chain.rows[row + 1 :], chain.rows[row])
        calls = script.again(replace(chain, rows=rows), sample)
        is_coarse = (
            holds_narrow_floats(self.case.model.graph) or envelope_of(runner, self.case).jumps
        )
        error = found.first.by_sample[sample].error or 1
        tolerance = min(max(error / 10, 1e-5), 1e-2 if is_coarse else 1e-3)
        masks = ["attention_mask", wiring.named("mask"), wiring.named("source mask")]
        trace = partial(
            first_strays, runner, tolerance=tolerance, masks=masks, padded=bool(chain.width)
        )
        if chain.width and "encoder" in self.case.model.parts:
            batch = case_of_part(runner, self.case, "encoder", [Call(calls[0].inputs[1:])])
            if nodes := trace(batch, batch.model, Call(script.writer.whole(rows[-1:], 1)[1:])):
                return nodes
        whole = self.rerun.call(self.stages, rows[-1:], step + 1)
        return trace(found.case.on([self.loop.stored(calls)[1]]), self.rerun.flat, whole)
