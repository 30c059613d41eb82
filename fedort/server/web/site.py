"""The web port's ASGI application: checks where a request comes from, and serves the page and the calls."""

import mimetypes
from pathlib import Path
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response

from fedort.server.switchboard import Switchboard
from fedort.server.web.connect import ConnectService
from fedort.server.web.keys import Keys
from fedort.server.web.page import GZIPPED
from fedort.server.web.settings import WebSettings
from fedort.wire import protocol
from fedort.wire.address import Address
from fedort.wire.renewal import Renewing
from fedort.wire.signatures import CHALLENGE

_POLICY = (
    "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; worker-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
    "vary": "accept-encoding",
}
_TYPES = mimetypes.MimeTypes().types_map[True] | {".js": "text/javascript", ".mjs": "text/javascript"}
_EXPOSED = [CHALLENGE, f"trailer-{protocol.RETRY_AFTER}", protocol.RETRY_AFTER, "grpc-status", "grpc-message"]


class Site:
    """`page` is the folder of the built page, if there is one."""

    def __init__(
        self, settings: WebSettings, board: Switchboard, credential: Renewing | None, page: Path | None
    ) -> None:
        self._settings, self._board, self._credential, self._page = settings, board, credential, page
        self._files = {path.name for path in page.iterdir()} if page else set()
        self._service = ConnectService(board, Keys(credential, board.admission) if credential else None)
        self._with_cors = CORSMiddleware(
            self._route, settings.origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED, max_age=7200
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if reason := self._why_not(Headers(scope=scope)):
            self._board.monitor.note_refusal(
                "origin", "a request came from another origin or machine than it may"
            )
            await JSONResponse({"code": "permission_denied", "message": reason}, 403, _HEADERS)(
                scope, receive, send
            )
        else:
            await self._with_cors(scope, receive, send)

    def _why_not(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = Address(host if host.endswith("]") else host.rsplit(":", 1)[0], 0)
        # Any page may send a request to this machine, under a name of its own that it has pointed here.
        is_forwarded = any(key in headers for key in ("forwarded", "x-forwarded-for"))
        if self._settings.only_local and (is_forwarded or not name.is_loopback):
            return "without a --credential or --insecure, the server answers only on its own machine"
        if origin is None or origin in self._settings.origins or origin.partition("://")[2] == host:
            return None
        return f"pages from {protocol.printable(origin)} may not call this server; see --web-origin"

    async def _route(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["method"] in ("GET", "HEAD") and scope["path"] not in self._service.endpoints:
            await self._document(scope["path"][1:] or "index.html", Headers(scope=scope))(
                scope, receive, send
            )
        else:
            await self._service(scope, receive, send)

    def _document(self, name: str, asked: Headers) -> Response:
        credential, demo = self._credential, self._settings.demo
        if name == "web.json":
            return JSONResponse({"needs_invitation": bool(credential), "demo": bool(demo)}, headers=_HEADERS)
        if name == "ca.pem" and credential:
            return PlainTextResponse(credential.latest.authorities_pem, headers=_HEADERS)
        if name == "demo.json" and demo:
            return JSONResponse(demo, headers=_HEADERS)
        if not self._page:
            return PlainTextResponse("The page could not be built. The server's log says why.", 503, _HEADERS)
        if name not in self._files or name.endswith(GZIPPED):
            return PlainTextResponse("There is no such page.", 404, _HEADERS)
        headers = _HEADERS | {"etag": f'W/"{self._page.name}"'}
        if asked.get("if-none-match") == headers["etag"]:
            return Response(None, 304, headers)
        kind = _TYPES.get(Path(name).suffix, "text/plain")
        if "gzip" in asked.get("accept-encoding", ""):
            name, headers = name + GZIPPED, headers | {"content-encoding": "gzip"}
        return FileResponse(self._page / name, headers=headers, media_type=kind)
