"""The device's gRPC connection, which retries calls and resumes transfers through outages."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from mmap import mmap
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import grpc

from fedort.client.control import Control
from fedort.client.diagnosis import check_tls
from fedort.client.route import Route, Untrusted
from fedort.core.errors import FedortError, InputError
from fedort.core.text import duration
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.federation_pb2_grpc import FederationStub
from fedort.wire.framing import Data, frame, unframe

if TYPE_CHECKING:
    from fedort.wire.credentials import Credential

log = logging.getLogger(__name__)

T = TypeVar("T")
Code = grpc.StatusCode

_TRANSIENT = {Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.INTERNAL, Code.UNKNOWN}
_SHUT_OUT = {Code.ALREADY_EXISTS, Code.FAILED_PRECONDITION, Code.UNAUTHENTICATED, Code.PERMISSION_DENIED}
_CALL_SECONDS = 60.0  # a transfer that takes longer goes on in a new call, from where it had got to
_FIRST_PATIENCE, _LATER_PATIENCE = 300.0, 86_400.0
_DOWNLOAD_TRIES = 3
_CLOCK_SECONDS = 300.0  # by which a device's clock may differ from the server's without a warning


class Outdated(Exception):
    """The server has moved on from what was asked about. Check in again."""


class LinkError(FedortError):
    """The server cannot be reached, or turns this device away. That would be the same in any run."""


class LinkRefused(LinkError, InputError):
    """The same, where the device's own settings or credential are the cause."""


