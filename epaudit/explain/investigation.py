"""Explains one fault, step by step. What is known when the budget ends is kept."""

from collections.abc import Callable, Set
from contextlib import suppress

from msgspec import Struct

from epaudit import progress
from epaudit.case.case import Case
from epaudit.core.run import Call, RunFailed
from epaudit.deep.findings import NodeCheck, WrongNodes
from epaudit.explain import arbiter
from epaudit.explain.arbiter import NO_RULING, Ruling
from epaudit.explain.causes import find_cause
from epaudit.explain.culprit import Located, locate, wrong_twins
from epaudit.explain.experiments import Cure, Experiments
from epaudit.explain.optimizers import guilty_optimizers
from epaudit.explain.ranges import keeping, out_of_range
from epaudit.explain.shrinking import Shrinking, Trigger
from epaudit.explain.triggers import Shown, narrow
from epaudit.frozen import replace
from epaudit.inputs.variations import Variation
from epaudit.model import graph
from epaudit.records import Experiment, Verdict
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement

OUT_OF_TIME = "the explanation ran out of time, so this is the best so far; raise --explain-budget"
_TO_SHRINK = 0.3
_FOR_THE_SEARCH = 0.85  # of the time that is left; naming the optimiser and the side take the rest


class Explanation(Struct, frozen=True):
    """What is known of one fault."""

    shown: Shown  # the whole model, on the fewest calls that show it
    cure: Cure | None = None
    blunter: Cure | None = None  # what cured the whole model, before `cure` was narrowed from it
    located: Located | None = None
    ruling: Ruling = NO_RULING
    experiments: tuple[Experiment, ...] = ()
    reproducible: bool = True
    trigger: Trigger | None = None  # where one of epaudit's own inputs provoked it
    stopped: str = ""  # why it is unfinished

    @property
    def smallest(self) -> Shown:
        """The least that shows it."""
        return self.located.shown if self.located else self.shown


Step = Callable[[Explanation], Explanation]


def investigate(case: Case, fault: Judgement) -> Explanation:
    """The fault that makes a judgement bad."""
    steps = (_with_cause, _with_culprit, _made_specific, _ruled)
    return _through(triggered(case, fault), steps)


def traced(case: Case, fault: Judgement) -> Explanation:
    """Its trigger and its culprit, with no cause."""
    return _through(triggered(case, fault), (_with_culprit,))


def with_trigger(
    known: Explanation, right: Variation | None, shows: Callable[[Case], bool | None]
) -> Explanation:
    """Shown on the smallest input that can be found. `right` is a variation that is clean."""
    case = known.shown.case
    if not case.varier or not (wrong := case.varier.made.get(case.workload.calls[0])):
        return known
    if not wrong.name and right in (None, wrong):  # nothing sets the usual sample apart
        return known
    progress.say("  shrinking the input")
    with suppress(OutOfTime), case.executor.within(_TO_SHRINK * case.executor.seconds_left):
        shrinking = Shrinking(case.varier, wrong, lambda answered: shows(case.only([answered])))
        if (trigger := shrinking.trigger(right)) and trigger.words:
            smaller = replace(known.shown, case=case.only([trigger.answered]))
            return replace(known, shown=smaller, trigger=trigger)
    return known


def triggered(case: Case, fault: Judgement) -> Explanation:
    """The fewest calls and the smallest input that show it."""
    seen: dict[Call, Judgement] = {}

    def shows(one: Case) -> bool | None:
        seen[one.workload.calls[0]] = again = one.check(fault.run.configuration.uncached)
        return True if again.against(fault) == "same" else None if again.verdict.fault else False

    def shrunk(known: Explanation) -> Explanation:
        if known.shown.trigger or not case.varier:
            return known
        made, scores = case.varier.made, zip(fault.run.workload.calls, fault.scores, strict=False)
        clean = (made[call] for call, score in scores if call in made and score.verdict.clean)
        usual = (
            None
            if case.varier.first.call in fault.run.workload.calls
            else case.varier.first.variation
        )
        named = with_trigger(known, next((each for each in clean if not each.change), usual), shows)
        again = seen.get(named.shown.case.workload.calls[0], known.shown.fault)
        return replace(named, shown=replace(named.shown, fault=again))

    return _through(Explanation(Shown(case, fault)), (_narrowed, shrunk))


def investigate_unstable(case: Case, fault: Judgement, nodes: NodeCheck | None) -> Explanation:
    """Where the check of the `nodes` has shown which magnify the error, those are its culprit."""
    known = _through(Explanation(Shown(case, fault)), (_narrowed, _with_cause))
    if not (nodes and (steep := nodes.magnifiers)):
        return _through(known, (_with_culprit,))
    factors = tuple(each.after / each.before for each in steep)
    located = Located(known.shown, tuple(each.node for each in steep), magnify=factors)
    return replace(known, located=located)


