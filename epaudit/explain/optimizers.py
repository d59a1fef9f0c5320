"""Names the graph optimisers that have to be off for a fault to go."""

from epaudit.case.case import Case
from epaudit.core.configuration import DISABLED, Configuration
from epaudit.core.optimizers import PASSES, RULES
from epaudit.explain.experiments import Cure, minimise
from epaudit.runtime import logs

_ROUNDS = 6  # with one fusion off, another may take the same nodes


def guilty_optimizers(case: Case, configuration: Configuration) -> Cure | None:
    """The fewest that make the case clean, beyond those that are off already."""

    def without(names: list[str]) -> Configuration:
        return configuration.with_session({DISABLED: ",".join([*configuration.disabled, *names])})

    off: list[str] = []
    for _ in range(_ROUNDS):
        seen = case.check(without(off).with_session({"log_severity_level": "1"}))
        if seen.verdict.clean:
            names = minimise(off, lambda some: case.check(without(some)).verdict.clean)
            return optimizers_off(tuple(names), without(names)) if names else None
        active = [name for name, changed in logs.optimizers(seen.run.log).items() if changed]
        if any("RuleBased" in name for name in active):
            # A whole pass is only tried once its known rules have not been enough.
            active = [*RULES, *(n for n in active if RULES[-1] in off or "RuleBased" not in n)]
        tried = {*off, *configuration.disabled}
        fresh = [name for name in active if name not in tried]
        if not (fresh := fresh or [name for name in (*RULES, *PASSES) if name not in tried]):
            break
        off += fresh
    return None


def optimizers_off(names: tuple[str, ...], configuration: Configuration) -> Cure:
    """The cure of a configuration in which these are disabled."""
    summary = f"the graph optimiser{'s' if names[1:] else ''} {', '.join(names)}"
    return Cure("optimizer", summary, configuration, specific=True, optimizers=names)
