"""Host memory that changed between its binding and the call: which contents did the model see?

ONNX Runtime copies an input when it is bound if it must move to a device, and otherwise reads it in
the call. No API says which it did, so the program's own outputs decide.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

from epaudit.backends import Call, Network, Runner, Workload, read_values
from epaudit.backends.ort.providers import CPU
from epaudit.backends.values import read_value
from epaudit.base import listed
from epaudit.judge.spread import flatten, identical, measure
from epaudit.model.values import Values
from epaudit.programs.captured import CapturedCall, CapturedSession

_TRIED_APART = 3  # inputs. Of more, either all were copied or none


def seen_inputs(
    runner: Runner, model: Network, session: CapturedSession, call: CapturedCall
) -> Path:
    """The values file of the inputs as the model got them."""
    at_the_call = session.inputs(call)
    if not (call.refilled and call.outputs) or session.opening.ran[0] == CPU.name:
        return at_the_call
    names, got = call.refilled, read_values(session.outputs(call))
    sizes = range(1 if len(names) <= _TRIED_APART else len(names), len(names) + 1)
    files = [
        runner.save(read_values(at_the_call) | read_values(session.as_bound(call), copied))
        for size in sizes
        for copied in combinations(names, size)
    ]

    return min([at_the_call, *files], key=lambda file: distance_from(runner, model, file, got))


def distance_from(runner: Runner, model: Network, inputs: Path, got: Values) -> float:
    """How far some outputs are from the reference's for these inputs."""
    if (run := runner.run(model.reference, Workload((Call((inputs,)),)))).failure:
        return math.inf
    right = read_values(run.outputs[0], got)
    errors = [measure(flatten(right[name]), flatten(got[name])).relative for name in right]
    return sum(math.inf if error is None else error for error in errors)


def refill_warnings(
    session: CapturedSession, calls: Sequence[CapturedCall], seen: Sequence[Path]
) -> Iterator[str]:
    """`seen` has the `seen_inputs` of each call."""
    for call, file in zip(calls, seen, strict=True):
        if file != session.inputs(call):
            yield (
                f"the memory bound to {listed(call.refilled)} changed between binding and call "
                f"{call.number}. The device got its copy when it was bound, so the model saw the "
                "earlier values; to run the later ones, bind after filling"
            )
            return
        if names := [name for name in call.refilled if not _is_meant(session, call, name)]:
            yield (
                f"the memory bound to {listed(names)} changed between binding and call "
                f"{call.number}. Unless the program refills it on purpose, it was freed and used "
                "again; keep the array alive until the call has returned"
            )
            return


def _is_meant(session: CapturedSession, call: CapturedCall, name: str) -> bool:
    """It was bound blank, or later calls go on using that binding of it with other values."""
    if not flatten(read_value(session.as_bound(call), name)).array.any():
        return True
    later = (each for each in session.calls if each.number > call.number)
    reused = (each for each in later if each.binding == call.binding and name not in each.fresh)
    values = (flatten(read_value(session.inputs(each), name)).array for each in (call, *reused))
    now = next(values)
    return not all(identical(now, then) for then in values)
