"""The read-only status page, with Prometheus metrics and a health check, on a thread of its own."""

import asyncio
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import TypeVar
from urllib.parse import urlsplit

from fedort.core.errors import InputError
from fedort.core.system import system
from fedort.server.status.facts import Facts
from fedort.server.status.metrics import exposition
from fedort.wire.address import Address

T = TypeVar("T")

_ANSWER_SECONDS = 5.0  # after which the event loop is taken to be stuck
_EVENT_SECONDS = 1.0
_NO_ANSWER = TimeoutError, RuntimeError
_FILES = {
    "/": ("server/status/page.html", "text/html"),
    "/page.js": ("server/status/page.js", "text/javascript"),
    "/page.css": ("server/status/page.css", "text/css"),
    "/charts.css": ("charts/charts.css", "text/css"),
    "/charts.js": ("charts/charts.js", "text/javascript"),
    "/saving.js": ("charts/saving.js", "text/javascript"),
    "/chart.umd.min.js": ("charts/vendor/chart.umd.min.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def status_address(text: str, insecure: bool) -> Address:
    """Parse the status page's address. A port alone means loopback."""
    address = Address.parse(f"127.0.0.1:{text}" if text.isdecimal() else text, anywhere=True)
    if not (address.is_loopback or insecure):
        raise InputError(
            f"the status page has no log-in, so at {address}, beyond loopback, it needs --insecure"
        )
    return address


class StatusServer(socketserver.ThreadingTCPServer):
    """The HTTP server of the status page. It binds at once, and answers from `start` on."""

    allow_reuse_address = system.REUSE_ADDRESS
    daemon_threads = True
    facts: Callable[[], Facts]
    is_overloaded: Callable[[], bool]

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__((address.host.strip("[]"), address.port), _Handler)
        except OSError as error:
            raise InputError(f"cannot serve the status page on {address}: {error.strerror}") from None
        self.address = Address(address.host, self.server_address[1])
        self.last: Facts | None = None  # once the server is stopping
        self.stopping = threading.Event()
        self.streams: set[object] = set()
        self._thread = threading.Thread(
            target=self.serve_forever, args=(0.05,), name="fedort-status", daemon=True
        )

    def start(
        self, loop: asyncio.AbstractEventLoop, facts: Callable[[], Facts], is_overloaded: Callable[[], bool]
    ) -> None:
        self._loop, self.facts, self.is_overloaded = loop, facts, is_overloaded
        self._thread.start()

    def ask(self, question: Callable[[], T]) -> T:
        """Have the event loop answer. Raises one of `_NO_ANSWER` if it is stuck, or has stopped."""
        answer = Future[T]()
        self._loop.call_soon_threadsafe(lambda: answer.set_result(question()))
        return answer.result(_ANSWER_SECONDS)

    async def say_last(self) -> None:
        """Give each open page the last facts. Polling would miss them, all the more in a hidden tab."""
        if self._thread.is_alive():
            self.last = self.facts() | {"is_last": True}
            self.stopping.set()
            deadline = time.monotonic() + _EVENT_SECONDS
            while self.streams and time.monotonic() < deadline:
                await asyncio.sleep(0.01)

    def close(self) -> None:
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """Log nothing when a browser hangs up."""


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 10

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        # Another site could otherwise read the page, by pointing a name of its own at 127.0.0.1.
        asked = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
        if self.server.address.is_loopback and not Address(asked, 0).is_loopback:
            return self.send_error(HTTPStatus.MISDIRECTED_REQUEST)
        if path in _FILES:
            name, kind = _FILES[path]
            return self._send(resources.files("fedort").joinpath(name).read_bytes(), kind)
        server, unavailable = self.server, HTTPStatus.SERVICE_UNAVAILABLE
        try:
            match path:
                case "/events":
                    return self._stream()
                case "/status.json":
                    return self._send(_encoded(server.ask(server.facts)), "application/json")
                case "/metrics":
                    return self._send(exposition(server.ask(server.facts)), "text/plain")
                case "/healthz" | "/livez":
                    if server.ask(server.is_overloaded) and path == "/healthz":
                        return self._send(b"overloaded\n", "text/plain", unavailable)
                    return self._send(b"ok\n", "text/plain")
        except _NO_ANSWER:
            return self._send(b"not answering\n", "text/plain", unavailable)
        return self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log no requests."""

    def _stream(self) -> None:
        """Send the facts each second, as server-sent events, until the last ones."""
        server = self.server
        self._begin(HTTPStatus.OK, "text/event-stream", {"X-Accel-Buffering": "no"})
        server.streams.add(self)
        try:
            with suppress(*_NO_ANSWER):  # the page notices the silence
                while True:
                    facts = server.last or server.ask(server.facts)
                    self.wfile.write(b"retry: 1000\ndata: %b\n\n" % _encoded(facts))
                    if facts is server.last:
                        return
                    server.stopping.wait(_EVENT_SECONDS)
        finally:
            server.streams.discard(self)

    def _send(self, content: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(status, kind, {"Content-Length": str(len(content))})
        self.wfile.write(content)

    def _begin(self, status: HTTPStatus, kind: str, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | {"Content-Type": f"{kind}; charset=utf-8"} | headers).items():
            self.send_header(name, value)
        self.end_headers()


def _encoded(facts: Facts) -> bytes:
    return json.dumps(facts | {"time": time.time()}).encode()
