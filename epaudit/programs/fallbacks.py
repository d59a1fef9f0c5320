"""The providers that an application asked for and that did not run, and why."""

import re
from collections.abc import Iterator, Set

from epaudit.backends import Failure, Run, Runner, Target, Workload, allowed, logs
from epaudit.backends.ort.backend import ORT
from epaudit.backends.ort.providers import CPU, RUNS_NO_NODES, plugin_module, provider_named
from epaudit.backends.ort.settings import installed
from epaudit.backends.ort.starts import diagnosed
from epaudit.backends.probe import probe
from epaudit.base import EpauditError, replace
from epaudit.explain.finding import Check
from epaudit.judge import Judgement
from epaudit.programs.captured import Opening
from epaudit.programs.replay import options_given, replayed_options

_WITH_ENV = re.compile(r"add --env (\S+), which leaves this environment alone")


def fallbacks(runner: Runner, opening: Opening, replay: Target, taken: Set[str]) -> Iterator[Check]:
    """A skipped target for each. One that stood behind another accelerator is only a spare.

    -t may have `taken` its label.
    """
    asked = [name for name, _ in opening.asked if name not in RUNS_NO_NODES and opening.ran]
    first = next(iter(opening.ran), "")
    for position, name in enumerate(asked):
        if name in (first, CPU.name) or (name in opening.ran and first != CPU.name):
            continue
        plain = Target(ORT, provider_named(name).name, replay.model, replay.environment)
        is_spare = first != CPU.name and first in asked[:position]
        why, fix = _why(runner, opening, plain, name, CPU.name in asked[:position])
        reason = f"the application asked for it, and ran on {provider_named(first).key}: {why}"
        is_taken = (label := f"{plain.traits.name}:fp32") in taken
        wanted = replace(plain, options=replayed_options(opening, name), required=not is_spare)
        wanted = replace(wanted, label=label + " as asked" * is_taken)
        yield Check(
            wanted, Judgement(Run(wanted, Workload()).skipped(reason, fix)), is_given=is_taken
        )
    kinds = {each.kind for each in opening.devices if each.provider in opening.ran}
    if first and (kind := opening.preferred) not in ("", "CPU", *kinds):
        wanted = replace(replay.uncached, label=kind.lower(), required=True)
        reason = (
            f"the application asked for it by the policy {opening.policy}, and ran on "
            f"{provider_named(first).key}: no provider that was registered has such a device"
        )
        fix = f"install the provider of the {kind}, and call register_execution_provider_library()"
        skipped = Run(wanted, Workload()).skipped(reason, fix)
        yield Check(wanted, Judgement(skipped), is_given=True)


def _why(
    runner: Runner, opening: Opening, plain: Target, name: str, after_cpu: bool
) -> tuple[str, str]:
    """Each fix is what epaudit does to start the provider in the same environment."""
    if name != plain.provider:
        return f"no provider is called {name!r}", f"write {plain.provider!r}"
    if error := opening.refusals.get(name):
        fix = "use a build of ONNX Runtime that has it, with its libraries on LD_LIBRARY_PATH"
        return f"adding it failed: {logs.gist(error)}", fix
    given = allowed.replayed(options_given(opening, name))
    options = {f"{plain.traits.name}.{key}": value for key, value in given.items()}
    try:
        tiny = probe(runner, replace(plain, options=options))
        failure: Failure | None = diagnosed(runner, tiny).failure
    except EpauditError as refusal:
        problem, _, fix = str(refusal).replace(" -O ", " ").rpartition("; ")
        return problem, fix
    if failure:
        return failure.message, _WITH_ENV.sub(r"install \1 for the program", failure.fix)
    if after_cpu:
        return "the CPU is listed before it, and takes every node", "list the CPU last"
    if opening.error:
        return f"it failed on this model: {opening.error[:300]}", ""
    if plugin_module(provider_named(name), installed(runner, plain)):
        how = "register its library, and use options.add_provider_for_devices()"
        return "it is a plugin, and starts when it is opened by its device", how
    if libraries := provider_named(name).libraries:
        fix = "import tensorrt_libs, and " * ("tensorrt" in libraries)
        why = "it starts once the libraries that pip installed are loaded, unless this model is why"
        return why, f"{fix}call onnxruntime.preload_dlls() before the first session"
    return "it starts here, so the model or another provider's error made it fall back", ""
