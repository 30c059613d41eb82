"""A client's own folder: the bundle that the server sent, and what the client keeps between rounds."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fedort.client.bundle_checks import check_bundle, check_size
from fedort.client.connection import Connection
from fedort.core.errors import FedortError, InputError
from fedort.core.files import discard_folder, file_digest, lock, replacing, state_folder
from fedort.engine.compute import DEFAULT, Compute
from fedort.store.bundle import EXPORT_FILES, INDEX, Bundle
from fedort.store.client_states import ClientStates
from fedort.store.documents import read_document, write_document
from fedort.store.site_ledger import LEDGER, SiteLedger
from fedort.store.site_record import SiteRecord
from fedort.wire import federation_pb2 as pb

FORMAT = 2
HEADER = "client.json"
CACHE = "cached-bundle"
_REMEMBERED_INSTANCES = 8


class ClientHeader(msgspec.Struct):
    """The content of client.json."""

    format: int = FORMAT
    instances: list[str] = []  # the latest, so that a restart need not wait for the server to miss the last


class CacheLost(Exception):
    """A file of the cached bundle has been deleted since it was fetched. Fetch it again."""


class StateFolder:
    """The client's state folder. Without a path or a `default`, a temporary one lasts until `close`."""

    def __init__(self, path: Path | None, default: Path | None = None) -> None:
        self.path = path or default or Path(tempfile.mkdtemp(prefix="fedort-client-"))
        self._given, self._is_temporary = path, not (path or default)
        self.record = SiteRecord(self.path, is_durable=not self._is_temporary)
        self._fetched: list[Path] = []
        # Unlike the bundle, a strategy's state cannot be fetched again, so its folder is never temporary.
        self.kept = ClientStates((path or state_folder()) / "kept")

    def ledger(self, client: str) -> SiteLedger:
        """The site's privacy ledger. Without a folder of its own, a client is known by its id."""
        shared = state_folder() / "ledgers" / hashlib.sha256(client.encode()).hexdigest()[:16]
        return SiteLedger(self._given / LEDGER if self._given else shared)

    def close(self) -> None:
        if self._is_temporary:
            discard_folder(self.path)

    @contextmanager
    def locked(self, instance: str) -> Iterator[list[str]]:
        """Lock the folder, and yield its earlier instances, which have ended since the lock was free."""
        self.path.mkdir(parents=True, exist_ok=True)
        busy = f"{self.path}: another client uses this folder; give each its own --state-dir"
        with lock(self.path / "lock", if_busy=busy):
            path = self.path / HEADER
            earlier = (
                read_document(path, ClientHeader, FORMAT, "client state").instances if path.exists() else []
            )
            write_document(path, ClientHeader(instances=[instance, *earlier][:_REMEMBERED_INSTANCES]))
            yield earlier

    @contextmanager
    def watching_cache(self) -> Iterator[None]:
        """Raise CacheLost in place of an error that comes from the deletion of the cached bundle."""
        try:
            yield
        except (OSError, FedortError) as error:
            was_writing = isinstance(error, FileNotFoundError) and str(self.path / CACHE) in str(
                error.filename
            )
            if was_writing or not all(path.exists() for path in self._fetched):
                raise CacheLost from None
            raise

    def fetch_bundle(
        self,
        connection: Connection,
        description: pb.Description,
        compute: Compute,
        max_bytes: int,
        for_export: bool,
    ) -> Bundle:
        """The server's bundle, downloading only the files that this engine needs and the cache lacks."""
        files, cache = description.files, self.path / CACHE
        self._fetched = []
        check_size("index", files[INDEX].size, max_bytes)
        cache.mkdir(parents=True, exist_ok=True)

        def fetch(name: str) -> None:
            path, blob = cache / name, files[name]
            if not _has_digest(path, blob.digest):
                with replacing(path) as file:
                    connection.download(blob, file, hashlib.sha256, number=0)
            self._fetched.append(path)

        fetch(INDEX)  # first, since it says what this engine needs
        bundle = Bundle.open(cache)
        bundle.check_engine(compute.engine)
        # These names are our own, so the server chooses no path.
        # With a GPU too, it needs the CPU's forms: to check the GPU, and to explain a divergence.
        names = [*bundle.files_for(compute.engine, DEFAULT.forms), *EXPORT_FILES * for_export]
        check_size("files", sum(files[name].size for name in (*names, INDEX)), max_bytes)
        for name in names:
            fetch(name)
        check_bundle(bundle, names, max_bytes)
        return bundle


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return file_digest(path) == digest
    except InputError:
        return False
