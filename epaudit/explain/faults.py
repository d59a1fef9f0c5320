"""Lists a target's faults, and finds one configuration in which all of them are gone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from epaudit.case.case import Case
from epaudit.core.configuration import DIMENSIONS, Configuration
from epaudit.core.run import RunFailed
from epaudit.deep.findings import NodeCheck, WrongNodes
from epaudit.explain.culprit import Located
from epaudit.explain.investigation import (
    OUT_OF_TIME,
    Explanation,
    investigate,
    investigate_another,
    investigate_unstable,
    unexplained,
)
from epaudit.explain.optimizers import optimizers_off
from epaudit.explain.remedies import combined
from epaudit.explain.triggers import Shown
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement

_MOST_FAULTS = 6
_OTHER_SAMPLES = 2  # that are searched for further faults


class Faults(Struct, frozen=True):
    """What was found out about one target."""

    found: tuple[Explanation, ...] = ()
    remedy: Judgement | None = None  # a clean run of the whole workload
    notes: tuple[str, ...] = ()


class Lead(Struct, frozen=True):
    """A case in which a target is wrong, and what was found out about that."""

    case: Case
    judgement: Judgement
    extreme: bool = False  # its inputs are, so it leaves the verdict alone
    faults: Faults | None = None


def find_faults(case: Case, judgement: Judgement, nodes: NodeCheck | None) -> Faults:
    """Those in the outputs, and then the wrong `nodes`; whatever is known when the budget ends."""
    faults = Faults()
    case = replace(case, workload=judgement.run.workload)  # a remedy must meet every call
    wrong = nodes.wrong if nodes else ()
    if judgement.verdict.fault:
        faults = _last(faults, _search(case, judgement))
    elif not wrong:
        faults = _last(faults, _unstable(case, judgement, nodes))
    faults = _last(faults, _among_nodes(faults, case, judgement, wrong))
    stopped = (each.stopped for each in faults.found if each.stopped)
    return replace(faults, notes=tuple(dict.fromkeys([*faults.notes, *stopped])))


def _last(faults: Faults, steps: Iterator[Faults]) -> Faults:
    try:
        for faults in steps:  # noqa: B007
            pass
    except OutOfTime:
        return replace(faults, notes=(*faults.notes, OUT_OF_TIME))
    return faults


def _unstable(case: Case, judgement: Judgement, nodes: NodeCheck | None) -> Iterator[Faults]:
    yield (faults := Faults((investigate_unstable(case, judgement, nodes),)))
    yield _with_remedy(faults, case, judgement, bluntly=True)


def _search(case: Case, current: Judgement) -> Iterator[Faults]:
    """Each fault is set aside once it is known: by a cure of its own, or else by cutting it out."""
    faults, cut_out = Faults(), frozenset[str]()
    for _ in range(_MOST_FAULTS):
        if (latest := _next_fault(case, current, cut_out, faults)) is None:
            break
        yield (faults := replace(faults, found=_added(faults.found, latest)))
        if latest.shown.trigger:  # which the remedy must meet too
            threads = 1 if latest.cure and latest.cure.kind == "concurrency" else 0
            calls = (*case.workload.calls, *latest.shown.case.workload.calls)
            case = case.on(calls, threads or case.workload.concurrency)
        if latest.cure and latest.cure.specific and latest.cure.configuration:
            current = case.check(latest.cure.configuration)
            if not current.verdict.fault:
                faults = replace(faults, remedy=current) if current.verdict.clean else faults
                break
            continue
        yield (faults := _with_remedy(faults, case, current))
        if not (latest.located and current.verdict.fault) or latest.ruling.side == "reference":
            break
        cut_out |= latest.located.values
        if twins := _twins(latest, faults.found[:-1]):
            cut_out |= twins
            note = (
                "the same operators are wrong in two places, so others like them were not searched"
            )
            faults = replace(faults, notes=(*faults.notes, note))
    else:
        faults = replace(faults, notes=(*faults.notes, "the search for further faults ends here"))
    yield faults
    yield _with_remedy(faults, case, current, bluntly=True)


def _among_nodes(
    faults: Faults, case: Case, judgement: Judgement, wrong: Sequence[WrongNodes]
) -> Iterator[Faults]:
    """Adds the wrong nodes that no known fault accounts for. The remedy must cure them too."""
    if not wrong:
        return
    found, new = list(faults.found), []
    for each in map(unexplained, wrong):
        assert each.located
        same = (
            n for n, f in enumerate(found) if f.located and f.located.values & each.located.values
        )
        if (number := next(same, None)) is None:
            new.append(each)
        elif (known := found[number].located) and not _is_sharp(known):
            found[number] = replace(found[number], located=each.located)
    remedy = faults.remedy or (judgement if not judgement.verdict.fault else None)
    settings = replace((remedy or judgement).run.configuration, cache=None)
    while new:
        yield Faults((*found, *new), None, faults.notes)
        shown = new.pop(0).shown
        cures = (f.cure.configuration for f in found if f.cure and f.cure.specific)
        if not any(cure and shown.case.check(cure).verdict.clean for cure in cures):
            found.append(latest := investigate(shown.case, shown.fault))
            if cure := latest.cure and latest.cure.configuration:
                settings = combined(settings, shown.fault.run.configuration, cure)
    yield Faults(tuple(found), None, faults.notes)
    if remedy and all(each.case.check(settings).verdict.clean for each in wrong):
        yield Faults(tuple(found), cured(case, settings), faults.notes)


def _is_sharp(located: Located) -> bool:
    return located.minimal and not any(any(graph.subgraphs(node)) for node in located.nodes)


def _next_fault(
    case: Case, current: Judgement, cut_out: frozenset[str], faults: Faults
) -> Explanation | None:
    if not cut_out:
        return investigate(case, current)
    last = faults.found[-1].shown
    wrong = {sample for sample, score in current.by_sample.items() if score.verdict.fault}
    others = [
        c for c in case.workload.samples if c.sample in wrong and c not in last.case.workload.calls
    ]
    for shown in (last, *(Shown(case.on([call]), current) for call in others[:_OTHER_SAMPLES])):
        with suppress(RunFailed):
            if found := investigate_another(replace(shown, fault=current), cut_out):
                return found
    return None


def _added(found: tuple[Explanation, ...], latest: Explanation) -> tuple[Explanation, ...]:
    """With one optimiser off, another may take the same nodes. That is still one fault."""
    last = found[-1] if found else None
    if not (last and last.cure and last.located and latest.cure and latest.located):
        return (*found, latest)
    both = last.cure.optimizers and latest.cure.optimizers
    if not (both and latest.cure.configuration and last.located.values & latest.located.values):
        return (*found, latest)
    names = (*last.cure.optimizers, *latest.cure.optimizers)
    return (*found[:-1], replace(last, cure=optimizers_off(names, latest.cure.configuration)))


def _twins(latest: Explanation, earlier: tuple[Explanation, ...]) -> set[str]:
    """Where one kernel is wrong in every layer, the values of all the nodes of its kind."""

    def operators(each: Explanation) -> set[str]:
        return {node.op_type for node in each.located.nodes} if each.located else set()

    model, kinds = latest.shown.case.reference.proto, operators(latest)
    if model is None or kinds not in map(operators, earlier):
        return set()
    return {name for n in graph.all_nodes(model.graph) if n.op_type in kinds for name in n.output}


def _with_remedy(faults: Faults, case: Case, current: Judgement, bluntly: bool = False) -> Faults:
    """The cures together; or, `bluntly`, those that they were narrowed from, and then fp32."""
    if faults.remedy:
        return faults
    base: Configuration = current.run.configuration.uncached
    together = base
    for each in faults.found:
        cure = (bluntly and each.blunter) or each.cure
        if cure is None or cure.configuration is None:
            return faults
        if not cure.specific or not current.verdict.fault:  # or `current` has it already
            together = combined(together, each.smallest.fault.run.configuration, cure.configuration)
    candidates = [together] if together != base or current.run.configuration.cache else []
    if bluntly and base.rounding not in ("fp32", "tf32"):
        candidates.append(replace(base.without_tf32, keep=None))
    return replace(faults, remedy=next(filter(None, (cured(case, c) for c in candidates)), None))


def cured(case: Case, configuration: Configuration) -> Judgement | None:
    """A clean run of the whole workload. Fixed shapes need not take the variations."""
    if configuration.shapes or DIMENSIONS in configuration.session:
        calls = [call for call in case.workload.calls if not call.variation]
        case = case.on(calls, case.workload.concurrency) if calls else case
    return seen if (seen := case.check(configuration)).verdict.clean else None
