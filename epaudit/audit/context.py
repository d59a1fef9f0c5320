"""What the targets of one audit share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from epaudit.records import Fingerprint
from epaudit.runtime.bench import Bench
from epaudit.runtime.environments import Environment
from epaudit.runtime.process import Failure
from epaudit.runtime.subject import Subject
from epaudit.verdict.judge import Judge


@dataclass(frozen=True)
class Context:
    """What all the targets of an audit share. The callables wait for work in other threads."""

    bench: Bench
    name: str
    subject: Subject
    judge: Judge
    machine: Callable[[], Fingerprint]
    identity: Callable[[], object]  # of the graph, for cache keys
    keep_outputs: bool
    pictures: bool
    cannot_start: dict[tuple[Environment, str], Failure] = field(default_factory=dict)


class Skip(Exception):
    """The target cannot be checked, for a reason that needs no diagnosis."""

    def __init__(self, reason: str, fix: str) -> None:
        self.reason, self.fix = reason, fix
