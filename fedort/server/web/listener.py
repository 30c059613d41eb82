"""The web port itself: uvicorn, on the server's own event loop."""

import asyncio
import logging
import socket
import ssl
from pathlib import Path

import uvicorn

from fedort.core.errors import FedortError, InputError
from fedort.core.files import stamp
from fedort.core.system import system
from fedort.server.switchboard import Switchboard
from fedort.server.web.connections import IDLE_SECONDS, Connection
from fedort.server.web.page import build_page
from fedort.server.web.settings import WebSettings
from fedort.server.web.site import Site
from fedort.wire.address import Address
from fedort.wire.renewal import Renewing

log = logging.getLogger(__name__)

_RENEWAL_SECONDS = 1.0


class Listener:
    """Binds at once, which sets the settings' port, and answers from `start` on."""

    def __init__(self, settings: WebSettings, board: Switchboard, credential: Renewing | None) -> None:
        self._settings = settings
        site = Site(settings, board, credential, _page(settings))
        self._config = uvicorn.Config(
            site,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            backlog=min(2048, system.MOST_SELECTED // 10),
            timeout_graceful_shutdown=0,
        )
        self._config.load()
        self._config.ssl = _tls(settings.certificate) if settings.certificate else None
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # it tells of each stray connection
        host = settings.address.host.strip("[]")
        try:
            self._socket = socket.create_server(
                (host, settings.address.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError:
            raise settings.address.taken() from None
        settings.address = Address(settings.address.host, self._socket.getsockname()[1])
        self._server, self._tasks = uvicorn.Server(self._config), list[asyncio.Task[None]]()

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._server.serve([self._socket]))]
        if self._settings.certificate:
            self._tasks.append(asyncio.create_task(self._follow(self._settings.certificate)))

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        self._socket.close()

    async def _follow(self, path: Path) -> None:
        """Take up a renewed certificate."""
        seen = stamp(path)
        while not self._server.should_exit:
            await asyncio.sleep(_RENEWAL_SECONDS)
            if seen != (seen := stamp(path)):
                try:
                    _tls(path)  # first on its own, since a failure would spoil the one in use
                    _tls(path, self._config.ssl)
                except InputError as error:
                    log.warning("%s; the earlier certificate stays in use", error)


def _page(settings: WebSettings) -> Path | None:
    try:
        return build_page()
    except (FedortError, OSError) as error:
        if settings.demo:
            raise
        log.warning("%s. Meanwhile, the web port serves devices and no page", error)
        return None


def _tls(path: Path, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(path, password="")
    except ssl.SSLError:
        raise InputError(
            f"{path}: a web certificate is one PEM file, with a key that has no passphrase, that key's "
            "certificate, and then any above it"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return context
