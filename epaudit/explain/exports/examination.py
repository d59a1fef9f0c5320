"""Judges an export: the reference's run of the graph, against the source's answers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from epaudit.backends import Call, OutOfTime, RunFailed, Runner, Workload, read_values
from epaudit.backends.source.backend import switching_lengths
from epaudit.backends.source.traces import may_branch
from epaudit.base import EpauditError, progress, replace
from epaudit.explain.exports.causes import explained, unexplained
from epaudit.explain.exports.padding import without_padding
from epaudit.explain.finding import OUT_OF_TIME, Check, Finding, Gaps
from epaudit.explain.triggers import with_trigger
from epaudit.inputs.variations import Variation
from epaudit.judge import Case, Judgement, judge
from epaudit.judge.checks import envelope_of
from epaudit.judge.judgement import judge_calls
from epaudit.judge.varier import Answered, distinct
from epaudit.model import graph
from epaudit.model.quantisation import quantises
from epaudit.options import Options
from epaudit.records import Verdict

EXPORT = "export"  # its row, where no target ran
_LONGEST = 8192  # tokens


def with_export(
    runner: Runner, case: Case, source: Case, checks: Sequence[Check], options: Options, gaps: Gaps
) -> tuple[Case, list[Check]]:
    """The case with the source's answers. A fault of the export is one of every target that ran."""
    progress.say("setting the export beside its source")
    export = _Export(runner, source, case, gaps)
    found = export.fault(searches=options.varies and not options.quick)
    if found and _is_beyond_judging(source, found, gaps):
        return case, list(checks)
    if found := found and unexplained(found):
        with runner.within(options.explain_budget):
            found = export.explained(found) if options.explain else found
    before, case = case, _with_answers(case, source)
    checks = [_against_the_source(runner, before, case, each, found) for each in checks]
    if all(each.verdict is Verdict.SKIPPED for each in checks):
        row = replace(export.target, label=EXPORT)
        own = Judgement(export.usual.run) if export.usual.failure else export.usual
        checks.append(Check(row, own, (found,) if found else ()))
    return case, checks


def _is_beyond_judging(source: Case, found: Finding, gaps: Gaps) -> bool:
    model, name = source.model.source.editable_graph(), source.answers.target.label
    if found.judgement.symptom != "values":
        return False
    if quantises(graph.all_nodes(model.graph)):
        raise EpauditError(
            f"{source.model.source.path.name} is quantised, and so differs from {name}; check the "
            "float export against that, and then this file --against the float export"
        )
    if source.varying or any(
        node.op_type != "Dropout" for node in source.model.source.random_nodes
    ):
        gaps.doubts.append(
            f"the export was not judged, since it or {name} draws random numbers; make those an "
            "input of both"
        )
        return True
    return False


def _with_answers(case: Case, source: Case) -> Case:
    """A baseline then holds them. The target of the run stays what can cut and round the graph."""
    theirs = dict(zip(source.answers.workload.calls, source.answers.outputs, strict=True))
    calls = case.answers.workload.calls
    if case.script or not theirs.keys() >= set(calls):
        return case
    target, outputs = replace(case.model.reference, model=None), tuple(theirs[c] for c in calls)
    return replace(case, answers=replace(case.answers, target=target, outputs=outputs))


def _against_the_source(
    runner: Runner, before: Case, case: Case, each: Check, found: Finding | None
) -> Check:
    """Its row shows how far it is from the source. Its own faults are those against the graph."""
    if each.verdict is Verdict.SKIPPED:
        return each
    own, seen = each.faults(before) * before.answers.target.traits.takes_edits, each.judgement
    if case is not before and not seen.failure:
        far = judge(runner, case, seen.run, partial=each.is_given)
        far = without_padding(runner, case, far)
        if each.is_given and far.verdict.clean:  # they may be the source's own
            return replace(each, judgement=far, cause=None)
        is_told = far.verdict.fault if found else far.verdict.clean and seen.verdict.clean
        seen = far if is_told else seen
    return replace(each, judgement=seen, findings=(found, *own) if found else each.findings)


