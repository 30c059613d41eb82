"""An operator's requests to a run's server. They pass through the run's folder, which no device can reach."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from fedort.core.errors import InputError
from fedort.core.files import remove
from fedort.store.documents import read_document, write_document
from fedort.store.run import FORMAT, REQUESTS


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """What one `fedort steer` asks for. The server knows which round is under way, and so when it applies."""

    format: int = FORMAT
    settings: dict[str, float] = {}  # by the keys of a Change
    back_to: int | None = None
    skip_round: bool = False
    write_off: int | None = None
    refusal: str | None = None  # the server's, which leaves the request for its sender to read


class Requests:
    """A folder with a file for each request. The server deletes one once it is in the run's header."""

    def __init__(self, run: Path) -> None:
        self._folder = run / REQUESTS

    def post(self, request: Request) -> str:
        self._folder.mkdir(exist_ok=True)
        self.write(key := f"{time.time_ns()}-{secrets.token_hex(4)}", request)
        return key

    def pending(self) -> list[tuple[str, Request]]:
        """Those that have no answer, the oldest first."""
        found = ((path.stem, self.read(path.stem)) for path in sorted(self._folder.glob("*.json")))
        return [(key, request) for key, request in found if request and request.refusal is None]

    def read(self, key: str) -> Request | None:
        with suppress(InputError):  # it has just been removed
            return read_document(self._path(key), Request, FORMAT, "request")
        return None

    def write(self, key: str, request: Request) -> None:
        write_document(self._path(key), request)

    def remove(self, key: str) -> None:
        remove(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.json"
