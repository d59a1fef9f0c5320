"""The fingerprint of a machine with one environment on it, and what is wrong with the two."""

from functools import partial

from epaudit.backends.environments import find_environment
from epaudit.backends.machine import describe_machine
from epaudit.backends.ort import rules
from epaudit.backends.ort.backend import ORT
from epaudit.backends.ort.starts import why_not_started
from epaudit.backends.probe import probe
from epaudit.backends.runner import Runner
from epaudit.backends.target import Environment
from epaudit.backends.tensorrt.backend import NATIVE
from epaudit.base import EpauditError, mapped, progress, replace
from epaudit.records import Fingerprint, ProviderStatus, Runtime


def fingerprint_of(runner: Runner, runtime: Runtime) -> Fingerprint:
    """With what is known to be wrong before any provider starts."""
    machine = describe_machine(runner.graphics(), runtime)
    found = rules.diagnose(rules.GENERAL, rules.Facts(machine, runtime))
    return replace(machine, findings=tuple(found))


def survey(runner: Runner, env: str | None) -> Fingerprint:
    """`epaudit env`: with every provider of the environment really started."""
    machine = describe_machine(runner.graphics(), None)
    environment = find_environment(env, ["cuda"] if machine.gpus else [])
    try:
        names = ORT.names(runner, environment)
    except EpauditError as error:
        unavailable = machine.unavailable | {"runtime": str(error)}
        return replace(machine, unavailable=unavailable, providers=_native(runner, environment))
    targets = [replace(ORT.target(name, {}), environment=environment) for name in names]
    progress.say(f"starting {', '.join(target.traits.name for target in targets)}")
    runs = list(mapped(partial(probe, runner), targets, len(targets)))
    libraries = {n: v for run in runs if run.runtime for n, v in run.runtime.libraries.items()}
    statuses = []
    for run in runs:
        status = ProviderStatus(name=run.target.traits.name, started=not run.failure)
        if run.failure:
            reason, fix = why_not_started(runner, run, run.failure)
            status = replace(status, reason=reason, fix=fix, log=run.failure.log)
        statuses.append(status)
    runtime = replace(runner.runtime(targets[0]), libraries=libraries)
    return replace(
        fingerprint_of(runner, runtime), providers=(*statuses, *_native(runner, environment))
    )


def _native(runner: Runner, environment: Environment) -> tuple[ProviderStatus, ...]:
    """TensorRT's own API, where that is installed."""
    target = replace(NATIVE.target("", {}), environment=environment)
    status = ProviderStatus(name=target.traits.name, started=False)
    try:
        if not runner.pool.hello(target)["package"]:
            return ()
        failure = NATIVE.started(runner, target).failure
    except EpauditError as error:
        return (replace(status, reason=str(error)),)
    if failure:
        return (replace(status, reason=failure.message, fix=failure.fix),)
    return (replace(status, started=True),)
