"""A channel like gRPC's, that speaks the Connect protocol and signs each request.

It is built on `http.client`, so that a device needs no extra, and a call can be cut off from another thread.
"""

import http.client
import selectors
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import grpc
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from google.protobuf.message import DecodeError

from fedort.client.route import Untrusted
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.address import Address
from fedort.wire.signatures import CHALLENGE, SIGNATURE, Signature

Code = grpc.StatusCode
Parse = Callable[[bytes], Any]

_UNARY, _STREAM = "application/proto", "application/connect+proto"
_LAST = 2  # the flag of the envelope that ends a stream
_CODES = {code.name.lower(): code for code in Code}
_BY_STATUS = {
    401: Code.PERMISSION_DENIED,
    403: Code.PERMISSION_DENIED,
    404: Code.UNIMPLEMENTED,
    413: Code.OUT_OF_RANGE,
}


class _Error(msgspec.Struct):
    code: str
    message: str = ""


class _End(msgspec.Struct):
    error: _Error | None = None
    metadata: dict[str, list[str]] = {}


class CallFailed(grpc.RpcError):
    """A failed call, with the methods of gRPC's own error."""

    def __init__(self, code: Code, details: str, trailers: Mapping[str, str] | None = None) -> None:
        self._code, self._details, self._trailers = code, details, trailers or {}

    def code(self) -> Code:
        return self._code

    def details(self) -> str:
        return self._details

    def trailing_metadata(self) -> Any:
        return tuple(self._trailers.items())


class WebChannel:
    """`invited` is an invitation and a key. The first call registers that, which is safe to repeat."""

    def __init__(
        self,
        connect: Callable[[], socket.socket],
        address: Address,
        path: str,
        invited: tuple[str, ec.EllipticCurvePrivateKey] | None,
    ) -> None:
        self._connect, self._address, self._path, self._invited = connect, address, path, invited
        self._key_id, self._challenge = 0, ""
        self._lock, self._is_closed = threading.Lock(), False
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: set[socket.socket] = set()

    def unary_unary(
        self, method: str, request_serializer: Any, response_deserializer: Parse, **_: object
    ) -> Any:
        return lambda request, seconds: self._call(
            method, request_serializer(request), seconds, response_deserializer
        )

    def stream_unary(
        self, method: str, request_serializer: Any, response_deserializer: Parse, **_: object
    ) -> Any:
        def call(chunks: Iterable[bytes], seconds: float) -> Any:
            return [self._call(f"{method}One", chunk, seconds, response_deserializer) for chunk in chunks][-1]

        return call

    def unary_stream(
        self, method: str, request_serializer: Any, response_deserializer: Parse, **_: object
    ) -> Any:
        def call(request: Any, seconds: float) -> Iterator[Any]:
            body = request_serializer(request)
            with self._posting(method, b"\0" + len(body).to_bytes(4) + body, _STREAM, seconds) as response:
                while not (head := _read(response, 5))[0] & _LAST:
                    yield response_deserializer(_read(response, int.from_bytes(head[1:])))
                end = msgspec.json.decode(_read(response, int.from_bytes(head[1:])), type=_End)
                response.read(1)  # to its end, so that the connection can serve again
            if end.error:
                raise _failure(
                    end.error, {name: "".join(values[:1]) for name, values in end.metadata.items()}
                )

        return call

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._idle:
                connection.close()
            for busy in self._busy:
                with suppress(OSError):
                    socket.socket.shutdown(
                        busy, socket.SHUT_RDWR
                    )  # beneath any TLS, which another thread is in

    def _call(self, method: str, body: bytes, seconds: float, parse: Parse) -> Any:
        def attempt() -> Any:
            with self._posting(method, body, _UNARY, seconds) as response:
                return parse(response.read(protocol.MAX_MESSAGE_BYTES))

        challenge = self._challenge
        try:
            return attempt()
        except CallFailed as failure:
            if failure.code() != Code.UNAVAILABLE or challenge == self._challenge:
                raise
        return attempt()

    def _headers(self, method: str, body: bytes, seconds: float) -> dict[str, str]:
        if not self._invited or method.endswith("/Redeem"):
            return {}
        invitation, key = self._invited
        if not self._key_id:
            point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
            request = pb.RedeemRequest(invitation=invitation, public_key=point).SerializeToString()
            identity = self._call("/fedort.v1.Enrollment/Redeem", request, seconds, pb.Identity.FromString)
            self._key_id = int(identity.key_id[:50]) if identity.key_id.isdecimal() else 0
        return {
            SIGNATURE: str(Signature.of(key, self._key_id, self._challenge, method.rpartition("/")[2], body))
        }

    @contextmanager
    def _posting(
        self, method: str, body: bytes, kind: str, seconds: float
    ) -> Iterator[http.client.HTTPResponse]:
        headers = self._headers(method, body, seconds) | {
            "content-type": kind,
            "connect-protocol-version": "1",
        }
        try:
            with self._connection(seconds) as connection:
                connection.request("POST", self._path + method, body, headers)
                response = connection.getresponse()
                if (challenge := response.getheader(CHALLENGE, "")).isalnum():
                    self._challenge = challenge
                if response.status != 200 or response.getheader("content-type") != kind:
                    raise _refusal(response)
                yield response
                if not response.isclosed():
                    connection.close()
        except ssl.SSLCertVerificationError as error:
            raise Untrusted(
                f"the certificate of {self._address} is not trusted: {error.verify_message}"
            ) from None
        except (OSError, http.client.HTTPException, DecodeError, msgspec.DecodeError) as error:
            raise CallFailed(Code.UNAVAILABLE, str(error)) from None

    @contextmanager
    def _connection(self, seconds: float) -> Iterator[http.client.HTTPConnection]:
        """A connection that no other call is using. It is kept unless the call fails."""
        with self._lock:
            connection = self._idle.pop() if self._idle else http.client.HTTPConnection(str(self._address))
        try:
            if connection.sock and _is_readable(connection.sock):  # the other end has closed it meanwhile
                connection.close()
            if not (self._is_closed or connection.sock):
                connection.sock = self._connect()
                connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self._is_closed:
                    raise CallFailed(Code.CANCELLED, "the channel is closed")
                self._busy.add(held := connection.sock)
            try:
                held.settimeout(seconds)
                yield connection
            finally:
                with self._lock:
                    self._busy.remove(held)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


def _is_readable(idle: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


def _read(response: http.client.HTTPResponse, size: int) -> bytes:
    if size > protocol.MAX_MESSAGE_BYTES or len(content := response.read(size)) < size:
        raise OSError("the stream broke off")
    return content


def _refusal(response: http.client.HTTPResponse) -> CallFailed:
    """The error in an answer, which may be a proxy's and not the server's."""
    try:
        error = msgspec.json.decode(response.read(2**16), type=_Error)
    except msgspec.DecodeError:
        code = _BY_STATUS.get(response.status, Code.UNAVAILABLE)
        return CallFailed(code, f"HTTP status {response.status} {response.reason}, perhaps from a proxy")
    return _failure(
        error, {name.lower().removeprefix("trailer-"): value for name, value in response.getheaders()}
    )


def _failure(error: _Error, trailers: Mapping[str, str]) -> CallFailed:
    return CallFailed(_CODES.get(error.code, Code.UNKNOWN), error.message, trailers)
