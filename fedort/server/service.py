"""The RPC handlers. Callers have passed admission, and the lease manager makes every decision."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from fedort.coordinator.survey import questions
from fedort.core.errors import listing
from fedort.rounds.messages import Participation
from fedort.server.admission import Code, Denied
from fedort.server.lease_manager import LeaseManager
from fedort.server.leases import Lease, UpdateRefused
from fedort.server.linked import linked_graphs
from fedort.server.roster import HEARTBEAT_SECONDS, Claim
from fedort.server.transfers import Published, Slots
from fedort.store.bundle import INDEX
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.framing import Data
from fedort.wire.job import Job, encode_job

log = logging.getLogger(__name__)

_LONGEST_HOLD_SECONDS = 15.0  # for a long poll, since proxies cut connections that look idle


class Service:
    """Implements the Federation service of the .proto file, with one method for each RPC."""

    def __init__(self, manager: LeaseManager, job: Job) -> None:
        self.job, self._job_json = job, encode_job(job)
        self._job_digest = protocol.json_digest(self._job_json)
        self.manager, self._roster, self._plan = manager, manager.roster, manager.writer.plan
        bundle, self.limits = self._plan.bundle, self._plan.experiment.server
        digests = {INDEX: bundle.digest} | bundle.index.files
        self._paths = {digest: bundle.folder / name for name, digest in digests.items()}
        self._files = {n: pb.Blob(digest=d, size=self._paths[d].stat().st_size) for n, d in digests.items()}
        task = self._plan.task(manager.writer.coordinator.checkpoint, "train", 1).for_client("")
        asked = questions(self._plan.experiment, self._plan.judging.sites)
        tasks = [task, *(replace(task, kind="evaluate", scope=q.scope, wanted=q.wanted) for q in asked)]
        self._novelties = sorted({key for task in tasks for key in protocol.beyond_format_1(task)})
        how = "noisy" if self._plan.moments else "secure"
        self._novelties += [f"{how} sums of the features"] * manager.statistics.is_masked
        self._linking = asyncio.Lock()
        self._linked: dict[str, Published] = {}  # made when a first device asks for them
        self.uploads = Slots(self.limits.max_uploads, "uploads")
        self.downloads = Slots(self.limits.max_downloads, "downloads")

    async def Describe(self, caller: pb.Caller) -> pb.Description:
        self._require_format(caller)
        self._hear(caller)
        if caller.run_id == self.job.id and (why := protocol.ABSTENTIONS.get(caller.abstention)):
            self.manager.note_abstention(caller, why)
        statistics, stated = self.manager.statistics, self._plan.experiment.data.text_format
        return pb.Description(
            files=self._files,
            schema_json=statistics.published[0],
            format_json=msgspec.json.encode(stated).decode(),
            masks_statistics=statistics.is_masked,
            job_json=self._job_json,
            end=self.manager.end,
        )

    async def CheckIn(self, request: pb.CheckInRequest) -> pb.CheckInReply:
        self._require_format(request.caller)
        if self._is_outdated(request):
            return pb.CheckInReply(bundle_changed=pb.Acknowledgement())
        if request.wants_linked:
            async with self._linking:
                plan = self._plan
                self._linked = self._linked or await asyncio.to_thread(
                    linked_graphs, plan.bundle, plan.channels.program
                )
        manager, client = self.manager, request.caller.client_id
        reply = await self._offer(request) if manager.end is None else pb.CheckInReply()
        if manager.end is not None:
            reply.end.CopyFrom(manager.end)
        if request.wants_model:
            if manager.end is not None:  # so that the server stays until it has the model
                manager.claim(request)
            newest, personal = manager.newest, self._plan.channels.split.personal_names
            given = self._given(manager.published, newest.counted.get(client, 0))
            reply.newest.CopyFrom(pb.Model(round=newest.round, personal=personal, **given))
        for answer, name in (("lease", protocol.LINKED), ("newest", protocol.PREDICTOR)):
            if request.wants_linked and reply.HasField(answer) and name in self._linked:
                getattr(reply, answer).extras[name].CopyFrom(self._linked[name].blob)
        return reply

    async def Heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        """Note a sign of life, and say whether to abandon the work.

        Work that has lost its lease goes on while its weights are current, since it may be asked for again.
        """
        manager = self.manager
        lease = manager.open_lease(request.caller.client_id) if self._hear(request.caller) else None
        if lease:
            lease.note_progress(protocol.STAGES.get(request.stage), request.stalled_seconds)
        wanted = request.weights_round in (manager.newest.round, lease and lease.task.version)
        return pb.HeartbeatReply(
            abandon=manager.end is not None or not wanted, next_seconds=self._pace, end=manager.end
        )

    async def Leave(self, caller: pb.Caller) -> pb.Acknowledgement:
        self.dismiss(caller, "left")
        return pb.Acknowledgement()

    async def Download(self, request: pb.DownloadRequest, send: Callable[[Data], Awaitable[None]]) -> None:
        with self.downloads.held_by(request.caller.client_id):
            for data in self._chunks(request):
                self._hear(request.caller)
                await send(data)
                self.manager.monitor.traffic["down"] += len(data)

    async def Upload(
        self, opening: pb.UploadChunk, pieces: AsyncIterator[tuple[int, Data]]
    ) -> pb.UploadReply:
        lease = self._lease(opening.caller, opening.lease_id)
        with self.uploads.held_by(lease.client):
            async for offset, data in pieces:
                if self._lease(opening.caller, opening.lease_id).verdict is None:
                    self._store(lease, offset, data)
        return pb.UploadReply(received=lease.upload.received)

    async def UploadOne(self, chunk: pb.UploadChunk) -> pb.UploadReply:
        async def pieces() -> AsyncIterator[tuple[int, Data]]:
            yield chunk.offset, chunk.data

        return await self.Upload(chunk, pieces())

    async def Report(self, request: pb.ReportRequest) -> pb.ReportReply:
        lease = self._lease(request.caller, request.lease_id)
        return pb.ReportReply(refusal=self.manager.report(lease, request))

    async def Exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        lease = self._lease(request.caller, request.lease_id)
        refuse, hold = partial(self.manager.refuse, lease), min(self._pace, _LONGEST_HOLD_SECONDS)
        return await self.manager.collector.exchange(lease, request, refuse, hold)

    def needs(self, client: str) -> bool:
        """Whether this client is connected, or a round is short of clients."""
        return client in self._roster or self.manager.collector.is_short(self._roster, client)

    def dismiss(self, caller: pb.Caller, why: str) -> None:
        """Drop a client, if the caller is the instance that holds its id."""
        if self._hear(caller):
            self.manager.drop(caller.client_id, why)

    @property
    def _pace(self) -> float:
        return HEARTBEAT_SECONDS + self._roster.slack

    async def _offer(self, request: pb.CheckInRequest) -> pb.CheckInReply:
        """Answer a check-in with a lease, or with how long to wait."""
        manager, client = self.manager, request.caller.client_id
        try:
            statistics = manager.statistics.read(request.statistics)
        except UpdateRefused as refusal:
            raise Denied(Code.INVALID_ARGUMENT, "malformed", str(refusal)) from None
        if client not in self._roster and len(self._roster) >= self.limits.max_clients:
            full = f"server.max_clients = {self.limits.max_clients} are connected"
            raise Denied(Code.RESOURCE_EXHAUSTED, "clients", full, retry_after=5 * self._pace)
        claim = manager.claim(request)
        if claim is Claim.TAKEN:
            twin = f"another live client has the id {client}; give each client its own --id or credential"
            raise Denied(Code.ALREADY_EXISTS, "twin", twin)
        if claim is Claim.UNDECIDED:
            return pb.CheckInReply(wait=pb.Wait(seconds=HEARTBEAT_SECONDS / 4))
        self._roster.note_sent(client, Participation(request.participations, request.last_participation))
        if statistics:
            manager.statistics.reports[client] = statistics
        pace = self._pace
        lease = await manager.next_lease(client, hold := min(pace, _LONGEST_HOLD_SECONDS))
        if lease is None or self._is_outdated(request):  # the statistics may have come in meanwhile
            upcoming = manager.upcoming.blob if manager.upcoming else None
            return pb.CheckInReply(wait=pb.Wait(seconds=pace - hold, upcoming=upcoming))
        lease.note_progress()
        is_current = request.caller.task_format >= protocol.TASK_FORMAT
        granted = pb.Lease(
            id=lease.id,
            task_json=protocol.encode_task(
                lease.own_task if is_current else replace(lease.own_task, wanted=None)
            ),
            manifest_sha256=self._plan.manifest_digest,
            heartbeat_seconds=pace,
            keep_states=self.limits.keep_states,
            **self._given(lease.downloads, lease.counted_round),
        )
        return pb.CheckInReply(lease=granted)

    def _given(self, vectors: Mapping[str, Published], counted_round: int) -> dict[str, Any]:
        extras = {name: vector.blob for name, vector in vectors.items()}
        weights = extras.pop("weights")
        return {
            "weights": weights,
            "extras": extras,
            "run_id": self._plan.run_id,
            "counted_round": counted_round,
        }

    def _chunks(self, request: pb.DownloadRequest) -> Iterator[Data]:
        asked = request.chunk_bytes or protocol.CHUNK_BYTES
        size = min(max(asked, protocol.SMALLEST_CHUNK_BYTES), protocol.CHUNK_BYTES)
        if request.digest in self._paths:
            with self._paths[request.digest].open("rb") as file:
                file.seek(min(request.offset, 2**40))
                yield from iter(lambda: file.read(size), b"")
            return
        lease = self.manager.leases.get(request.caller.client_id)
        offered = [*filter(None, [self.manager.upcoming]), *self.manager.published.values()]
        offered += [*self._linked.values(), *(lease.downloads.values() if lease else ())]
        content = next((vector.content for vector in offered if vector.blob.digest == request.digest), None)
        if content is None:
            raise Denied(Code.NOT_FOUND, "outdated", "the server holds nothing with that digest")
        yield from (data for _, data in protocol.chunks(content, request.offset, size))

    def _store(self, lease: Lease, offset: int, data: Data) -> None:
        try:
            lease.upload.write(offset, data)
        except OSError as error:
            lease.rewind()
            self.manager.fail(error)
            raise Denied(Code.UNAVAILABLE, "disk", "the server cannot store the update") from None
        self.manager.monitor.traffic["up"] += len(data)

    def _require_format(self, caller: pb.Caller) -> None:
        """Turn away a device that could not do this run's tasks, before it holds up a round."""
        if self._novelties and caller.task_format < protocol.TASK_FORMAT:
            refusal = (
                f"client {caller.client_id} has a fedort that is too old for this run, whose tasks have "
                f"{listing(self._novelties)}; upgrade it"
            )
            log.warning("%s", refusal)
            raise Denied(Code.FAILED_PRECONDITION, "version", refusal)

    def _is_outdated(self, request: pb.CheckInRequest) -> bool:
        current = self._files[INDEX].digest, self.manager.statistics.published[1]
        has_other_terms = request.job_sha256 not in ("", self._job_digest)
        return has_other_terms or (request.bundle_sha256, request.schema_sha256) != current

    def _hear(self, caller: pb.Caller) -> bool:
        """True if the caller holds its id, which then counts as a sign of life."""
        return self._roster.hear(caller.client_id, caller.instance, time.monotonic())

    def _lease(self, caller: pb.Caller, lease_id: str) -> Lease:
        lease = self.manager.leases.get(caller.client_id)
        if not (self._hear(caller) and lease and lease.id == lease_id and self.manager.end is None):
            raise Denied(Code.NOT_FOUND, "outdated", "that lease has ended; check in again")
        return lease
