"""Lists a target's faults, and finds one configuration in which all of them are gone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from epaudit.case.case import Case
from epaudit.core.configuration import Configuration
from epaudit.core.run import RunFailed
from epaudit.explain.arbiter import Arbiter
from epaudit.explain.investigation import OUT_OF_TIME, Explanation, investigate, investigate_another
from epaudit.explain.optimizers import optimizers_off
from epaudit.explain.remedies import combined
from epaudit.explain.triggers import Shown
from epaudit.model import graph
from epaudit.runtime.workspace import OutOfTime
from epaudit.verdict.judge import Judgement

_MOST_FAULTS = 6
_OTHER_SAMPLES = 2  # that are searched for further faults


@dataclass(frozen=True)
class Faults:
    """What was found out about one target."""

    found: tuple[Explanation, ...] = ()
    remedy: Judgement | None = None  # a clean run of the whole workload
    notes: tuple[str, ...] = ()


def find_faults(case: Case, judgement: Judgement, arbiter: Arbiter) -> Faults:
    """Whatever is known when the executor's budget ends."""
    faults = Faults()
    try:
        for faults in _search(case, judgement, arbiter):  # noqa: B007
            pass
    except OutOfTime:
        faults = replace(faults, notes=(*faults.notes, OUT_OF_TIME))
    stopped = (each.stopped for each in faults.found if each.stopped)
    return replace(faults, notes=tuple(dict.fromkeys([*faults.notes, *stopped])))


def _search(case: Case, current: Judgement, arbiter: Arbiter) -> Iterator[Faults]:
    """Each fault is set aside once it is known: by a cure of its own, or else by cutting it out."""
    faults, cut_out = Faults(), frozenset[str]()
    # A remedy must meet every call that the target got, and those that it took to show a fault.
    case = replace(case, workload=current.run.workload)
    for _ in range(_MOST_FAULTS):
        if (latest := _next_fault(case, current, cut_out, faults, arbiter)) is None:
            break
        yield (faults := replace(faults, found=_added(faults.found, latest)))
        if latest.shown.trigger:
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


def _next_fault(
    case: Case, current: Judgement, cut_out: frozenset[str], faults: Faults, arbiter: Arbiter
) -> Explanation | None:
    if not cut_out:
        return investigate(case, current, arbiter)
    last = faults.found[-1].shown
    wrong = {sample for sample, score in current.by_sample.items() if score.verdict.fault}
    others = [
        c for c in case.workload.samples if c.sample in wrong and c not in last.case.workload.calls
    ]
    for shown in (last, *(Shown(case.on([call]), current) for call in others[:_OTHER_SAMPLES])):
        with suppress(RunFailed):
            if found := investigate_another(replace(shown, fault=current), cut_out, arbiter):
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
    base: Configuration = replace(current.run.configuration, cache=None)
    together = base
    for each in faults.found:
        cure = (bluntly and each.blunter) or each.cure
        if cure is None or cure.configuration is None:
            return faults
        if not cure.specific:  # `current` has the specific ones already
            together = combined(together, each.smallest.fault.run.configuration, cure.configuration)
    candidates = [together] if together != base or current.run.configuration.cache else []
    if bluntly and base.rounding not in ("fp32", "tf32"):
        candidates.append(replace(base, precision="fp32", keep=None))
    clean = (seen for seen in map(case.check, candidates) if seen.verdict.clean)
    return replace(faults, remedy=next(clean, None))