def unexplained(wrong: WrongNodes) -> Explanation:
    """All that is known of wrong nodes before any experiment."""
    shown = Shown(wrong.case, wrong.fault)
    return Explanation(shown, located=Located(shown, wrong.nodes, minimal=not wrong.nodes[1:]))


def investigate_another(shown: Shown, known: Set[str]) -> Explanation | None:
    """A fault outside the nodes that make the `known` values. Its cause is sought on its cut."""
    progress.say("  looking for another fault")
    if (located := locate(shown, known)) is None:
        return None
    steps = (_with_cause, _made_specific, _ruled)
    return _through(Explanation(shown, located=located), steps)


def _through(known: Explanation, steps: tuple[Step, ...]) -> Explanation:
    try:
        for step in steps:
            known = step(known) if known.reproducible else known
    except OutOfTime:
        return replace(known, stopped=OUT_OF_TIME)
    except RunFailed as error:
        return replace(known, stopped=f"the explanation stopped, as the reference failed: {error}")
    return known


def _narrowed(known: Explanation) -> Explanation:
    tests = Experiments(known.shown.case, known.shown.fault)
    cached, fresh = known.shown.fault.run.configuration.cache, tests.configuration
    if cached and tests.cures("a fresh build", fresh):
        summary = "the engine cache is stale: a fresh build of this model is right"
        cure = Cure("stale-cache", summary, fresh)
    elif shown := narrow(tests):
        return replace(known, shown=shown, experiments=tuple(tests.made))
    else:
        tests.note("the same calls again", "cured")
        cure = Cure("intermittent", "a new session did not show it again")
    return replace(known, cure=cure, reproducible=False, experiments=tuple(tests.made))


def _with_cause(known: Explanation) -> Explanation:
    shown = known.smallest
    tests = Experiments(shown.case, shown.fault)
    if shown.case.workload.concurrency > 1:  # `narrow` has tried one thread
        tests.note("one thread", "cured")
        summary = "concurrent calls: it goes away when one thread calls at a time"
        cure = Cure("concurrency", summary, tests.configuration, specific=True)
    else:
        cure = find_cause(tests) or tests.uncured()
    if known.located and cure.kind == "dynamic-shapes":  # a cut's inputs are not the model's
        cure = replace(cure, configuration=None)
    return replace(known, cure=cure, experiments=(*known.experiments, *tests.made))


def _with_culprit(known: Explanation) -> Explanation:
    executor = known.shown.case.executor
    if known.shown.case.reference.proto is None:
        return known
    progress.say("  cutting the graph")
    with executor.within(_FOR_THE_SEARCH * executor.seconds_left):
        kept = known.cure and known.cure.configuration and known.cure.configuration.keep
        located = locate(known.shown, suspects=kept or ())
        cut_short = executor.seconds_left <= 0
    return replace(known, located=located, stopped=OUT_OF_TIME if cut_short else "")


def _made_specific(known: Explanation) -> Explanation:
    """A second fault can hide a cure on the whole model, or leave only a blunt one."""
    cure, shown, located = known.cure, known.smallest, known.located
    if cure is None or cure.specific or shown.fault.verdict is Verdict.UNSTABLE:
        return known
    tests, better = Experiments(shown.case, shown.fault), None
    if cure.kind == "unknown" and located and shown.case is not known.shown.case:
        found = find_cause(tests)
        cure = found if found and found.kind != "dynamic-shapes" else cure
    if cure.kind == "optimizer":
        better = guilty_optimizers(shown.case, tests.configuration)
    elif cure.kind == "precision" and located and located.minimal and tests.configuration.converts:
        kept = keeping(tests.configuration, list(located.culprit.nodes))
        better = out_of_range(tests)
        if not (better and better.configuration) and tests.cures("its nodes kept in fp32", kept):
            twins = list(map(graph.label, wrong_twins(known.shown, located)))
            summary = "fp16 in these nodes: it goes away with them kept in fp32"
            summary += f". The same in {len(twins)} more of their kind" * bool(twins)
            better = Cure("precision", summary, keeping(kept, twins), specific=True)
    return replace(known, cure=better or cure, blunter=cure)


def _ruled(known: Explanation) -> Explanation:
    ruling, cure = arbiter.rule(known.smallest), known.cure
    # What made the target agree with a wrong reference is no cure. An overflow that the CPU
    # provider hides is the model's own, whatever the specification says of it.
    if ruling.side != "reference" or (cure and cure.kind == "range"):
        return replace(known, ruling=ruling)
    case = known.shown.case
    runtime = case.executor.installed(case.reference.configuration).runtime
    summary = f"the reference, {runtime.package} {runtime.version}, is wrong here, not the target"
    return replace(known, ruling=ruling, cure=Cure("reference", summary), blunter=None)
