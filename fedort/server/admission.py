"""Admission control: authenticates and rate-limits every call before its handler runs."""

import math
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import grpc
from cryptography import x509

from fedort.core.errors import InputError
from fedort.server.revoked import Revoked
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.credentials import Credential, name_of

Code = grpc.StatusCode
Context = grpc.aio.ServicerContext[Any, Any]
_BURST_SECONDS = 2.0  # a client may use this many seconds' calls at once


class Denied(Exception):
    """A call is refused. `reason` is one of a few fixed words, for the metrics."""

    def __init__(self, code: Code, reason: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code, self.reason, self.retry_after = code, reason, retry_after

    @property
    def trailers(self) -> dict[str, str]:
        pause = self.retry_after
        return {} if pause is None else {protocol.RETRY_AFTER: str(math.ceil(1000 * pause))}


class Peer(NamedTuple):
    """Who has proved to be calling, by a certificate or by a signature."""

    name: str
    serial: int
    expiry: datetime


class Admission:
    """Checks a caller's protocol version, id, credential and rate of calls."""

    def __init__(self, credential: Credential | None) -> None:
        self._revoked = Revoked(credential) if credential else None
        self.expiries: dict[str, float] = {}  # of the credential that each device last called with
        self._refilled_at: dict[str, float] = {}  # when each recent caller will have its whole burst again
        self._next_sweep = 0.0

    def certified(self, context: Context) -> Peer | None:
        """Whose certificate a gRPC call has come with, if the server asks for one."""
        if self._revoked is None:
            return None
        return _read_peer(next(iter(context.auth_context()["x509_pem_cert"])))

    def check_credential(self, peer: Peer | None, claimed: str | None = None) -> None:
        """Refuse an impostor, or a credential that has been revoked or has expired."""
        if self._revoked is None:
            return
        assert peer is not None
        name, serial, expiry = peer
        if claimed not in (None, name):
            raise Denied(Code.PERMISSION_DENIED, "impostor", f"{name} cannot call as {claimed}")
        if serial in self._revoked:
            raise Denied(Code.UNAUTHENTICATED, "revoked", f"the credential of {name} has been revoked")
        if datetime.now(UTC) > expiry:
            raise Denied(Code.UNAUTHENTICATED, "expired", f"the credential of {name} has expired")
        self.expiries[name] = expiry.timestamp()

    def admit(self, caller: pb.Caller, peer: Peer | None, calls_per_second: int) -> None:
        """Raise Denied unless the call may go ahead."""
        if caller.protocol_version != protocol.VERSION:
            raise Denied(
                Code.FAILED_PRECONDITION,
                "version",
                f"the server speaks protocol {protocol.VERSION} and the client {caller.protocol_version}; "
                "install the same fedort on both",
            )
        try:
            protocol.check_id(caller.client_id)
        except InputError as error:
            raise Denied(Code.INVALID_ARGUMENT, "malformed", str(error)) from None
        if not 0 < len(caller.instance) <= protocol.MAX_ID_LENGTH:
            raise Denied(Code.INVALID_ARGUMENT, "malformed", "a caller's instance is a short random text")
        self.check_credential(peer, caller.client_id)
        self._pace(caller.client_id, time.monotonic(), calls_per_second)

    def _pace(self, client: str, now: float, calls_per_second: int) -> None:
        if now > self._next_sweep:
            self._refilled_at = {other: at for other, at in self._refilled_at.items() if at > now}
            self._next_sweep = now + _BURST_SECONDS
        refilled_at = max(now, self._refilled_at.get(client, now)) + 1 / calls_per_second
        if (early := refilled_at - now - _BURST_SECONDS) > 0:
            limit = f"more than server.max_calls = {calls_per_second} calls a second"
            raise Denied(Code.RESOURCE_EXHAUSTED, "rate", limit, retry_after=early)
        self._refilled_at[client] = refilled_at


@lru_cache(maxsize=2**14)
def _read_peer(pem: bytes) -> Peer:
    certificate = x509.load_pem_x509_certificate(pem)
    return Peer(
        protocol.printable(name_of(certificate)),
        certificate.serial_number,
        certificate.not_valid_after_utc,
    )
