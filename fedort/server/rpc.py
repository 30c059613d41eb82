"""The gRPC server: its options, and the path of a call through parsing and admission to its handler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from fedort.server.admission import Code, Context, Denied
from fedort.server.switchboard import Switchboard
from fedort.server.transfers import in_time
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.address import Address
from fedort.wire.credentials import Credential
from fedort.wire.framing import Data, frame, unframe
from fedort.wire.protocol import SERVICE
from fedort.wire.renewal import Renewing

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or two servers could share a port
    "grpc.max_receive_message_length": protocol.MAX_MESSAGE_BYTES,
    "grpc.http2.max_frame_size": 2 * protocol.CHUNK_BYTES,  # or each chunk is cut into 64
    "grpc.max_concurrent_streams": 1024,
    # A fixed window, so that what each upload holds in memory is bounded.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": protocol.CHUNK_BYTES,
    "grpc.http2.min_ping_interval_without_data_ms": protocol.KEEPALIVE_MS // 2,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_time_ms": 120_000,
    "grpc.max_connection_idle_ms": 600_000,
    "grpc.server_handshake_timeout_ms": 30_000,
    # Calls wait in one queue. Beyond this, gRPC cancels some, and their devices try again. A longer queue
    # would hold up the devices at work for as long, and take 16 kB a call.
    "grpc.server.max_pending_requests": 500,
    "grpc.server.max_pending_requests_hard_limit": 1000,
}


def bound_server(address: Address, credential: Renewing | None) -> tuple[grpc.aio.Server, Address]:
    """A gRPC server that is bound but not started, and its address with the actual port."""
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    try:
        if credential is None:
            return server, Address(address.host, server.add_insecure_port(str(address)))
        return server, Address(address.host, server.add_secure_port(str(address), _tls(credential)))
    except RuntimeError:
        raise address.taken() from None


def _tls(credential: Renewing) -> grpc.ServerCredentials:
    """Credentials that gRPC asks for again before each handshake, on a thread of its own."""
    in_use = credential.latest

    def configuration(of: Credential) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(of.key_pem, of.chain_pem)], of.authorities_pem)

    def renewed() -> Any:
        nonlocal in_use
        return None if credential.latest is in_use else configuration(in_use := credential.latest)

    return grpc.dynamic_ssl_server_credentials(configuration(in_use), renewed, True)


def add_service(server: grpc.aio.Server, board: Switchboard) -> None:
    """Register the handlers. They parse messages themselves, so that a malformed one is a plain refusal."""
    handlers = {method.name: _Method(method, board).handler() for method in SERVICE.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])


class _Method:
    """Wraps one RPC's handler with parsing, admission, timeouts and refusals."""

    def __init__(self, method: Any, board: Switchboard) -> None:
        self._method, self._board, self._admission = method, board, board.admission
        self._request = message_factory.GetMessageClass(method.input_type)

    def handler(self) -> Any:
        if self._method.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._take_stream)
        if self._method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._give_stream)
        return grpc.unary_unary_rpc_method_handler(self._answer)

    async def _answer(self, content: bytes, context: Context) -> bytes:
        async with self._refusing(context):
            request = self._admitted(self._request.FromString(content), context)
            return bytes((await self._serve(request)).SerializeToString())

    async def _give_stream(self, content: bytes, context: Context) -> None:
        async def send(data: Data) -> None:
            self._admission.check_credential(self._admission.certified(context))
            await in_time(context.write(frame(pb.Chunk(), data)))

        async with self._refusing(context):
            await self._serve(self._admitted(self._request.FromString(content), context), send)

    async def _take_stream(self, _: object, context: Context) -> bytes:
        async def pieces(chunk: pb.UploadChunk, data: Data) -> AsyncIterator[tuple[int, Data]]:
            yield chunk.offset, data
            while (content := await in_time(context.read())) is not grpc.aio.EOF:
                self._admission.check_credential(self._admission.certified(context))
                chunk, data = unframe(pb.UploadChunk, content)
                yield chunk.offset, data

        async with self._refusing(context):
            first = await in_time(context.read())
            opening, data = unframe(pb.UploadChunk, b"" if first is grpc.aio.EOF else first)
            reply = await self._serve(self._admitted(opening, context), pieces(opening, data))
            return bytes(reply.SerializeToString())

    def _admitted(self, request: Any, context: Context) -> Any:
        self._board.admit(protocol.caller_of(request), self._admission.certified(context))
        return request

    def _serve(self, *arguments: Any) -> Any:
        return self._board.handler(self._method.name)(*arguments)

    @asynccontextmanager
    async def _refusing(self, context: Context) -> AsyncIterator[None]:
        self._board.monitor.calls[self._method.name] += 1
        try:
            try:
                yield
            except DecodeError:
                raise Denied(Code.INVALID_ARGUMENT, "malformed", "the message cannot be parsed") from None
        except Denied as denial:
            self._board.monitor.note_refusal(denial.reason, str(denial))
            await context.abort(denial.code, str(denial), tuple(denial.trailers.items()))
