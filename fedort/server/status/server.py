"""The read-only status page, with Prometheus metrics and a health check, on a thread of its own."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from urllib.parse import urlsplit

from fedort.core.errors import InputError
from fedort.server.status.facts import Facts, exposition
from fedort.wire.address import Address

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

    allow_reuse_address = daemon_threads = True
    look: Callable[[], Facts]

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__((address.host.strip("[]"), address.port), _Handler)
        except OSError as error:
            raise InputError(f"cannot serve the status page on {address}: {error.strerror}") from None
        self.address = Address(address.host, self.server_address[1])
        self._thread = threading.Thread(
            target=self.serve_forever, args=(0.05,), name="fedort-status", daemon=True
        )

    def start(self, look: Callable[[], Facts]) -> None:
        self.look = look
        self._thread.start()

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
        if path not in ("/status.json", "/metrics", "/healthz"):
            return self.send_error(HTTPStatus.NOT_FOUND)
        with suppress(TimeoutError, RuntimeError):  # the server is stuck, or has stopped
            facts = self.server.look()
            if path == "/status.json":
                return self._send(json.dumps(facts).encode(), "application/json")
            return self._send(exposition(facts) if path == "/metrics" else b"ok\n", "text/plain")
        return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log no requests, since the page polls every second."""

    def _send(self, content: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        described = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(content))}
        for name, value in (_HEADERS | described).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
