"""Sends jobs to a cluster, and gives their audits back as they end. Ray does all the rest."""

import pickle
import socket
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from epaudit.backends import RunFailed, Runner
from epaudit.base import EpauditError, progress, replace
from epaudit.base.errors import needed
from epaudit.base.privacy import redact
from epaudit.generation.export import Export
from epaudit.model.load import Model
from epaudit.records import Audit, Upgrade, Verdict
from epaudit.report.anonymous import anonymous_audit
from epaudit.workflows.batch.jobs import Job, model_path
from epaudit.workflows.batch.running import Outcome
from epaudit.workflows.cluster.packing import packed
from epaudit.workflows.summary.unchecked import not_checked
from epaudit.workflows.upgrade.baseline import join_baselines
from epaudit.workflows.upgrade.record import places_of

_ANSWER_SECONDS, _CONNECT_SECONDS, _REQUEST_SECONDS = 3, 12, 600
_ADDRESS = "give the head as HOST:6379 from one of its machines, or as ray://HOST:10001"


class _Sent(NamedTuple):
    job: Job
    model: Model
    original: Model | None


def on_cluster(address: str, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
    """One outcome for each job and kind of machine. Closing it early cancels the rest."""
    if not find_spec("ray"):
        needed("ray", "cluster", "--cluster")
    _check_address(address)
    with Runner(_REQUEST_SECONDS) as runner:
        fleet = _Fleet(runner)
        try:
            yield from fleet.run(address, jobs)
        finally:
            fleet.cancel()


def _check_address(address: str) -> None:
    """Ray itself goes on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port) or parts.scheme not in ("", "ray"):
            raise ValueError("it is no such address")
        socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS).close()
    except (OSError, ValueError) as error:
        said = getattr(error, "strerror", None) or error
        raise EpauditError(f"no Ray cluster answers at {address} ({said}); {_ADDRESS}") from error


class _Fleet:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._driver = runner.launch_module(
            "epaudit.workflows.cluster.driver",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # under `uv run`, it uploads the working folder
        )
        self._kinds: list[tuple[str, str]] = []
        self._sent: dict[int, _Sent] = {}
        self._baselines: dict[int, dict[int, Path]] = defaultdict(dict)

    def run(self, address: str, jobs: Sequence[Job]) -> Iterator[Outcome]:
        progress.say(f"connecting to {address}")
        self._connect(address)
        parcels = {}
        for number, job in enumerate(jobs):
            try:
                path = None if job.model is None else model_path(job.model, self.runner)
                parcels[number], model, original = packed(job, path)
                self._sent[number] = _Sent(job, model, original)
            except EpauditError as error:
                yield Outcome(job, None, str(error))
        self._survey(address)
        pending = {(number, kind) for number in parcels for kind in range(len(self._kinds))}
        try:
            for number, parcel in parcels.items():
                (file := self.runner.store.new_path(".job")).write_bytes(_pickled(parcel))
                self._ask("submit", number=number, parcel=file)
            while pending:
                total = len(parcels) * len(self._kinds)
                progress.count(f"{len(pending)} audits left", total - len(pending), total)
                for ended in self._ask("collect", seconds=0.5, folder=self.runner.store.folder):
                    pending.remove((ended["job"], ended["kind"]))
                    yield self._outcome(**ended)
        except RunFailed as error:
            for number, kind in sorted(pending):
                yield self._outcome(number, kind, lost=f"the cluster was lost: {error}")

    def cancel(self) -> None:
        with suppress(RunFailed):
            for _ in range(2):  # the first reply may be that of a request that was interrupted
                if self._sent and self._driver.alive:
                    self._driver.ask({"do": "cancel"}, 2 * _ANSWER_SECONDS, "run")

    def _ask(self, do: str, timeout: float = _REQUEST_SECONDS, **arguments: object) -> Any:
        return self._driver.ask({"do": do, **arguments}, timeout, "run")

    def _connect(self, address: str) -> None:
        patience = _CONNECT_SECONDS * (5 if address.startswith("ray://") else 1)
        try:
            self._ask("connect", patience, address=address)
        except RunFailed as error:
            said = error.failure.message
            if error.failure.kind == "AuthenticationError" or "authentication" in said.lower():
                problem = "refuses the token; set RAY_AUTH_TOKEN to that of `ray get-auth-token`"
            elif "version" in said.lower():
                problem = f"has other versions; install its Ray and its Python here. {said}"
            else:
                problem = f"does not answer as Ray does ({said}); {_ADDRESS}"
            raise EpauditError(f"the cluster at {address} {problem}") from error

    def _survey(self, address: str) -> None:
        has_text = any(isinstance(sent.model, Export) for sent in self._sent.values())
        try:
            self._kinds = self._ask("survey", extras=["text"] * has_text)
        except RunFailed as error:
            raise EpauditError(
                f"cannot survey the machines at {address}: {error}; try again"
            ) from error
        if not self._kinds:
            raise EpauditError(f"no machine at {address} takes tasks; start one with `ray start`")
        for name, _ in self._kinds:
            progress.say(f"a kind of machine: {name}")

    def _outcome(
        self,
        job: int,
        kind: int,
        audit: str = "",
        error: str = "",
        lost: str = "",
        baseline: str = "",
    ) -> Outcome:
        sent = self._sent[job]
        is_anonymous = sent.job.keywords.get("anonymize")
        machine = f"kind {kind + 1}" if is_anonymous else self._kinds[kind][0]
        try:
            if baseline:
                self._keep(job, kind, Path(baseline))
        except EpauditError as problem:
            error = str(problem)
        if error:
            return Outcome(sent.job, None, error, machine)
        found = (
            msgspec.json.decode(audit, type=Audit) if audit else _not_checked(sent, redact(lost))
        )
        found = anonymous_audit(found) if is_anonymous and lost else found
        return Outcome(sent.job, replace(found, machine=machine), "", machine)

    def _keep(self, number: int, kind: int, baseline: Path) -> None:
        """One file holds the baselines of all the kinds that have ended."""
        (job, model, original), parts = self._sent[number], self._baselines[number]
        assert job.baseline
        parts[kind] = baseline
        with suppress(OSError):
            job.baseline.parent.mkdir(parents=True, exist_ok=True)
        join_baselines(
            job.baseline,
            {self._kinds[each][1]: parts[each] for each in sorted(parts)},
            model_paths=places_of(model.path, job.baseline),
            original_paths=places_of(original.path, job.baseline) if original else (),
        )


def _pickled(parcel: object) -> bytes:
    try:
        return pickle.dumps(parcel)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise EpauditError(
            f"cannot send the job to a cluster ({error}); give files for its values"
        ) from error


def _not_checked(sent: _Sent, why: str) -> Audit:
    """In place of an audit that never ended."""
    unknown = Upgrade(recorded="", safe=False, changes=(), reference=Verdict.SKIPPED)
    audit = not_checked(sent.model.info, sent.job.options(), why)
    return replace(
        audit, upgrade=unknown if sent.job.command == "verify" else None, name=sent.job.name
    )