class _Export:
    def __init__(self, runner: Runner, source: Case, exported: Case, gaps: Gaps) -> None:
        self.runner, self.source, self.gaps = runner, source, gaps
        self.target = replace(source.model.reference, is_reference=False)
        is_same = exported.model is source.model and exported.has_own_answers
        ran = zip(exported.answers.workload.calls, exported.answers.outputs, strict=True)
        self.known = dict(ran) if is_same and exported is not source else {}
        self.accepted = exported.varier if is_same else None  # sizes at which the graph runs
        self.usual = self.judged(source.on(source.samples))

    def judged(self, case: Case) -> Judgement:
        calls = case.workload.calls
        if all(call in self.known for call in calls):
            run = case.answers.given(calls, (self.known[call] for call in calls))
        else:
            run = self.runner.run(case.model.reference, Workload(calls))
        run, envelope = replace(run, target=self.target), envelope_of(self.runner, case)
        seen = judge_calls(case.answers, run, envelope, case.limits, quick=True)
        if seen.verdict.fault:
            return without_padding(self.runner, case, judge(self.runner, case, run))
        return seen

    def fault(self, searches: bool) -> Finding | None:
        """On the samples, or else on the first variation that shows one."""
        if self.usual.verdict.fault:
            call = self.usual.run.workload.calls[self.usual.worst_call]
            return Finding(one := self.source.on([call]), self.judged(one), "reference")
        for call in (each for each in self.source.workload.samples if each.variation):
            if (seen := self.judged(one := self.source.on([call]))).verdict.fault:
                return Finding(one, seen, "reference")
        for each in self._variations() if searches else ():
            self.gaps.covered.append(each.call.variation)
            if (seen := self.judged(one := self.source.only([each]))).verdict.fault:
                return Finding(one, seen, "reference")
        return None

    def explained(self, found: Finding) -> Finding:
        """With its trigger, the module and the nodes at which it starts, and what to change."""
        progress.say("explaining the export")
        try:
            right = self._right()
            found = with_trigger(
                self.runner, found, right.variation if right else None, self._shows
            )
            found = replace(found, judgement=self.judged(found.case))
            return explained(self.runner, found, self._nearest_clean(found) or right)
        except (OutOfTime, RunFailed) as error:
            return replace(found, notes=(str(error) or OUT_OF_TIME,))

    def _variations(self) -> Iterator[Answered]:
        """Those that the source takes, beyond the workload's."""
        if not (varier := self.source.varier):
            return
        lengths = switching_lengths(self.source.answers)
        if too_long := [length for length in lengths if length > _LONGEST]:
            self.gaps.missed.append(f"the export at lengths past {too_long[0]:,}")
        known: list[Call] = list(self.source.workload.samples)
        branches = may_branch(self.runner, self.source.answers.target)
        lengths = [length for length in lengths if length <= _LONGEST]
        for choices in varier.variations.for_an_export(lengths, branches):
            for each in distinct([varier.first_of(self.runner, choices)], known):
                known.append(each.call)
                yield each

    def _shows(self, case: Case) -> bool:
        return self.judged(case).verdict.fault

    def _right(self) -> Answered | None:
        """An input on which the two agree."""
        if not (varier := self.source.varier):
            return None
        if not self.usual.verdict.fault:
            return varier.first
        knobs = self.accepted.variations.knobs if self.accepted else {}
        tried = [varier.answer(self.runner, Variation("", {n: k.size for n, k in knobs.items()}))]
        made = (varier.answer(self.runner, v) for v in list(varier.made.values()))
        for some in (tried, made, self._variations()):
            for each in filter(None, some):
                if self.judged(self.source.only([each])).verdict.clean and _is_lively(each):
                    return each
        return None

    def _nearest_clean(self, found: Finding) -> Answered | None:
        """Of the sizes that the trigger has tried, or the same sizes with the usual values."""
        varier, wrong = self.source.varier, found.provoked_by
        if not (varier and wrong and found.nearby):
            return None
        name, _, size = found.nearby.rpartition("=")
        sizes = {**wrong.variation.sizes, **({name: int(size)} if name else {})}
        with suppress(RunFailed):
            near = varier.answer(self.runner, Variation("other sizes", sizes))
            return near if near and not self._shows(self.source.only([near])) else None
        return None


def _is_lively(each: Answered) -> bool:
    """On a blank input, other weights may well give the same."""
    return all(
        getattr(value, "any", lambda: True)() for value in read_values(each.call.inputs).values()
    )
