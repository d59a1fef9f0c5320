"""Compares a session with another program's: the models, then the inputs, then the outputs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from epaudit.backends import Call, Run, RunFailed, Runner, Target, Workload, read_values
from epaudit.backends.planning import target_named
from epaudit.backends.values import read_value
from epaudit.base import counted, joined, replace
from epaudit.explain.finding import Check
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.answers.tasks import Answers
from epaudit.judge.spread import flatten, measure
from epaudit.judge.suspects import png_of
from epaudit.options import Options
from epaudit.programs.kept import KeptCall, KeptSession
from epaudit.programs.mixups.places import picture_of
from epaudit.programs.pairs import Pair, Pairing
from epaudit.records import Audit, InputDifference, Precision, Verdict
from epaudit.workflows.audit import Audited
from epaudit.workflows.summary.meanings import with_answers
from epaudit.workflows.summary.results import result_of

KEPT = "kept"  # the label of the outputs that the other program got
ALIKE = "give both programs the same work, and a --max-calls that keeps all of it"

Outcome = tuple[int, str]  # an exit code, and a sentence

# An input that an earlier call has computed carries that call's rounding. It may be off by so much,
# if the answer stays within rounding too.
_CARRIED: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_AS_ROUNDING_LOOKS = {"other", "resize", "scale", "type"}


def compared_with(
    runner: Runner,
    pairing: Pairing,
    session: KeptSession,
    audited: Audited,
    audit: Audit,
    options: Options,
) -> tuple[Audited, Audit]:
    """With a row for the other program's outputs, and with how the inputs differ."""
    audit = replace(audit, inputs_differ=())
    if not session.calls:
        return audited, audit
    if not (others := pairing.counterparts(session)):
        return audited, _concluded(audit, 3, "The kept program ran no model like this one.")
    pairs, theirs = pairing.pairs(session, others), others[0].facts.model
    precision = max((each.facts.precision for each in others), key=_CARRIED.__getitem__)
    target = replace(target_named("cpu", {}), precision=precision, label=KEPT, required=True)
    coarser = max(precision, session.facts.precision, key=_CARRIED.__getitem__)
    both = _Both(runner, audited.case, pairs)
    differing = [
        pair for pair in pairs if not both.is_rounding(pair, replace(target, precision=coarser))
    ]
    if found := list(_differences(differing, len(pairs), options.pictures)):
        found[-1] = replace(found[-1], effect=both.effect(differing))
        audit = replace(audit, inputs_differ=tuple(found))
    if check := both.their_outputs(target):
        result = result_of(runner, both.case, check, options)
        result = replace(with_answers(result, both.case, check.judgement), provider="")
        audited = replace(audited, checks=(*audited.checks, check))
        audit = replace(audit, results=(*audit.results, result))
    if is_other_model := theirs.sha256 != session.facts.model.sha256:
        words = f"the kept program ran another model: {theirs.name}, sha256 {theirs.sha256[:12]}"
        audit = replace(audit, warnings=(*audit.warnings, words))
    outcomes = [
        *_of_inputs(found, len(pairs), len(session.calls)),
        *_of_outputs(check.verdict if check else None, is_other_model) * bool(pairs),
    ]
    code = next((code for code in (1, 3) if code in dict(outcomes)), 0)
    return audited, _concluded(audit, code, " ".join(words for _, words in outcomes))