class Connection:
    """A channel to the server, with one method for each RPC.

    `patience` is how many seconds an outage may last. By default it is five minutes before the first answer,
    and a day after that.
    """

    def __init__(self, route: Route, client_id: str, patience: float | None, control: Control) -> None:
        self.instance = secrets.token_hex(16)
        self._route, self.address = route, route.address
        self._patience, self.control = patience, control
        self._open(route.credential())
        self._caller = pb.Caller(
            protocol_version=protocol.VERSION,
            client_id=client_id,
            instance=self.instance,
            task_format=protocol.TASK_FORMAT,
        )
        self._chunk_bytes = protocol.CHUNK_BYTES
        self._has_answered = self._wants_model = self._is_clock_wrong = False
        self._fault: str | None = None  # the last that was logged
        self._end: pb.End | None = None  # if a heartbeat has told of it

    def describe(self, open_runs: Sequence[str] = ()) -> pb.Description:
        self._end, caller = None, pb.Caller(open_runs=open_runs[-protocol.MAX_OPEN_RUNS :])
        caller.MergeFrom(self._caller)
        description = self._call("Describe", caller, pb.Description)
        ahead = time.time() - description.time if 0 < description.time < 1e11 else 0
        if (is_wrong := abs(ahead) > _CLOCK_SECONDS) and not self._is_clock_wrong:
            side = "ahead of" if ahead > 0 else "behind"
            log.warning("this machine's clock is %s %s the server's", duration(abs(ahead)), side)
        self._is_clock_wrong = is_wrong
        return description

    @property
    def run_id(self) -> str:
        return self._caller.run_id

    def speak_of(self, run_id: str, abstention: pb.Abstention = pb.ABSTENTION_NONE) -> None:
        """Name this run in the calls from now on, with any reason for staying out of it."""
        self._caller.run_id, self._caller.abstention = run_id, abstention

    def announce(self) -> None:
        """Tell the server at once what `speak_of` has set, if it is there."""
        with suppress(grpc.RpcError, ValueError):
            self._stub.Describe(self._caller, 1.0)

    def check_in(self, request: pb.CheckInRequest) -> pb.CheckInReply:
        request.caller.CopyFrom(self._caller)
        self._wants_model = request.wants_model
        try:
            return self._call("CheckIn", request, pb.CheckInReply)
        except Outdated:
            if self._end is None:
                raise
            return pb.CheckInReply(end=self._end)

    def download(
        self, blob: pb.Blob, file: IO[bytes] | mmap, new_digest: Callable[[], Any], number: int
    ) -> None:
        """Write the blob from the file's start, and raise unless it then matches its digest.

        The progress is told to the program as that of round `number`.
        """
        digest = new_digest()

        def fetch_rest() -> None:
            request = pb.DownloadRequest(
                caller=self._caller, digest=blob.digest, offset=file.tell(), chunk_bytes=self._chunk_bytes
            )
            for _, data in self._download(request, _CALL_SECONDS):
                if file.tell() + len(data) > blob.size:
                    raise FedortError(f"the server at {self.address} sent more than it announced")
                digest.update(data)
                file.write(data)
                self.control.check_eligible()
                self.control.tell("downloading", number, file.tell(), blob.size)

        for _ in range(_DOWNLOAD_TRIES):
            self._retry(fetch_rest, progress=file.tell)
            if digest.hexdigest() == blob.digest and file.tell() == blob.size:
                return
            file.seek(0)
            digest = new_digest()
        raise FedortError(f"a download from {self.address} does not match its digest")

    def upload(self, lease_id: str, content: memoryview, number: int) -> None:
        """Upload round `number`'s content, resuming from whatever the server has after an interruption."""
        received, is_certain = 0, True
        failures: list[Exception] = []

        def send(pieces: Iterator[tuple[int, Data]]) -> int:
            stream = (
                frame(pb.UploadChunk(caller=self._caller, lease_id=lease_id, offset=o), d) for o, d in pieces
            )
            return int(self._upload(stream, _CALL_SECONDS).received)

        def counted(start: int) -> Iterator[tuple[int, Data]]:
            nonlocal received
            for offset, data in protocol.chunks(content, start, self._chunk_bytes):
                yield offset, data
                if not self._route.speaks_grpc:  # each chunk is then a call, which has been answered
                    received = offset + len(data)
                try:
                    self.control.tell("uploading", number, offset + len(data), len(content))
                except Exception as error:  # this runs on a thread of gRPC's, which would swallow it
                    failures.append(error)
                    return

        def send_rest() -> None:
            nonlocal received, is_certain
            if not is_certain:
                received = send(iter([(0, b"")]))
            try:
                if received < len(content):
                    send(counted(received))
            except grpc.RpcError as error:
                # A rate-limited call stored nothing, and asking would use up the next permitted call.
                is_certain = error.code() == Code.RESOURCE_EXHAUSTED
                raise

        self._retry(send_rest, progress=lambda: received)
        if failures:
            raise failures[0]

    def report(self, request: pb.ReportRequest) -> pb.ReportReply:
        request.caller.CopyFrom(self._caller)
        return self._call("Report", request, pb.ReportReply)

    def exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        request.caller.CopyFrom(self._caller)
        return self._call("Exchange", request, pb.ExchangeReply)

    @contextmanager
    def heartbeats(self, version: int, seconds: float) -> Iterator[threading.Event]:
        """Keep a lease alive from a thread. The event is set once the server no longer wants the work."""
        done, unwanted = threading.Event(), threading.Event()
        request = pb.HeartbeatRequest(caller=self._caller, weights_round=version)
        self.control.advance(pb.STAGE_UNSPECIFIED)

        def beat(pause: float) -> None:
            while not done.wait(bounded(pause, 0.05, 600)):
                with suppress(grpc.RpcError, ValueError):  # the latter, once the channel is closed
                    request.stage, progressed = self.control.progress
                    request.stalled_seconds = time.monotonic() - progressed
                    reply = self._stub.Heartbeat(request, _CALL_SECONDS / 4)
                    pause = reply.next_seconds
                    if reply.abandon:
                        unwanted.set()
                    if reply.HasField("end") and not done.is_set():
                        self._end = reply.end
                        if not self._wants_model:  # so that the server need not wait for a long step
                            self.leave()

        threading.Thread(target=beat, args=(seconds,), name="fedort-heartbeat", daemon=True).start()
        try:
            yield unwanted
        finally:
            done.set()

    def leave(self) -> None:
        with suppress(grpc.RpcError, ValueError):
            self._stub.Leave(self._caller, 1.0)

    def close(self) -> None:
        """Leave, and cancel the calls under way. Any thread may call this."""
        self.leave()
        self._channel.close()

    def _open(self, credential: "Credential | None") -> None:
        self._credential, self._channel = credential, self._route.channel(credential)
        self._stub: Any = FederationStub(self._channel)
        self._download: Any = self._channel.unary_stream(
            f"/{protocol.SERVICE.full_name}/Download",
            pb.DownloadRequest.SerializeToString,
            partial(unframe, pb.Chunk),
        )
        self._upload: Any = self._channel.stream_unary(
            f"/{protocol.SERVICE.full_name}/Upload", None, pb.UploadReply.FromString
        )

    def _call(self, method: str, request: object, _reply: type[T]) -> T:
        return cast(T, self._retry(lambda: getattr(self._stub, method)(request, _CALL_SECONDS)))

    def _retry(self, call: Callable[[], Any], progress: Callable[[], int] | None = None) -> Any:
        """Repeat a call until it works, or until it has made no `progress` for too long."""
        since, reached, failures = time.monotonic(), progress and progress(), 0
        unbroken = True
        while True:
            if (credential := self._route.credential()) is not self._credential:  # it has been renewed
                self._channel.close()
                self._open(credential)
            self.control.check()
            try:
                reply = call()
                self._has_answered = True
                if progress and unbroken:
                    self._chunk_bytes = min(protocol.CHUNK_BYTES, 2 * self._chunk_bytes)
                return reply
            except Untrusted as error:
                if not self._has_answered:
                    raise LinkRefused(str(error)) from None
                if self._fault != (fault := str(error)):  # it may be mended, as a lapsed certificate is
                    log.warning("%s. This client keeps trying", fault)
                self._fault, asked_pause = fault, None
            except (grpc.RpcError, ValueError) as error:
                self.control.check()
                if not isinstance(error, grpc.RpcError):
                    raise
                asked_pause = self._pause_asked_for(error)
            if progress and progress() != reached:
                since, reached, failures = time.monotonic(), progress(), 0
            if asked_pause is not None:
                since = time.monotonic()
                self.control.pause(asked_pause * random.uniform(1, 1.5))
                continue
            failures, unbroken = failures + 1, False
            if progress and failures > 1:  # the link may not last for one whole chunk
                self._chunk_bytes = max(protocol.SMALLEST_CHUNK_BYTES, self._chunk_bytes // 4)
            self._back_off(failures, time.monotonic() - since)

    def _back_off(self, failures: int, outage: float) -> None:
        """Wait before the next try, or raise if the outage is too long or waiting cannot help."""
        if self._end is not None:
            raise Outdated
        self.control.check_eligible()
        patience = self._patience
        if patience is None:
            patience = _LATER_PATIENCE if self._has_answered else _FIRST_PATIENCE
        if failures % 8 == (0 if self._has_answered else 2) or outage >= patience:
            self._diagnose(is_final=outage >= patience)
        if outage >= patience:
            raise LinkError(f"no answer from a server at {self.address} for {patience:g} seconds")
        if failures == 2:
            log.info("waiting for the server at %s", self.address)
        ceiling = bounded(outage / 10, 1, 60)
        self.control.pause(min(0.025 * 2 ** min(failures, 12), ceiling) * random.uniform(0.5, 1))

    def _diagnose(self, is_final: bool) -> None:
        """Raise if the link was never set up rightly. A fault of dates may be mended, so it is logged."""
        fault = self._credential.date_fault if self._credential else None
        try:
            if self._route.speaks_grpc and (self._credential or not self._has_answered):
                fault = check_tls(self._route) or fault
        except InputError as error:
            if not self._has_answered:
                raise LinkRefused(str(error)) from None
            fault = str(error)
        if fault and is_final:
            raise LinkRefused(fault)
        if fault and fault != self._fault:
            log.warning("%s. This client keeps trying", fault)
        self._fault = fault

    def _pause_asked_for(self, error: grpc.RpcError) -> float | None:
        """The pause that the server asked for, if any. Raises unless the call is worth repeating."""
        code, metadata = error.code(), dict(cast(Any, error.trailing_metadata() or ()))
        if code == Code.RESOURCE_EXHAUSTED and str(metadata.get(protocol.RETRY_AFTER))[:9].isdecimal():
            return bounded(int(metadata[protocol.RETRY_AFTER][:9]) / 1000, 0.001, 3600)
        if code == Code.NOT_FOUND:
            raise Outdated from None
        if code == Code.UNIMPLEMENTED:
            raise LinkRefused(f"{self.address} is not a fedort server") from None
        if code == Code.UNAUTHENTICATED and self._credential and self._credential.date_fault:
            return None  # it may yet be renewed
        if code not in _TRANSIENT:
            kind = (
                LinkRefused
                if code in _SHUT_OUT
                else InputError
                if code == Code.INVALID_ARGUMENT
                else FedortError
            )
            raise kind(
                f"the server at {self.address} refused: {protocol.printable(error.details() or '')}"
            ) from None
        return None


def bounded(seconds: float, least: float, most: float) -> float:
    """Clamp a time that the server sent, which may be NaN."""
    return min(seconds, most) if seconds >= least else least
