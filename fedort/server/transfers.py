"""The server's side of transfers: published vectors, spooled uploads, and limits on concurrency."""

import asyncio
import io
import math
import mmap
import random
import tempfile
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from fedort.codecs.forms import magnitude
from fedort.codecs.packing import Packing, as_bytes
from fedort.core.arrays import Array
from fedort.server.admission import Code, Denied
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.framing import Data

IDLE_SECONDS = 60.0  # for one chunk, after which a transfer gives up its slot
_IN_MEMORY_BYTES = 2**14


@dataclass(frozen=True)
class Published:
    """A vector that devices can download."""

    blob: pb.Blob
    content: memoryview

    @classmethod
    def of(cls, vector: Array, packing: Packing | None = None) -> Self:
        if packing is None or packing.is_exact:
            content = as_bytes([vector])
            return cls(protocol.describe(content), content)
        blob = protocol.describe(content := as_bytes(packing.encode("weights", vector)))
        blob.encoding = packing.kind
        return cls(blob, content)


class Spool:
    """A pool of temporary files for uploads. Files are reused, since writing fresh pages is slow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spare: deque[IO[bytes]] = deque()
        self._unused = 0  # how many have been spare since the last `trim`

    def take(self) -> IO[bytes]:
        if not self._spare:
            return tempfile.TemporaryFile(dir=self._folder)
        file = self._spare.pop()
        self._unused = min(self._unused, len(self._spare))
        file.seek(0)
        return file

    def give_back(self, file: IO[bytes]) -> None:
        self._spare.append(file)

    def trim(self) -> None:
        """Close the files that have been idle since the last call, before the system flushes them to disk."""
        for _ in range(self._unused):
            self._spare.popleft().close()
        self._unused = len(self._spare)

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()


class Upload:
    """A client's upload, hashed as it arrives. A large one is spooled, so that memory stays flat."""

    def __init__(self, size: int, spool: Spool) -> None:
        self.size = size
        self.received = 0
        self.digest = protocol.VectorDigest()
        self.largest = 0.0  # of its words as float32, found while each chunk is in the cache. Or NaN
        self.spool = spool
        self._file: IO[bytes] = io.BytesIO()

    def write(self, offset: int, data: Data) -> None:
        """Take whatever part of a chunk is new, so that a repeated one does no harm."""
        if offset + len(data) > self.size:
            raise Denied(
                Code.OUT_OF_RANGE, "size", f"the update is larger than the {self.size} bytes expected"
            )
        if offset > self.received:
            gap = f"a chunk starts at byte {offset}, and only {self.received} have arrived"
            raise Denied(Code.OUT_OF_RANGE, "size", gap)
        if not (new := data[self.received - offset :]):
            return
        if not self.received and self.size > _IN_MEMORY_BYTES:
            self._file = self.spool.take()
        self._file.write(new)
        self._file.flush()
        self.digest.update(new)
        largest = math.nan if len(new) % 4 else magnitude(np.frombuffer(new, "<f4"))
        self.largest = float(np.maximum(self.largest, largest))
        self.received += len(new)

    def content(self) -> bytes | mmap.mmap:
        """The uploaded bytes, valid until `close`."""
        if isinstance(self._file, io.BytesIO):
            return self._file.getvalue()
        return mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)

    def close(self) -> None:
        file, self._file = self._file, io.BytesIO()
        if self.received == self.size and not isinstance(file, io.BytesIO):
            self.spool.give_back(file)
        else:
            with suppress(OSError):  # a full disk has been reported already
                file.close()


class Slots:
    """Limits concurrent transfers, to one for each client and `limit` in all.

    A client's new transfer cancels its last, whose connection may be dead.
    """

    def __init__(self, limit: int, kind: str) -> None:
        self._limit, self._kind = limit, kind
        self._holders: dict[str, asyncio.Task[Any] | None] = {}

    def __len__(self) -> int:
        return len(self._holders)

    @contextmanager
    def held_by(self, client: str) -> Iterator[None]:
        if earlier := self._holders.get(client):
            earlier.cancel()
        elif len(self._holders) >= self._limit:
            message = f"server.max_{self._kind} = {self._limit} are under way"
            raise Denied(Code.RESOURCE_EXHAUSTED, self._kind, message, retry_after=random.uniform(0.5, 2))
        task = self._holders[client] = asyncio.current_task()
        try:
            yield
        finally:
            if self._holders.get(client) is task:
                del self._holders[client]


async def in_time(step: Awaitable[Any]) -> Any:
    """Await one step of a transfer, or raise Denied if it stalls."""
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            return await step
    except TimeoutError:
        raise Denied(Code.DEADLINE_EXCEEDED, "stalled", "the transfer has stalled") from None
