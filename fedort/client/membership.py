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
        self._runs = {run.key: run for run in self._record.runs()}
        unfinished = [run for run in self._runs.values() if run.standing == "joined"]
        connection.speak_of(unfinished[-1].job["id"] if unfinished else "")  # it may have ended meanwhile

    def consider(self, description: pb.Description) -> None:
        """Make the described run the current one."""
        self.job = job = decode_job(description.job_json)
        bundle, now, stated = description.files[INDEX].digest, time.time(), msgspec.to_builtins(job)
        key, terms = _digest(job.id or bundle), _digest(stated, bundle)
        fresh = RunRecord(
            key=key, server=str(self._connection.address), job={}, terms="", first_seen=now, changed=now
        )
        self.run = self._runs.get(key, fresh)
        self._is_stored = self.run.terms == terms
        self.run.job, self.run.terms = stated, terms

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

    def end(self, end: pb.End, run_id: str | None = None) -> None:
        """Record the end of the current run, or of the earlier one with this id."""
        if run_id is not None:
            if (run := self._runs.get(_digest(run_id))) is None or run.standing != "joined":
                return
            self.run, self._is_stored = run, True
        error = protocol.printable(end.error)
        if self._note("stopped" if error else "complete", error):
            late = f" {protocol.printable(self.run.job['name'])}, which it has missed the end of," * bool(
                run_id
            )
            if not error or run_id:
                log.info(
                    "%s: the run%s %s", self._id, late, f"was stopped: {error}" if error else "is complete"
                )

    def check_task(self, task: Task) -> None:
        if self._demands.check_task(task, self.job, self.run):
            self._record.write(self.run)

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
        run.standing, run.reason, run.changed = standing, reason, time.time()
        self._record.write(run)
        self._runs[run.key], self._is_stored = run, True
        return True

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
