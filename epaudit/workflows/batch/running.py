"""Runs the jobs of a plan. One that cannot be done does not stop the rest."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from epaudit.backends import Runner
from epaudit.base import EpauditError, progress, replace
from epaudit.base.privacy import redact
from epaudit.records import Audit, Audits
from epaudit.report.outcome import concluded
from epaudit.workflows.batch.jobs import Job
from epaudit.workflows.batch.plans import Plan


class Outcome(NamedTuple):
    """A job's audit, or why it has none."""

    job: Job
    audit: Audit | None
    error: str = ""
    machine: str = ""

    @property
    def title(self) -> str:
        return self.job.name + f" on {self.machine}" * bool(self.machine)


def run_here(plan: Plan) -> Generator[Outcome, None, None]:
    """On this machine, each as it is finished. They share their workers."""
    with Runner(0) as runner:
        for number, job in enumerate(plan.jobs, 1):
            if plan.several:
                progress.say(f"{number} of {len(plan.jobs)}: {job.name}")
            yield attempted(job, runner) if plan.several else Outcome(job, job.run(runner))


def attempted(job: Job, runner: Runner) -> Outcome:
    """With what stops it as its error."""
    try:
        try:
            return Outcome(job, job.run(runner))
        except OSError as error:
            runner.name_a_full_disk(error)
            raise
    except EpauditError as error:
        return Outcome(job, None, str(error))


def gathered(plan: Plan, done: Iterable[Outcome], whole: bool = True) -> Audits:
    """In the order of the jobs. Unless `whole`, they were interrupted."""
    order = {job.name: number for number, job in enumerate(plan.jobs, 1)}
    ranked = sorted(done, key=lambda each: (order[each.job.name], each.machine))
    errors = {} if whole or not plan.several else {"the rest": "the run was interrupted"}
    for each in (outcome for outcome in ranked if not outcome.audit):
        if each.job.keywords.get("anonymize"):
            errors[f"file {order[each.job.name]}"] = "it is unusable; the reason is withheld"
        else:
            errors[redact(each.title)] = redact(each.error)
    audits = [each.audit for each in ranked if each.audit]
    audits[:1] = [replace(audit, unusable=errors) for audit in audits[:1]]
    return concluded(audits, errors)
