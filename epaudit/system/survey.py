"""`epaudit env`: the fingerprint, with every provider really started."""

from msgspec.structs import replace

from epaudit.errors import EpauditError
from epaudit.records import Fingerprint, ProviderStatus
from epaudit.runtime.bench import Bench
from epaudit.runtime.environments import Environment, find_environment
from epaudit.runtime.probe import start_failure
from epaudit.runtime.providers import Provider, offered_providers
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup
from epaudit.system import rules
from epaudit.system.gpus import read_graphics
from epaudit.system.machine import describe_machine


def survey(bench: Bench, env: str | None) -> Fingerprint:
    graphics = read_graphics()
    machine = describe_machine(graphics, None)
    environment = find_environment(env, ["cuda"] if graphics.gpus else [], bench.say)
    try:
        offer = Runner(bench, environment, {}).offer
    except EpauditError as error:
        return replace(machine, unavailable=machine.unavailable | {"runtime": str(error)})
    offered = offered_providers(offer)
    bench.say(f"starting {', '.join(provider.key for provider in offered)}")
    starts = [bench.start(_start, bench, environment, provider, machine) for provider in offered]
    statuses, loaded = zip(*(start.result() for start in starts), strict=True)
    runtime = replace(offer.runtime, libraries={k: v for some in loaded for k, v in some.items()})
    findings = rules.diagnose(rules.GENERAL, rules.Facts(machine, runtime))
    return replace(machine, runtime=runtime, providers=statuses, findings=tuple(findings))


def _start(
    bench: Bench, environment: Environment, provider: Provider, machine: Fingerprint
) -> tuple[ProviderStatus, dict[str, str]]:
    runner = Runner(bench, environment, {})
    failure = start_failure(runner, Setup(environment, provider))
    runtime, _ = runner.usage()
    runner.stop()
    if failure is None:
        return ProviderStatus(name=provider.key, started=True), runtime.libraries
    facts = rules.Facts(machine, runtime, provider, f"{failure.message}\n{failure.log}")
    reason, fix = rules.why_not_started(facts, failure.message)
    status = ProviderStatus(
        name=provider.key, started=False, reason=reason, fix=fix, log=failure.log
    )
    return status, runtime.libraries
