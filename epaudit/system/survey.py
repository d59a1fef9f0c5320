"""`epaudit env`: the fingerprint, with every provider really started."""

from pathlib import Path

from epaudit import progress
from epaudit.core.configuration import Configuration
from epaudit.core.providers import offered_providers
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.records import Fingerprint, ProviderStatus
from epaudit.runtime.environments import find_environment
from epaudit.runtime.executor import Executor
from epaudit.runtime.probe import probe
from epaudit.system import rules
from epaudit.system.machine import describe_machine
from epaudit.threads import outcome


def survey(executor: Executor, env: str | None) -> Fingerprint:
    """Describe this machine and the environment `env`."""
    machine = describe_machine(executor.graphics(), None)
    plain = Configuration(Path(), find_environment(env, ["cuda"] if machine.gpus else []))
    try:
        installed = executor.installed(plain)
    except EpauditError as error:
        return replace(machine, unavailable=machine.unavailable | {"runtime": str(error)})
    offered = offered_providers(installed)
    progress.say(f"starting {', '.join(provider.key for provider in offered)}")
    starts = [
        executor.start(_start, executor, replace(plain, provider=provider.name), machine)
        for provider in offered
    ]
    statuses, loaded = zip(*map(outcome, starts), strict=True)
    libraries = {name: version for some in loaded for name, version in some.items()}
    runtime = replace(installed.runtime, libraries=libraries)
    findings = rules.diagnose(rules.GENERAL, rules.Facts(machine, runtime))
    return replace(machine, runtime=runtime, providers=statuses, findings=tuple(findings))


def _start(
    executor: Executor, configuration: Configuration, machine: Fingerprint
) -> tuple[ProviderStatus, dict[str, str]]:
    run, provider = probe(executor, configuration), configuration.traits
    assert run.runtime
    if run.failure is None:
        return ProviderStatus(name=provider.key, started=True), run.runtime.libraries
    reason, fix = rules.why_not_started(rules.Facts(machine, run.runtime, provider, run.failure))
    status = ProviderStatus(
        name=provider.key, started=False, reason=reason, fix=fix, log=run.failure.log
    )
    return status, run.runtime.libraries
