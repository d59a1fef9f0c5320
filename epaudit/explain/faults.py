"""Lists a target's faults, and finds one change of the target in which all of them are gone."""

from collections.abc import Sequence
from contextlib import suppress

from onnx import NodeProto

from epaudit.backends import Cure, OutOfTime, Run, RunFailed, Runner, Target
from epaudit.base import replace
from epaudit.explain.finding import OUT_OF_TIME, Finding, Ruling
from epaudit.explain.investigation import investigate, investigate_another, investigate_unstable
from epaudit.explain.misreadings import gives_the_same
from epaudit.judge import Case, Judgement, check
from epaudit.model import graph
from epaudit.records import Verdict

_MOST_FAULTS = 6
_OTHER_SAMPLES = 2  # that are searched for further faults


def explain(
    runner: Runner,
    start: Finding,
    nodes: Sequence[Finding] = (),
    magnifiers: Sequence[tuple[NodeProto, float]] = (),
) -> list[Finding]:
    """The faults behind a judgement, and then the wrong `nodes`, as far as the budget goes."""
    hunt, verdict = _Hunt(runner, start), start.judgement.verdict
    try:
        if verdict.fault:
            hunt.in_the_outputs()
        elif verdict is Verdict.UNSTABLE and not nodes:
            hunt.found.append(investigate_unstable(runner, start, magnifiers))
            hunt.seek_remedy(start.judgement, bluntly=True)
    except OutOfTime:
        hunt.notes.append(OUT_OF_TIME)
    try:
        hunt.among(nodes)
    except OutOfTime:
        hunt.notes.append(OUT_OF_TIME)
    return [replace(f, remedy=hunt.remedy, notes=(*f.notes, *hunt.notes)) for f in hunt.found]


def cured(runner: Runner, case: Case, target: Target) -> Run | None:
    """A clean run of the whole workload. Fixed shapes need not take the variations."""
    if target.is_tied and (calls := [c for c in case.workload.calls if not c.variation]):
        case = case.on(calls, case.workload.concurrency)
    return seen.run if (seen := check(runner, case, target)).verdict.clean else None


def held_to(runner: Runner, case: Case, found: Sequence[Finding]) -> list[Finding]:
    """With only those remedies that leave this case clean too."""
    held: list[tuple[Run, Run | None]] = []
    for remedy in (each.remedy for each in found):
        if remedy and not any(remedy is known for known, _ in held):
            with suppress(OutOfTime):
                held.append((remedy, cured(runner, case, remedy.target)))
    return [replace(f, remedy=next((r for k, r in held if k is f.remedy), None)) for f in found]