class _Both:
    """What this model's reference makes of each program's inputs, where it takes them."""

    def __init__(self, runner: Runner, ours: Case, pairs: Sequence[Pair]) -> None:
        self._runner, self._model = runner, ours.model
        answers = zip(ours.answers.workload.calls, ours.answers.outputs, strict=True)
        self._known = {call.inputs[0]: outputs for call, outputs in answers}
        taken = {pair.there: self._answer(pair.there) for pair in pairs}
        self._theirs = [call for call, outputs in taken.items() if outputs]
        calls = [Call((call.inputs,), number) for number, call in enumerate(self._theirs)]
        right = Run(ours.model.reference, Workload(tuple(calls)), (*filter(None, taken.values()),))
        labels = tuple(f"call {call.number}" for call in self._theirs)
        self.case = Case(ours.model, right.workload, right, ours.limits, labels=labels)

    def _answer(self, call: KeptCall) -> Path | None:
        if call.inputs not in self._known:
            with suppress(RunFailed):
                one = Call((call.inputs,))
                self._known[call.inputs] = self._runner.values(self._model.reference, one)
        return self._known.get(call.inputs)

    def _judged(self, target: Target, outputs: Mapping[KeptCall, Path]) -> Judgement:
        calls = tuple(self.case.samples[self._theirs.index(call)] for call in outputs)
        run = Run(target, Workload(calls), tuple(outputs.values()))
        return judge(self._runner, self.case, run, partial=True)

    def their_outputs(self, target: Target) -> Check | None:
        """Held to this program's model, on their own inputs."""
        got = {call: call.outputs for call in self._theirs if call.outputs}
        if not got or self._model.source.random_nodes:
            return None
        return Check(target, self._judged(target, got), is_given=True)

    def is_rounding(self, pair: Pair, target: Target) -> bool:
        for name, changes in pair.changes.items():
            here, there = (flatten(read_value(call.inputs, name)) for call in pair[:2])
            spread = measure(there, here)
            is_small = spread.continuous and (spread.relative or 1) <= _CARRIED[target.precision]
            kinds = {change.kind for change in changes}
            if not is_small or kinds == {"scale"} or not kinds <= _AS_ROUNDING_LOOKS:
                return False
        if not pair.changes:
            return True
        ours = pair.there in self._theirs and self._answer(pair.here)
        return bool(ours and self._judged(target, {pair.there: ours}).verdict.clean)

    def effect(self, pairs: Sequence[Pair]) -> str:
        """Of this program's inputs in place of the other's, both on the reference."""
        answers, errors = Answers(), list[tuple[float, str]]()
        for pair in pairs:
            if (here := self._answer(pair.here)) and (there := self._answer(pair.there)):
                got, right = read_values(here), read_values(there)
                answers.add(right, got, read_values(pair.there.inputs))
                spreads = {n: measure(flatten(right[n]), flatten(got[n])).relative for n in right}
                errors += [(math.inf if e is None else e, name) for name, e in spreads.items()]
        if not errors:
            return "the model does not take both, so the answers cannot be compared"
        error, name = max(errors)
        moved = f"{name!r} moves by up to {100 * error:.3g}%" if error else "no output moves"
        moved = f"{name!r} gets another shape, or NaN" if math.isinf(error) else moved
        return "; ".join([f"with that, {moved}", *(answer.summary for answer in answers)])


def _differences(pairs: Sequence[Pair], total: int, pictures: bool) -> Iterator[InputDifference]:
    """Each kind of change once for each input, as its first pair has it."""
    kinds: dict[tuple[str, str], list[tuple[Pair, str]]] = defaultdict(list)
    for pair in pairs:
        for name, changes in pair.changes.items():
            for kind in dict.fromkeys(change.kind for change in changes):
                words = "; ".join(change.detail for change in changes if change.kind == kind)
                kinds[name, kind].append((pair, words))
    shown = set[str]()
    for (name, kind), some in kinds.items():
        pair, words = some[0]
        where = f" (call {pair.here.number}; in {len(some)} of {total} calls)" * (len(some) < total)
        files = _pictures(pair, name) if pictures and name not in shown else ()
        shown.add(name)
        yield InputDifference(input=name, kind=kind, detail=words + where, pictures=files)


def _pictures(pair: Pair, name: str) -> tuple[bytes, ...]:
    files = []
    for call in pair[:2]:
        array = flatten(read_value(call.inputs, name)).array
        if array.dtype.kind in "OU" or not array.size or not (axes := picture_of(array.shape)):
            return ()
        last = np.moveaxis(array, axes.channels, -1)
        files.append(png_of(last.reshape(-1, *last.shape[-3:])[0, ..., :3]))
    return tuple(files)


def _of_inputs(found: Sequence[InputDifference], paired: int, calls: int) -> list[Outcome]:
    outcomes = []
    if found:
        kinds = joined(dict.fromkeys(each.kind for each in found))
        outcomes.append((1, f"The two programs give the model different inputs ({kinds})."))
    elif paired:
        outcomes.append(
            (0, f"The two programs give it the same inputs in {counted(paired, 'call')}.")
        )
    if paired < calls:
        outcomes.append((3, f"{counted(calls - paired, 'call')} could not be paired; {ALIKE}."))
    return outcomes


def _of_outputs(verdict: Verdict | None, is_other_model: bool) -> list[Outcome]:
    if verdict and verdict.fault and is_other_model:
        return [(1, "Their models differ, and so do their answers to the same inputs.")]
    if verdict and verdict.fault:
        return [(1, "The kept program got wrong outputs from the same model; audit that program.")]
    if not (verdict and verdict.clean):
        return [(3, "The kept program's outputs could not be judged.")]
    return [(0, "Their models differ, but not their answers.")] * is_other_model


def _concluded(audit: Audit, code: int, words: str) -> Audit:
    """The more urgent of the two findings comes first."""
    if audit.exit_code == 1 or code in (0, audit.exit_code):
        return replace(audit, conclusion=f"{audit.conclusion} {words}")
    own = audit.conclusion.removeprefix("No fault: ").removeprefix("Inconclusive. ")
    head = "Fault." if code == 1 else "Inconclusive."
    return replace(audit, exit_code=code, conclusion=f"{head} {words} On its own inputs, {own}")
