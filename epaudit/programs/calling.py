"""Why an application got wrong outputs from calls whose replay is right."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from epaudit.backends import Run, Runner
from epaudit.base import listed
from epaudit.judge import Case, Judgement, judge
from epaudit.programs.captured import CapturedCall, Place
from epaudit.records import Cause, Experiment

KINDS = ("rebound", "overlap", "changed-input", "stale-result", "type", "strides", "size")

Found = tuple[str, str, str]  # the kind, the evidence and the fix


class _Wrong(Struct, frozen=True):
    """The first call that is wrong for the application and right in the replay."""

    runner: Runner
    case: Case
    got: Run  # the application's
    calls: Sequence[CapturedCall]  # by their samples' numbers
    sample: int

    @property
    def call(self) -> CapturedCall:
        return self.calls[self.sample]

    def answers(self) -> Iterator[CapturedCall]:
        """The other calls whose right answer it got, the nearest earlier one first."""
        samples = self.case.samples
        for other in (*reversed(samples[: self.sample]), *samples[self.sample + 1 :]):
            as_if = self.got.given([other], [self.got.by_sample[self.sample]])
            if judge(self.runner, self.case, as_if, partial=True).verdict.clean:
                yield self.calls[other.sample]


def cause_of_calling(
    runner: Runner, case: Case, got: Judgement, replay: Judgement, calls: Sequence[CapturedCall]
) -> Cause | None:
    """None if the replay is wrong wherever the application is. The replay has tested each fix."""
    right = {sample for sample, score in replay.by_sample.items() if not score.verdict.fault}
    right |= {sample for sample, call in enumerate(calls) if call.mistakes and replay.failure}
    wrong = [n for n, score in got.by_sample.items() if score.verdict.fault and n in right]
    if not wrong:
        return None
    steps: list[Callable[[_Wrong], Found | None]] = [_noted, _graph, _overlap, _changed, _stale]
    suspects = (_Wrong(runner, case, got.run, calls, sample) for sample in wrong[:4])
    unknown = "unknown", "the same settings and calls are right on a new session", ""
    kind, summary, fix = next(filter(None, (s(w) for w in suspects for s in steps)), unknown)
    change = "the same calls, each on its own fixed buffers" if fix else "the same calls again"
    tried = Experiment(change=change, outcome="cured")
    return Cause(kind=kind, summary=summary, fix=fix, experiments=(tried,))


def _noted(wrong: _Wrong) -> Found | None:
    if not (mistakes := wrong.call.mistakes):
        return None
    evidence = "; ".join(each.evidence for each in mistakes)
    fixes = "; ".join(dict.fromkeys(each.fix for each in mistakes))
    return mistakes[0].kind, f"in call {wrong.call.number}, {evidence}", fixes


def _graph(wrong: _Wrong) -> Found | None:
    call, graph = wrong.call, wrong.call.options.get("gpu_graph_id")
    if not wrong.got.target.traits.replays:
        return None
    fix = "bind one set of device buffers once, and refill them with OrtValue.update_inplace()"
    if call.binding is None:
        return (
            "rebound",
            f"a CUDA graph needs IO binding, and the application calls {call.way}",
            fix,
        )
    first = next(each for each in wrong.calls if each.options.get("gpu_graph_id") == graph)
    before, now = ({**each.inputs, **(each.outputs or {})} for each in (first, call))
    moved = [name for name in now if now[name] != before.get(name)]
    moved += [name for name in call.fresh if name not in moved and _on_host(call.inputs.get(name))]
    if not moved:
        return None
    same = next(wrong.answers(), None)
    evidence = f", and got the result of call {same.number}" if same else ""
    summary = (
        f"a CUDA graph goes on using the buffers that it captured in call {first.number}. Call "
        f"{call.number} bound {listed(moved)} to other memory{evidence}"
    )
    return "rebound", summary, fix


def _on_host(place: Place | None) -> bool:
    """Binding that makes a new copy on the device."""
    return bool(place and place[0] == "cpu")


def _overlap(wrong: _Wrong) -> Found | None:
    call = wrong.call
    outputs = (call.outputs or {}).items()
    for output, ours in outputs:
        for other, theirs in (*call.inputs.items(), *(o for o in outputs if o[0] != output)):
            is_near = ours and theirs and ours[0] == theirs[0]
            if is_near and ours and theirs and -ours[2] < ours[1] - theirs[1] < theirs[2]:
                side = "input" if other in call.inputs else "output"
                summary = (
                    f"in call {call.number}, the output {output!r} overlaps the {side} {other!r} "
                    "in memory, so one is overwritten while it is still needed"
                )
                return "overlap", summary, f"give {output!r} a buffer of its own"
    return None


def _changed(wrong: _Wrong) -> Found | None:
    if not (call := wrong.call).changed:
        return None
    summary = f"the application changed {listed(call.changed)} while call {call.number} was running"
    return "changed-input", summary, "give each call arrays of its own, or wait until it has ended"


def _stale(wrong: _Wrong) -> Found | None:
    if (other := next(wrong.answers(), None)) is None:
        return None
    call = wrong.call
    summary = f"call {call.number} got the result of call {other.number}"
    once = [n for n, place in call.inputs.items() if _on_host(place) and n not in call.fresh]
    if call.binding and once and other.binding == call.binding:
        summary += f": {listed(once)} was copied when it was bound, and changed afterwards"
        return "stale-result", summary, "bind the input again after each change"
    fix = "give each thread its own binding, and call its synchronize_outputs() before reading"
    return "stale-result", summary, fix if call.binding else ""
