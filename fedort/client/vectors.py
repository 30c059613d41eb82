"""Downloads the vectors that a lease names."""

import mmap
from collections.abc import Iterable

from fedort.client.connection import Connection
from fedort.codecs.packing import Packing
from fedort.config.settings import Compression
from fedort.core.arrays import Weights
from fedort.core.errors import FedortError, InputError
from fedort.core.system import system
from fedort.rounds.messages import Broadcast, State
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Variable
from fedort.wire import federation_pb2 as pb
from fedort.wire.protocol import VectorDigest


class Vectors:
    """Downloads and caches vectors by digest, so that none is fetched twice."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._held: dict[str, tuple[str, Weights]] = {}  # an evaluation and the next round share weights
        self._memory: dict[str, mmap.mmap] = {}

    def fetch(
        self,
        offer: pb.Lease | pb.Model,
        number: int,
        split: ParameterSplit,
        state: State,
        variables: Iterable[Variable] = (),
    ) -> Broadcast:
        """Round `number`'s weights, and these variables of the server's. Valid until the next call."""
        sizes = {"weights": split.shared.size}
        if split.personal_names and "personal" not in state:
            sizes["personal"] = split.personal.size
        sizes |= {variable.key: variable.size for variable in variables}
        blobs = {**offer.extras, "weights": offer.weights}
        return {
            name: self._fetch(name, blobs.get(name, pb.Blob()), size, number, split)
            for name, size in sizes.items()
        }

    def fetch_weights(self, blob: pb.Blob, number: int, split: ParameterSplit) -> None:
        """Download weights ahead of the lease that will name them."""
        self._fetch("weights", blob, split.shared.size, number, split)

    def _fetch(self, name: str, blob: pb.Blob, size: int, number: int, split: ParameterSplit) -> Weights:
        if blob.encoding not in ("", "fp16"):
            raise InputError("the server sent weights in a form that this fedort cannot read; upgrade it")
        changes = min(size, split.shared.trainable_size) if blob.encoding else size
        packing = Packing(Compression(kind=blob.encoding or "none"), {name: size}, changes)
        if blob.size != packing.nbytes:
            raise FedortError("the server's weights are for another manifest than the bundle that it sent")
        if name not in self._held or self._held[name][0] != blob.digest:
            memory = self._memory.get(name)  # the last round's is used again, since new pages are slow
            if memory is None or len(memory) != blob.size:
                memory = self._memory[name] = system.private_memory(blob.size or 1)
            self._held.pop(name, None)
            memory.seek(0)
            self._connection.download(blob, memory, VectorDigest, number)
            self._held[name] = blob.digest, packing.unpack(memory)[name]
        return self._held[name][1]
