"""The two steps of a run in one worker: open the session, and make the calls."""

import filecmp
import re

from msgspec.structs import asdict

from epaudit import progress
from epaudit.core import providers
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, Failure, Run, RunFailed, Workload
from epaudit.frozen import replace
from epaudit.model.signature import Slot
from epaudit.records import Cost, Placement
from epaudit.runtime import logs
from epaudit.runtime.placement import placement_of
from epaudit.runtime.settings import settings_of
from epaudit.runtime.workers import Worker
from epaudit.worker import wire

_LARGE_BYTES = 256 << 20


def open_session(worker: Worker, configuration: Configuration, profiled: tuple[Call, ...]) -> Run:
    """A run of no calls yet. Shape profiles cover the calls in `profiled`."""
    installed, provider = worker.installed, configuration.traits
    settings = settings_of(configuration, installed, profiled)
    run = Run(configuration, Workload(), runtime=installed.runtime, settings=settings)
    if (held := worker.opened) and (held.configuration, held.settings) == (configuration, settings):
        return held
    if provider.name not in installed.providers and not settings["plugin"]:
        absent = f"it is not in {installed.runtime.package} {installed.runtime.version}"
        return replace(run, failure=Failure("error", "start", absent, kind="Absent"))
    counted = provider is not providers.CPU
    listed = counted and installed.release >= (1, 24)
    with configuration.model.open("rb") as file:
        is_ort = file.read(8)[4:] == b"ORTM"
    session = {
        "log_severity_level": "2",
        "session.force_spinning_stop": "1",  # an idle worker must not slow the others
        "session.intra_op.spin_duration_us": "1000",  # nor one that is building
        # A reference is never timed, and shares the processors with the targets.
        "session.intra_op.allow_spinning": str(int(not configuration.is_reference)),
        **settings["session"],
        **({"log_severity_level": "0"} if counted and not listed else {}),
        "session.load_model_format": "ORT" if is_ort else "ONNX",
        "session.record_ep_graph_assignment_info": str(int(listed)),
    }
    worker.opened = None
    worker.process.mark_log()
    try:
        if provider.libraries:
            worker.ask("preload", "start", libraries=provider.libraries)
        if _keeps_freed(configuration):
            worker.ask("keep_freed", "start")
        asked = settings | {"session": session}
        reply = worker.ask(
            "open", "open", model=configuration.model, settings=asked, lists_nodes=listed
        )
    except RunFailed as error:
        # Partitions inside the model need profiles too, and their inputs cannot be known.
        if profiled and "profile" in error.failure.message.lower() and worker.process.alive:
            return open_session(worker, configuration, ())
        return replace(run, failure=error.failure, log=worker.process.log())
    log, placement = worker.process.log(), Placement(share=1.0, nodes={})
    if counted:
        run = replace(run, runtime=worker.usage()[0])
        nodes = reply["nodes"] if listed else logs.placed_nodes(log)
        placement = placement_of(nodes, reply["provider"], from_log=not listed)
    left = ", ".join(placement.elsewhere[:5]) or "all of them"
    idle = f"it took no node, and left {left} to other providers"
    worker.opened = replace(
        run,
        failure=None if placement.share else Failure("error", "start", idle, kind="Idle"),
        placement=placement,
        cost=Cost(build_seconds=reply["seconds"]),
        takes=tuple(_slot(*value) for value in reply["inputs"]),
        gives=tuple(_slot(*value) for value in reply["outputs"]),
        log=log,
    )
    return worker.opened


def make_calls(worker: Worker, run: Run) -> tuple[Run, float]:
    """With the calls made that it had not made yet, and the seconds of the slowest last one."""
    workload, outputs, earlier = run.workload, list(run.outputs), run.by_sample
    counted = not outputs and len(workload.samples) > 1
    failure, seconds = run.failure, [0.0]
    while not failure and (done := len(outputs)) < len(workload.calls):
        calls = workload.calls[done : done + workload.concurrency]
        files = [worker.workspace.store.new_path(".values") for _ in calls]
        inputs, link = [call.inputs for call in calls], calls[0].link
        try:
            how = {"link": asdict(link)} if link else {"peaks": workload.peaks}
            seconds = worker.ask("call", "run", inputs=inputs, outputs=files, **how)
        except RunFailed as error:
            failure = error.failure
            break
        for call, file in zip(calls, files, strict=True):
            first = earlier.setdefault(call.sample, file)
            if same := first != file and filecmp.cmp(first, file, shallow=False):
                file.unlink()
            outputs.append(first if same else file)
        if counted:
            progress.count(
                f"call {len(outputs)} of {len(workload.calls)}", len(outputs), len(workload.calls)
            )
    return replace(run, outputs=tuple(outputs), failure=failure), max(seconds)


def _keeps_freed(configuration: Configuration) -> bool:
    """That makes a build quicker, but raises the peak of the CPU provider by up to a half.

    A provider that compiles copies the weights again and again. A reference is not measured,
    though a small one lends its worker to a target, and a large one needs the room.
    """
    is_middling = configuration.is_heavy and configuration.size <= _LARGE_BYTES
    return configuration.traits.compiles or (configuration.is_reference and is_middling)


def _slot(name: str, declared: str, shape: list[int | str | None]) -> Slot:
    """ONNX Runtime gives a scalar and a value of unknown rank the same shape."""
    *wrappers, element = re.findall(r"\w+", declared)
    return Slot(
        name,
        wire.dtype_name(element),
        tuple(shape) if shape else None,
        kind="sequence" if "seq" in wrappers else "map" if "map" in wrappers else "tensor",
        key=wrappers[wrappers.index("map") + 1] if "map" in wrappers else "",
        optional="optional" in wrappers,
    )
