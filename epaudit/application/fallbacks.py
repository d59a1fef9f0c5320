"""The providers that an application asked for and that did not run, and why."""

from collections.abc import Iterator

from epaudit.application.captured import Opening
from epaudit.application.settings import options_given, replayed_options
from epaudit.audit.checking import Check
from epaudit.audit.skips import diagnosed, skip
from epaudit.audit.targets import Target
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.providers import CPU, RUNS_NO_NODES, provider_named
from epaudit.core.run import Failure, Run, Workload
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.runtime.probe import probe
from epaudit.upgrade import gate
from epaudit.verdict.judge import Judgement


def fallbacks(opening: Opening, reference: Reference, replay: Configuration) -> Iterator[Check]:
    """A skipped target for each. One that stood behind another accelerator is only a spare."""
    asked = [name for name, _ in opening.asked if name not in RUNS_NO_NODES]
    first = opening.ran[0]
    for position, name in enumerate(asked):
        if name in (first, CPU.name) or (name in opening.ran and first != CPU.name):
            continue
        plain = Configuration(replay.model, replay.environment, provider_named(name).name)
        is_spare = first != CPU.name and first in asked[:position]
        why, fix = _why(opening, reference, plain, name, CPU.name in asked[:position])
        reason = f"the application asked for it, and ran on {provider_named(first).key}: {why}"
        wanted = replace(plain, options=replayed_options(opening, name))
        run = Run(wanted, Workload(), failure=skip(reason, fix))
        yield Check(Target(f"{plain.traits.key}:fp32", wanted, not is_spare), Judgement(run))


def _why(
    opening: Opening, reference: Reference, plain: Configuration, name: str, after_cpu: bool
) -> tuple[str, str]:
    """Each fix is what epaudit does to start the provider in the same environment."""
    if name != plain.provider:
        return f"no provider is called {name!r}", f"write {plain.provider!r}"
    given = gate.replayed(options_given(opening, name))
    options = {f"{plain.traits.key}.{key}": value for key, value in given.items()}
    try:
        tiny = probe(reference.executor, replace(plain, options=options))
        failure: Failure | None = diagnosed(reference, tiny).failure
    except EpauditError as refusal:
        problem, _, fix = str(refusal).replace(" -O ", " ").rpartition("; ")
        return problem, fix
    if failure:
        return failure.message, failure.fix
    if after_cpu:
        return "the CPU is listed before it, and takes every node", "list the CPU last"
    if opening.error:
        return f"it failed on this model: {opening.error[:300]}", ""
    if tiny.settings["plugin"]:
        how = "register its library, and use options.add_provider_for_devices()"
        return "it is a plugin, and starts when it is opened by its device", how
    if libraries := plain.traits.libraries:
        fix = "import tensorrt_libs, and " * ("tensorrt" in libraries)
        why = "it starts once the libraries that pip installed are loaded, unless this model is why"
        return why, f"{fix}call onnxruntime.preload_dlls() before the first session"
    return "it starts here, so the model or another provider's error made it fall back", ""
