"""Finds the environment that a baseline was recorded in, or installs its release again."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from epaudit.audit.targets import environment_of
from epaudit.core.configuration import OWN, Configuration, Environment
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.runtime.executor import Executor
from epaudit.upgrade import gate


def environment_with(
    executor: Executor, options: Options, candidates: Iterable[str], packages: dict[str, str]
) -> Environment | None:
    """The first that has these versions: the user's, or else of the baseline's `candidates`.

    An empty candidate is epaudit's own environment.
    """
    for env in gate.environments(candidates, options):
        with suppress(EpauditError):
            environment = environment_of(executor, replace(options, env=None), env) if env else OWN
            runtime = executor.installed(Configuration(Path(), environment)).runtime
            has = {**runtime.packages, runtime.package: runtime.version, "": runtime.version}
            if packages.items() <= has.items():
                return environment
    return None
