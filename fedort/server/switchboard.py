"""Routes each call to the run that is being served, and answers for itself between runs and under load."""

import time
from collections.abc import Mapping
from typing import Any

from fedort.config.settings import ServerSettings
from fedort.server.admission import Admission, Code, Denied, Peer
from fedort.server.monitor import Monitor
from fedort.server.overload import Load
from fedort.server.service import Service
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol

_POLL_SECONDS = 1.0  # at least, between two calls of a device that is in no run


class Switchboard:
    """Stands between the RPCs and the current run's `service`.

    `ends` says how earlier runs ended, by id. It is None unless the server has a queue.
    """

    def __init__(self, admission: Admission, load: Load) -> None:
        self.admission, self.load = admission, load
        self.service: Service | None = None
        self.ends: Mapping[str, pb.End] | None = None
        self._idle_monitor, self._idle_limits = Monitor(), ServerSettings()

    @property
    def monitor(self) -> Monitor:
        return self.service.manager.monitor if self.service else self._idle_monitor

    def admit(self, caller: pb.Caller, peer: Peer | None) -> None:
        """Raise Denied unless the call may go ahead."""
        service = self.service
        if (overloaded := self.load.note_call(time.monotonic())) and service:
            service.manager.roster.excuse(overloaded)  # their heartbeats may be in the backlog
        try:
            self.admission.admit(caller, peer, (service.limits if service else self._idle_limits).max_calls)
        except Denied as denial:
            if service and denial.code == Code.UNAUTHENTICATED:  # it will not be back, so do not wait for it
                service.dismiss(caller, f"was shut out: {denial}")
            raise

    def handler(self, method: str) -> Any:
        """The function that answers an RPC."""
        if own := getattr(self, method, None):
            return own
        if self.service is None:
            raise self._no_run()
        return getattr(self.service, method)

    async def Describe(self, caller: pb.Caller) -> pb.Description:
        self._shed(caller)
        if self.service:
            description = await self.service.Describe(caller)
        elif self.ends is None:
            raise self._no_run()
        elif caller.task_format < protocol.TASK_FORMAT:  # release 1's devices know no other way to wait
            raise Denied(Code.RESOURCE_EXHAUSTED, "idle", "no job is running", self._turn())
        else:
            description = pb.Description()
        description.has_queue, ends = self.ends is not None, self.ends or {}
        for run_id in ends.keys() & caller.open_runs[: protocol.MAX_OPEN_RUNS]:
            if not (self.service and self.service.job.id == run_id):  # whose own end comes with its model
                description.earlier_ends[run_id].CopyFrom(ends[run_id])
        will_wait = caller.abstention or not description.files or description.HasField("end")
        will_wait = will_wait or self._is_elsewhere(caller)
        description.wait_seconds = self._turn() if will_wait else _POLL_SECONDS
        description.time = time.time()
        return description

    async def CheckIn(self, request: pb.CheckInRequest) -> pb.CheckInReply:
        if self.service is None and self.ends is None:
            raise self._no_run()
        if self.service is None or self._is_elsewhere(request.caller):
            return pb.CheckInReply(bundle_changed=pb.Acknowledgement())
        self._shed(request.caller)
        return await self.service.CheckIn(request)

    async def Heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        if self.service is None and self.ends is None:
            raise self._no_run()
        if self.service is None or self._is_elsewhere(request.caller):
            return pb.HeartbeatReply(abandon=True, next_seconds=self._turn())
        return await self.service.Heartbeat(request)

    def _is_elsewhere(self, caller: pb.Caller) -> bool:
        """Whether the caller is in another run than the one that is being served."""
        return bool(caller.run_id) and (self.service is None or caller.run_id != self.service.job.id)

    def _shed(self, caller: pb.Caller) -> None:
        """Under overload, turn away a newcomer that no round needs. Connected clients are paced already."""
        if self.load.is_overloaded and self.service and not self.service.needs(caller.client_id):
            raise Denied(Code.RESOURCE_EXHAUSTED, "overload", "the server is overloaded", self._turn())

    def _turn(self) -> float:
        return self.load.next_turn(_POLL_SECONDS)

    def _no_run(self) -> Denied:
        if self.ends is None:
            return Denied(Code.UNAVAILABLE, "idle", "the server is stopping")
        return Denied(Code.NOT_FOUND, "outdated", "that run is not being served; check in again")
