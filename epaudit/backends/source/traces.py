"""What a source did in one call. `worker/source_trace.py` says how that is seen."""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from epaudit.backends.run import Call, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import Target
from epaudit.backends.values import read_values
from epaudit.model.values import Values

Line = tuple[str, int]


class Event(Struct, frozen=True):
    """A float tensor, which the code of `module` has made from the events that it `follows`."""

    module: str
    shape: tuple[int, ...]
    follows: tuple[int, ...]


class Module(Struct, frozen=True):
    where: Line  # its `forward`; or, for one of the framework's, the line that calls it
    lines: tuple[Line, ...]  # that ran while it was the innermost
    leaves: tuple[str, str, int] | None  # the first method that took a value out of a tensor
    weights: dict[str, tuple[int, float]] = {}  # the count, and the sum of the magnitudes
    kind: str = ""
    training: bool = False


class Trace(NamedTuple):
    events: tuple[Event, ...]
    calls: list[list[list[int]]]  # as they ended: the events that each gave, and those it used
    modules: dict[str, Module]  # the outermost first
    probes: Values  # by the events' numbers


def traced(runner: Runner, source: Target, call: Call) -> Trace:
    """Raises RunFailed."""
    runner.run(source, Workload()).succeeded()
    with runner.pool.lease(source) as worker:
        file = runner.store.new_path(".values")
        reply = worker.ask("trace", "run", inputs=call.inputs, output=file)
    events = msgspec.convert(reply["events"], tuple[Event, ...])
    modules = msgspec.convert(reply["modules"], dict[str, Module])
    return Trace(events, reply["calls"], modules, read_values(file))


def may_branch(runner: Runner, source: Target) -> bool:
    """Whether its way through its code can depend on its inputs' values, as far as it has run."""
    with suppress(RunFailed), runner.pool.lease(source) as worker:
        return bool(worker.ask("may_branch", "run"))
    return True
