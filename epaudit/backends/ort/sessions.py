"""Opens a session in a worker, and counts the nodes that each provider took."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from epaudit.backends import logs
from epaudit.backends.ort.providers import (
    CPU,
    Installation,
    installation_of,
    plugin_module,
    provider_named,
)
from epaudit.backends.ort.settings import (
    controlled_options,
    own_options,
    settings_of,
    shown_options,
)
from epaudit.backends.ort.tensorrt import cache_options, forget_timings
from epaudit.backends.run import Call, Failure, Run, RunFailed, Workload
from epaudit.backends.target import Target
from epaudit.backends.worker import wire
from epaudit.backends.workers import Worker
from epaudit.base import replace
from epaudit.model.builder import make_model, make_node
from epaudit.model.halving import is_added_cast
from epaudit.model.signature import Slot
from epaudit.records import Cost, Placement

IGNORES = "this provider ignores options that it does not know, so -O may have had no effect"
# The options of a process's first session, which lists TensorRT's plugins for all later ones.
_FROM_THE_START = (".device_id", ".trt_extra_plugin_lib_paths")
# Its shape is open, so that no engine is built for it.
_PLACEHOLDER = make_model(
    [make_node("Relu", ["x"], "y")],
    [Slot("x", "float32", ("size",))],
    Slot("y", "float32", None),
    {},
)


def start_provider(worker: Worker, target: Target) -> Run:
    """Load its libraries. A run of no calls, with the versions of those or with a failure."""
    installed, provider = installation_of(worker.hello), provider_named(target.provider)
    run = Run(target, Workload(), runtime=installed.runtime)
    if provider.name not in installed.providers and not plugin_module(provider, installed):
        absent = f"it is not in {installed.runtime.package} {installed.runtime.version}"
        return replace(run, failure=Failure("error", "start", absent, kind="Absent"))
    try:
        if provider.libraries:
            worker.ask("preload", "start", libraries=provider.libraries)
        if provider.profiles:
            first = {key: v for key, v in target.options.items() if key.endswith(_FROM_THE_START)}
            bare = settings_of(Target(target.backend, provider.name, options=first), installed)
            model = worker.workspace.store.save(_PLACEHOLDER)
            worker.ask("hold", "start", model=model, settings=bare)
            run = replace(run, runtime=worker.usage()[0])
    except RunFailed as error:
        return replace(run, failure=error.failure, log=worker.process.log())
    return run


def open_session(worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
    installed, provider = installation_of(worker.hello), provider_named(target.provider)
    settings = settings_of(target, installed, calls)
    run = replace(start_provider(worker, target), options=shown_options(target, settings))
    if run.failure:
        return run
    worker.process.mark_log()
    settings["providers"][0][1].update(caches := cache_options(worker.workspace, target, installed))
    engines = caches.get("trt_engine_cache_path")
    counted = provider is not CPU
    listed = counted and installed.release >= (1, 24)
    with file.open("rb") as model:
        is_ort = model.read(8)[4:] == b"ORTM"
    settings["session"] = {
        "log_severity_level": "2",
        "session.force_spinning_stop": "1",  # an idle worker must not slow the others
        "session.intra_op.spin_duration_us": "1000",  # nor one that is building
        # A reference is never timed, and shares the processors with the targets.
        "session.intra_op.allow_spinning": str(int(not target.is_reference)),
        **settings["session"],
        **({"log_severity_level": "0"} if counted and not listed else {}),
        "session.load_model_format": "ORT" if is_ort else "ONNX",
        "session.record_ep_graph_assignment_info": str(int(listed)),
    }
    try:
        reply = worker.ask("open", "open", model=file, settings=settings, lists_nodes=listed)
    except RunFailed as error:
        # Partitions inside the model need profiles too, and their inputs cannot be known.
        if calls and "profile" in error.failure.message.lower() and worker.process.alive:
            return open_session(worker, target, file, ())
        if "timing cache" in error.failure.message and forget_timings(worker.workspace, target):
            return open_session(worker, target, file, calls)
        return replace(run, failure=error.failure, log=worker.process.log())
    log, placement = worker.process.log(), Placement(share=1.0, nodes={})
    if counted:
        run = replace(run, runtime=worker.usage()[0])
        nodes = reply["nodes"] if listed else _placed_nodes(log)
        placement = placement_of(nodes, reply["provider"], from_log=not listed)
    left = ", ".join(placement.elsewhere[:5]) or "all of them"
    idle = f"it took no node, and left {left} to other providers"
    return replace(
        run,
        failure=None if placement.share else Failure("error", "start", idle, kind="Idle"),
        placement=_out_of(placement, target),
        cost=Cost(build_seconds=reply["seconds"]),
        takes=tuple(_slot(*value) for value in reply["inputs"]),
        gives=tuple(_slot(*value) for value in reply["outputs"]),
        log=log,
        engines=Path(engines) if engines else None,
        notes=tuple(_notes(target, installed)),
    )


def placement_of(nodes: Iterable[Sequence[str]], provider: str, from_log: bool) -> Placement:
    """`nodes` are provider, operator and name. In a log, a compiled partition is one of them."""
    # Copies and casts around a node on the CPU do not mean that the provider computed anything.
    real = [(p, op, n) for p, op, n in nodes if "Memcpy" not in op and not is_added_cast(n)]
    counts = Counter(owner for owner, _, _ in real)
    names = (name for _, *both in real for name in both)
    return Placement(
        share=counts[provider] / counts.total() if counts else 0.0,
        nodes=dict(counts),
        elsewhere=tuple(sorted({op for owner, op, _ in real if owner != provider and op})),
        estimated=from_log and any(name.startswith((provider, "DmlFusedNode")) for name in names),
    )


def _out_of(placement: Placement, target: Target) -> Placement:
    """With the nodes of the model that were not counted one by one as the target's own."""
    is_counted = not placement.share or (placement.nodes and not placement.estimated)
    if is_counted or not target.label or not (total := target.network.nodes):
        return replace(placement, estimated=False)
    counts, provider = Counter(placement.nodes), target.provider
    counts[provider] = max(counts[provider], total - (counts.total() - counts[provider]))
    return replace(placement, share=counts[provider] / counts.total(), nodes=dict(counts))


def _placed_nodes(log: str) -> list[tuple[str, str, str]]:
    """From a verbose log."""
    nodes: list[tuple[str, str, str]] = []
    provider = ""
    for line in logs.plain(log).splitlines():
        if match := re.search(r"All nodes placed on \[(\S+)\]\. Number of nodes: (\d+)", line):
            nodes += [(match[1], "", "")] * int(match[2])
        elif match := re.search(r"Node\(s\) placed on \[(\S+)\]", line):
            provider = match[1]
        elif provider and (match := re.search(r"VerifyEachNode\w+\] +(\S+) \((.*)\)$", line)):
            nodes.append((provider, match[1], match[2]))
    return nodes


def _notes(target: Target, installed: Installation) -> Iterator[str]:
    provider, given = provider_named(target.provider), own_options(target)
    ours = controlled_options(target, installed)
    if keys := [key for key, value in given.items() if ours.get(key, value) != value]:
        yield f"-O replaces epaudit's {', '.join(keys)}; it is still judged at {target.precision}"
    if given and (plugin_module(provider, installed) or not provider.rejects_unknown):
        yield IGNORES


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
