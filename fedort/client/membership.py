"""A device's standing in each run: whether it takes part, what it has sent, and when its state can go."""

import hashlib
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec

from fedort.client.connection import Connection
from fedort.client.demands import Demands
from fedort.client.secure import Terms
from fedort.client.sending import Declined
from fedort.client.spending import Charge
from fedort.client.state import StateFolder
from fedort.config.user_code import users_code
from fedort.core.errors import FedortError
from fedort.rounds.messages import Task
from fedort.store.bundle import INDEX
from fedort.store.site_record import RunRecord, Standing
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.job import Job, decode_job

log = logging.getLogger(__name__)

Approve = bool | Callable[[Job], bool]

_KEPT_RUNS = 3  # the latest, whose state stays in case they are extended
_ABANDONED_SECONDS = 90 * 86_400  # after which a run that was never heard to end is taken to have


class NotApproved(Declined):
    """The site has refused the job."""


class Membership:
    """Holds the device's record, and applies its site's conditions to each job and each task."""

    job: Job
    run: RunRecord

    def __init__(
        self,
        client: str,
        connection: Connection,
        state: StateFolder,
        terms: Terms,
        demands: Demands,
        approve: Approve,
    ) -> None:
        self._id, self._connection, self._state, self._record = client, connection, state, state.record
        self.terms, self._demands, self._approve = terms, demands, approve
        self._ledger = state.ledger(client)
        self._runs = {run.key: run for run in self._record.runs()}

    @property
    def open_runs(self) -> list[str]:
        """The ids of the runs whose end it has not heard of."""
        return [run.job["id"] for run in self._runs.values() if not run.is_over]

    @property
    def unfinished(self) -> str | None:
        """The id of the run that it was last in, unless it has heard of that one's end."""
        last = max(self._runs.values(), key=lambda run: run.changed, default=None)
        return last.job["id"] if last and last.standing == "joined" else None

    def consider(self, description: pb.Description) -> None:
        """Make the described run the current one."""
        self.job = job = decode_job(description.job_json)
        bundle, now, stated = description.files[INDEX].digest, time.time(), msgspec.to_builtins(job)
        key, terms = (
            _digest(job.id or bundle),
            _digest(stated | {"name": ""}, bundle),
        )  # a standby has another name
        fresh = RunRecord(
            key=key, server=str(self._connection.address), job={}, terms="", first_seen=now, changed=now
        )
        self.run = self._runs.get(key, fresh)
        self._is_stored = self.run.terms == terms
        self.run.job, self.run.terms = stated, terms
        for other in self._runs.values():
            if other.standing == "awaiting approval" and other is not self.run:
                self._store(other, "declined", "the server went on to another job before it was approved")

    @property
    def is_member(self) -> bool:
        """Whether the device has joined the current run, and has not heard of its end."""
        return self.run.key in self._runs and self.run.standing == "joined"

    def has_consent(self) -> bool:
        """Whether the site agrees to the job, or has yet to decide. Raises Declined if it does not."""
        self.terms.check_job(self.job)
        self._demands.check_job(self.job)
        if not self._approve:
            return True
        if (decision := self._record.approval(self.run.terms)) is None:
            if self._note("awaiting approval") and self._approve is True:
                how = f"fedort approve {self._state.path} {self.run.terms}"
                log.warning("%s: %s awaits approval. To give it, run: %s", self._id, self.job, how)
            self._connection.speak_of(self.job.id, pb.ABSTENTION_AWAITS_APPROVAL)
            if self._approve is True:
                return False
            self._connection.announce()
            with users_code("the client's approve function"):
                self._record.decide(self.run.terms, decision := bool(self._approve(self.job)))
        if not decision:
            raise NotApproved(f"this site has not approved {self.job}")
        return True

    def join(self) -> None:
        self._connection.speak_of(self.job.id)
        was_holding, self.run.has_state = self.run.has_state, True
        self._is_stored &= was_holding
        if self._note("joined"):
            self._prune()

    def decline(self, error: FedortError, why: pb.Abstention) -> bool:
        """Stay out of the run, and tell the server so. Returns whether that is news."""
        self._connection.speak_of(self.job.id, why)
        if is_news := self._note("declined", str(error)):
            self._connection.announce()
        return is_news

    def end(self, end: pb.End) -> None:
        """Record the end of the current run."""
        self._close(self.run, end)
        if not end.error:
            log.info("%s: the run is complete", self._id)

    def hear_of_end(self, run_id: str, end: pb.End) -> None:
        """Record the end of an earlier run, which this device has missed."""
        if (run := self._runs.get(_digest(run_id))) and not run.is_over:
            if run.standing == "joined":
                how = f"was stopped: {protocol.printable(end.error)}" if end.error else "is complete"
                log.info("%s: the run %s %s", self._id, protocol.printable(run.job["name"]), how)
            self._close(run, end)

    def check_task(self, lease: pb.Lease, task: Task) -> None:
        """Raise Declined if a task goes beyond the job's terms, or the site has withdrawn its approval."""
        if self.job.id not in ("", lease.run_id):
            raise Declined("the server sent a task of another run than the one that it described")
        if self._approve and not self._record.approval(self.run.terms):
            raise NotApproved(f"this site has not approved {self.job}")
        if self._demands.check_task(task, self.job, self.run):
            self._record.write(self.run)

    def charge_for(self, lease: pb.Lease, task: Task, examples: int) -> Charge | None:
        """What the task costs the site's ledger, if anything. Raises Declined if a budget forbids that."""
        return Charge(self._ledger, self._demands, lease.run_id, task, examples) if task.dp_sgd else None

    def allow_statistics(self, values: int) -> None:
        """Record that the features' sums are sent in the clear, or raise Declined."""
        self.terms.allow_in_clear(what := "the sums of the features")
        self._demands.allow_without_noise(what)
        self.note_sent({"kind": "statistics", "values": values})

    def note_sent(self, line: dict[str, Any]) -> None:
        self._record.note_sent(self.run, line)

    def _note(self, standing: Standing, reason: str = "") -> bool:
        """Put a change of standing on record. Returns whether there was one."""
        run = self.run
        if self._is_stored and (run.standing, run.reason) == (standing, reason):
            return False
        run.is_over, self._is_stored = False, True
        self._store(run, standing, reason)
        return True

    def _close(self, run: RunRecord, end: pb.End) -> None:
        run.is_over = True
        if run.standing == "joined":
            self._store(run, "stopped" if end.error else "complete", protocol.printable(end.error))
        else:
            self._store(run, "declined", run.reason or "it ended before it was approved")

    def _store(self, run: RunRecord, standing: Standing, reason: str) -> None:
        run.standing, run.reason, run.changed = standing, reason, time.time()
        self._record.write(run)
        self._runs[run.key] = run

    def _prune(self) -> None:
        """Delete the state of old runs. Their records stay, and so do the receipts of their noise."""
        holding = sorted((run for run in self._runs.values() if run.has_state), key=lambda run: run.changed)
        for run in holding[:-_KEPT_RUNS]:
            if run.is_over or time.time() - self._record.last_active(run) > _ABANDONED_SECONDS:
                for suffix in "", "/sent":
                    self._state.kept.remove(f"{run.job['id']}/{self._id}{suffix}")
                run.has_state = False
                self._record.write(run)


def _digest(*parts: object) -> str:
    """A name for a file, which the server therefore does not choose."""
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:24]
