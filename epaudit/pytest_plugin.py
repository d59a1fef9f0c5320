"""Makes a test of each model and target in a suite.

pytest collects the suites that are named on its command line, and any `*.epaudit.toml`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from epaudit.base import EpauditError

if TYPE_CHECKING:  # every run of pytest imports this file, so the rest waits for a suite
    from epaudit.backends import Runner
    from epaudit.workflows.batch.jobs import Job
    from epaudit.workflows.batch.running import Outcome

_EVERY = "every provider"
_RUNNER: pytest.StashKey[Runner] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    """The flags that choose what a suite's tests do."""
    group = parser.getgroup("epaudit")
    group.addoption("--epaudit-verify", action="store_true", help="check the recorded baselines")
    group.addoption("--epaudit-env", metavar="ENV", help="as epaudit's --env")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Suite | None:
    """Another TOML file on the command line, such as pyproject.toml, is left alone."""
    is_named = file_path.suffix == ".toml" and parent.session.isinitpath(file_path)
    if file_path.name.endswith(".epaudit.toml") or (is_named and file_path.stem != "pyproject"):
        return Suite.from_parent(parent, path=file_path)
    return None


class Suite(pytest.File):
    def collect(self) -> Iterator[Model]:
        from epaudit.workflows.batch.plans import plan_jobs

        verifies, env = (self.config.getoption(f"epaudit_{name}") for name in ("verify", "env"))
        try:
            plan = plan_jobs("verify" if verifies else "compare", [self.path], {"env": env})
        except EpauditError as error:
            raise self.CollectError(str(error)) from None
        return (Model.from_parent(self, name=job.name, job=job) for job in plan.jobs)


class Model(pytest.Collector):
    """It is audited once, when the first of its tests is run."""

    def __init__(self, *, job: Job, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.job = job

    def collect(self) -> Iterator[Target]:
        """Its targets, as the suite names them."""
        for spec in self.job.keywords.get("targets") or [_EVERY]:
            yield Target.from_parent(self, name=spec)

    @cached_property
    def outcome(self) -> Outcome:
        """All the suites of a run share their workers."""
        from epaudit.backends import Runner
        from epaudit.workflows.batch.running import attempted

        if _RUNNER not in self.config.stash:
            self.config.stash[_RUNNER] = runner = Runner(0)
            self.config.add_cleanup(lambda: runner.__exit__(None, None, None))
        return attempted(self.job, self.config.stash[_RUNNER])


class Target(pytest.Item):
    """It passes where the command would exit 0 for it. A known fault is an expected failure."""

    def runtest(self) -> None:
        """Fail with the audit's table."""
        from epaudit.backends.planning import names_target
        from epaudit.report.terminal import audit_text

        assert isinstance(self.parent, Model)
        if not (audit := self.parent.outcome.audit):
            pytest.fail(self.parent.outcome.error, pytrace=False)
        specs = self.parent.job.keywords.get("targets") or ()
        own = [r for r in audit.results if not specs or names_target(self.name, r.target)]
        others = [r for r in audit.results if any(names_target(s, r.target) for s in specs)]
        # What fails the audit, and is no matter of any one target, fails them all.
        is_general = audit.exit_code and all(result.passes for result in others)
        if is_general or not own or not all(result.passes for result in own):
            pytest.fail(audit_text(audit).plain, pytrace=False)
        if known := [result.known.reason for result in own if result.known and result.accepted]:
            pytest.xfail(known[0])
        if any(result.known for result in own):
            self.warn(pytest.PytestWarning(f"the known fault of {self.name} is gone"))

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, " on ".join(self.nodeid.split("::")[1:])
