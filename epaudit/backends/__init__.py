"""Runs models. Only this package knows a runtime: start at backend.py, and then runner.py."""

from epaudit.backends.backend import Cure
from epaudit.backends.run import Call, Failure, Run, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import Network, Target
from epaudit.backends.values import read_values
from epaudit.backends.workspace import OutOfTime

__all__ = [
    "Call",
    "Cure",
    "Failure",
    "Network",
    "OutOfTime",
    "Run",
    "RunFailed",
    "Runner",
    "Target",
    "Workload",
    "read_values",
]
