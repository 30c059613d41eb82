"""The way from a device to its server: the address, any HTTP proxy, and the credential."""

import base64
import http.client
import os
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

import grpc

from fedort.core.errors import InputError
from fedort.wire import protocol
from fedort.wire.address import Address

if TYPE_CHECKING:
    from fedort.wire.credentials import Credential
    from fedort.wire.renewal import Renewing

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC reads, in its order
_EXEMPTING_VARIABLES = ("no_grpc_proxy", "no_proxy")
_OPTIONS = {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.max_receive_message_length": protocol.MAX_MESSAGE_BYTES,
    "grpc.http2.max_frame_size": 2 * protocol.CHUNK_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # or clients in one process would share a connection
    # Only a ping shows that a connection has died in silence.
    "grpc.keepalive_time_ms": protocol.KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": 2 * protocol.KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": 2 * protocol.KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
}


class Untrusted(grpc.RpcError):
    """A call was not made, since the server's certificate could not be verified."""


@dataclass(frozen=True)
class Route:
    """Without a `proxy`, the environment's is used, except for a server on loopback."""

    speaks_grpc = True
    address: Address
    renewing: "Renewing | None" = None
    proxy: str | None = None

    def __post_init__(self) -> None:
        if self.proxy is not None and _parse_proxy(self.proxy) is None:
            raise InputError("a proxy is http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")

    def credential(self) -> "Credential | None":
        """The credential as its file has it now."""
        return self.renewing.current() if self.renewing else None

    def name(self) -> str | None:
        """The id that the device has been enrolled under, if it has."""
        return credential.name if (credential := self.credential()) else None

    def channel(self, credential: "Credential | None") -> grpc.Channel:
        proxying: dict[str, int | str] = {"grpc.enable_http_proxy": int(not self.address.is_loopback)}
        options = list((_OPTIONS | ({"grpc.http_proxy": self.proxy} if self.proxy else proxying)).items())
        if credential is None:
            return grpc.insecure_channel(str(self.address), options)
        tls = grpc.ssl_channel_credentials(
            credential.authorities_pem, credential.key_pem, credential.chain_pem
        )
        return grpc.secure_channel(str(self.address), tls, options)

    def connect(self, seconds: float) -> socket.socket:
        """A plain connection by the same way as the channel's. Raises InputError if a proxy forbids it."""
        host, port = self.address.host.strip("[]"), self.address.port
        if (proxy := self._proxy_in_use()) is None:
            return socket.create_connection((host, port), seconds)
        login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        headers = {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
        tunnel = http.client.HTTPConnection(proxy.hostname or "", proxy.port, seconds)
        tunnel.set_tunnel(host, port, headers)
        try:
            tunnel.connect()
        except http.client.HTTPException as error:
            raise OSError(error) from None
        except OSError as error:
            if (answer := str(error).removeprefix("Tunnel connection failed: "))[:3] in ("401", "403", "407"):
                raise InputError(
                    f"the proxy at {proxy.hostname}:{proxy.port} refuses to connect to {self.address}: "
                    f"{protocol.printable(answer)}. It must allow you to CONNECT to that port"
                ) from None
            raise
        return tunnel.sock

    def _proxy_in_use(self) -> SplitResult | None:
        url = self.proxy or ("" if self.address.is_loopback else _first_set(_PROXY_VARIABLES))
        exempt = filter(None, (host.strip() for host in _first_set(_EXEMPTING_VARIABLES).split(",")))
        return None if self.address.host.endswith(tuple(exempt)) else _parse_proxy(url)


def _first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def _parse_proxy(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        return parts if parts.scheme == "http" and parts.hostname and parts.port != 0 else None
    except ValueError:
        return None
