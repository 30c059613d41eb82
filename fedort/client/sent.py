"""The last update that a device gave under a promise of privacy, which a second, different one would break.

Fresh local noise would average out. A secure sum, repeated with one update changed, would show the change.
"""

import hashlib

import msgspec
import numpy as np

from fedort.codecs.packing import as_bytes
from fedort.core.messages import State, Task, Update
from fedort.core.settings import UNCOMPRESSED
from fedort.store.client_states import ClientStates
from fedort.wire import federation_pb2 as pb


class SentUpdate:
    """It is durable before it is sent, so a restarted device gives the same one again."""

    def __init__(self, states: ClientStates, client: str, lease: pb.Lease, task: Task) -> None:
        self._states, self._client, self._task = states, client, task
        self._owner = f"{lease.run_id}/{client}/sent"
        form = task.rule, task.weighted, task.clipping, task.compression
        asked = msgspec.json.encode([lease.weights.digest, task.round, *form])
        self._asked = np.frombuffer(hashlib.sha256(asked).digest(), np.uint8)

    @staticmethod
    def is_needed(task: Task) -> bool:
        return bool(task.masking or (task.clipping and task.clipping.noise))

    def recall(self) -> Update | None:
        kept = self._states.read(self._owner, self._task.round)
        if not np.array_equal(kept.get("asked", ()), self._asked):
            return None
        scalars = msgspec.json.decode(kept["scalars"].tobytes())
        vectors: State = {name: kept[name] for name in ("delta", "control") if name in kept}
        packed = (kept["packed"],) if "packed" in kept else tuple(vectors.values())
        return Update((self._client,), scalars, vectors, scalars["weight"], packed)

    def keep(self, update: Update) -> None:
        kept = {"asked": self._asked, "scalars": np.frombuffer(msgspec.json.encode(update.scalars), np.uint8)}
        if self._task.compression != UNCOMPRESSED:
            kept["packed"] = np.frombuffer(as_bytes(update.packed), np.uint8)
        self._states.write(self._owner, self._task.round, kept | update.vectors, valid_up_to=0)

    def forget(self) -> None:
        self._states.remove(self._owner)