class _Hunt:
    """`found` is always fit to show, so that the budget may end at any moment."""

    def __init__(self, runner: Runner, start: Finding) -> None:
        self.case = replace(start.case, workload=start.judgement.run.workload)  # for a remedy
        self.runner, self.start = runner, replace(start, case=self.case)
        self.found: list[Finding] = []
        self.remedy: Run | None = None
        self.notes: list[str] = []

    def in_the_outputs(self) -> None:
        """Each fault is set aside once it is known: by a cure of its own, or by cutting it out."""
        current, cut_out = self.start.judgement, frozenset[str]()
        for _ in range(_MOST_FAULTS):
            if (latest := self._next(current, cut_out)) is None:
                break
            self._add(latest)
            if latest.trigger and not latest.provoked_by:  # which the remedy must meet too
                threads = 1 if latest.kind == "concurrency" else self.case.workload.concurrency
                calls = (*self.case.workload.calls, *latest.case.workload.calls)
                self.case = self.case.on(calls, threads)
            if latest.cure and latest.cure.specific and latest.cure.target:
                current = check(self.runner, self.case, latest.cure.target)
                if current.verdict.fault:
                    continue
                self.remedy = current.run if current.verdict.clean else self.remedy
                break
            self.seek_remedy(current)
            if not latest.nodes or latest.ruling.side == "reference":
                break
            misreading = latest.cure and latest.cure.misreading
            if misreading and gives_the_same(self.runner, self.case, current, misreading):
                return  # it accounts for all that is wrong
            cut_out |= latest.values | self._twins(latest)
        else:
            self.notes.append("the search for further faults ends here")
        self.seek_remedy(current, bluntly=True)

    def among(self, wrong: Sequence[Finding]) -> None:
        """Adds the wrong nodes that no known fault accounts for. The remedy must cure them too."""
        if not wrong:
            return
        seen, runner, new = self.start.judgement, self.runner, []
        for each in wrong:
            number = next((n for n, f in enumerate(self.found) if f.values & each.values), None)
            if number is None:
                new.append(each)
            elif not _is_sharp(known := self.found[number]):
                self.found[number] = replace(
                    known, nodes=each.nodes, culprit=each.culprit, cut=each
                )
        clean = self.remedy or (None if seen.verdict.fault else seen.run)
        settings, self.remedy = (clean or seen.run).target.uncached, None
        self.found += new
        for each in new:
            cures = (f.cure.target for f in self.found if f.cure and f.cure.specific)
            place = next(n for n, known in enumerate(self.found) if known is each)
            if any(cure and check(runner, each.case, cure).verdict.clean for cure in cures):
                del self.found[place]
                continue
            self.found[place] = latest = investigate(runner, each)
            if latest.cure and latest.cure.target:
                settings = settings.changed_as(each.judgement.run.target, latest.cure.target)
        if clean and all(check(runner, each.case, settings).verdict.clean for each in wrong):
            self.remedy = cured(runner, self.case, settings)

    def seek_remedy(self, current: Judgement, bluntly: bool = False) -> None:
        """The cures together; or, `bluntly`, those that they were narrowed from, and then fp32."""
        base = together = current.run.target.uncached
        for each in self.found:
            cure = (bluntly and each.blunter) or each.cure
            if self.remedy or cure is None or cure.target is None:
                return
            if not cure.specific or not current.verdict.fault:  # or `current` has it already
                together = together.changed_as(each.smallest.target, cure.target)
        candidates = [together] if together != base or current.run.target.cache else []
        if bluntly and base.rounding not in ("fp32", "tf32"):
            candidates.append(replace(base.without_tf32, keep=None))
        runs = (cured(self.runner, self.case, each) for each in candidates)
        self.remedy = next(filter(None, runs), None)

    def _next(self, current: Judgement, cut_out: frozenset[str]) -> Finding | None:
        if not cut_out:
            return investigate(self.runner, self.start.shown_by(self.case, current))
        last = self.found[-1]
        wrong = {sample for sample, score in current.by_sample.items() if score.verdict.fault}
        calls = (c for c in self.case.workload.samples if c not in last.case.workload.calls)
        others = [self.case.on([call]) for call in calls if call.sample in wrong]
        for case in (last.case, *others[:_OTHER_SAMPLES]):
            trigger = last.trigger * (case is last.case and not last.provoked_by)
            with suppress(RunFailed):
                shown = self.start.shown_by(case, current, trigger)
                if found := investigate_another(self.runner, shown, cut_out):
                    return found
        return None

    def _add(self, latest: Finding) -> None:
        """With one optimiser off, another may take the same nodes. That is still one fault."""
        last, cure = self.found[-1] if self.found else latest, latest.cure
        both = (
            last is not latest and last.cure and cure and last.cure.optimizers and cure.optimizers
        )
        if both and last.cure and cure and cure.target and last.values & latest.values:
            names = (*last.cure.optimizers, *cure.optimizers)
            self.found[-1] = replace(last, cure=Cure.of_optimizers(names, cure.target))
        elif cure and cure.parts:  # its culprit is that of one of them
            for part, nodes in cure.parts:
                one = replace(latest, cure=part)
                is_located = latest.values & graph.values_of(nodes)
                self.found.append(
                    one if is_located else replace(one, ruling=Ruling()).at(nodes, minimal=True)
                )
        else:
            self.found.append(latest)

    def _twins(self, latest: Finding) -> frozenset[str]:
        """Where one kernel is wrong in every layer, the values of all the nodes of its kind."""
        *earlier, kinds = ({node.op_type for node in each.nodes} for each in self.found)
        if kinds not in earlier:
            return frozenset()
        self.notes.append(
            "the same operators are wrong in two places, so others like them were not searched"
        )
        nodes = graph.all_nodes(latest.case.model.graph.graph)
        return graph.values_of(node for node in nodes if node.op_type in kinds)


def _is_sharp(found: Finding) -> bool:
    is_flat = not any(any(graph.subgraphs(node)) for node in found.nodes)
    return bool(found.culprit and found.culprit.minimal and is_flat)
