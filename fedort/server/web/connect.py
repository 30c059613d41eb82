"""The service over Connect and gRPC-Web. A call passes the same admission and handlers as one over gRPC."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from connectrpc.code import Code as ConnectCode
from connectrpc.compat import google_protobuf_binary_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf import message_factory
from starlette.datastructures import Headers

from fedort.server.admission import Code, Denied, Peer
from fedort.server.switchboard import Switchboard
from fedort.server.transfers import in_time
from fedort.server.web.keys import Keys
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.framing import Data
from fedort.wire.signatures import CHALLENGE, SIGNATURE, Signature

_REDEEM = pb.DESCRIPTOR.services_by_name["Enrollment"].methods_by_name["Redeem"]
_LARGEST_REDEEM = 2**14  # in bytes. Anyone may send one


@dataclass
class _Request:
    """What is known of the HTTP request behind a call."""

    signature: Signature | None
    digest: "hashlib._Hash | None"  # of what it signs, as far as that has been read
    used_nonces: set[str]


_request: ContextVar[_Request] = ContextVar("request")


class ConnectService(ConnectASGIApplication[None]):
    """An ASGI application. With `keys`, it answers only signed calls."""

    path = "/"

    def __init__(self, board: Switchboard, keys: Keys | None) -> None:
        self._board, self._keys = board, keys
        methods = [*(method for method in protocol.SERVICE.methods if not method.client_streaming), _REDEEM]
        self.endpoints = {f"/{m.containing_service.full_name}/{m.name}": self._endpoint(m) for m in methods}
        super().__init__(
            service=None,
            endpoints=lambda _: self.endpoints,
            interceptors=[self],
            read_max_bytes=protocol.MAX_MESSAGE_BYTES,
            compressions=(),  # vectors do not shrink, and a signature covers the bytes as they are sent
            codecs=[google_protobuf_binary_codec()],
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        method = scope["path"].rpartition("/")[2]
        signature = Signature.parse(Headers(scope=scope).get(SIGNATURE, ""))
        _request.set(
            request := _Request(signature, signature.begin_digest(method) if signature else None, set())
        )
        is_reading, size = True, 0

        async def receive_and_hash() -> Any:
            nonlocal is_reading, size
            if not is_reading:  # it then only waits for the caller to go away
                return await receive()
            with self._refusing():
                message = await in_time(receive())
                is_reading, size = message.get("more_body", False), size + len(message.get("body", b""))
                if size > (most := _LARGEST_REDEEM if method == _REDEEM.name else protocol.MAX_MESSAGE_BYTES):
                    raise Denied(Code.RESOURCE_EXHAUSTED, "size", f"the message is larger than {most} bytes")
            if request.digest:
                request.digest.update(message.get("body", b""))
            return message

        await super().__call__(scope, receive_and_hash, send)

    async def on_start(self, context: Any) -> None:
        """As an interceptor, this is called before the body is read."""
        self._board.monitor.calls[context.method.name] += 1
        if self._keys:
            context.response_headers[CHALLENGE] = self._keys.challenge()
            if context.method.name != _REDEEM.name:
                with self._refusing(context):
                    _request.get().used_nonces = self._keys.screen(_request.get().signature)

    async def on_end(self, token: None, context: Any, error: Exception | None) -> None:
        pass

    def _endpoint(self, method: Any) -> Any:
        info = MethodInfo(
            name=method.name,
            service_name=method.containing_service.full_name,
            input=message_factory.GetMessageClass(method.input_type),
            output=message_factory.GetMessageClass(method.output_type),
            idempotency_level=IdempotencyLevel.IDEMPOTENT,
            stream_type=StreamType.SERVER_STREAM if method.server_streaming else StreamType.UNARY,
        )
        if method.server_streaming:
            return Endpoint.server_stream(info, self._download)
        return Endpoint.unary(info, self._redeem if method is _REDEEM else self._answer)

    async def _redeem(self, request: Any, context: Any) -> Any:
        with self._refusing(context):
            if not self._keys:
                raise Denied(Code.FAILED_PRECONDITION, "invitation", "this server takes no invitations")
            return self._keys.redeem(request)

    async def _answer(self, request: Any, context: Any) -> Any:
        with self._refusing(context):
            self._admit(request)
            return await self._board.handler(context.method.name)(request)

    async def _download(self, request: Any, context: Any) -> AsyncIterator[Any]:
        """The handler pushes chunks and the library pulls them, so they meet in a queue of one."""
        chunks: asyncio.Queue[bytes] = asyncio.Queue(1)

        async def send(data: Data) -> None:
            self._board.admission.check_credential(peer)
            await in_time(chunks.put(bytes(data)))

        with self._refusing(context):
            peer = self._admit(request)
            sending = asyncio.create_task(self._board.handler("Download")(request, send))
            try:
                while not (sending.done() and chunks.empty()):
                    taking = asyncio.create_task(chunks.get())
                    try:
                        await asyncio.wait([sending, taking], return_when=asyncio.FIRST_COMPLETED)
                    finally:
                        taking.cancel()
                    if taking.done():
                        yield pb.Chunk(data=taking.result())
                await sending
            finally:
                sending.cancel()

    def _admit(self, request: Any) -> Peer | None:
        peer, http = None, _request.get()
        if self._keys:
            assert http.signature and http.digest
            peer = self._keys.verify(http.signature, http.digest.digest(), http.used_nonces)
        self._board.admit(protocol.caller_of(request), peer)
        return peer

    @contextmanager
    def _refusing(self, context: Any = None) -> Iterator[None]:
        try:
            yield
        except Denied as denial:
            self._board.monitor.note_refusal(denial.reason, str(denial))
            for name, value in denial.trailers.items():
                context.response_trailers[name] = value
            raise ConnectError(ConnectCode[denial.code.name], str(denial)) from None
