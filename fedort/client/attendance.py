"""A device's outer loop: it learns which run the server has, and joins it, declines it or waits."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedort.client.connection import Connection, LinkError, Outdated, bounded
from fedort.client.control import Unavailable
from fedort.client.local_data import LocalData
from fedort.client.membership import Membership, NotApproved
from fedort.client.sending import Declined
from fedort.client.session import Session
from fedort.client.state import CacheLost, StateFolder
from fedort.core.errors import FedortError, InputError
from fedort.engine.compute import Compute
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.job import decode_job

log = logging.getLogger(__name__)

_RETRY_SECONDS = 15.0, 3600.0  # the first and the longest wait before a declined run is tried again
_RELEASE_1_SECONDS = 5.0  # between two visits to a server that does not say when its run is over


@dataclass(frozen=True)
class Setup:
    """What a device brings to every run. `open_data` reads its data afresh."""

    id: str
    open_data: Callable[[], LocalData]
    compute: Compute
    model: Path | None
    max_bytes: int
    stay: bool


class Attendance:
    """One start of a client. Unless it stays, it ends with its first run, and a declined run is an error."""

    def __init__(
        self,
        setup: Setup,
        connection: Connection,
        state: StateFolder,
        membership: Membership,
        earlier: list[str],
    ) -> None:
        self._setup, self._id = setup, setup.id
        self._connection, self._control = connection, connection.control
        self._state, self._membership, self._earlier = state, membership, earlier
        self._data: LocalData | None = None
        self._joined = membership.unfinished  # the id of the run that it is in
        self._blamed = pb.ABSTENTION_MODEL  # what an error would mean just now
        self._retry = "", 0.0, 0.0  # a declined run's terms, when to try it again, and the pause before that
        self._is_idle = False

    def run(self) -> None:
        """Take part until the run is complete, or for ever if the client stays."""
        while True:
            try:
                self._control.check_eligible()
                if (end := self._visit(self._connection.describe(self._membership.open_runs))) is None:
                    continue
            except (Outdated, CacheLost):  # the server has another run, bundle or schema, or ours is gone
                self._control.pause(0.05)
                continue
            except Unavailable:
                log.info("%s: standing by", self._id)
                self._connection.leave()
                self._control.stand_by(self._data.has_data if self._data else lambda: True)
                continue
            stopped = f"the server stopped the run: {protocol.printable(end.error)}"
            if not self._setup.stay:
                if end.error:
                    raise FedortError(stopped)
                return
            if end.error:
                log.warning("%s: %s", self._id, stopped)
            self._joined = self._data = None
            self._connection.leave()
            self._control.pause(0 if self._connection.run_id else _RELEASE_1_SECONDS)

    def _visit(self, description: pb.Description) -> pb.End | None:
        """Act on what the server has. Returns the end of the run that this client was in, once it comes."""
        membership, own = self._membership, self._joined
        for run_id, earlier in description.earlier_ends.items():
            membership.hear_of_end(run_id, earlier)
        if own and own in description.earlier_ends:
            return description.earlier_ends[own]
        # A queue's paused job comes back, so a client that does not stay joins no other meanwhile.
        is_bound = bool(own) and description.has_queue and not self._setup.stay
        is_idle = not description.files or (is_bound and decode_job(description.job_json).id != own)
        if not is_idle:
            membership.consider(description)
            is_missed = description.HasField("end") and not membership.is_member
            if not (self._setup.stay and is_missed) and (end := self._try(description)) is not None:
                membership.end(end)
                return end
        elif not self._is_idle:
            what = "its run to go on; with --stay it would take other jobs" if is_bound else "a job"
            log.info("%s: waiting at %s for %s", self._id, self._connection.address, what)
        self._is_idle = is_idle
        self._control.pause(bounded(description.wait_seconds or _RELEASE_1_SECONDS, 0.05, 3600))
        return None

    def _try(self, description: pb.Description) -> pb.End | None:
        """Take part, if the site agrees and is able to."""
        membership, (terms, retry_at, pause) = self._membership, self._retry
        if terms == membership.run.terms and time.monotonic() < retry_at:
            return None
        try:
            if not membership.has_consent():
                return None
            with self._state.watching_cache():
                return self._take_part(description)
        except (LinkError, Unavailable):
            raise
        except FedortError as error:
            why = self._blame(error)
            is_news = membership.decline(error, why)
            if not self._setup.stay:
                raise
            if is_news:
                log.warning("%s: declining %s: %s", self._id, membership.job, error)
            if why != pb.ABSTENTION_NOT_APPROVED:  # the site may mend its data, and then need not restart
                first, longest = _RETRY_SECONDS
                pause = min(2 * pause, longest) if terms == membership.run.terms else first
                self._retry = membership.run.terms, time.monotonic() + pause, pause
            self._joined = self._data = None
            return None

    def _blame(self, error: FedortError) -> pb.Abstention:
        if isinstance(error, Declined):
            return pb.ABSTENTION_NOT_APPROVED if isinstance(error, NotApproved) else pb.ABSTENTION_PRIVACY
        return self._blamed if isinstance(error, InputError) else pb.ABSTENTION_MODEL

    def _take_part(self, description: pb.Description) -> pb.End:
        setup, connection, membership = self._setup, self._connection, self._membership
        self._blamed = pb.ABSTENTION_MODEL
        model = (
            setup.model if membership.job.kind == "train" else None
        )  # one that is only scored is not its own
        bundle = self._state.fetch_bundle(
            connection, description, setup.compute, setup.max_bytes, model is not None
        )
        schema = bundle.completed(protocol.decode_schema(description.schema_json))

        self._blamed = pb.ABSTENTION_DATA
        if self._data is None or self._joined != membership.job.id:
            self._data = setup.open_data()
        data, statistics = self._data, None
        data.use_format(protocol.decode_format(description.format_json))
        holding = data.prepare(schema, bundle.signature)
        membership.join()
        self._joined = membership.job.id
        if schema.awaits_statistics and not description.masks_statistics:
            moments = data.moments(schema, bundle.signature)
            membership.allow_statistics(3 * len(moments.counts))
            statistics = pb.Statistics(counts=moments.counts, sums=moments.sums, squares=moments.squares)
        sending = ", and sending the sums of their features" * bool(statistics)
        job = f", for {membership.job}" * (setup.stay or description.has_queue)
        log.info("%s: connected to %s with %s%s%s", self._id, connection.address, holding, sending, job)
        request = pb.CheckInRequest(
            bundle_sha256=bundle.digest,
            schema_sha256=protocol.json_digest(description.schema_json),
            statistics=statistics,
            earlier_instances=self._earlier,
            wants_model=model is not None,
            job_sha256=protocol.json_digest(description.job_json),
        )
        self._control.check_eligible()
        return Session(
            self._id,
            connection,
            bundle,
            schema,
            data,
            self._state,
            setup.compute,
            model,
            membership,
            setup.max_bytes,
        ).run(request)
