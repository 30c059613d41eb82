"""The service over Connect and gRPC-Web. A call passes the same admission and handlers as one over gRPC."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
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

log = logging.getLogger(__name__)

_REDEEM = pb.DESCRIPTOR.services_by_name["Enrollment"].methods_by_name["Redeem"]
_SMALL_BYTES = 2**14  # of a body that needs no slot, and the most for Redeem, which anyone may call


@dataclass
class _Request:
    """What is known of the HTTP request behind a call."""

    signature: Signature | None
    digest: "hashlib._Hash | None"  # of what it signs, as far as that has been read
    used_nonces: set[str] = field(default_factory=set)
    context: Any = None  # the library's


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
        _request.set(request := _Request(signature, signature.begin_digest(method) if signature else None))
        most = _SMALL_BYTES if method == _REDEEM.name else protocol.MAX_MESSAGE_BYTES
        is_reading, size = True, 0

        async def receive_and_hash() -> Any:
            nonlocal is_reading, size
            if not is_reading:  # it then only waits for the caller to go away
                return await receive()
            with self._refusing(request.context):
                message = await in_time(receive())
                body, is_reading = message.get("body", b""), message.get("more_body", False)
                was_small, size = size <= _SMALL_BYTES, size + len(body)
                if size > most:
                    raise Denied(Code.RESOURCE_EXHAUSTED, "size", f"the message is larger than {most} bytes")
                if not is_reading:
                    slot.close()
                elif was_small and size > _SMALL_BYTES:
                    slot.enter_context(self._room_for_a_body(request, scope))
            if request.digest:
                request.digest.update(body)
            return message

        with ExitStack() as slot:
            await super().__call__(scope, receive_and_hash, send)

    def _room_for_a_body(self, request: _Request, scope: Any) -> AbstractContextManager[None]:
        """A large body is held whole before its signature can be checked, so it counts as an upload."""
        holder = str(scope["client"])
        if self._keys and request.signature:
            self._board.admission.check_credential(peer := self._keys.claimed(request.signature))
            holder = peer.name
        return self._board.service.uploads.held_by(holder) if self._board.service else nullcontext()

    async def on_start(self, context: Any) -> None:
        """As an interceptor, this is called before the body is read."""
        self._board.monitor.calls[context.method.name] += 1
        _request.get().context = context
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
    def _refusing(self, context: Any) -> Iterator[None]:
        try:
            yield
        except Denied as denial:
            self._board.monitor.note_refusal(denial.reason, str(denial))
            for name, value in denial.trailers.items():
                context.response_trailers[name] = value
            raise ConnectError(ConnectCode[denial.code.name], str(denial)) from None
        except ConnectError:
            raise
        except Exception as error:  # a full disk, say. The details are for the operator alone
            log.warning(
                "a call of %s failed: %s", context.method.name, error, exc_info=not isinstance(error, OSError)
            )
            raise ConnectError(ConnectCode.UNAVAILABLE, "the server has failed; its log says why") from None
