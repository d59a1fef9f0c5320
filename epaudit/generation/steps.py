"""Takes single steps out of a loop, as ordinary calls that the rest of epaudit can look into."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from epaudit import progress
from epaudit.audit.checking import Check
from epaudit.audit.explaining import can_run, with_nodes
from epaudit.audit.pipeline import Pipeline
from epaudit.audit.searching import Search
from epaudit.audit.subject import Subject
from epaudit.case.case import Case
from epaudit.core.run import Call, RunFailed
from epaudit.deep.findings import NodeCheck
from epaudit.explain.causes import cause_in_settings
from epaudit.explain.experiments import Cure, Experiments
from epaudit.explain.faults import Faults, Lead, cured
from epaudit.explain.investigation import OUT_OF_TIME, Explanation
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.generation.case import LoopCase
from epaudit.generation.export import Role
from epaudit.model import graph
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement


def stored_calls(case: LoopCase, samples: Iterable[int]) -> dict[Role, list[Call]]:
    """By the graph that makes them, and with the encoder's call for each chain.

    Raises RunFailed.
    """
    found: dict[Role, dict[Call, None]] = defaultdict(dict)
    for sample in sorted(set(samples)):
        calls = case.script.leading_to(sample)
        if "encoder" in case.loop.parts:
            found["encoder"][Call(calls[0].inputs[1:], calls[0].sample)] = None
        role, call = case.loop.stored(calls)
        found[role][call] = None
    return {role: list(found[role]) for role in case.loop.parts if role in found}


def telling_samples(case: LoopCase, seen: Judgement) -> list[int]:
    """Where its fault starts, and the steps that may have spoilt the cache for that one."""
    sample = case.first_fault(seen)
    chain, step = case.script.place(sample)
    # At the first step, the outputs for the padding are anyone's guess.
    first = [sample - step] * (not chain.width or step <= 1)
    return [sample, *first, *[sample - 1] * (step > 1)]


def usual_samples(case: LoopCase) -> list[int]:
    """The first and the last step of the first prompt, and the last of the batch and long ones."""
    script = case.script
    others = (
        n for n, chain in enumerate(script.chains) if not n or chain.width or chain.rows[0].long
    )
    return [0, *((number + 1) * script.steps - 1 for number in others)]


class Examination:
    """Audits single steps of each graph in turn, for the targets that need it."""

    def __init__(self, case: LoopCase, subject: Subject, options: Options) -> None:
        self.case, self.subject, self.options = case, subject, options
        self.executor, self.search = case.executor, Search()

    def of(self, checks: Sequence[Check], suspects: Sequence[Check]) -> list[Check]:
        """The checks, with the faults of the `suspects` explained and, with --deep, the nodes."""
        options, case = self.options, self.case
        deep = [check for check in checks if can_run(check) and options.deep]
        samples = [n for check in suspects for n in telling_samples(case, check.judgement)]
        samples += usual_samples(case) * bool(deep)
        found: dict[str, list[tuple[Case, Check]]] = defaultdict(list)
        budget = options.explain_budget * bool(suspects) + options.deep_budget * bool(deep)
        with self.executor.within(budget):
            with suppress(RunFailed, OutOfTime):
                parts = stored_calls(case, samples)
                for left, (role, calls) in zip(
                    range(len(parts), 0, -1), parts.items(), strict=True
                ):
                    unsolved = [
                        c
                        for c in suspects
                        if not any(i.verdict.fault for _, i in found[c.target.label])
                    ]
                    if chosen := [check for check in checks if check in (*unsolved, *deep)]:
                        one = case.of_graph(role, calls)
                        for inner in self._examined(role, one, chosen, left):
                            found[inner.target.label].append((one, inner))
            return [self._merged(c, found[c.target.label], c in suspects) for c in checks]

    def _examined(self, role: Role, one: Case, checks: Sequence[Check], graphs: int) -> list[Check]:
        options, executor = self.options, self.executor
        progress.say(f"looking into single calls of the {role}" + " step" * (role == "first"))
        inner = [Check(c.target, one.check(c.judgement.run.configuration.uncached)) for c in checks]
        for position, check in enumerate(inner if options.deep and not one.copy else ()):
            share = min(options.deep_budget, executor.seconds_left) / graphs / len(inner)
            with executor.within(share):
                inner[position] = with_nodes(one, check, every=True) if can_run(check) else check
        plain = Pipeline(self.subject, replace(options, deep=False))
        inner, search = plain.looked_into(one, inner)
        self.search.warnings += search.warnings
        self.search.doubts += search.doubts
        return inner

    def _merged(self, check: Check, found: Sequence[tuple[Case, Check]], is_suspect: bool) -> Check:
        """A remedy only counts if the whole loop is clean with it."""
        check = replace(check, nodes=_nodes(found))
        one, inner = max(found, key=lambda each: each[1].verdict.severity, default=(None, check))
        if one and (inner.verdict.fault or (is_suspect and inner.verdict.needs_explaining)):
            leads = [replace(each, faults=self._held(each.faults)) for each in inner.leads]
            own = self._held(inner.faults)
            if inner.judgement.verdict.fault and not (check.verdict.fault or one.copy):
                leads.append(Lead(one, inner.judgement, faults=own))  # in the cache, not the logits
            notes = (*check.notes, *inner.notes)
            check = replace(check, faults=own, leads=tuple(leads), notes=notes)
        is_known = (check.faults and check.faults.found) or check.leads
        return self._in_the_loop(check) if is_suspect and not is_known else check

    def _held(self, faults: Faults | None) -> Faults | None:
        if not (faults and faults.remedy):
            return faults
        with suppress(OutOfTime):
            return replace(faults, remedy=cured(self.case, faults.remedy.run.configuration))
        return replace(faults, remedy=None, notes=(*faults.notes, OUT_OF_TIME))

    def _in_the_loop(self, check: Check) -> Check:
        """No single step shows it, so the settings are tried on the whole loop."""
        case, seen = self.case, check.judgement
        tests = Experiments(case.on(case.script.leading_to(case.first_fault(seen))), seen)
        summary = "it needs the steps before it: on the reference's cache, each step is right"
        found, remedy = Explanation(Shown(case, seen), reproducible=False), None
        try:
            cure = cause_in_settings(tests)
            is_plain = seen.verdict is Verdict.UNSTABLE
            found = replace(
                found, cure=cure or (tests.uncured() if is_plain else Cure("loop", summary))
            )
            remedy = cured(case, cure.configuration) if cure and cure.configuration else None
        except OutOfTime:
            return replace(check, faults=Faults((found,), notes=(OUT_OF_TIME,)))
        return replace(
            check, faults=Faults((replace(found, experiments=tuple(tests.made)),), remedy)
        )


def _nodes(found: Sequence[tuple[Case, Check]]) -> NodeCheck | None:
    """Of all the graphs together."""

    def each() -> Iterator[tuple[int, NodeCheck]]:
        for one, inner in found:
            if inner.nodes:
                yield sum(1 for _ in graph.all_nodes(one.reference.graph.graph)), inner.nodes

    if not (parts := list(each())):
        return None
    return NodeCheck(
        sum(count * nodes.share for count, nodes in parts) / sum(count for count, _ in parts),
        tuple(wrong for _, nodes in parts for wrong in nodes.wrong),
        tuple(error for _, nodes in parts for error in nodes.errors),
        notes=tuple(dict.fromkeys(note for _, nodes in parts for note in nodes.notes)),
    )
